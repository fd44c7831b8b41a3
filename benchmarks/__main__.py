"""python -m benchmarks [SUITE ...]: prints a Markdown table per suite."""

import argparse
import os

# The peers read these when they are loaded. onnxruntime has no such setting.
PEERS_ON_AVX2 = {
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help="named in benchmarks/suites.py; all by default")
    parser.add_argument(
        "--isa",
        choices=["baseline", "avx2", "avx512"],
        help="avx2 also holds NumPy and PyTorch to it",
    )
    parser.add_argument("--only", default="", help="only the rows whose names contain this")
    arguments = parser.parse_args()
    if arguments.isa == "avx2":
        os.environ.update(PEERS_ON_AVX2)

    from benchmarks.suites import SUITES, print_tables

    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {min(unknown)}; there are {', '.join(SUITES)}")
    print_tables(arguments.suites or SUITES, arguments.only, arguments.isa)


main()
