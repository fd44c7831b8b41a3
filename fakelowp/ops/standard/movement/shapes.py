"""Operators that rearrange data, or ask about its shape. They never round."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.kernels.protocol import check_size
from fakelowp.ops.core.checks import check_same_dtype, integers
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator


@operator("Identity", moves=True, rearranges=True)
def identity(ctx: Context, x: Array) -> Array:
    return x


@operator("Shape", moves=True)
def shape(ctx: Context, x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", moves=True)
def size(ctx: Context, x: Array) -> Array:
    return np.array(x.size, np.int64)


@operator("ConstantOfShape", moves=True, control_inputs=[0])
def constant_of_shape(ctx: Context, shape: Array, *, value: Array | None = None) -> Array:
    check_size(integers(shape))
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return np.broadcast_to(ctx.saturated(fill) if is_float(fill.dtype) else fill, integers(shape))


@operator("Reshape", moves=True, control_inputs=[1], rearranges=True)
def reshape(ctx: Context, x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(integers(shape))])


@operator("Flatten", moves=True)
def flatten(ctx: Context, x: Array, *, axis: int = 1) -> Array:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis is {axis}; it must be from {-x.ndim} to {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", moves=True, control_inputs=[1], rearranges=True)
def squeeze(
    ctx: Context, x: Array, axes_input: Array | None = None, *, axes: Sequence[int] = ()
) -> Array:
    return x.squeeze(tuple(axes or integers(axes_input)) or None)


@operator("Unsqueeze", moves=True, control_inputs=[1], rearranges=True)
def unsqueeze(
    ctx: Context, x: Array, axes_input: Array | None = None, *, axes: Sequence[int] = ()
) -> Array:
    return np.expand_dims(x, tuple(axes or integers(axes_input)))


@operator("Transpose", moves=True, rearranges=True)
def transpose(ctx: Context, x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(perm)


@operator("Expand", moves=True, control_inputs=[1])
def expand(ctx: Context, x: Array, shape: Array) -> Array:
    check_size(integers(shape))
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(integers(shape))))


@operator("Tile", moves=True, control_inputs=[1])
def tile(ctx: Context, x: Array, repeats: Array) -> Array:
    check_size([x.size, *integers(repeats)])
    return np.tile(x, integers(repeats))


@operator("Concat", moves=True)
def concat(ctx: Context, *inputs: Array, axis: int) -> Array:
    check_same_dtype(*inputs)
    return np.concatenate(inputs, axis)


@operator("Split", moves=True, control_inputs=[1])
def split_apart(
    ctx: Context,
    x: Array,
    split_input: Array | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Array, ...]:
    extent, sizes = x.shape[axis], split or integers(split_input)
    if sizes and (sum(sizes) != extent or min(sizes) < 0):
        raise ValueError(f"the parts {list(sizes)} must add up to the axis's extent, {extent}")
    parts = num_outputs or outputs
    return tuple(np.split(x, np.cumsum(sizes or [-(-extent // parts)] * parts)[:-1], axis))


@operator("DepthToSpace", moves=True)
def depth_to_space(
    ctx: Context, x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Array:
    n, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        cells = x.reshape(n, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        cells = x.reshape(n, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return cells.reshape(n, depth, height * blocksize, width * blocksize)
