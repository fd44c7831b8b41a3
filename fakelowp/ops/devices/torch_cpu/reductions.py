"""`sum`, `mean`, the 2-norm and `topk`.

A sum's kernel sees the two innermost loops, of which the first is always reduced. It works on
whole registers along whichever of them lies along memory. Any other reduced loops add its results
in turn.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cpu import (
    LANES,
    SUM_OF_SQUARES,
    column_sum,
    lone_sum,
    row_sum,
)
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.orders import SEQUENTIAL, Order
from fakelowp.ops.core.checks import integers
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.devices.torch_cpu.coverage import (
    input_format,
    kernel,
    not_described,
    register_width,
    result_format,
)
from fakelowp.ops.devices.torch_cpu.iteration import (
    Loop,
    reduction_loops,
    strides_of,
    strides_of_copy,
)

_SIDE_BY_SIDE = 4  # The registers, or else the single sums, that a column kernel keeps going.
_NO_LOOP = Loop((), 1, 0)


def _orders(first: Loop, second: Loop, width: int) -> list[tuple[slice, Order]]:
    """The order along the first loop, for each stretch of the second."""
    if first.stride == 1 and first.size >= width:
        return [(slice(None), row_sum(first.size, width))]
    if second.stride == 1 and second.size >= width:
        group = _SIDE_BY_SIDE * LANES
    elif first.stride < second.stride:
        return [(slice(None), lone_sum(first.size))]
    else:
        group = _SIDE_BY_SIDE
    grouped = second.size - second.size % group
    stretches = (0, grouped, column_sum), (grouped, second.size, lone_sum)
    return [
        (slice(start, end), order(first.size)) for start, end, order in stretches if end > start
    ]


def summed(x: Term, axes: Sequence[int], strides: Sequence[int], width: int) -> Term:
    """The sum, with the axes kept. `strides` are those of the tensor that the kernel would get."""
    reduced, kept = reduction_loops(x.shape, strides, axes)
    if not reduced or not all(x.shape):
        return x.sum(axes, SEQUENTIAL)
    first, second, *_ = *reduced, *kept, _NO_LOOP
    orders = _orders(first, second, width)
    if len(orders) == len(reduced) == 1 and list(first.axes) == sorted(first.axes):
        return x.sum(first.axes, orders[0][1])

    slowest_first = [axis for loop in (*kept[::-1], *reduced[::-1]) for axis in loop.axes]
    units = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    rows = x.values.transpose(*units, *slowest_first).reshape(-1, second.size, first.size)
    parts = [x.ctx.float32(rows[:, stretch]).sum([-1], order).values for stretch, order in orders]
    outputs = math.prod(loop.size for loop in kept)
    totals = x.ctx.float32(np.concatenate(parts, 1).reshape(outputs, -1)).sum([-1], SEQUENTIAL)
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return x.ctx.float32(totals.values.reshape(shape))


def _sum(ctx: Context, x: Term, axes: Sequence[int], widens: bool = False) -> Term:
    """A kernel that is handed a copy in another dtype sees that copy's strides."""
    strides, format = strides_of(ctx, x.shape), result_format(ctx)
    if input_format(ctx) != format:
        strides = strides_of_copy(x.shape, strides)
    # Partial sums would otherwise meet in the 16-bit result.
    if format != FP32 and (widens or len(reduction_loops(x.shape, strides, axes)[0]) > 1):
        strides, format = strides_of_copy(x.shape, strides), FP32
    return summed(x, axes, strides, register_width(format))


def _mean(ctx: Context, x: Term, axes: Sequence[int]) -> Term:
    return _sum(ctx, x, axes, widens=True) / x.length(axes)


def _norm(ctx: Context, x: Term, axes: Sequence[int]) -> Term:
    reduced, _ = reduction_loops(x.shape, strides_of(ctx, x.shape), axes)
    is_along_memory = [(loop.axes, loop.stride) for loop in reduced] == [((len(x.shape) - 1,), 1)]
    if not is_along_memory or input_format(ctx) != result_format(ctx):
        if x.length(axes) > 1:
            not_described(ctx, "but along a contiguous last axis")
        return (x * x).sum(axes).accurate("sqrt")
    # The compiler has fused the multiply-adds of only the elements beyond a multiple of four.
    values, length = x.values, x.shape[-1]
    unfused = ctx.float32(values[..., : length - length % 4])
    total = (unfused * unfused).sum([-1], SUM_OF_SQUARES.get(result_format(ctx)))
    for column in range(unfused.shape[-1], length):
        last = ctx.float32(values[..., column : column + 1])
        total = last.fma(last, total)
    return total.accurate("sqrt")


def _reduce(
    formula: Callable[[Context, Term, Sequence[int]], Term],
    ctx: Context,
    x: Array,
    axes_input: Array | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
    noop_with_empty_axes: int,
) -> Any:
    every_axis = range(0 if noop_with_empty_axes else x.ndim)
    folded = normalize_axis_tuple(axes or integers(axes_input) or tuple(every_axis), x.ndim)
    if not folded:
        return NotImplemented
    result = ctx.write(formula(ctx, ctx.read(x), folded))
    return result if keepdims else result.squeeze(folded)


kernel("ReduceSum", "sum")(partial(_reduce, _sum))
kernel("ReduceMean", "mean")(partial(_reduce, _mean))
kernel("ReduceL2", "linalg_vector_norm")(partial(_reduce, _norm))


@kernel("TopK", "topk")
def top_k(ctx: Context, x: Array, k: Array, *, axis: int, largest: int, sorted: int) -> Any:
    """The values are exact, but PyTorch's sort is not stable."""
    contenders = np.sort(np.moveaxis(-x if largest else x, axis, -1))[..., : k.item() + 1]
    if (contenders[..., 1:] == contenders[..., :-1]).any():
        not_described(ctx, "in its choice among equal values")
    return NotImplemented
