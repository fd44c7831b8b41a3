"""Operators whose usual lowerings write out a constant for every element, or clamp to a size.

Each takes a `DynamicCall` and then ATen's arguments, in which a number may be symbolic.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Recorder, Spec, Value
from fakelowp.torch._private import tree_leaves
from fakelowp.torch.aten.table import ints
from fakelowp.torch.export.dynamic.axes import SYMBOLIC
from fakelowp.torch.export.dynamic.sizes import INT64, Sizes

_END = 2**63 - 1
_FLOAT32 = np.dtype(np.float32)
_INDICES = Spec(INT64, (None,))


@dataclass
class DynamicCall:
    """`result` has the example's sizes. `shapes` are symbolic: the result's, then the tensors'."""

    recorder: Recorder
    sizes: Sizes
    result: Spec
    shapes: Sequence[Sequence[Any]]

    def op(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """Records a node whose result has the dtype and the rank of the operator's."""
        return self.recorder.op(op_type, *inputs, specs=[self.result], **attributes)

    def range(self, start: Any, end: Any, step: Any = 1) -> Value:
        return self.sizes.op("Range", *map(self.sizes.scalar, (start, end, step)), like=_INDICES)


def _arange(c: DynamicCall, *bounds: Any, **options: Any) -> Value:
    if not all(isinstance(bound, int | torch.SymInt) for bound in bounds):
        raise Unsupported("its bounds are not integers")
    return c.sizes.cast(c.range(*bounds) if bounds[1:] else c.range(0, *bounds), c.result.dtype)


def _full(c: DynamicCall, *args: Any, **options: Any) -> Value:
    value, dtype = args[-1], c.result.dtype
    if isinstance(value, SYMBOLIC):
        value = c.sizes.scalar(value, dtype)
    elif isinstance(value, int | float):
        value = np.array(value).astype(dtype)
    elif value.dtype != dtype:
        raise Unsupported("it fills with a tensor of another dtype")
    return c.op("Expand", value, c.sizes.vector(c.shapes[0]))


def _empty(c: DynamicCall, *args: Any, **options: Any) -> Value:
    return _full(c, 0)


def _bounds(c: DynamicCall, dim: int, start: Any, end: Any, step: Any) -> list[Value]:
    bounds = 0 if start is None else start, _END if end is None else end, dim, step
    return [c.sizes.vector([bound]) for bound in bounds]


def _slice(
    c: DynamicCall, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    return c.op("Slice", x, *_bounds(c, dim, start, end, step))


def _scatter(c: DynamicCall, x: Value, source: Value, dim: int, positions: Value) -> Value:
    if source.dtype != x.dtype:
        raise Unsupported("its tensors' dtypes differ")
    like, along = Spec(INT64, source.shape), np.ones(x.ndim, INT64)
    along[dim] = -1
    positions = c.sizes.op("Reshape", positions, along, like=like)
    shape = c.sizes.op("Shape", source, like=Spec(INT64, (x.ndim,)))
    return c.op("ScatterElements", x, c.sizes.op("Expand", positions, shape), source, axis=dim)


def _slice_scatter(
    c: DynamicCall,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    positions = c.sizes.op("Slice", c.range(0, c.shapes[0][dim]), *_bounds(c, 0, start, end, step))
    return _scatter(c, x, source, dim, positions)


def _select_scatter(c: DynamicCall, x: Value, source: Value, dim: int, index: Any) -> Value:
    return _scatter(c, x, c.op("Unsqueeze", source, ints([dim])), dim, c.sizes.vector([index]))


def _flip(c: DynamicCall, x: Value, dims: Sequence[int]) -> Value:
    last, before_first = (ints([n] * len(dims)) for n in (-1, -_END))
    return c.op("Slice", x, last, before_first, ints(dims), last)


def _repeat(c: DynamicCall, x: Value, counts: Sequence[Any]) -> Value:
    if len(counts) > x.ndim:
        x = c.op("Unsqueeze", x, ints(range(len(counts) - x.ndim)))
    return c.op("Tile", x, c.sizes.vector(counts))


def _padding(mode: str) -> Callable[..., Value]:
    def pad(c: DynamicCall, x: Value, widths: Sequence[Any]) -> Value:
        widths = [*widths, *[0] * (2 * x.ndim - len(widths))]
        return c.op("Pad", x, c.sizes.vector([*widths[-2::-2], *widths[::-2]]), mode=mode)

    return pad


def _nearest(c: DynamicCall, x: Value, size: Any, *factors: Any) -> Value:
    """PyTorch multiplies each position by the scale in float32, and truncates."""
    sizes, given = c.sizes, tree_leaves(factors)  # One overload has them in a list.
    for axis, factor in zip(range(2, x.ndim), (*given, None, None, None), strict=False):
        new, old = (sizes.scalar(shape[axis], _FLOAT32) for shape in c.shapes)
        scale = np.array(1 / factor, _FLOAT32) if factor else sizes.op("Div", old, new)
        scaled = sizes.op("Mul", sizes.cast(c.range(0, c.shapes[0][axis]), _FLOAT32), scale)
        x = c.op("Gather", x, sizes.cast(scaled, INT64), axis=axis)
    return x


DYNAMIC_LOWERINGS: dict[str, Callable[..., Value]] = {
    "arange": _arange,
    "flip": _flip,
    "repeat": _repeat,
    "select_scatter": _select_scatter,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    **dict.fromkeys(["empty", "empty_permuted", "empty_strided", "new_empty_strided"], _empty),
    **dict.fromkeys(["fill", "full", "full_like", "scalar_tensor"], _full),
    **{f"reflection_pad{rank}d": _padding("reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": _padding("edge") for rank in (1, 2, 3)},
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
}
