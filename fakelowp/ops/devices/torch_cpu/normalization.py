"""`layer_norm` and `rms_norm`.

A layer norm's moments are Welford's, in three stages:

1. Each lane of a register runs through a chunk of 16 registers, from zero.
2. The chunks' moments are merged like the carries of a binary counter.
3. Scalar code runs through the elements that fill no register, and then merges the lanes in turn.
"""

import math
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cpu import LANES
from fakelowp.arithmetic.formats import FP16, FP32
from fakelowp.ops.core.checks import check_float, trailing_axes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term, evaluate
from fakelowp.ops.devices.torch_cpu.coverage import input_format, kernel, register_width
from fakelowp.ops.devices.torch_cpu.iteration import strides_of, strides_of_copy
from fakelowp.ops.devices.torch_cpu.reductions import summed

_CHUNK = 16
_WEIGHT = 2  # Among the arguments of `native_layer_norm`.


class _Moments(NamedTuple):
    """The mean of `size` values, and the sum of their squared distances from it."""

    size: int
    mean: Term
    squares: Term

    def computed(self) -> "_Moments":
        """The moments evaluated in one formula, as the two share most of their steps."""
        return _Moments(self.size, *map(self.mean.ctx.float32, evaluate([self.mean, self.squares])))

    def part(self, *index: int | slice) -> "_Moments":
        arrays = (x.values[:, *index] for x in (self.mean, self.squares))
        return _Moments(self.size, *map(self.mean.ctx.float32, arrays))


def _share(part: int, whole: int) -> float:
    return float(np.float32(part) / np.float32(whole)) if whole else 0.0


def _of_chunks(ctx: Context, chunks: Array) -> _Moments:
    """From [rows, chunks, registers, lanes] to [rows, chunks, lanes]."""
    mean = squares = ctx.float32(0)
    for step in range(chunks.shape[2]):
        value = ctx.read(chunks[:, :, step])
        before = value - mean
        mean = before.fma(_share(1, step + 1), mean)
        squares = before.fma(value - mean, squares)
    return _Moments(chunks.shape[2], mean, squares).computed()


def _merged(into: _Moments | None, other: _Moments | None) -> _Moments | None:
    if into is None or other is None:
        return into or other
    gap, size = other.mean - into.mean, into.size + other.size
    shift = _share(other.size, size) * gap
    squares = (gap * into.size).fma(shift, into.squares + other.squares)
    return _Moments(size, into.mean + shift, squares)


def _of_lanes(ctx: Context, registers: Array) -> _Moments:
    """From [rows, registers, width] to [rows, 8]."""
    rows, count, width = registers.shape
    whole = count // _CHUNK
    full = registers[:, : whole * _CHUNK].reshape(rows, whole, _CHUNK, width)
    groups = [_of_chunks(ctx, x) for x in (full, registers[:, None, whole * _CHUNK :]) if x.size]
    chunks = [(group, i) for group in groups for i in range(group.mean.shape[1])]

    levels: list[_Moments | None] = [None] * max((len(chunks) - 1).bit_length(), 1)
    for number, (group, i) in enumerate(chunks, 1):
        for first in range(0, width, LANES):
            levels[0] = _merged(levels[0], group.part(i, slice(first, first + LANES)))
        for level in range(1, len(levels)):
            if not number % 2**level:
                levels[level - 1 : level + 1] = None, _merged(levels[level], levels[level - 1])
    total = None
    for moments in levels:
        total = _merged(total, moments)
    assert total is not None
    return total.computed()


def _moments(ctx: Context, rows: Array) -> tuple[Term, Term]:
    """The mean and the variance, each [rows, 1]."""
    format = input_format(ctx)
    width, length = register_width(format), rows.shape[1]
    whole = length - length % width
    mean = squares = ctx.float32(0)
    for size, column in enumerate(range(whole, length), 1):
        value = ctx.read(rows[:, column])
        before = value - mean
        mean = mean + before / size
        # The same line of C++, which the compiler has fused only for fp16.
        after = value - mean
        squares = before.fma(after, squares) if format == FP16 else squares + before * after
    if whole:
        lanes = _of_lanes(ctx, rows[:, :whole].reshape(len(rows), -1, width))
        for lane in range(LANES):
            other, size = lanes.part(lane), length - whole + lane * lanes.size
            gap, share = other.mean - mean, _share(other.size, size + other.size)
            mean = gap.fma(share, mean)
            squares = squares + (gap * gap * share).fma(size, other.squares)
    means, variances = evaluate([mean, squares / length])
    return ctx.float32(means[:, None]), ctx.float32(variances[:, None])


@kernel("LayerNormalization", "native_layer_norm")
def layer_norm(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int,
    epsilon: float,
    outputs: int,
) -> tuple[Array, ...]:
    check_float(x, scale, bias)
    if not x.size:
        return NotImplemented  # type: ignore[no-any-return]
    axes = trailing_axes(x, axis)
    outer = *x.shape[: axes.start], *[1] * len(axes)
    mean, variance = _moments(ctx, x.reshape(math.prod(outer), -1))
    factor = (variance + epsilon).accurate("rsqrt")
    mean, factor = (ctx.float32(y.values.reshape(outer)) for y in (mean, factor))

    v, gain = ctx.read(x), ctx.read(scale)
    offset = 0 if bias is None else ctx.read(bias)
    if input_format(ctx) != FP32:
        y = v.fma(factor, -factor * mean).fma(gain, offset)
    elif ctx.node.call.arguments and not ctx.node.call.argument(_WEIGHT):
        # The front end has made up the scale.
        y = (v - mean).fma(factor, offset)
    else:
        y = ((v - mean) * factor).fma(gain, offset)
    statistics = (ctx.stored_statistic(z).values for z in (mean, factor)[: outputs - 1])
    return ctx.write(y), *statistics


@kernel("RMSNormalization", "rms_norm")
def rms_norm(ctx: Context, x: Array, scale: Array, *, axis: int, epsilon: float) -> Array:
    """PyTorch has no kernel for it on the CPU, and calls its float32 operators in turn."""
    check_float(x, scale)
    v, axes = ctx.read(x), trailing_axes(x, axis)
    strides = strides_of_copy(x.shape, strides_of(ctx, x.shape))
    mean_square = summed(v * v, axes, strides, LANES) / v.length(axes)
    return ctx.write(v * (mean_square + epsilon).accurate("rsqrt") * ctx.read(scale))
