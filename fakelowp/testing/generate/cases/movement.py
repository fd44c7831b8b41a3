"""Cases for the operators that move or select data."""

import math

import numpy as np
from onnx import numpy_helper

from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.drawer import CaseDrawer, recipe
from fakelowp.testing.generate.samples import Shape


def resized(shape: Shape, axis: int, extent: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], extent, *shape[axis + 1 :])


@recipe("Identity", "Size")
def any_tensor(draw: CaseDrawer) -> Case:
    return draw.node(*draw.numbers(draw.shape()))


@recipe("Shape")
def shape_of(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    return draw.node(x, start=draw.integer(-5, 5), end=draw.maybe(draw.integer(-5, 5)))


@recipe("ConstantOfShape")
def constant_of_shape(draw: CaseDrawer) -> Case:
    shape, (value,) = draw.shape(1), draw.numbers((1,))
    return draw.node(shape, value=draw.maybe(numpy_helper.from_array(value)))


@recipe("Reshape")
def reshape(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(2))
    shape = draw.choice([-1], [0, -1], x.shape[::-1], [1, math.prod(x.shape[:-1]), -1])
    return draw.node(x, shape)


@recipe("Flatten")
def flatten(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    return draw.node(x, axis=draw.integer(-x.ndim, x.ndim))


@recipe("Squeeze", "Unsqueeze")
def unit_axes(draw: CaseDrawer) -> Case:
    shape = draw.shape(1)
    axes = draw.axes(len(shape))
    for axis in axes:
        shape = resized(shape, axis, 1)
    x = draw.floats(shape)
    if draw.op_type == "Unsqueeze":
        x = x.squeeze(tuple(axes))
    return draw.node_with_list(x, "axes", axes, 13)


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
    return draw.node(x, draw.integers((x.ndim,), 1, 3))


@recipe("Concat")
def concat(draw: CaseDrawer) -> Case:
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    shapes = [resized(shape, axis, draw.integer(1, 4)) for _ in range(draw.integer(1, 3))]
    return draw.node(*draw.numbers(*shapes), axis=axis)


@recipe("Split")
def split(draw: CaseDrawer) -> Case:
    shape, sizes = draw.shape(1), [draw.integer(1, 4) for _ in range(draw.integer(1, 3))]
    axis = draw.axis(len(shape))
    x = draw.floats(resized(shape, axis, sum(sizes)))
    return draw.node_with_list(x, "split", sizes, 13, axis=axis, outputs=len(sizes))


@recipe("DepthToSpace")
def depth_to_space(draw: CaseDrawer) -> Case:
    shape, block = draw.shape(4), draw.integer(1, 3)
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
    starts, ends = (draw.integers((len(axes),), -8, 8) for _ in range(2))
    return draw.node(x, starts, ends, axes, [draw.choice(1, 2, -1, -3) for _ in axes])


@recipe("Gather", "GatherElements")
def gather(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    axis = draw.axis(x.ndim)
    if draw.op_type == "Gather":
        shape = draw.shape(0, 2)
    else:
        shape = resized(x.shape, axis, draw.integer(1, 5))
    return draw.node(x, draw.integers(shape, -x.shape[axis], x.shape[axis] - 1), axis=axis)


@recipe("GatherND")
def gather_nd(draw: CaseDrawer) -> Case:
    x, batch_dims = draw.floats(draw.shape(2)), draw.flag()
    shape = (*x.shape[:batch_dims], draw.integer(1, 4))
    extents = x.shape[batch_dims : draw.integer(batch_dims + 1, x.ndim)]
    indices = np.stack([draw.integers(shape, -n, n - 1) for n in extents], axis=-1)
    return draw.node(x, indices, batch_dims=batch_dims)


@recipe("Trilu")
def trilu(draw: CaseDrawer) -> Case:
    x, diagonal = draw.floats(draw.shape(2)), draw.integers((), -3, 3)
    return draw.node(x, draw.maybe(diagonal), upper=draw.flag())


@recipe("Pad")
def pad(draw: CaseDrawer) -> Case:
    x, mode = draw.floats(draw.shape(1)), draw.choice("constant", "edge", "reflect", "wrap")
    pads = [draw.integer(0, min(3, n - 1)) for n in x.shape * 2]
    value = draw.maybe(draw.floats(())) if mode == "constant" else None
    return draw.node(x, pads, value, mode=mode)
