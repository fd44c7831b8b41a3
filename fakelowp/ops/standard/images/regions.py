"""Pooling over regions of interest. Their coordinates are float32, and are not rounded."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.kernels.protocol import check_size
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.images.interpolation import Tap, weighted_sum
from fakelowp.ops.standard.images.sampling import PixelTable, linear_taps

_Mode = Literal["avg", "max"]
_ELEMENTS_AT_ONCE = 1 << 20
_MOST_SAMPLES = 1 << 22  # Of one region. More come only from coordinates far outside any image.


def _check(x: Array, rois: Array, columns: int, extents: Sequence[int]) -> None:
    check_float(x, rois)
    if x.ndim != 4 or 0 in x.shape[2:] or rois.ndim != 2 or rois.shape[1] != columns:
        raise ValueError(f"X must be [N, C, H, W], and rois [regions, {columns}]")
    if len(extents) != 2 or min(extents) < 1:
        raise ValueError(f"the output's height and width must be positive, not {list(extents)}")
    check_size([len(rois), x.shape[1], *extents])


def _image_numbers(numbers: Array, x: Array, count: int) -> Array:
    if numbers.shape != (count,) or not ((numbers >= 0) & (numbers < len(x))).all():
        raise IndexError(f"each region needs the index of an image, from 0 to {len(x) - 1}")
    return numbers.astype(np.intp)


def _groups(sizes: Array, cost: int) -> Iterator[tuple[list[int], Array]]:
    """The regions that have equal `sizes`, a few at a time. NaN is in no group."""
    for size in np.unique(sizes[np.isfinite(sizes).all(1)], axis=0):
        members, counts = np.flatnonzero((sizes == size).all(1)), list(map(int, size))
        step = max(_ELEMENTS_AT_ONCE // max(math.prod(counts) * cost, 1), 1)
        yield from ((counts, members[i : i + step]) for i in range(0, len(members), step))


def _bin_taps(start: Array, bin_size: Array, bins: int, samples: int, extent: int) -> list[Tap]:
    """The taps of the bins' samples along one axis, shaped [regions, bins, samples]."""
    start, bin_size = start[:, None, None], bin_size[:, None, None]
    numbers, steps = np.arange(bins, dtype=np.float32), np.arange(samples, dtype=np.float32)
    at = start + numbers[:, None] * bin_size + (steps + 0.5) * bin_size / samples
    is_near = (at >= -1) & (at <= extent)
    taps = linear_taps(at.clip(0, extent - 1), extent)
    return [Tap(np.where(is_near, tap.pixel, -1), tap.weight) for tap in taps]


@operator("RoiAlign", since=16, control_inputs=[1, 2], order="other")
def roi_align(
    ctx: Context,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: _Mode = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    bins = output_height, output_width
    _check(x, rois, 4, bins)
    images = _image_numbers(batch_indices, x, len(rois))
    is_aligned = coordinate_transformation_mode == "half_pixel"
    corners = np.asarray(rois, np.float32) * np.float32(spatial_scale) - 0.5 * is_aligned
    starts, ends = corners[:, [1, 0]], corners[:, [3, 2]]
    sizes = ends - starts if is_aligned else np.maximum(ends - starts, 1)
    bin_sizes = sizes / np.array(bins, np.float32)
    samples = np.full(sizes.shape, sampling_ratio) if sampling_ratio > 0 else np.ceil(bin_sizes)
    samples = np.where(np.isfinite(corners).all(1, keepdims=True), samples.clip(0), np.nan)

    table = PixelTable(ctx, np.moveaxis(x, 1, -1))
    y = np.full((len(rois), *bins, x.shape[1]), np.nan, np.float32)
    for counts, members in _groups(samples, math.prod(y.shape[1:])):
        if math.prod([*counts, *bins]) > _MOST_SAMPLES:
            raise ValueError(f"region {members[0]} needs {counts} samples per bin; it is too large")
        if 0 in counts:
            y[members] = 0
            continue
        rows, columns = map(
            _bin_taps, starts[members].T, bin_sizes[members].T, bins, counts, x.shape[2:]
        )
        # [regions, bin's row, bin's column, sample's row, sample's column]
        rows = [Tap(*(each[:, :, None, :, None] for each in tap)) for tap in rows]
        columns = [Tap(*(each[:, None, :, None, :] for each in tap)) for tap in columns]
        neighbours = table.neighbours(images[members].reshape(-1, 1, 1, 1, 1), [rows, columns])
        y[members] = _pooled(ctx, neighbours, mode).values[:, :, :, 0, 0]
    return np.moveaxis(ctx.store(y), -1, 1)


def _pooled(ctx: Context, neighbours: Iterator[tuple[Array, Array]], mode: _Mode) -> Term:
    if mode == "avg":
        return weighted_sum(ctx, neighbours).mean([3, 4])
    products = (ctx.float32(pixels) * ctx.float32(weight) for pixels, weight in neighbours)
    return reduce(lambda a, b: a.maximum(b), products).reduce("max", [3, 4])


operator("RoiAlign", since=10, control_inputs=[1, 2], order="other")(
    partial(roi_align, coordinate_transformation_mode="output_half_pixel")
)


def _bin_edges(first: Array, last: Array, bins: int, extent: int) -> tuple[Array, Array]:
    """Where the bins begin and end along one axis, shaped [regions, bins]."""
    size = (np.maximum(last - first + 1, 1).astype(np.float32) / bins)[:, None]
    edges = np.arange(bins + 1, dtype=np.float32) * size
    low, high = np.floor(edges[:, :-1]) + first[:, None], np.ceil(edges[:, 1:]) + first[:, None]
    return low.clip(0, extent), high.clip(0, extent)


@operator("MaxRoiPool", control_inputs=[1], selects=True)
def max_roi_pool(
    ctx: Context, x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    _check(x, rois, 5, pooled_shape)
    rois = np.asarray(rois, np.float32)
    images = _image_numbers(rois[:, 0], x, len(rois))
    scaled = (rois[:, 1:] * np.float32(spatial_scale)).astype(np.float64)
    corners = np.where(np.isfinite(scaled), np.trunc(scaled + np.copysign(0.5, scaled)), np.nan)
    (top, bottom), (left, right) = map(
        _bin_edges, corners.T[[1, 0]], corners.T[[3, 2]], pooled_shape, x.shape[2:]
    )
    largest_bins = np.stack([(bottom - top).max(1), (right - left).max(1)], 1).clip(1)

    pixels = np.ascontiguousarray(np.moveaxis(ctx.load(x), 1, -1))
    y = np.full((len(rois), *pooled_shape, x.shape[1]), np.nan, np.float32)
    for counts, members in _groups(largest_bins, math.prod(y.shape[1:])):
        rows = _repeating_the_last(top[members], bottom[members], counts[0])[:, :, None, :, None]
        columns = _repeating_the_last(left[members], right[members], counts[1])[:, None, :, None]
        gathered = pixels[images[members].reshape(-1, 1, 1, 1, 1), rows, columns]
        y[members] = ctx.float32(gathered).reduce("max", [3, 4]).values[:, :, :, 0, 0]
    y[(bottom <= top)[:, :, None] | (right <= left)[:, None]] = 0
    return np.moveaxis(y, -1, 1)


def _repeating_the_last(low: Array, high: Array, count: int) -> Array:
    """`count` indices for each bin, whatever its size."""
    indices: Array = np.minimum(low[..., None] + np.arange(count), high[..., None] - 1)
    return indices.astype(np.intp)
