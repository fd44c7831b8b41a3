"""Convolution, as a product whose right operand gathers the windows from the image."""

import math
from collections.abc import Sequence

import numpy as np

from fakelowp._types import Array
from fakelowp.kernels.protocol import Gathered
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.images.window_geometry import (
    AutoPad,
    lay_out,
    offsets_of,
    padded,
)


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
    check_filters(x, w, group, kernel_shape)
    axes = lay_out(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    extents = [axis.windows for axis in axes]
    filters = w.reshape(group, len(w) // group, math.prod(w.shape[1:]))
    offsets = checked_bias(ctx, bias, len(w), group)

    images = padded(ctx.operand(x, 1), axes, 0)
    channels, plane = w.shape[1], images.shape[2:]
    windows: Array | Gathered
    if all(axis.kernel == axis.stride == 1 for axis in axes):
        windows = images.reshape(len(x), group, channels, math.prod(plane))
    else:
        taps = [np.arange(axis.kernel) * axis.dilation for axis in axes]
        windows = Gathered(
            ctx.widen(images).reshape(len(x), group, channels * math.prod(plane)),
            rows=offsets_of([np.arange(channels), *taps], (channels, *plane)),
            columns=offsets_of([np.arange(axis.windows) * axis.stride for axis in axes], plane),
        )
    return ctx.affine(filters, windows, offsets).reshape(len(x), len(w), *extents)


def check_filters(x: Array, w: Array, group: int, kernel_shape: Sequence[int]) -> None:
    if x.ndim < 3 or x.ndim != w.ndim or len(w) % group:
        raise ValueError(
            f"X must be [N, C, ...] and W [M, C / {group}, ...], with M a multiple of {group}"
        )
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"X has {x.shape[1]} channels, but W takes {w.shape[1] * group}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"the kernel is {list(kernel_shape)}, which is not the shape of W")


def checked_bias(ctx: Context, bias: Array | None, filters: int, group: int) -> Term | None:
    if bias is not None and bias.size != filters:
        raise ValueError(f"the bias must have {filters} values, one per filter")
    return None if bias is None else ctx.read(bias.reshape(group, -1, 1))
