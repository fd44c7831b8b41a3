"""layer_norm and rms_norm.

A block of threads takes each row. Every thread keeps a running mean of its own values and the sum
of their squared distances from it, by Welford's method. These moments are then merged in pairs:
by halves within each warp, and by halves over the warps.

There are two kernels, which round differently at each step. One loads four values at a time, and
takes aligned rows; the other takes the rest. Here all the threads of all the rows are one array, so
a step of the kernel is a step of a formula. The counts of values follow from the length alone.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cuda import WARP, block_tree
from fakelowp.arithmetic.orders import Lanes
from fakelowp.ops.core.checks import check_float, trailing_axes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term, evaluate
from fakelowp.ops.devices.torch_cuda.coverage import aten_name, cuda_kernel, note_unknown_kernel
from fakelowp.ops.devices.torch_cuda.sums.memory import offset_once_contiguous

_LONGEST_VECTORIZED = 1 << 24
_WEIGHT_ARGUMENT = 2


class _Moments(NamedTuple):
    """`counts` are the same for every row."""

    mean: Term
    squares: Term
    counts: Array


class _Kernel(NamedTuple):
    """`moved` gives the next mean from the last, the new value's distance, and the count."""

    threads: int
    run: int
    moved: Callable[[Term, Term, int], Term]
    merged: Callable[[_Moments, _Moments], tuple[Term, Term]]


def _merged_by_weights(low: _Moments, high: _Moments) -> tuple[Term, Term]:
    constant = low.mean.ctx.float32
    inverse = 1 / np.maximum(low.counts + high.counts, 1)
    low_weight, high_weight = constant(low.counts * inverse), constant(high.counts * inverse)
    gap = low.mean - high.mean
    return (
        high.mean.fma(high_weight, low_weight * low.mean),
        low_weight.fma(constant(high.counts) * (gap * gap), low.squares + high.squares),
    )


def _merged_by_steps(low: _Moments, high: _Moments) -> tuple[Term, Term]:
    constant = low.mean.ctx.float32
    share = constant(high.counts / np.maximum(low.counts + high.counts, 1))
    gap = high.mean - low.mean
    squares = (gap * gap * constant(low.counts)).fma(share, low.squares + high.squares)
    return gap.fma(share, low.mean).where(share, low.mean), squares.where(share, low.squares)


_VECTORIZED = _Kernel(128, 4, lambda mean, gap, count: gap.fma(1 / count, mean), _merged_by_weights)
_ROWWISE = _Kernel(512, 1, lambda mean, gap, count: mean + gap / count, _merged_by_steps)


def _kernel_for(ctx: Context, x: Array, length: int) -> _Kernel:
    run = _VECTORIZED.run
    is_aligned = length % run == 0 and offset_once_contiguous(ctx, x.shape) % run == 0
    return _VECTORIZED if is_aligned and length <= _LONGEST_VECTORIZED else _ROWWISE


def _moments_of_threads(ctx: Context, kernel: _Kernel, rows: Array) -> list[Array]:
    """The means and the squares, each with a column for each thread."""
    per_round = kernel.threads * kernel.run
    state: list[Array] = []
    for first in range(0, rows.shape[1], per_round):
        values = rows[:, first : first + per_round]
        busy = values.shape[1] // kernel.run  # In the last round, the others have nothing left.
        mean, squares = [ctx.float32(x[:, :busy]) for x in state] or [ctx.float32(0)] * 2
        for step in range(kernel.run):
            value = ctx.read(values[:, step :: kernel.run])
            gap = value - mean
            mean = kernel.moved(mean, gap, first // kernel.threads + step + 1)
            squares = gap.fma(value - mean, squares)
        new = evaluate([mean, squares])
        if busy < kernel.threads:
            idle = state or [np.broadcast_to(np.float32(0), (len(rows), kernel.threads))] * 2
            new = [np.concatenate([a, b[:, busy:]], 1) for a, b in zip(new, idle, strict=True)]
        state = new
    return state


def _moments(ctx: Context, kernel: _Kernel, rows: Array) -> tuple[Array, Array]:
    """Each row's mean and squares."""
    runs, warps = rows.shape[1] // kernel.run, kernel.threads // WARP
    rounds = (runs - np.arange(kernel.threads) - 1) // kernel.threads + 1
    # With the axes lane, warp and row, each merge is of the two halves of one flat array.
    count = (rounds * kernel.run).astype(np.float32).reshape(warps, WARP).T.reshape(-1, 1)
    mean, squares = (
        x.reshape(len(rows), warps, WARP).T.reshape(kernel.threads, len(rows))
        for x in _moments_of_threads(ctx, kernel, rows)
    )
    while half := len(count) // 2:
        low, high = (
            _Moments(ctx.float32(mean[part]), ctx.float32(squares[part]), count[part])
            for part in (slice(half), slice(half, None))
        )
        mean, squares = evaluate(kernel.merged(low, high))
        count = low.counts + high.counts
    return mean, squares


def _mean_and_variance(ctx: Context, kernel: _Kernel, x: Array, axes: range) -> tuple[Term, Term]:
    length, kept = math.prod(x.shape[axes.start :]), (*x.shape[: axes.start], *[1] * len(axes))
    mean, squares = _moments(ctx, kernel, x.reshape(-1, length))
    return ctx.float32(mean.reshape(kept)), ctx.float32(squares.reshape(kept)) / length


@cuda_kernel("LayerNormalization")
def layer_norm(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int,
    epsilon: float,
    outputs: int,
) -> Any:
    check_float(x, scale, bias)
    axes = trailing_axes(x, axis)
    if not x.size:
        return NotImplemented
    kernel = _kernel_for(ctx, x, math.prod(x.shape[axes.start :]))
    mean, variance = _mean_and_variance(ctx, kernel, x, axes)
    inverse_deviation = (variance + epsilon).apply("rsqrt")
    if (
        ctx.node.call.arguments
        and not ctx.node.call.argument(_WEIGHT_ARGUMENT)
        and bias is not None
    ):
        note_unknown_kernel(ctx, " with a bias and no weight")
    no_bias = -0.0 if kernel is _VECTORIZED else 0.0
    standardized = (ctx.read(x) - mean) * inverse_deviation
    y = standardized.fma(ctx.read(scale), no_bias if bias is None else ctx.read(bias))
    results = ctx.stored(y), ctx.stored_statistic(mean), ctx.stored_statistic(inverse_deviation)
    return tuple(evaluate(results[:outputs]))


@cuda_kernel("RMSNormalization")
def rms_norm(ctx: Context, x: Array, scale: Array, *, axis: int, epsilon: float) -> Any:
    check_float(x, scale)
    axes, call = trailing_axes(x, axis), ctx.node.call
    if not x.size:
        return NotImplemented
    has_other_weight = call.argument(_WEIGHT_ARGUMENT) not in (None, call.argument(0))
    if has_other_weight or (not aten_name(ctx) and ctx.dtypes[0] != ctx.dtypes[1]):
        note_unknown_kernel(ctx, " with a weight of another dtype")
    v = ctx.read(x)
    kernel = _kernel_for(ctx, x, v.length(axes))
    if kernel is _VECTORIZED:
        order = Lanes(kernel.threads, run=kernel.run, combine=block_tree())
        mean_square = v.dot(v, axes, order) / v.length(axes)
    else:
        mean, variance = _mean_and_variance(ctx, kernel, x, axes)
        mean_square = mean.fma(mean, variance)
    return ctx.write(v * (mean_square + epsilon).apply("rsqrt") * ctx.read(scale))
