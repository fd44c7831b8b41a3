"""Runs a model in onnxruntime, for the backend of that name and for the host."""

import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from fakelowp._messages import one_line
from fakelowp.graph.io.saving import save_model, serialized

_ONLY_FATAL_MESSAGES = 4  # Errors arrive as exceptions; it would print them too.


def open_session(
    model: onnx.ModelProto, threads: int = 0
) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from feeds to all outputs. 0 threads leaves their number to onnxruntime."""
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("this backend needs onnxruntime: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL_MESSAGES, threads

    def opened(source: bytes | Path) -> Any:
        return _in_onnxruntime(
            onnxruntime.InferenceSession, source, options, ["CPUExecutionProvider"]
        )

    if (content := serialized(model)) is not None:
        session = opened(content)
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            save_model(model, path := Path(folder, "region.onnx"))
            session = opened(path)
    return lambda feeds: list(_in_onnxruntime(session.run, None, dict(feeds)))


@cache
def has_opset(opset: int) -> bool:
    """Whether onnxruntime has the opset. It lags behind ONNX, and has no public way to ask."""
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g (float x) => (float y) {{ y = Neg(x) }}")
    try:
        open_session(model, threads=1)
    except ValueError:
        return False
    return True


def _in_onnxruntime(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # Its exceptions have no narrower base class.
        raise ValueError(f"onnxruntime: {one_line(error)}") from error
