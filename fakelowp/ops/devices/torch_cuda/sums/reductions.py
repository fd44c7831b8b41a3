"""sum, mean and the Euclidean norm, which are one kernel.

The terms are dealt out to the threads of a `Launch`. A thread keeps several sums: one for each
place in the vectors that it loads, or else four that take turns. It adds those from left to right,
and then the block adds its threads' sums by halves. If several blocks share a sum, the last one to
finish adds their results.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cuda import TORCH_GPUS, block_tree
from fakelowp.arithmetic.orders import Blocks, Halves, Lanes, Order
from fakelowp.ops.core.checks import integers
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.devices.torch_cuda.coverage import aten_name, cuda_kernel, note_unknown_kernel
from fakelowp.ops.devices.torch_cuda.sums.launch import Axis, Launch, joined, launch_for
from fakelowp.ops.devices.torch_cuda.sums.memory import (
    by_misalignment,
    element_bytes,
    padded,
    strides_of,
    vector_length,
)

_SUMS_PER_THREAD = 4
_NORM_VECTOR = 4  # The norms load four values at a time, in any dtype.
_MOST_BYTES = 1 << 31  # A larger input is reduced in pieces.


class _Summation(NamedTuple):
    """With `squares`, each term is a value's square, fused with its addition."""

    ctx: Context
    launch: Launch
    squares: bool

    @property
    def _block_order(self) -> Order:
        width, height, _, vector = self.launch
        threads, tree = width * height, block_tree(width)
        if vector > 1:
            return Lanes(threads * vector, combine=Blocks(vector, combine=tree))
        return Lanes(threads * _SUMS_PER_THREAD, combine=Lanes(threads, combine=tree))

    def of_dealt(self, rows: Array) -> Term:
        """The sums of rows whose terms go to the threads in turn."""
        width, height, blocks, vector = self.launch
        if blocks > 1:
            per_block = width * height * vector
            rounds = padded(rows, blocks * per_block).reshape(len(rows), -1, blocks, per_block)
            rows = rounds.swapaxes(1, 2).reshape(len(rows) * blocks, -1)
        v, order = self.ctx.read(rows), self._block_order
        sums = v.dot(v, [-1], order) if self.squares else v.sum([-1], order)
        if blocks == 1:
            return sums
        of_blocks = self.ctx.float32(sums.values.reshape(-1, blocks))
        return of_blocks.sum([1], Lanes(width * height, combine=Halves()))

    def of_ragged(self, rows: Array, misalignment: int) -> Array:
        """The terms before the first aligned vector and after the last go to the first threads,
        one each, and into their first sums. So each end becomes a round, filled with zeros."""
        width, height, blocks, vector = self.launch
        threads = width * height * blocks

        def as_round(terms: Array, first_thread: int) -> Array:
            idle = threads - first_thread - terms.shape[1]
            spread = np.pad(terms[..., None], ((0, 0), (first_thread, idle), (0, vector - 1)))
            return spread.reshape(len(rows), -1)

        first = -misalignment % vector
        end = rows.shape[1] - (rows.shape[1] - first) % vector
        head, tail = as_round(rows[:, :first], misalignment), as_round(rows[:, end:], 0)
        body = padded(rows[:, first:end], threads * vector)
        return self.of_dealt(np.concatenate([head, body, tail], 1)).values


def _misalignments(kept: Sequence[Axis], offset: int, vector: int) -> Array:
    """For each row, or for all if they agree, how far it starts past an aligned address."""
    starts: Array = np.array([offset])
    if any(axis.stride % vector for axis in kept):
        for extent, stride in kept:
            starts = np.add.outer(np.arange(extent) * stride, starts).ravel()
    return starts % vector


def _sums(ctx: Context, x: Array, axes: Sequence[int], squares: bool) -> Term:
    """One for each output, in row-major order."""
    strides, offset = strides_of(ctx, x.shape), ctx.node.call.offset
    inner_first = [axis for axis in reversed(range(x.ndim)) if x.shape[axis] > 1]
    summed_axes = sorted((a for a in inner_first if a in axes), key=strides.__getitem__)
    kept_axes = [a for a in inner_first if a not in axes]
    summed, kept = (
        joined([Axis(x.shape[a], strides[a]) for a in group]) for group in (summed_axes, kept_axes)
    )
    if len({strides[a] for a in summed_axes} - {0}) < len(summed_axes) and len(summed) > 1:
        note_unknown_kernel(ctx, " over several axes that overlap in memory")
    if x.size * element_bytes(ctx) >= _MOST_BYTES:
        note_unknown_kernel(ctx, " on 2 GiB or more")

    is_norm = squares or aten_name(ctx) == "linalg_vector_norm"
    vector = _NORM_VECTOR if is_norm else vector_length(ctx)
    gpu = TORCH_GPUS[ctx.numerics.operators]
    summation = _Summation(
        ctx, launch_for(summed, kept, offset, vector, gpu.multiprocessors), squares
    )

    others = [axis for axis in range(x.ndim) if axis not in summed_axes]
    length = math.prod(axis.extent for axis in summed)
    rows = x.transpose(*others, *reversed(summed_axes))
    if len(summed_axes) != 1:
        rows = rows.reshape(-1, length)
    vector = summation.launch.vector
    misalignments = _misalignments(kept, offset, vector)
    if length % vector or misalignments.any():
        flat = rows.reshape(-1, length)
        return ctx.float32(by_misalignment(flat, misalignments, summation.of_ragged))
    return summation.of_dealt(rows.reshape(-1, length) if summation.launch.blocks > 1 else rows)


def _reduce(
    op_type: str,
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
    if not x.size or not folded:
        return NotImplemented
    y = _sums(ctx, x, folded, squares=op_type == "ReduceL2")
    if op_type == "ReduceMean":
        y = y * (np.float32(math.prod(y.shape)) / np.float32(x.size)).item()
    elif op_type == "ReduceL2":
        y = y.apply("sqrt")
    kept = [1 if axis in folded else extent for axis, extent in enumerate(x.shape)]
    result = ctx.write(y).reshape(kept)
    return result if keepdims else result.squeeze(folded)


for _op_type in "ReduceSum", "ReduceMean", "ReduceL2":
    cuda_kernel(_op_type)(partial(_reduce, _op_type))
