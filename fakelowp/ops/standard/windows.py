"""Convolutions and pools."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from fakelowp.kernels.protocol import Array
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import operator
from fakelowp.ops.standard.checks import check_float
from fakelowp.ops.standard.elementwise import as_stored
from fakelowp.ops.standard.geometry import AutoPad, Axis, lay_out, split_padding, windows_of

_COLUMNS_AT_ONCE = 1 << 22  # Elements of unfolded input; a batch is cut to stay near this.


@operator("Conv", operands=[1, 0])
def conv(
    on: Machine,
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
    offsets = None if bias is None else on.read(bias.reshape(group, -1, 1))

    step = max(1, _COLUMNS_AT_ONCE // max(1, group * depth * places))
    parts = []
    for first in range(0, max(1, len(x)), step):
        images = x[first : first + step]
        columns = windows_of(images, axes, 0).reshape(len(images), group, depth, places)
        parts.append(on.affine(filters, columns, offsets).reshape(len(images), len(w), *extents))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


@operator("ConvTranspose", operands=[1, 0])
def conv_transpose(
    on: Machine,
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
        on, spread, filters, bias, dilations=dilations, group=group, kernel_shape=kernel_shape
    )


def _taps(x: Array, axes: Sequence[Axis], fill: float) -> Iterator[Array]:
    """For each place in the window, in row-major order, what every window has there."""
    windows = windows_of(x, axes, fill)
    return (windows[:, :, *tap] for tap in np.ndindex(*(axis.kernel for axis in axes)))


@operator("MaxPool")
def max_pool(
    on: Machine,
    x: Array,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    outputs: int = 1,
) -> tuple[Array, ...]:
    axes = lay_out(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    x = as_stored(on, x)
    if x.dtype == np.float32:
        lowest = -np.inf
        terms = map(on.exact, _taps(x, axes, lowest))
        largest = reduce(lambda a, b: a.maximum(b), terms).values
    else:
        lowest = np.iinfo(x.dtype).min
        largest = reduce(np.maximum, _taps(x, axes, lowest))
    if outputs == 1:
        return (largest,)

    plane = np.arange(math.prod(x.shape[2:])).reshape(
        x.shape[2:], order="F" if storage_order else "C"
    )
    numbers = plane + plane.size * np.arange(math.prod(x.shape[:2])).reshape(
        *x.shape[:2], *[1] * plane.ndim
    )
    where = np.full(largest.shape, -1, np.int64)
    for tap, number in zip(_taps(x, axes, lowest), _taps(numbers, axes, -1), strict=True):
        where = np.where((where < 0) & ((tap == largest) | (tap != tap)), number, where)
    return largest, where


@operator("AveragePool")
def average_pool(
    on: Machine,
    x: Array,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    check_float(x)
    axes = lay_out(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = sum(map(on.exact, _taps(on.rounded(x), axes, 0)), start=on.exact(0))
    counts = []
    for a, extent in zip(axes, x.shape[2:], strict=True):
        places = (
            a.stride * np.arange(a.windows)[:, None] + a.dilation * np.arange(a.kernel) - a.before
        )
        low, high = (-a.before, extent + a.after) if count_include_pad else (0, extent)
        counts.append(((low <= places) & (places < high)).sum(1))
    return on.write(total / on.exact(reduce(np.multiply.outer, counts)))


@operator("GlobalAveragePool")
def global_average_pool(on: Machine, x: Array) -> Array:
    check_float(x)
    return on.write(on.read(x).mean(range(2, x.ndim)))


@operator("GlobalMaxPool")
def global_max_pool(on: Machine, x: Array) -> Array:
    check_float(x)
    return on.write(on.read(x).reduce("max", range(2, x.ndim)))
