"""Pools."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.orders import chain_length
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.images.window_geometry import (
    AutoPad,
    Axis,
    lay_out,
    windows_of,
)


def _taps(x: Array, axes: Sequence[Axis], fill: float) -> Iterator[Array]:
    """For each place in the window, in row-major order, what every window has there."""
    windows = windows_of(x, axes, fill)
    return (windows[:, :, *tap] for tap in np.ndindex(*(axis.kernel for axis in axes)))


def window_sums(ctx: Context, x: Array, axes: Sequence[Axis]) -> Term:
    """Sums each window of rounded values, with the padding's zeros, in the profile's order."""
    taps, in_window = math.prod(axis.kernel for axis in axes), tuple(range(2, 2 + len(axes)))
    outputs = math.prod([*x.shape[:2], *(axis.windows for axis in axes)])
    longest_chain = chain_length(ctx.numerics.for_sum(taps, outputs).sums)
    if longest_chain is not None and not 0 < longest_chain < taps:
        return sum(map(ctx.float32, _taps(x, axes, 0)), start=ctx.float32(0))
    sums = ctx.float32(windows_of(x, axes, 0)).sum(in_window)
    return ctx.float32(sums.values.squeeze(in_window))


@operator("MaxPool", selects=True)
def max_pool(
    ctx: Context,
    x: Array,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    outputs: int = 1,
) -> tuple[Array, ...]:
    axes = lay_out(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    x = ctx.load_if_float(x)
    if x.dtype == np.float32:
        lowest = -np.inf
        terms = map(ctx.float32, _taps(x, axes, lowest))
        largest = reduce(lambda a, b: a.maximum(b), terms).values
    else:
        lowest = np.iinfo(x.dtype).min
        largest = reduce(np.maximum, _taps(x, axes, lowest))
    if outputs == 1:
        return (largest,)

    plane = np.arange(math.prod(x.shape[2:])).reshape(
        x.shape[2:], order="F" if storage_order else "C"
    )
    numbers = plane + plane.size * np.arange(math.prod(x.shape[:2])).reshape(
        *x.shape[:2], *[1] * plane.ndim
    )
    where = np.full(largest.shape, -1, np.int64)
    for tap, number in zip(_taps(x, axes, lowest), _taps(numbers, axes, -1), strict=True):
        is_nan = tap != tap
        wins = (where < 0) & ((tap == largest) | is_nan)
        # Of several NaNs, PyTorch takes the last.
        where = np.where(wins | is_nan if ctx.node.aten else wins, number, where)
    return largest, where


@operator("AveragePool", order="other")
def average_pool(
    ctx: Context,
    x: Array,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    check_float(x)
    axes = lay_out(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = window_sums(ctx, ctx.load(x), axes)
    counts = []
    for a, extent in zip(axes, x.shape[2:], strict=True):
        places = (
            a.stride * np.arange(a.windows)[:, None] + a.dilation * np.arange(a.kernel) - a.before
        )
        low, high = (-a.before, extent + a.after) if count_include_pad else (0, extent)
        counts.append(((low <= places) & (places < high)).sum(1))
    return ctx.write(total.divided_by(ctx.float32(reduce(np.multiply.outer, counts))))


@operator("GlobalAveragePool", order="monotonic")
def global_average_pool(ctx: Context, x: Array) -> Array:
    check_float(x)
    return ctx.write(ctx.read(x).mean(range(2, x.ndim)))


@operator("GlobalMaxPool", selects=True)
def global_max_pool(ctx: Context, x: Array) -> Array:
    check_float(x)
    return ctx.write(ctx.read(x).reduce("max", range(2, x.ndim)))
