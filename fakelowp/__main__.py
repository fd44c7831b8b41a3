from fakelowp.cli import main

main()
