"""Views as nodes. They are worked out from strides, so no view operator has to be recorded."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from torch import Tensor

from fakelowp._types import Array
from fakelowp.torch.recording.writer import GraphWriter, spec_of_value
from fakelowp.torch.tensors import numpy_dtype


class Window(NamedTuple):
    """The elements of a storage that a tensor shows. `offset` and `strides` count elements."""

    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor) -> "Window":
        strides = tuple(0 if n == 1 else step for n, step in zip(x.shape, x.stride(), strict=True))
        return cls(numpy_dtype(x.dtype), int(x.storage_offset()), tuple(x.shape), strides)

    @property
    def span(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def bytes(self) -> range:
        size = self.dtype.itemsize
        return range(self.offset * size, (self.offset + self.span) * size)

    @property
    def axes(self) -> list[int]:
        """Those along which the address changes, slowest first."""
        moving = (axis for axis, step in enumerate(self.strides) if step)
        return sorted(moving, key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether it shows every element of its span, each once."""
        size = 1
        for axis in reversed(self.axes):
            if self.strides[axis] != size:
                return False
            size *= self.shape[axis]
        return size == math.prod(self.shape)

    def covers(self, other: "Window") -> bool:
        mine, theirs = self.bytes, other.bytes
        return self.is_dense and mine.start <= theirs.start and theirs.stop <= mine.stop

    def positions(self, start: int) -> Array:
        """The position of each element, counted from the storage's element `start`."""
        steps = [np.arange(n) * step for n, step in zip(self.shape, self.strides, strict=True)]
        return np.asarray(sum(np.ix_(*steps), self.offset - start), np.int64)

    def within(self, memory: Array) -> Array:
        """The tensor as a view of a storage's bytes."""
        strides = [step * self.dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.bytes.start, strides)


def reshaped(writer: GraphWriter, x: ir.Value, shape: Sequence[int]) -> ir.Value:
    is_same = spec_of_value(x).shape == tuple(shape)
    return x if is_same else writer.move("Reshape", x, shape, shape=shape)


def _transposed(writer: GraphWriter, x: ir.Value, order: Sequence[int]) -> ir.Value:
    shape: Any = spec_of_value(x).shape
    if list(order) == sorted(order):
        return x
    return writer.move("Transpose", x, shape=[shape[axis] for axis in order], perm=list(order))


def _memory_order(window: Window) -> list[int]:
    """Every axis, of which only those that move change places."""
    moving = iter(window.axes)
    return [next(moving) if step else axis for axis, step in enumerate(window.strides)]


def in_memory_order(writer: GraphWriter, window: Window, x: ir.Value) -> ir.Value:
    """The values of a dense window, in some shape."""
    return _transposed(writer, x, _memory_order(window))


def view_of(writer: GraphWriter, whole: Window, x: ir.Value, view: Window) -> ir.Value:
    """`x` has the values of the dense window `whole`, which covers `view`."""
    x, order = in_memory_order(writer, whole, x), _memory_order(view)
    sizes = [view.shape[axis] for axis in view.axes]
    grid = _grid(whole.span, view.offset - whole.offset, sizes, sorted(view.strides, reverse=True))
    if grid is None:
        flat = reshaped(writer, x, [whole.span])
        return writer.move("Gather", flat, view.positions(whole.offset), shape=view.shape)
    extents, starts, sizes = grid
    if sizes != extents:
        x = reshaped(writer, x, extents)
        x = writer.move("Slice", x, starts, np.add(starts, sizes), shape=sizes)
    x = reshaped(writer, x, [view.shape[axis] if view.strides[axis] else 1 for axis in order])
    x = _transposed(writer, x, np.argsort(order).tolist())
    if spec_of_value(x).shape == view.shape:
        return x
    return writer.move("Expand", x, view.shape, shape=view.shape)


def _grid(
    length: int, offset: int, sizes: list[int], strides: list[int]
) -> tuple[list[int], list[int], list[int]] | None:
    """A shape for a vector of `length` in which the view is a box, with that box's corner and size.

    There is none unless each stride is a multiple of the next.
    """
    strides = strides[: len(sizes)]
    if strides[-1:] != [1]:
        strides, sizes = [*strides, 1], [*sizes, 1]
    extents, starts = [], []
    for outer, step, size in zip([length, *strides], strides, sizes, strict=False):
        start, offset = divmod(offset, step)
        if outer % step or start + size > outer // step:
            return None
        extents.append(outer // step)
        starts.append(start)
    return extents, starts, sizes
