"""Sampling an image at given coordinates, which are float32 and never rounded to storage."""

import itertools
import math

import numpy as np

from spec.cases import DOMAIN, Case, normal, oracle, planted, uniform
from spec.resizing import blend, cubic_weight, linear_weight
from spec.scalars import HALF, ONE, TWO, ZERO, f32, tabulate

GRID_SAMPLE_CUBIC_COEFFICIENT = -0.75


def padded(at, size, padding_mode, align_corners):
    """Brings a coordinate into the image, unless zeros lie around that."""
    if padding_mode == "zeros":
        return at
    if padding_mode == "reflection":
        edge, width = (ZERO, f32(size - 1)) if align_corners else (-HALF, f32(size))
        phase = np.fmod(abs(at - edge), TWO * width)
        at = min(phase, TWO * width - phase) + edge
    return min(max(at, ZERO), f32(size - 1))


def taps(at, size, mode="linear", padding_mode="zeros", align_corners=0):
    """The (pixel, weight) pairs along one axis."""
    if mode == "cubic":
        pixels = [np.floor(at) + f32(offset) for offset in (-1, 0, 1, 2)]
        weights = [cubic_weight(pixel - at, GRID_SAMPLE_CUBIC_COEFFICIENT) for pixel in pixels]
        pixels = [padded(pixel, size, padding_mode, align_corners) for pixel in pixels]
        return list(zip(map(int, pixels), weights, strict=True))
    at = padded(at, size, padding_mode, align_corners)
    if mode == "nearest":
        return [(int(np.rint(at)), ONE)]
    return [(int(pixel), linear_weight(pixel - at)) for pixel in (np.floor(at), np.floor(at) + ONE)]


def sample(image, taps_of_axes):
    pixels, weights = [], []
    for corner in itertools.product(*taps_of_axes):
        point, factors = zip(*corner, strict=True)
        is_inside = all(0 <= i < size for i, size in zip(point, image.shape, strict=True))
        pixels.append(image[point] if is_inside else ZERO)
        weights.append(math.prod(factors))
    return blend(pixels, weights)


IMAGES = normal(2, 1, 5, 7)
# Some points lie outside. With aligned corners, -0.5 and 0.25 are halfway between two pixels.
GRID = planted(uniform(-1.4, 1.4, 2, 2, 4, 2), -0.5, 3.7, 0.25).astype(f32)


@oracle(
    "GridSample",
    *(
        Case(IMAGES, GRID, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
        for mode in ("linear", "nearest", "cubic")
        for padding_mode in ("zeros", "border", "reflection")
        for align_corners in (0, 1)
    ),
    Case(normal(1, 2, 3, 4, 5), uniform(-1, 1, 1, 2, 2, 3, 3).astype(f32), align_corners=0),
)
def grid_sample(arithmetic, x, grid, *, align_corners, **options):
    x, sizes = arithmetic.read(x), x.shape[2:]

    def axis_taps(g, size):
        at = (g + ONE) * f32((size - 1) / 2) if align_corners else (g + ONE) * f32(size / 2) - HALF
        return taps(at, size, align_corners=align_corners, **options)

    def element(n, c, *position):
        return sample(x[n, c], map(axis_taps, grid[n, *position][::-1], sizes))

    return arithmetic.write(tabulate(x.shape[:2] + grid.shape[1:-1], element))


@oracle(
    "Resample",
    Case(normal(2, 4, 5, 3), uniform(-1.5, 5.5, 2, 3, 4, 2).astype(f32)),
    Case(planted(normal(1, 2, 2, 1), 7e4, -0.0), f32([[[0, 0], [1, 1], [0.01, 0.99], [-1, 7e4]]])),
    domain=DOMAIN,
)
def resample(arithmetic, data, warp):
    data = arithmetic.read(data)

    def element(n, *index):
        *position, c = index
        x, y = warp[n, *position]
        return sample(data[n, :, :, c], [taps(y, data.shape[1]), taps(x, data.shape[2])])

    return arithmetic.write(tabulate(warp.shape[:-1] + data.shape[-1:], element))


@oracle(
    "AffineGrid",
    *(Case(normal(2, 2, 3), [2, 1, 4, 7], align_corners=aligned) for aligned in (0, 1)),
    Case(normal(1, 3, 4), [1, 1, 3, 2, 5], align_corners=0),
)
def affine_grid(arithmetic, theta, size, *, align_corners):
    theta, sizes = arithmetic.read(theta), size[2:].tolist()

    def coordinate(i, size):
        return f32(2 * i / (size - 1) - 1 if align_corners else (2 * i + 1) / size - 1)

    def element(n, *index):
        *position, row = index
        return blend(theta[n, row], [*reversed(list(map(coordinate, position, sizes))), ONE])

    return arithmetic.write(tabulate((len(theta), *sizes, len(sizes)), element))
