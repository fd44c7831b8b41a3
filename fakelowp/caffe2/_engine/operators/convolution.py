"""Stock convolution and pooling."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fakelowp.caffe2._engine.operators.definitions import Float, definition
from fakelowp.caffe2._engine.operators.dense import check_order
from fakelowp.graph.builders import Builder, Value

# ONNX's attribute: Caffe2's name for it, the suffixes of its parts, and its default.
_SPELLINGS = {
    "kernel_shape": ("kernel", "hw", None),
    "strides": ("stride", "hw", 1),
    "dilations": ("dilation", "hw", 1),
    "pads": ("pad", "tlbr", 0),
}


def _with_window_arguments(function: Callable[..., Value]) -> Callable[..., Value]:
    """Declares the two dozen arguments that `**window` stands for."""
    kinds: dict[str, Any] = {"legacy_pad": int, "order": str}
    for name, suffixes, _ in _SPELLINGS.values():
        kinds |= {name: int, f"{name}s": Sequence[int]} | {f"{name}_{s}": int for s in suffixes}
    *named, _ = inspect.signature(function).parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    named += [inspect.Parameter(n, keyword, default=None, annotation=k) for n, k in kinds.items()]
    function.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    return function


def _attributes(window: dict[str, Any], x: Value) -> dict[str, Any]:
    check_order(window.get("order", "NCHW"))
    if window.get("legacy_pad"):
        raise ValueError("legacy_pad is not supported; give the pads explicitly")
    attributes = {}
    for attribute, (name, suffixes, default) in _SPELLINGS.items():
        parts = [window.get(f"{name}_{suffix}", window.get(name, default)) for suffix in suffixes]
        parts = parts if x.ndim == 4 else parts[:1] * (len(parts) // 2 * (x.ndim - 2))
        if f"{name}s" in window or None not in parts:
            attributes[attribute] = window.get(f"{name}s", parts)
    return attributes


@definition("Conv")
@_with_window_arguments
def conv(
    g: Builder, x: Float, w: Float, b: Float | None = None, *, group: int = 1, **window: Any
) -> Value:
    return g.op("Conv", x, w, b, group=group, **_attributes(window, x))


@_with_window_arguments
def _pool(
    op_type: str,
    g: Builder,
    x: Float,
    *,
    global_pooling: int = 0,
    count_include_pad: int = 0,
    **window: Any,
) -> Value:
    attributes = _attributes(window, x)
    if global_pooling:
        return g.op(f"Global{op_type}", x)
    if "kernel_shape" not in attributes:
        raise ValueError("give kernel, kernels or global_pooling=1")
    if op_type == "AveragePool":
        return g.op(op_type, x, count_include_pad=count_include_pad, **attributes)
    return g.op(op_type, x, **attributes)


for _name in "MaxPool", "AveragePool":
    definition(_name)(partial(_pool, _name))
