"""Where the windows of a convolution or a pool lie."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fakelowp._types import Array

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


class Axis(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    windows: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def split_padding(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def lay_out(
    extents: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: AutoPad,
    ceil_mode: int = 0,
) -> list[Axis]:
    rank = len(extents)
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    if not rank or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ValueError(f"the window's attributes do not fit an input with {rank} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("kernel, strides and dilations must be positive, and pads not negative")
    axes = []
    for i, (extent, stride) in enumerate(zip(extents, strides, strict=True)):
        span, before, after = (kernel[i] - 1) * dilations[i] + 1, pads[i], pads[rank + i]
        if auto_pad.startswith("SAME"):
            before, after = split_padding(
                max(0, (extent - 1) // stride * stride + span - extent), auto_pad
            )
        room = extent + before + after - span
        windows = room // stride + 1
        # The extra window of ceil_mode may hang over the end, but must start before the padding.
        if ceil_mode and room % stride:
            windows += 1
        if ceil_mode and (windows - 1) * stride >= extent + before:
            windows -= 1
        if windows < 1:
            raise ValueError(f"a window of {span} does not fit an axis of {extent}; add padding")
        axes.append(Axis(kernel[i], stride, dilations[i], before, after, windows))
    return axes


def padded(x: Array, axes: Sequence[Axis], fill: float) -> Array:
    """[N, C, *spatial], with room for every window."""
    widths = [
        (a.before, max((a.windows - 1) * a.stride + a.span - a.before - n, 0))
        for a, n in zip(axes, x.shape[2:], strict=True)
    ]
    return (
        np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill) if any(map(any, widths)) else x
    )


def offsets_of(indices: Sequence[Array], shape: Sequence[int]) -> Array:
    """Where each combination of these indices lies in a contiguous array, in row-major order."""
    offsets = np.zeros((), np.int64)
    for index, extent in zip(indices, shape, strict=True):
        offsets = offsets[..., None] * extent + index
    return offsets.ravel()


def windows_of(x: Array, axes: Sequence[Axis], fill: float) -> Array:
    """[N, C, *spatial] as a view [N, C, *kernel, *windows] of its padded copy."""
    rank, x = len(axes), padded(x, axes, fill)
    view: Array = sliding_window_view(x, [a.span for a in axes], range(2, 2 + rank))  # type: ignore[call-overload]
    starts = (slice(0, a.windows * a.stride, a.stride) for a in axes)
    taps = (slice(None, None, a.dilation) for a in axes)
    return np.moveaxis(view[:, :, *starts, *taps], range(-rank, 0), range(2, 2 + rank))
