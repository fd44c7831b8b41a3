"""Cases for the operators that move or select data."""

import math

import numpy as np
from onnx import numpy_helper

from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.dice import Dice, recipe
from fakelowp.testing.generate.samples import Shape


def resized(shape: Shape, axis: int, extent: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], extent, *shape[axis + 1 :])


@recipe("Identity Size")
def whole(d: Dice) -> Case:
    return d.node(*d.numbers(d.shape()))


@recipe("Shape")
def shape_of(d: Dice) -> Case:
    return d.node(d.floats(d.shape()), start=d.integer(-5, 5), end=d.maybe(d.integer(-5, 5)))


@recipe("ConstantOfShape")
def constant_of_shape(d: Dice) -> Case:
    return d.node(d.shape(1), value=d.maybe(numpy_helper.from_array(d.numbers((1,))[0])))


@recipe("Reshape")
def reshape(d: Dice) -> Case:
    x = d.floats(d.shape(2))
    return d.node(x, d.choice([-1], [0, -1], x.shape[::-1], [1, math.prod(x.shape[:-1]), -1]))


@recipe("Flatten")
def flatten(d: Dice) -> Case:
    x = d.floats(d.shape(1))
    return d.node(x, axis=d.integer(-x.ndim, x.ndim))


@recipe("Squeeze Unsqueeze")
def unit_axes(d: Dice) -> Case:
    shape = d.shape(1)
    axes = d.axes(len(shape))
    for axis in axes:
        shape = resized(shape, axis, 1)
    x = d.floats(shape)
    return d.node_with_list(
        x if d.op_type == "Squeeze" else x.squeeze(tuple(axes)), "axes", axes, 13
    )


@recipe("Transpose")
def transpose(d: Dice) -> Case:
    x = d.floats(d.shape(1))
    return d.node(x, perm=d.maybe(d.rng().permutation(x.ndim).tolist()))


@recipe("Expand")
def expand(d: Dice) -> Case:
    shape = d.shape(1)
    return d.node(d.floats(d.stretchable(shape)), shape)


@recipe("Tile")
def tile(d: Dice) -> Case:
    x = d.floats(d.shape(1))
    return d.node(x, d.integers((x.ndim,), 1, 3))


@recipe("Concat")
def concat(d: Dice) -> Case:
    shape = d.shape(1)
    axis = d.axis(len(shape))
    shapes = [resized(shape, axis, d.integer(1, 4)) for _ in range(d.integer(1, 3))]
    return d.node(*d.numbers(*shapes), axis=axis)


@recipe("Split")
def split(d: Dice) -> Case:
    shape, sizes = d.shape(1), [d.integer(1, 4) for _ in range(d.integer(1, 3))]
    axis = d.axis(len(shape))
    x = d.floats(resized(shape, axis, sum(sizes)))
    return d.node_with_list(x, "split", sizes, 13, axis=axis, outputs=len(sizes))


@recipe("DepthToSpace")
def depth_to_space(d: Dice) -> Case:
    shape, block = d.shape(4), d.integer(1, 3)
    x = d.floats(resized(shape, 1, shape[1] * block**2))
    return d.node(x, blocksize=block, mode=d.choice("DCR", "CRD"))


@recipe("Where")
def where(d: Dice) -> Case:
    shape = d.shape()
    return d.node(d.booleans(d.stretchable(shape)), *d.numbers(shape, d.stretchable(shape)))


@recipe("Slice")
def take_slice(d: Dice) -> Case:
    x = d.floats(d.shape(1))
    axes = d.axes(x.ndim)
    starts, ends = (d.integers((len(axes),), -8, 8) for _ in range(2))
    return d.node(x, starts, ends, axes, [d.choice(1, 2, -1, -3) for _ in axes])


@recipe("Gather GatherElements")
def gather(d: Dice) -> Case:
    x = d.floats(d.shape(1))
    axis = d.axis(x.ndim)
    shape = d.shape(0, 2) if d.op_type == "Gather" else resized(x.shape, axis, d.integer(1, 5))
    return d.node(x, d.integers(shape, -x.shape[axis], x.shape[axis] - 1), axis=axis)


@recipe("GatherND")
def gather_nd(d: Dice) -> Case:
    x, batch_dims = d.floats(d.shape(2)), d.flag()
    shape = (*x.shape[:batch_dims], d.integer(1, 4))
    extents = x.shape[batch_dims : d.integer(batch_dims + 1, x.ndim)]
    indices = np.stack([d.integers(shape, -n, n - 1) for n in extents], axis=-1)
    return d.node(x, indices, batch_dims=batch_dims)


@recipe("Trilu")
def trilu(d: Dice) -> Case:
    return d.node(d.floats(d.shape(2)), d.maybe(d.integers((), -3, 3)), upper=d.flag())


@recipe("Pad")
def pad(d: Dice) -> Case:
    x, mode = d.floats(d.shape(1)), d.choice("constant", "edge", "reflect", "wrap")
    pads = [d.integer(0, min(3, n - 1)) for n in x.shape * 2]
    return d.node(x, pads, d.maybe(d.floats(())) if mode == "constant" else None, mode=mode)
