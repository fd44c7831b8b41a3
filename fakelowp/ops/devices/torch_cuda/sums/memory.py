"""Where a kernel's input lies in the GPU's memory, as far as its sums depend on that.

A thread loads 16 bytes at once if they are aligned. So a row that starts between two such
addresses is shared among the threads in another way. A tensor's storage always starts at one.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cuda import VECTOR_BYTES
from fakelowp.kernels.protocol import contiguous_strides
from fakelowp.ops.core.context import Context

_HALVES = "float16", "bfloat16"


def element_bytes(ctx: Context) -> int:
    """A kernel reads a 16-bit tensor as it is, also where it gives float32."""
    is_half = ctx.numerics.load.format.bits == 16 or ctx.node.call.argument(0) in _HALVES
    return 2 if is_half else 4


def vector_length(ctx: Context) -> int:
    return VECTOR_BYTES // element_bytes(ctx)


def strides_of(ctx: Context, shape: Sequence[int]) -> tuple[int, ...]:
    """Those of the first input. If the node does not tell, it is contiguous."""
    return ctx.node.first_strides(shape) or contiguous_strides(shape)


def offset_once_contiguous(ctx: Context, shape: Sequence[int]) -> int:
    """The offset that a kernel sees if it copies its input unless that is contiguous."""
    axes = zip(shape, strides_of(ctx, shape), contiguous_strides(shape), strict=True)
    is_contiguous = all(extent == 1 or given == usual for extent, given, usual in axes)
    return ctx.node.call.offset if is_contiguous else 0


def by_misalignment(
    rows: Array, misalignments: Array, sum_rows: Callable[[Array, int], Array]
) -> Array:
    """A column of sums. `sum_rows` gets the rows that start equally far past an aligned address."""
    kinds = np.unique(misalignments).tolist()
    if len(kinds) == 1:
        return sum_rows(rows, kinds[0])
    sums = np.empty((len(rows), 1), np.float32)
    for kind in kinds:
        sums[misalignments == kind] = sum_rows(rows[misalignments == kind], kind)
    return sums


def padded(rows: Array, multiple: int) -> Array:
    """The rows with zeros at the end. Those change no sum, as each starts from +0."""
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % multiple)))
