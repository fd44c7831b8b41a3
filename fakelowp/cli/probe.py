"""fakelowp probe"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def probe(
    target: Annotated[
        str, Argument(help="module:function, a backend, or a torch device such as cuda.")
    ],
    input: Annotated[str, Option(metavar="FORMAT", help="The operands' format.")] = "fp16",
    output: Annotated[str, Option(metavar="FORMAT", help="The result's format.")] = "fp32",
    epilogue: Annotated[
        bool, Option("--epilogue", help="The function adds c after the sum.")
    ] = False,
    save: Annotated[
        Path | None, Option("--save", "-o", help="Write the profile to this file.")
    ] = None,
) -> None:
    """Work out the arithmetic of a @ b + c, and print it as a profile. Exits 1 if none fits."""
    from fakelowp._files import write_atomically
    from fakelowp.cli.common import plugins
    from fakelowp.debug.probe import search

    result = search.probe(plugins.find_black_box(target), input, output, epilogue=epilogue)
    if save and result.toml:
        write_atomically(save, result.toml.encode())
    print(result)
    raise Exit(0 if result.unit else 1)
