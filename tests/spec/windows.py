"""Convolutions and pools."""

import math

import numpy as np

from spec.cases import ABOVE_A_TIE, Case, normal, oracle, planted, uniform
from spec.scalars import ZERO, f32, largest, tabulate


class Windows:
    """Where a kernel lies on an image, for each position of the output."""

    def __init__(
        self, image, kernel, *, strides=None, dilations=None, pads=None, auto_pad=None, ceil_mode=0
    ):
        rank = len(image)
        self.image, self.kernel = np.array(image), kernel
        self.strides = np.array(strides or [1] * rank)
        self.dilations = np.array(dilations or [1] * rank)
        self.before, self.after = np.reshape(pads or [0] * 2 * rank, (2, rank))
        extent = (np.array(kernel) - 1) * self.dilations + 1
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            steps = np.ceil(self.image / self.strides).astype(int) - 1
            total = np.maximum(steps * self.strides + extent - self.image, 0)
            self.before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            self.after = total - self.before
        steps = (self.before + self.image + self.after - extent) / self.strides
        self.shape = (np.ceil(steps) if ceil_mode else np.floor(steps)).astype(int) + 1

    def points(self, position):
        """The window's coordinates in row-major order. Some may lie outside the image."""
        corner = position * self.strides - self.before
        return [corner + tap * self.dilations for tap in np.ndindex(*self.kernel)]

    def in_image(self, point):
        return all(0 <= i < size for i, size in zip(point, self.image, strict=True))

    def before_end_of_padding(self, point):
        return all(point < self.image + self.after)


def convolve(arithmetic, x, w, bias, group, windows):
    """`x` and `w` are operands already."""
    filters, channels = w.shape[:2]
    y = np.empty((len(x), filters, *windows.shape), f32)
    for position in np.ndindex(*windows.shape):
        points = [point if windows.in_image(point) else None for point in windows.points(position)]
        for n, m in np.ndindex(len(x), filters):
            first = m // (filters // group) * channels
            patch = [
                ZERO if point is None else x[n, c, *point]
                for c in range(first, first + channels)
                for point in points
            ]
            total = arithmetic.dot(w[m].ravel(), patch)
            y[n, m, *position] = total if bias is None else total + bias[m]
    return arithmetic.write(y)


IMAGE = normal(1, 2, 4, 5)


@oracle(
    "Conv",
    Case(IMAGE, normal(3, 2, 2, 3), normal(3)),
    Case(IMAGE, normal(2, 2, 3, 2), pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]),
    Case(normal(2, 4, 6), normal(4, 2, 3), normal(4), group=2, auto_pad="SAME_UPPER", strides=[2]),
    Case(IMAGE, normal(2, 1, 2, 2), normal(2), group=2, auto_pad="SAME_LOWER"),
    Case(normal(1, 7, 2, 2), normal(3, 7, 1, 1), normal(3)),
    Case(normal(1, 2, 2, 3, 3), normal(2, 2, 2, 2, 2), auto_pad="VALID"),
    # The padding's zeros are multiplied too, so an infinite weight makes NaN there.
    Case(
        [[[ABOVE_A_TIE, 0.01, 500]]],
        [[[np.inf, 1]], [[ABOVE_A_TIE, -7e4]]],
        [0.1, 1e5],
        pads=[1, 1],
    ),
)
def conv(arithmetic, x, w, bias=None, *, group=1, **geometry):
    x, w, bias = arithmetic.operand(x), arithmetic.operand(w), arithmetic.read(bias)
    return convolve(arithmetic, x, w, bias, group, Windows(x.shape[2:], w.shape[2:], **geometry))


@oracle(
    "ConvTranspose",
    Case(normal(1, 2, 2, 3), normal(2, 2, 3, 2), normal(2)),
    Case(normal(1, 2, 3, 2), normal(2, 1, 3, 2), strides=[2, 3], pads=[1, 0, 0, 1]),
    Case(normal(2, 4, 3), normal(4, 2, 3), normal(4), group=2, dilations=[2]),
    Case(normal(1, 3, 4), normal(3, 2, 3), strides=[2], output_padding=[1]),
    Case(
        [[[ABOVE_A_TIE, 0.01, 500]]], [[[np.inf, 1], [ABOVE_A_TIE, -7e4]]], [0.1, 1e5], strides=[2]
    ),
)
def conv_transpose(
    arithmetic, x, w, bias=None, *, group=1, strides=1, dilations=1, pads=0, output_padding=0
):
    x, w, bias = arithmetic.operand(x), arithmetic.operand(w), arithmetic.read(bias)
    kernel, rank = w.shape[2:], x.ndim - 2
    spread = np.zeros((*x.shape[:2], *((np.array(x.shape[2:]) - 1) * strides + 1)), f32)
    for n, c, *position in np.ndindex(x.shape):
        spread[n, c, *np.multiply(position, strides)] = x[n, c, *position]

    channels, filters = len(w) // group, w.shape[1]  # Both per group.

    def mirrored_weight(m, c, *tap):
        return w[m // filters * channels + c, m % filters, *(-1 - i for i in tap)]

    mirrored = tabulate((filters * group, channels, *kernel), mirrored_weight)
    reach = (np.array(kernel) - 1) * dilations
    cut_before, cut_after = np.broadcast_to(pads, 2 * rank).reshape(2, rank)
    windows = Windows(
        spread.shape[2:],
        kernel,
        dilations=list(np.broadcast_to(dilations, rank)),
        pads=[*(reach - cut_before), *(reach - cut_after + output_padding)],
    )
    return convolve(arithmetic, spread, mirrored, bias, group, windows)


POOLINGS = [
    {"kernel_shape": [3, 3]},
    {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0], "dilations": [1, 2]},
    {"kernel_shape": [3, 3], "pads": [1, 1, 1, 0], "strides": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER", "strides": [1, 2]},
]
SPECIAL_LINE = [[[-0.0, -0.0, 0.0, -0.0, np.nan, 6e4, 6e4, 7e4, -np.inf, -np.inf]]]


@oracle(
    "AveragePool",
    *(Case(IMAGE, count_include_pad=counted, **p) for p in POOLINGS for counted in (0, 1)),
    Case(SPECIAL_LINE, kernel_shape=[2]),
)
def average_pool(arithmetic, x, *, kernel_shape, count_include_pad=0, **geometry):
    x, windows = arithmetic.read(x), Windows(x.shape[2:], kernel_shape, **geometry)
    is_counted = windows.before_end_of_padding if count_include_pad else windows.in_image

    def average(n, c, *position):
        points = windows.points(position)
        total = arithmetic.add_up(x[n, c, *p] if windows.in_image(p) else ZERO for p in points)
        return total / f32(sum(map(is_counted, points)))

    return arithmetic.write(tabulate((*x.shape[:2], *windows.shape), average))


NEAR_TIES = planted(uniform(1, 1.002, 1, 2, 4, 5), -3, 5)


@oracle(
    "MaxPool",
    *(Case(IMAGE, **pooling) for pooling in POOLINGS),
    *(Case(NEAR_TIES, storage_order=order, outputs=2, **POOLINGS[1]) for order in (0, 1)),
    Case(SPECIAL_LINE, kernel_shape=[2]),
)
def max_pool(arithmetic, x, *, kernel_shape, storage_order=0, **geometry):
    x, windows = arithmetic.read(x), Windows(x.shape[2:], kernel_shape, **geometry)
    y = np.empty((*x.shape[:2], *windows.shape), f32)
    indices = np.empty(y.shape, np.int64)
    for n, c, *position in np.ndindex(y.shape):
        points = list(filter(windows.in_image, windows.points(position)))
        values = [x[n, c, *point] for point in points]
        y[n, c, *position] = largest(values)
        first_largest = points[np.argmax(values)]
        offset = np.ravel_multi_index(
            first_largest, x.shape[2:], order="F" if storage_order else "C"
        )
        indices[n, c, *position] = (n * x.shape[1] + c) * math.prod(x.shape[2:]) + offset
    return arithmetic.write(y), indices
