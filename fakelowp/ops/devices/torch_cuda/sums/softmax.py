"""softmax and log_softmax. Their kernels differ only in the order of the one sum.

`SOFTMAX_ORDERS` gives that order for a last axis of up to 9,216 values. Longer rows, and other
axes, have orders that depend on more than the length.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cuda import (
    SOFTMAX_ORDERS,
    SOFTMAX_THREADS,
    WARP,
    block_tree,
)
from fakelowp.arithmetic.orders import Halves, Lanes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.devices.torch_cuda.coverage import cuda_kernel
from fakelowp.ops.devices.torch_cuda.sums.memory import (
    by_misalignment,
    element_bytes,
    offset_once_contiguous,
    vector_length,
)

# A block's shared memory, less a float32 for each of its warps.
_CACHED_BYTES = 48 * 1024 - 4 * SOFTMAX_THREADS // WARP
# Threads share an axis that is not the last only if it is this long, and the rest no longer.
_SHARED_AXIS = 64


def _sum_of_inner_axis(powers: Term, inner: int) -> Term:
    """`inner` is the number of values after the axis."""
    length, threads = powers.shape[-1], 1
    if inner <= _SHARED_AXIS <= length:
        threads = 1 << min(SOFTMAX_THREADS // inner, length).bit_length() - 1
    return powers.sum([-1], Lanes(threads, combine=Halves()))


def _sum_of_uncached_rows(ctx: Context, rows: Array, misalignment: int) -> Array:
    """The threads take one value each up to an aligned address, then vectors for as many whole
    rounds as there are, and then single values again."""
    vector, threads = vector_length(ctx), SOFTMAX_THREADS
    first = threads - misalignment if misalignment else 0
    end = rows.shape[1] - (rows.shape[1] - first) % (vector * threads)
    head = np.pad(rows[:, :first], ((0, 0), (misalignment, 0)))
    body = rows[:, first:end].reshape(len(rows), -1, threads, vector).swapaxes(2, 3)
    dealt = np.concatenate([head, body.reshape(len(rows), -1), rows[:, end:]], 1)
    return ctx.float32(dealt).sum([1], Lanes(threads, combine=block_tree())).values


def _sum_of_long_rows(powers: Term, offset: int) -> Term:
    ctx, length = powers.ctx, powers.shape[-1]
    vector = vector_length(ctx)
    is_aligned = length % vector == 0 and offset % vector == 0
    is_cached = length < _CACHED_BYTES // element_bytes(ctx)
    if is_aligned and (is_cached or length % (vector * SOFTMAX_THREADS) == 0):
        return powers.sum([-1], Lanes(SOFTMAX_THREADS, run=vector, combine=block_tree()))
    rows = powers.values.reshape(-1, length)
    misalignments = (offset + length * np.arange(len(rows))) % vector
    sums = by_misalignment(rows, misalignments, partial(_sum_of_uncached_rows, ctx))
    return ctx.float32(sums.reshape(*powers.shape[:-1], 1))


def _softmax(takes_log: bool, ctx: Context, x: Array, *, axis: int) -> Any:
    if not x.size or not x.ndim:
        return NotImplemented
    axis = normalize_axis_index(axis, x.ndim)
    scores = ctx.read(np.moveaxis(x, axis, -1))
    gaps = scores - scores.reduce("max", [-1])
    powers = gaps.apply("exp")
    if (inner := math.prod(x.shape[axis + 1 :])) > 1:
        total = _sum_of_inner_axis(powers, inner)
    elif orders := [order for most, order in SOFTMAX_ORDERS.items() if x.shape[axis] <= most]:
        total = powers.sum([-1], orders[0])
    else:
        total = _sum_of_long_rows(powers, offset_once_contiguous(ctx, x.shape))
    y = gaps - total.apply("log") if takes_log else powers / total
    return np.moveaxis(ctx.write(y), -1, axis)


@cuda_kernel("Softmax")
def softmax(ctx: Context, x: Array, *, axis: int) -> Any:
    return _softmax(False, ctx, x, axis=axis)


@cuda_kernel("LogSoftmax")
def log_softmax(ctx: Context, x: Array, *, axis: int) -> Any:
    return _softmax(True, ctx, x, axis=axis)
