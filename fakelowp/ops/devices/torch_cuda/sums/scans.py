"""cumsum. Its kernels round every addition to the tensor's own dtype.

Along the last axis, a block of threads scans a piece of the row at a time by Sklansky's method:
pairs first, then fours, and so on, where the upper half of each group adds the last sum of the
lower half. Along another axis, one thread adds in order. A single row goes to CUB, whose order
changes from run to run.
"""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp._types import Array
from fakelowp.ops.core.context import Context
from fakelowp.ops.devices.torch_cuda.coverage import cuda_kernel, note_unknown_kernel
from fakelowp.ops.devices.torch_cuda.sums.memory import padded

_LOG2_BLOCK = 9
_LOG2_NARROWEST = 4


def _is_exact(ctx: Context, x: Array, axis: int) -> bool:
    """Whether every sum is a whole number that the dtype holds, as where a mask is counted."""
    values = ctx.load(x)
    largest = np.abs(values).sum(axis, dtype=np.float64).max()
    fits = largest <= 2 << ctx.numerics.storage.format.mantissa_bits
    return bool(fits and (values == np.rint(values)).all())


def _piece_length(rows: int, length: int) -> int:
    """Two values for each thread. A block has about the proportions of the tensor."""
    excess = (length - 1).bit_length() - (rows - 1).bit_length()
    # PyTorch computes this unsigned, so a negative number becomes a large one.
    log2_threads = (_LOG2_BLOCK + excess) // 2 if excess >= -_LOG2_BLOCK else _LOG2_BLOCK
    return 2 << min(max(log2_threads, _LOG2_NARROWEST), _LOG2_BLOCK)


def _scan_rows(ctx: Context, rows: Array) -> Array:
    size, pieces = _piece_length(*rows.shape), list[Array]()
    for first in range(0, rows.shape[1], size):
        piece = padded(rows[:, first : first + size], size)
        so_far = pieces[-1][:, -1:] if pieces else np.zeros((), np.float32)
        piece = np.concatenate([ctx.binary("add", piece[:, :1], so_far), piece[:, 1:]], 1)
        for level in range(size.bit_length() - 1):
            low, high = np.split(piece.reshape(-1, 2 << level), 2, 1)
            piece = np.concatenate([low, ctx.binary("add", high, low[:, -1:])], 1)
        pieces.append(piece.reshape(len(rows), size))
    return np.concatenate(pieces, 1)[:, : rows.shape[1]]


def _scan_in_order(ctx: Context, x: Array, axis: int) -> Array:
    sums = [np.zeros((), np.float32)]
    for terms in np.split(x, x.shape[axis], axis):
        sums.append(ctx.binary("add", sums[-1], terms))
    return np.concatenate(sums[1:], axis)


@cuda_kernel("CumSum")
def cumulative_sum(ctx: Context, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Any:
    along = normalize_axis_index(axis.item(), x.ndim)
    if not x.size or x.shape[along] <= 2:
        return NotImplemented
    if exclusive or reverse or x.size == x.shape[along]:
        if not _is_exact(ctx, x, along):
            note_unknown_kernel(ctx, " of a single row, or exclusive or in reverse,")
        return NotImplemented
    if along < x.ndim - 1:
        return _scan_in_order(ctx, x, along)
    return _scan_rows(ctx, x.reshape(-1, x.shape[-1])).reshape(x.shape)
