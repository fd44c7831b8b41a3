"""Cases for the operators that move or select data."""

import math

import numpy as np
from onnx import numpy_helper

from fakelowp._types import Shape
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe


def resized(shape: Shape, axis: int, extent: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], extent, *shape[axis + 1 :])


@recipe("Identity", "Size")
def any_tensor(draw: CaseDrawer) -> Case:
    return draw.node(*draw.numbers(draw.shape()))


@recipe("Shape")
def shape_of(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    return draw.node(
        x, start=draw.choice(0, draw.integer(-5, 5)), end=draw.maybe(draw.integer(-5, 5))
    )


@recipe("ConstantOfShape")
def constant_of_shape(draw: CaseDrawer) -> Case:
    shape, (value,) = draw.shape(1), draw.numbers((1,))
    return draw.node(shape, value=draw.maybe(numpy_helper.from_array(value)))


@recipe("Reshape")
def reshape(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(2))
    shape = draw.choice([-1], [0, -1], x.shape[::-1], [1, math.prod(x.shape[:-1]), -1])
    # With allowzero, a 0 would ask for an empty tensor.
    return draw.node(x, shape, allowzero=0 if 0 in shape else draw.flag())


@recipe("Flatten")
def flatten(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    return draw.node(x, axis=draw.choice(1, draw.integer(-x.ndim, x.ndim)))


@recipe("Squeeze", "Unsqueeze")
def unit_axes(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    axes = draw.axes(x.ndim + 2)[:2]
    axes = axes if len(axes) == 2 else [draw.integer(-x.ndim - 1, x.ndim)]
    if draw.op_type == "Unsqueeze":
        return draw.node_with_list(x, "axes", axes, 13)
    return draw.node_with_list(np.expand_dims(x, axes), "axes", draw.choice(axes, axes, None), 13)


@recipe("Transpose")
def transpose(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    return draw.node(x, perm=draw.maybe(draw.rng().permutation(x.ndim).tolist()))


@recipe("Expand")
def expand(draw: CaseDrawer) -> Case:
    shape = draw.shape(1)
    return draw.node(draw.floats(draw.broadcastable(shape)), shape)


@recipe("Tile")
def tile(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    return draw.node(x, draw.integers((x.ndim,), 1, 2 if draw.is_long else 3))


@recipe("Concat")
def concat(draw: CaseDrawer) -> Case:
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    others = [resized(shape, axis, draw.integer(1, 4)) for _ in range(draw.choice(1, 0, 2))]
    return draw.node(*draw.numbers(shape, *others), axis=axis)


@recipe("Split")
def split(draw: CaseDrawer) -> Case:
    shape = draw.shape(1)
    axis, in_equal_parts = draw.axis(len(shape)), draw.choice(False, False, True)
    sizes = [shape[axis], *(draw.integer(1, 4) for _ in range(draw.integer(0, 2)))]
    if in_equal_parts:  # The last may be shorter.
        extent = len(sizes) * shape[axis] - (len(sizes) > 1 and shape[axis] > 1 and draw.flag())
        x = draw.floats(resized(shape, axis, extent))
        return draw.node(x, axis=axis, num_outputs=len(sizes), outputs=len(sizes))
    x = draw.floats(resized(shape, axis, sum(sizes)))
    return draw.node_with_list(x, "split", sizes, 13, axis=axis, outputs=len(sizes))


@recipe("DepthToSpace")
def depth_to_space(draw: CaseDrawer) -> Case:
    shape, block = draw.shape(4), draw.choice(2, 1, 2 if draw.is_long else 3)
    x = draw.floats(resized(shape, 1, shape[1] * block**2))
    return draw.node(x, blocksize=block, mode=draw.choice("DCR", "CRD"))


@recipe("Where")
def where(draw: CaseDrawer) -> Case:
    shape = draw.shape()
    condition = draw.booleans(draw.broadcastable(shape))
    return draw.node(condition, *draw.numbers(shape, draw.broadcastable(shape)))


@recipe("Slice")
def take_slice(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    axes = draw.axes(x.ndim)
    steps = draw.maybe([draw.choice(1, 2, -1, -3) for _ in axes])
    starts, ends = (draw.integers((len(axes),), -8, 8) for _ in range(2))
    if draw.choice(True, True, False):  # Random ends mostly give an empty slice.
        forward = np.array(steps or [1] * len(axes)) > 0
        starts, ends = np.where(forward, starts % 2, -1), np.where(forward, 2**62, -(2**62))
    return draw.node(x, starts, ends, axes if steps else draw.choice(axes, None), steps)


@recipe("Gather", "GatherElements")
def gather(draw: CaseDrawer) -> Case:
    x, axis = draw.along(draw.floats(draw.shape(1)))
    count = draw.integer(1, 2 * x.shape[axis])
    if draw.op_type == "Gather":
        shape: Shape = draw.choice((count,), (), (2, count))
    else:
        shape = resized(x.shape, axis, count)
    indices = draw.integers(shape, -x.shape[axis], x.shape[axis] - 1)
    return draw.node(x, indices, axis=axis, may_feed=[1])


@recipe("GatherND")
def gather_nd(draw: CaseDrawer) -> Case:
    x, batch_dims = draw.floats(draw.shape(2)), draw.flag()
    shape = (*x.shape[:batch_dims], draw.integer(1, 4))
    extents = x.shape[batch_dims : draw.integer(batch_dims + 1, x.ndim)]
    indices = np.stack([draw.integers(shape, -n, n - 1) for n in extents], axis=-1)
    return draw.node(x, indices, batch_dims=batch_dims, may_feed=[1])


@recipe("Trilu")
def trilu(draw: CaseDrawer) -> Case:
    x, diagonal = draw.floats(draw.shape(2)), draw.integers((), -3, 3)
    return draw.node(x, draw.maybe(diagonal), **draw.attributes())


@recipe("Pad")
def pad(draw: CaseDrawer) -> Case:
    x, mode = draw.floats(draw.shape(1)), draw.choice("constant", "edge", "reflect", "wrap")
    axes = draw.maybe(draw.axes(x.ndim))
    pads = [draw.integer(0, min(3, x.shape[axis] - 1)) for axis in [*(axes or range(x.ndim))] * 2]
    value = draw.maybe(draw.floats(())) if mode == "constant" else None
    return draw.node(x, pads, value, axes, mode=mode)


@recipe("Range")
def number_range(draw: CaseDrawer) -> Case:
    dtype, step = draw.choice(np.float32, np.int64), draw.choice(1.25, 3, -2)
    start = draw.integer(-3000, 3000)
    limit = start + step * draw.length(30)
    return draw.node(*(np.array(x, dtype) for x in (start, limit, step)))


@recipe("ScatterElements", "ScatterND")
def scatter(draw: CaseDrawer) -> Case:
    count, columns = draw.length(9), draw.size(20)
    reduction = draw.choice("none", "add", "mul", "max", "min")
    if draw.cancels or draw.theme.kinds == ("spikes",):
        reduction = draw.choice(reduction, "add", "add")
    # Without a reduction, ONNX leaves the result of a repeated index open.
    if reduction == "none":
        rows = count + 1
        chosen = draw.rng().permutation(rows)[:count]
    else:
        rows = draw.integer(1, 3)
        chosen = draw.integers((count,), -rows, rows - 1)
    x, updates = draw.numbers((columns, rows), (columns, count))
    if draw.op_type == "ScatterND":
        inputs = x.T.copy(), chosen[:, None], updates.T.copy()
        return draw.node(*inputs, reduction=reduction, may_feed=[1])
    axis = draw.axis(2)
    indices = chosen[None].repeat(columns, 0)
    moved = (np.moveaxis(each, -1, axis).copy() for each in (x, indices, updates))
    return draw.node(*moved, axis=axis, reduction=reduction, may_feed=[1])
