"""Memory for the native kernels' results.

A model asks for the same few sizes again and again. Handed back to the C library, large blocks
would be unmapped, and faulting them in anew costs more than most element-wise kernels.
"""

import math
from collections import deque
from contextlib import suppress
from typing import ClassVar

import numpy as np

from fakelowp._types import Floats

_CACHE_LINE = 64
_SMALLEST_KEPT, _LARGEST_KEPT = 1 << 13, 1 << 22  # In elements.
_BLOCKS_KEPT = 8


class _Lease:
    """The base of an array. When the last view of it goes, its block can serve again."""

    __slots__ = ("__array_interface__", "block")
    spare: ClassVar[deque[Floats]] = deque(maxlen=_BLOCKS_KEPT)

    def __init__(self, block: Floats, shape: tuple[int, ...]) -> None:
        self.block = block
        address = block.__array_interface__["data"][0]
        # NumPy aligns to 16 bytes, where every wide store would straddle two cache lines.
        start = address + -address % _CACHE_LINE
        self.__array_interface__ = {
            "version": 3,
            "typestr": "<f4",
            "shape": shape,
            "data": (start, False),
        }

    def __del__(self) -> None:
        if self.block.size <= _LARGEST_KEPT:
            self.spare.append(self.block)


def empty(shape: tuple[int, ...]) -> Floats:
    size = math.prod(shape)
    if size < _SMALLEST_KEPT:
        return np.empty(shape, np.float32)
    return np.asarray(_Lease(_block(size + _CACHE_LINE // 4), shape))


def _block(size: int) -> Floats:
    """The latest that fits, as it may still be in cache. Each step on the deque is atomic."""
    passed, found = [], None
    with suppress(IndexError):
        while (found := _Lease.spare.pop()).size != size:
            passed.append(found)
    _Lease.spare.extend(reversed(passed))
    return found if found is not None and found.size == size else np.empty(size, np.float32)
