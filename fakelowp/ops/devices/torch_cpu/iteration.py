"""The loops in which PyTorch walks a tensor, which decide where its vector code runs.

It sorts the axes by their strides, with any reduced ones first, and joins neighbours that form one
run in memory. The innermost loop goes two registers at a time, and scalar code takes the rest.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.core.context import Context


class Loop(NamedTuple):
    """`axes` are those that it joins, the slowest first."""

    axes: tuple[int, ...]
    size: int
    stride: int


def strides_of(ctx: Context, shape: Sequence[int]) -> Sequence[int]:
    """Those of the kernel's first tensor. A node that has none reads a contiguous one."""
    if known := ctx.node.first_strides(shape):
        return known
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _fastest_first(
    axes: Collection[int], shape: Sequence[int], strides: Sequence[int]
) -> list[int]:
    """An axis that is broadcast has no place of its own, and stays where it is."""
    backward = sorted((axis for axis in axes if shape[axis] > 1), reverse=True)
    placed = iter(sorted((a for a in backward if strides[a]), key=lambda a: (strides[a], shape[a])))
    return [next(placed) if strides[axis] else axis for axis in backward]


def _joined(axes: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> list[Loop]:
    loops: list[Loop] = []
    for axis in axes:
        if loops and strides[axis] == loops[-1].size * loops[-1].stride:
            inner = loops.pop()
            loops.append(Loop((axis, *inner.axes), inner.size * shape[axis], inner.stride))
        else:
            loops.append(Loop((axis,), shape[axis], strides[axis]))
    return loops


def strides_of_copy(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """An element-wise result has no gaps, and its axes lie in the order of its input's."""
    dense, step = [0] * len(shape), 1
    for axis in _fastest_first(range(len(shape)), shape, strides):
        dense[axis], step = step, step * shape[axis]
    return dense


def reduction_loops(
    shape: Sequence[int], strides: Sequence[int], axes: Collection[int]
) -> tuple[list[Loop], list[Loop]]:
    """Those over the reduced axes and those over the others, each from the innermost on."""
    kept = [axis for axis in reversed(range(len(shape))) if axis not in axes and shape[axis] > 1]
    reduced = _fastest_first(axes, shape, strides)
    return _joined(reduced, shape, strides), _joined(kept, shape, strides)


def in_vector_code(shape: Sequence[int], strides: Sequence[int], width: int) -> Array | bool:
    """Marks what an element-wise kernel does in its vector loop; or one answer for all."""
    loops = _joined(_fastest_first(range(len(shape)), shape, strides), shape, strides)
    if not loops or loops[0].stride > 1 or loops[0].size < 2 * width or not all(shape):
        return False
    axes, size, _ = loops[0]
    if not size % (2 * width):
        return True
    mask = np.ones(size, bool)
    mask[-(size % (2 * width)) :] = False
    others = [axis for axis in range(len(shape)) if axis not in axes]
    extents = [*(shape[axis] for axis in axes), *[1] * len(others)]
    return mask.reshape(extents).transpose(np.argsort([*axes, *others]))
