"""ConvTranspose: `Conv` by the mirrored kernel, of the input spread out with zeros.

Those zeros are never made. Along each axis, the outputs fall into a few classes by the taps that
meet a real input: one class for each phase of the stride, and some more near the ends. Each
combination of classes is one product over its own taps. A matrix unit adds k in blocks, so there a
tap keeps its place in its block, and the empty places of that block multiply zero by zero.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.kernels.protocol import Gathered, check_size
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.images.window_geometry import AutoPad, offsets_of, split_padding
from fakelowp.ops.standard.products.convolution import checked_bias


class _Class(NamedTuple):
    """`outputs[i]` takes input `starts[i] + reaches[j]` by the mirrored kernel's `taps[j]`."""

    outputs: Array
    starts: Array
    taps: Array
    reaches: Array


def _classes(
    extent: int, kernel: int, stride: int, dilation: int, before: int, length: int
) -> list[_Class]:
    """In the spread input, the window of output o starts at `o + shift`."""
    span, last = (kernel - 1) * dilation, (extent - 1) * stride
    shift, every_tap = before - span, np.arange(kernel)

    def taps_of(output: int) -> tuple[int, ...]:
        places = output + shift + every_tap * dilation
        return tuple(every_tap[(places % stride == 0) & (places >= 0) & (places <= last)])

    inner_start = min(max(-shift, 0), length)
    inner_end = max(min(last - span - shift + 1, length), inner_start)
    members: dict[tuple[int, ...], list[Array]] = defaultdict(list)
    for first in range(inner_start, min(inner_start + stride, inner_end)):
        members[taps_of(first)].append(np.arange(first, inner_end, stride))
    for output in (*range(inner_start), *range(inner_end, length)):
        members[taps_of(output)].append(np.array([output]))

    classes = []
    for chosen, parts in members.items():
        outputs, taps = np.concatenate(parts), np.array(chosen, np.int64)
        starts = (outputs + shift + taps[0] * dilation) // stride if chosen else 0 * outputs
        classes.append(_Class(outputs, starts, taps, (taps - taps[:1]) * dilation // stride))
    return classes


def _places_in_k(ctx: Context, real: Array, depth: int) -> Array:
    """The places of k to go through: every block of the unit that has a `real` one."""
    if ctx.numerics.cuts_k or ctx.numerics.legacy:
        return np.arange(depth)
    block = ctx.numerics.unit.block
    places = (np.unique(real // block)[:, None] * block + np.arange(block)).ravel()
    return np.asarray(places[places < depth])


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
    check_float(x, w, bias)
    rank, extents, kernel = x.ndim - 2, x.shape[2:], w.shape[2:]
    if rank < 1 or x.ndim != w.ndim or x.shape[1] != len(w) or len(w) % group:
        raise ValueError(f"X must be [N, C, ...] and W [C, M / {group}, ...]")
    if kernel_shape and tuple(kernel_shape) != kernel:
        raise ValueError(f"the kernel is {list(kernel_shape)}, which is not the shape of W")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads, output_padding = pads or [0] * 2 * rank, output_padding or [0] * rank
    if min(*kernel, *strides, *dilations) < 1:
        raise ValueError("kernel, strides and dilations must be positive")
    cuts, lengths = [], []
    for i, (extent, stride) in enumerate(zip(extents, strides, strict=True)):
        full = (extent - 1) * stride + 1 + (kernel[i] - 1) * dilations[i] + output_padding[i]
        before, after = pads[i], pads[rank + i]
        if output_shape or auto_pad.startswith("SAME"):
            excess = full - (output_shape[i - rank] if output_shape else extent * stride)
            before, after = split_padding(excess, auto_pad) if excess > 0 else (0, excess)
        cuts.append(before)
        lengths.append(full - before - after)
    if min(lengths) < 1:
        raise ValueError("the padding leaves no output")
    channels, filters, plane = len(w) // group, w.shape[1], math.prod(extents)
    check_size([len(x), group * filters, *lengths])
    y = np.empty((len(x), group * filters, *lengths), np.float32)
    offsets = checked_bias(ctx, bias, group * filters, group)

    # An empty place of k reads one more channel, of zeros.
    images = (
        ctx.operand(x, 1).astype(np.float32, copy=False).reshape(len(x), group, channels * plane)
    )
    images = np.pad(images, [(0, 0), (0, 0), (0, max(plane, 1))])
    flipped = np.flip(w, tuple(range(2, w.ndim))).reshape(
        group, channels, filters, math.prod(kernel)
    )
    depth = channels * math.prod(kernel)
    mirrored = flipped.swapaxes(1, 2).reshape(group, filters, depth)
    every_channel = np.arange(channels)
    for classes in itertools.product(
        *map(_classes, extents, kernel, strides, dilations, cuts, lengths)
    ):
        real = offsets_of([every_channel, *(c.taps for c in classes)], (channels, *kernel))
        places = _places_in_k(ctx, real, depth)
        is_real = np.isin(places, real)
        rows = np.full(len(places), channels * plane)
        rows[is_real] = offsets_of([every_channel, *(c.reaches for c in classes)], x.shape[1:])
        weights = mirrored[:, :, places]
        if not ctx.numerics.legacy:  # There, an infinite weight made NaN of the zeros.
            weights[:, :, ~is_real] = 0
        windows = Gathered(images, rows, offsets_of([c.starts for c in classes], extents))
        outputs: tuple[Any, ...] = ..., *np.ix_(*(c.outputs for c in classes))
        part = ctx.affine(weights, windows, offsets)
        y[outputs] = part.reshape(*y.shape[:2], *(len(c.outputs) for c in classes))
    return y
