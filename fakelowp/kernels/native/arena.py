"""One block of memory for all that a plan keeps between its steps."""

import threading
from bisect import insort
from collections.abc import Collection, Sequence

import numpy as np

from fakelowp._types import Array
from fakelowp.kernels.native.tape import Call
from fakelowp.kernels.native.traced import Buffer

CACHE_LINE = 64
_LARGEST_KEPT = 1 << 28

_spare = threading.local()


def lay_out(calls: Sequence[Call], buffers: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer, and the bytes that they need. One takes the lowest gap that fits,
    which is mostly memory that is still in cache."""
    last_use = {x.buffer: call for call in calls for x in (*call.inputs, *call.outputs)}
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []
    total = 0

    def bytes_of(buffer: Buffer) -> int:
        return -(-max(buffer.size, 1) * buffer.dtype.itemsize // CACHE_LINE) * CACHE_LINE

    for call in calls:
        touched = [
            b
            for b in dict.fromkeys(x.buffer for x in (*call.inputs, *call.outputs))
            if b in buffers
        ]
        for buffer in touched:
            if buffer in offsets:
                continue
            start, size = 0, bytes_of(buffer)
            for begin, end in taken:
                if start + size <= begin:
                    break
                start = end
            offsets[buffer], total = start, max(total, start + size)
            insort(taken, (start, start + size))
        for buffer in touched:
            if last_use[buffer] is call:
                taken.remove((offsets[buffer], offsets[buffer] + bytes_of(buffer)))
    return offsets, total


def borrow(size: int) -> Array:
    """This thread's arena, if it is large enough. A fresh one would cost a fault for each page."""
    arena: Array | None = vars(_spare).pop("arena", None)
    if arena is None or arena.size < size:
        block = np.empty(size + CACHE_LINE, np.uint8)
        arena = block[-block.__array_interface__["data"][0] % CACHE_LINE :]
    return arena


def give_back(arena: Array) -> None:
    if arena.size <= _LARGEST_KEPT:
        _spare.arena = arena
