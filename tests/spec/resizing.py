"""Resizing: one axis after another, from the last."""

import math
from functools import partial, reduce
from operator import add

import numpy as np

from spec.cases import DOMAIN, Case, normal, oracle, planted
from spec.scalars import HALF, ONE, ZERO, along, f32, replaced

PYTORCH_ANTIALIAS_COEFFICIENT = -0.5


def linear_weight(distance):
    """Like `cubic_weight`, it computes in the type of its argument."""
    return max(1 - abs(distance), type(distance)(0))


def cubic_weight(distance, a):
    d = abs(distance)
    if d <= 1:
        return ((a + 2) * d - (a + 3)) * d * d + 1
    if d < 2:
        return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return type(d)(0)


def filter_and_radius(mode, cubic_coefficient):
    return (
        (linear_weight, 1) if mode == "linear" else (partial(cubic_weight, a=cubic_coefficient), 2)
    )


def normalized(weights):
    total = reduce(add, weights)
    return [weight / total for weight in weights]


def blend(pixels, weights):
    return reduce(add, (pixel * f32(weight) for pixel, weight in zip(pixels, weights, strict=True)))


def source_coordinate(i, transformation, old, new, scale, start, end):
    """ONNX's formulas, in float64."""
    match transformation:
        case "half_pixel":
            return (i + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (old * scale)) + (i + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (i + 0.5) / scale - 0.5 if new > 1 else 0.0
        case "align_corners":
            return i * (old - 1) / max(new - 1, 1)
        case "asymmetric":
            return i / scale
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        case "tf_crop_and_resize":
            return start * (old - 1) + i * (end - start) * (old - 1) / (new - 1)


NEAREST = {
    "round_prefer_floor": lambda at: math.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: math.floor(at + 0.5),
    "floor": math.floor,
    "ceil": math.ceil,
}


def resize_line(
    line,
    coordinates,
    scale,
    *,
    mode="nearest",
    nearest_mode="round_prefer_floor",
    cubic_coeff_a=-0.75,
    antialias=0,
    exclude_outside=0,
):
    weight_at, radius = filter_and_radius(mode, float(cubic_coeff_a))
    narrowing = min(scale, 1) if antialias else 1
    reach = math.ceil(radius / narrowing)

    def pixel(i):
        return line[min(max(i, 0), len(line) - 1)]

    def interpolate(at):
        if mode == "nearest":
            return pixel(NEAREST[nearest_mode](at))
        taps = range(math.floor(at) - reach + 1, math.floor(at) + reach + 1)
        weights = [
            0.0 if exclude_outside and not 0 <= i < len(line) else weight_at((i - at) * narrowing)
            for i in taps
        ]
        return blend(
            map(pixel, taps), normalized(weights) if antialias or exclude_outside else weights
        )

    return list(map(interpolate, coordinates))


IMAGE = normal(1, 2, 5, 7)
SCALES, SIZES = f32([1, 1, 1.7, 0.6]), [1, 2, 3, 9]
TRANSFORMATIONS = ["half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@oracle(
    "Resize",
    *(Case(IMAGE, None, SCALES, mode=mode) for mode in ("nearest", "linear", "cubic")),
    *(Case(IMAGE, None, f32([1, 1, 1, 0.5]), nearest_mode=mode) for mode in NEAREST),
    *(
        Case(IMAGE, None, SCALES, mode="linear", coordinate_transformation_mode=transformation)
        for transformation in TRANSFORMATIONS
    ),
    Case(IMAGE, f32([]), SCALES, coordinate_transformation_mode="tf_half_pixel_for_nn", opset=11),
    Case(IMAGE, None, None, SIZES, mode="cubic", cubic_coeff_a=-0.6, exclude_outside=1),
    *(Case(IMAGE, None, None, SIZES, mode=mode, antialias=1) for mode in ("linear", "cubic")),
    *(
        Case(IMAGE, None, None, [9, 3], axes=[3, 2], mode="linear", keep_aspect_ratio_policy=policy)
        for policy in ("stretch", "not_larger", "not_smaller")
    ),
    Case(
        IMAGE,
        f32([0.13, -0.21, 1.17, 0.83]),
        None,
        [4, 6],
        axes=[2, 3],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=0.1,
    ),
    # The infinity must not reach the other row by way of a zero weight.
    Case(planted(normal(2, 6), np.inf, -0.0, 7e4), None, f32([1, 1.5]), mode="linear"),
)
def resize(
    arithmetic,
    x,
    roi=None,
    scales=None,
    sizes=None,
    *,
    axes=None,
    coordinate_transformation_mode="half_pixel",
    keep_aspect_ratio_policy="stretch",
    extrapolation_value=0.0,
    **filtering,
):
    axes = axes or range(x.ndim)
    old = np.array([x.shape[axis] for axis in axes])
    scales = sizes / old if scales is None else scales.astype(np.float64)
    if keep_aspect_ratio_policy != "stretch":
        scales[:] = min(scales) if keep_aspect_ratio_policy == "not_larger" else max(scales)
        sizes = np.floor(old * scales + 0.5)
    sizes = (np.floor(old * scales) if sizes is None else sizes).astype(int)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if crops else [(0, 1)] * len(axes)

    y, outside = arithmetic.read(x), []
    plans = zip(axes, old, sizes, scales, regions, strict=True)
    for axis, length, size, scale, region in sorted(plans, reverse=True):
        coordinates = [
            source_coordinate(i, coordinate_transformation_mode, length, size, scale, *region)
            for i in range(size)
        ]
        if coordinates != list(range(length)):
            y = along(
                axis, partial(resize_line, coordinates=coordinates, scale=scale, **filtering), y
            )
        outside += [(axis, i) for i, at in enumerate(coordinates) if not 0 <= at <= length - 1]
    if crops:
        for axis, i in outside:
            y[replaced([slice(None)] * y.ndim, axis, i)] = extrapolation_value
    return arithmetic.write(y)


@oracle(
    "AntialiasedResize",
    *(
        Case(IMAGE, sizes=sizes, steps=steps, mode=mode)
        for sizes, steps in [([3, 3], [5 / 3, 7 / 3]), ([8, 4], [4 / 7, 1.9]), ([5, 2], [1.0, 3.5])]
        for mode in ("linear", "cubic")
    ),
    Case([0, 0, 0, 0, np.inf, 0, 0], sizes=[3], steps=[7 / 3], mode="linear"),
    domain=DOMAIN,
)
def antialiased_resize(arithmetic, x, *, sizes, steps, mode):
    weight_at, radius = filter_and_radius(mode, PYTORCH_ANTIALIAS_COEFFICIENT)

    def resized(line, size, step):
        widening, windows = max(step, ONE), []
        for i in range(size):
            center = step * (f32(i) + HALF)
            first = max(int(center - radius * widening + HALF), 0)
            end = min(int(center + radius * widening + HALF), len(line))
            distances = [(f32(j) - center + HALF) * (ONE / widening) for j in range(first, end)]
            windows.append((first, normalized(list(map(weight_at, distances)))))
        # A shorter window is filled up with weights of zero, on the pixels that follow it.
        longest = max(len(weights) for _, weights in windows)
        extended = line + line[-1:] * longest
        return [
            blend(extended[first : first + longest], weights + [ZERO] * (longest - len(weights)))
            for first, weights in windows
        ]

    y = arithmetic.read(x)
    for axis in range(-1, -len(sizes) - 1, -1):
        if sizes[axis] != y.shape[axis]:
            y = along(axis, partial(resized, size=sizes[axis], step=f32(steps[axis])), y)
    return arithmetic.write(y)
