"""fakelowp convert"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def convert(
    predict_net: Annotated[Path, Argument(help="A Caffe2 net, as .pb or .pbtxt.")],
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    init: Annotated[
        Path | None, Option(metavar="NET", help="The net that makes the weights.")
    ] = None,
    shape: Annotated[
        list[str] | None, Option(metavar="NAME=2,3", help="The shape of an input.")
    ] = None,
) -> None:
    """Convert a Caffe2 model to ONNX, for the other commands."""
    from fakelowp._files import claim_output, write_atomically
    from fakelowp.caffe2 import NetError, to_onnx
    from fakelowp.errors import ModelError

    claim_output(output, ".onnx")
    shapes = {}
    for text in shape or ():
        name, _, extents = text.rpartition("=")
        if not name or not all(extent.strip().isdecimal() for extent in extents.split(",")):
            raise ValueError(
                f"--shape takes a name and extents, such as data=1,3,224,224, not {text!r}"
            )
        shapes[name] = [int(extent) for extent in extents.split(",")]
    try:
        model = to_onnx(predict_net, init, shapes)
    except NetError as error:
        raise ModelError(str(error)) from error
    write_atomically(output, model.SerializeToString())
