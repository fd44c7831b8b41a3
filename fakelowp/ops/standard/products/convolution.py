"""Convolutions."""

import math
from collections.abc import Sequence

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.images.window_geometry import (
    AutoPad,
    lay_out,
    split_padding,
    windows_of,
)

_COLUMNS_AT_ONCE = 1 << 22  # Elements of unfolded input; a batch is cut to stay near this.


@operator("Conv", operands=[1, 0], order="monotonic")
def conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    check_float(x, w, bias)
    if x.ndim < 3 or x.ndim != w.ndim or len(w) % group:
        raise ValueError(
            f"X must be [N, C, ...] and W [M, C / {group}, ...], with M a multiple of {group}"
        )
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"X has {x.shape[1]} channels, but W takes {w.shape[1] * group}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"the kernel is {list(kernel_shape)}, which is not the shape of W")
    axes = lay_out(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    extents = [axis.windows for axis in axes]
    depth, places = math.prod(w.shape[1:]), math.prod(extents)
    filters = w.reshape(group, len(w) // group, depth)

    if bias is not None and bias.size != len(w):
        raise ValueError(f"the bias must have {len(w)} values, one per filter")
    offsets = None if bias is None else ctx.read(bias.reshape(group, -1, 1))

    step = max(1, _COLUMNS_AT_ONCE // max(1, group * depth * places))
    parts = []
    for first in range(0, max(1, len(x)), step):
        images = x[first : first + step]
        columns = windows_of(images, axes, 0).reshape(len(images), group, depth, places)
        parts.append(ctx.affine(filters, columns, offsets).reshape(len(images), len(w), *extents))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


@operator("ConvTranspose", operands=[1, 0], order="monotonic")
def conv_transpose(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    """A convolution, by the mirrored kernel, of the input spread out with zeros."""
    rank = x.ndim - 2
    if rank < 1 or x.ndim != w.ndim or x.shape[1] != len(w) or len(w) % group:
        raise ValueError(f"X must be [N, C, ...] and W [C, M / {group}, ...]")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads, output_padding = pads or [0] * 2 * rank, output_padding or [0] * rank
    spread = x
    for i, (extent, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        reach = (w.shape[2 + i] - 1) * dilations[i]
        full = (extent - 1) * stride + 1 + reach + output_padding[i]
        before, after = pads[i], pads[rank + i]
        if output_shape or auto_pad.startswith("SAME"):
            excess = full - (output_shape[i - rank] if output_shape else extent * stride)
            before, after = split_padding(excess, auto_pad) if excess > 0 else (0, excess)
        length = full - before - after + reach
        places = reach - before + stride * np.arange(extent)
        inside = (places >= 0) & (places < length)
        wider = np.zeros((*spread.shape[: 2 + i], length, *spread.shape[3 + i :]), x.dtype)
        wider[(slice(None),) * (2 + i) + (places[inside],)] = spread.compress(inside, 2 + i)
        spread = wider
    filters = w.reshape(group, len(w) // group, *w.shape[1:]).swapaxes(1, 2)
    filters = np.flip(filters.reshape(-1, *filters.shape[2:]), tuple(range(2, w.ndim)))
    return conv(
        ctx, spread, filters, bias, dilations=dilations, group=group, kernel_shape=kernel_shape
    )
