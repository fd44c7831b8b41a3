"""How PyTorch shares a reduction among threads: its choice follows the input's shape and strides.

A block of threads is a grid. One side of it runs along the axis that is nearest in memory, which
may be a summed one or not. The other side takes more outputs, or, if each thread would still have
many terms, shares the sums too. A sum that is longer still is shared among several blocks.
PyTorch decides this in `setReduceConfig`, in ATen/native/cuda/Reduce.cuh.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fakelowp.arithmetic.devices.torch_cuda import WARP

_MOST_THREADS = 512
_THREADS_PER_MULTIPROCESSOR = 2048
_SHORTEST_VECTORIZED = 128
_MOST_OUTPUTS_PER_THREAD = 4
_FEWEST_TERMS, _MOST_TERMS = 16, 256  # What a thread is meant to get.


class Axis(NamedTuple):
    extent: int
    stride: int


class Launch(NamedTuple):
    """One sum is made by `blocks` blocks of `width` by `height` threads, each of which loads
    `vector` neighbouring terms at a time."""

    width: int
    height: int
    blocks: int
    vector: int


def joined(axes: Sequence[Axis]) -> list[Axis]:
    """An axis that continues the one before it in memory becomes part of that."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].extent * result[-1].stride == axis.stride:
            result[-1] = Axis(result[-1].extent * axis.extent, result[-1].stride)
        else:
            result.append(axis)
    return result


def _ceiling(a: int, b: int) -> int:
    return -(-a // b)


def _block_shape(near: int, far: int, threads: int) -> tuple[int, int]:
    """Powers of two. The near side gets a warp, then the far side its share, then the near side
    what is left."""
    near, far = (1 << extent.bit_length() - 1 for extent in (near, far))
    height = min(far, threads // min(near, WARP))
    return min(near, threads // height), height


def launch_for(
    summed: Sequence[Axis], kept: Sequence[Axis], offset: int, vector: int, multiprocessors: int
) -> Launch:
    """The axes are joined, and innermost first. None has the extent 1."""
    length, outputs = (math.prod(axis.extent for axis in axes) for axes in (summed, kept))
    if not summed:
        return Launch(1, 1, 1, 1)
    if not kept or summed[0].stride < kept[0].stride:
        is_vectorized = summed == [Axis(length, 1)] and length >= _SHORTEST_VECTORIZED
        vector = vector if is_vectorized else 1
        width, height = _block_shape(length // vector, outputs, _MOST_THREADS)
        sharing, outputs_per_block = width, 1
    else:
        others = (axis.stride for axis in (*summed, *kept[1:]))
        aligned = math.gcd(_MOST_OUTPUTS_PER_THREAD, offset, kept[0].extent, *others)
        each = aligned if kept[0].stride == 1 else 1
        width, height = _block_shape(outputs // each, length, _MOST_THREADS // each)
        sharing, outputs_per_block, vector = 1, width * each, 1

    if _ceiling(length, sharing) < min(_FEWEST_TERMS * height, _MOST_TERMS):
        return Launch(sharing, 1, 1, vector)

    terms, blocks = _ceiling(length, sharing * height), 1
    busy = _ceiling(outputs, outputs_per_block)
    available = multiprocessors * (_THREADS_PER_MULTIPROCESSOR // (width * height))
    if terms >= _MOST_TERMS and busy <= available:
        useful = min(_ceiling(available, busy), _ceiling(terms, _FEWEST_TERMS))
        blocks = max(useful, _ceiling(terms, _MOST_TERMS))
    return Launch(sharing, height, blocks, vector)
