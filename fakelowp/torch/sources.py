"""Which line of the model's Python is running."""

import linecache
from itertools import takewhile
from types import FrameType

from fakelowp.graph.passes.sources import Source
from fakelowp.torch._private import autograd_engine
from fakelowp.torch.modules import frames

_LIBRARIES = "fakelowp.", "torch.", "contextlib."


def running_line(caller: str) -> Source | None:
    """The innermost line of the model's own code, or else of one of PyTorch's layers.

    `caller` is the name of our Python module that has called the model. Beyond it lies the user's
    script, which is no part of the model.
    """
    in_layer = None
    for frame in takewhile(lambda frame: _package(frame) != caller, frames()):
        if not f"{_package(frame)}.".startswith(_LIBRARIES):
            return _line_of(frame)
        if frame.f_code.co_name == autograd_engine.BACKWARD_ENTRY:
            break
        if frame.f_code.co_name == "forward" and _package(frame).startswith("torch.nn."):
            in_layer = in_layer or frame
    return None if in_layer is None else _line_of(in_layer)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _line_of(frame: FrameType) -> Source:
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Source(file, line, linecache.getline(file, line, frame.f_globals).strip())
