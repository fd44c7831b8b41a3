"""Resizing, as ONNX defines it and as PyTorch antialiases it. The last axis goes first."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fakelowp._types import Array
from fakelowp.kernels.protocol import check_size
from fakelowp.ops.core.checks import integers
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import DOMAIN, operator
from fakelowp.ops.standard.images.interpolation import (
    Tap,
    filter_axis,
    keys_cubic,
    normalized,
    triangle,
)

_Transform = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_crop_and_resize", "tf_half_pixel_for_nn",
]  # fmt: skip
_Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_NEAREST: dict[_Nearest, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _coordinates(
    mode: _Transform, old: int, new: int, scale: float, start: float, end: float
) -> Array:
    i, width = np.arange(new, dtype=np.float64), old * scale
    along = i / max(new - 1, 1)
    half_pixel = (i + 0.5) / scale - 0.5
    return np.asarray(
        {
            "half_pixel": half_pixel,
            "half_pixel_symmetric": old / 2 * (1 - new / width) + half_pixel,
            "pytorch_half_pixel": half_pixel if new > 1 else i,
            "align_corners": i * (old - 1) / max(new - 1, 1),
            "asymmetric": i / scale,
            "tf_crop_and_resize": (start + (along if new > 1 else i + 0.5) * (end - start))
            * (old - 1),
            "tf_half_pixel_for_nn": (i + 0.5) / scale,
        }[mode]
    )


def _finished(ctx: Context, y: Array, dtype: np.dtype) -> Array:
    if dtype == np.float32:
        return ctx.store(y)
    limits = np.iinfo(dtype)
    return y if y.dtype == dtype else np.asarray(np.rint(y).clip(limits.min, limits.max), dtype)


@operator("Resize", control_inputs=[1, 2, 3])
def resize(
    ctx: Context,
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: _Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Nearest = "round_prefer_floor",
) -> Array:
    axes = normalize_axis_tuple(axes or tuple(range(x.ndim)), x.ndim)
    old = [x.shape[axis] for axis in axes]
    if new := integers(sizes):
        factors = [n / o for n, o in zip(new, old, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(factors)] * len(
                old
            )
            new = [math.floor(o * factors[0] + 0.5) for o in old]
    elif scales is not None and scales.size and scales.min() > 0:
        factors = scales.tolist()
        new = [math.floor(o * f) for o, f in zip(old, factors, strict=True)]
    else:
        raise ValueError("give sizes, or positive scales")
    check_size(new)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(old)

    y, outside = ctx.load_if_float(x), np.zeros((), bool)
    kernel, reach = (triangle, 1) if mode == "linear" else (partial(keys_cubic, a=cubic_coeff_a), 2)
    for axis, extent, wanted, factor, region in sorted(
        zip(axes, old, new, factors, regions, strict=True), reverse=True
    ):
        at = _coordinates(coordinate_transformation_mode, extent, wanted, factor, *region)
        if np.array_equal(at, np.arange(extent)):
            continue
        if crops:
            outside = outside | ((at < 0) | (at > extent - 1)).reshape(
                -1, *[1] * (x.ndim - 1 - axis)
            )
        if mode == "nearest":
            y = y.take(_NEAREST[nearest_mode](at).astype(np.intp), axis, mode="clip")
            continue
        squeeze = min(factor, 1) if antialias else 1
        side = math.ceil(reach / squeeze)
        indices = [np.floor(at).astype(np.intp) + offset for offset in range(1 - side, side + 1)]
        taps = [
            Tap(i, kernel((i - at) * squeeze) * ((not exclude_outside) | (i >= 0) & (i < extent)))
            for i in indices
        ]
        y = filter_axis(ctx, y, axis, normalized(taps) if antialias or exclude_outside else taps)
    return _finished(
        ctx, np.where(outside, y.dtype.type(extrapolation_value), y) if crops else y, x.dtype
    )


@operator("AntialiasedResize", domain=DOMAIN)
def antialiased_resize(
    ctx: Context,
    x: Array,
    *,
    sizes: Sequence[int],
    steps: Sequence[float],
    mode: Literal["linear", "cubic"] = "linear",
) -> Array:
    """PyTorch's, on the last axes. `steps` are input pixels per output pixel. Its weights are
    float32, and unlike ONNX's it centres them in the same way with aligned corners."""
    y = ctx.load_if_float(x)
    kernel, reach = (triangle, 1) if mode == "linear" else (partial(keys_cubic, a=-0.5), 2)
    for back, (size, step) in enumerate(
        zip(sizes[::-1], np.array(steps[::-1], np.float32), strict=True), 1
    ):
        if size == (extent := x.shape[-back]):
            continue
        centre, stretch = step * (np.arange(size, dtype=np.float32) + 0.5), np.maximum(step, 1)
        first, end = (
            np.clip(centre + side * stretch + 0.5, 0, extent).astype(np.intp)
            for side in (-reach, reach)
        )
        indices = [first + offset for offset in range((end - first).max(initial=1))]
        taps = [
            Tap(i, kernel((i.astype(np.float32) - centre + 0.5) * (1 / stretch)) * (i < end))
            for i in indices
        ]
        y = filter_axis(ctx, y, x.ndim - back, normalized(taps))
        if x.dtype != np.float32:  # PyTorch's integer kernels round between the passes.
            y = _finished(ctx, y, x.dtype)
    return _finished(ctx, y, x.dtype)
