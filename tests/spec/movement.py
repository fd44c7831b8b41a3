"""Operators that rearrange data. Each element keeps its bits, under every profile."""

import math

import numpy as np
from onnx import numpy_helper

from spec.arithmetic import Constant
from spec.cases import Case, booleans, normal, oracle, planted
from spec.scalars import ONE, each, f32, replaced, tabulate

# Any rounding changes the ordinary values, and a sum or a clamp changes the planted ones.
DATA = planted(normal(2, 3, 4), -0.0, np.nan, 1e-40, -np.inf, 7e4, -3.4e38)


def in_row_major_order(x, shape):
    elements = iter(x.flat)
    return tabulate(shape, lambda *_: next(elements))


@oracle("Identity", Case(DATA))
def identity(arithmetic, x):
    return x


@oracle("Shape", Case(DATA), Case(DATA, start=1, end=-1), Case(np.zeros((2049, 0))))
def shape_of(arithmetic, x, *, start=0, end=None):
    return np.int64(x.shape[start:end])


@oracle("Size", Case(DATA), Case(np.zeros(2049)))
def size_of(arithmetic, x):
    return np.int64(math.prod(x.shape))


@oracle("Reshape", Case(DATA, [4, 6]), Case(DATA, [0, -1, 2]))
def reshape(arithmetic, x, shape):
    x = arithmetic.move(x)
    sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    rest = x.size // math.prod(size for size in sizes if size != -1)
    return in_row_major_order(x, [rest if size == -1 else size for size in sizes])


@oracle("Flatten", Case(DATA), Case(DATA, axis=-1))
def flatten(arithmetic, x, *, axis=1):
    return in_row_major_order(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@oracle("Squeeze", Case(DATA[None, :, None]), Case(DATA[None, :, None], [2]))
def squeeze(arithmetic, x, axes=None):
    axes = [axis for axis, size in enumerate(x.shape) if size == 1] if axes is None else list(axes)
    return in_row_major_order(
        arithmetic.move(x), [size for axis, size in enumerate(x.shape) if axis not in axes]
    )


@oracle("Unsqueeze", Case(DATA, [3, 0]))
def unsqueeze(arithmetic, x, axes):
    shape = list(x.shape)
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return in_row_major_order(arithmetic.move(x), shape)


@oracle("Transpose", Case(DATA), Case(DATA, perm=[1, 2, 0]))
def transpose(arithmetic, x, *, perm=(2, 1, 0)):
    def element(*index):
        return x[*(index[perm.index(axis)] for axis in range(x.ndim))]

    return tabulate([x.shape[axis] for axis in perm], element)


@oracle("Expand", Case(DATA[:, None], [2, 1, 4]), Case(DATA[0, :, :1], [2, 1, 3]))
def expand(arithmetic, x, shape):
    return each(lambda x, _: x, arithmetic.move(x), np.empty(shape))


@oracle("Tile", Case(DATA, [2, 1, 2]))
def tile(arithmetic, x, repeats):
    x = arithmetic.move(x)
    return tabulate(list(x.shape * repeats), lambda *index: x[*np.mod(index, x.shape)])


@oracle("Concat", Case(DATA, normal(2, 1, 4), DATA, axis=1), Case(DATA, DATA, axis=-1))
def concat(arithmetic, *inputs, axis):
    inputs = list(map(arithmetic.move, inputs))
    sources = [(x, i) for x in inputs for i in range(x.shape[axis])]

    def element(*index):
        x, i = sources[index[axis]]
        return x[replaced(index, axis, i)]

    return tabulate(replaced(inputs[0].shape, axis, len(sources)), element)


def take(x, axis, positions):
    shape = replaced(x.shape, axis, len(positions))
    return tabulate(shape, lambda *index: x[replaced(index, axis, positions[index[axis]])])


@oracle(
    "Split", Case(DATA, [1, 3], axis=2, outputs=2), Case(DATA, axis=1, num_outputs=2, outputs=2)
)
def split(arithmetic, x, sizes=None, *, axis, num_outputs=None):
    if sizes is None:
        sizes = [math.ceil(x.shape[axis] / num_outputs)] * num_outputs
    parts, left = [], range(x.shape[axis])
    for size in sizes:
        parts.append(take(arithmetic.move(x), axis, left[:size]))
        left = left[size:]
    return tuple(parts)


@oracle("Slice", Case(DATA, [1, 0], [9, -1], [1, 2], [1, 2]), Case(DATA, [-1], [-9], [2], [-1]))
def slice_(arithmetic, x, starts, ends, axes, steps):
    x = arithmetic.move(x)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = take(x, axis, range(x.shape[axis])[start:end:step])
    return x


@oracle(
    "DepthToSpace",
    *(Case(np.tile(DATA, 2).reshape(1, 8, 2, 3), blocksize=2, mode=m) for m in ("DCR", "CRD")),
)
def depth_to_space(arithmetic, x, *, blocksize, mode):
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2

    def element(n, c, row, column):
        cell = row % blocksize * blocksize + column % blocksize
        source = cell * channels + c if mode == "DCR" else c * blocksize**2 + cell
        return x[n, source, row // blocksize, column // blocksize]

    return tabulate((batch, channels, height * blocksize, width * blocksize), element)


@oracle(
    "Pad",
    *(Case(DATA, [0, 1, 2, 0, 2, 1], mode=m) for m in ("constant", "edge", "reflect", "wrap")),
    Case(DATA, [0, -1, 1, 0, 1, 0], 0.1),
    Case(DATA, [0, 0, 1, 0, 0, 0], -3.4e38),
)
def pad(arithmetic, x, pads, value=None, *, mode="constant"):
    x = arithmetic.move(x)
    value = x.dtype.type(0) if value is None else arithmetic.move(value)[()]
    before, after = np.reshape(pads, (2, -1))

    def source(i, size):
        if mode == "edge":
            return min(max(i, 0), size - 1)
        if mode == "reflect":
            return abs(i) if i < size else 2 * (size - 1) - i
        return i % size if mode == "wrap" else i

    def element(*index):
        point = tuple(map(source, index - before, x.shape))
        return x[point] if all(0 <= i < n for i, n in zip(point, x.shape, strict=True)) else value

    return tabulate(list(before + x.shape + after), element)


@oracle("Trilu", Case(DATA), Case(DATA, 1), Case(DATA, -1, upper=0))
def trilu(arithmetic, x, k=0, *, upper=1):
    x = arithmetic.move(x)

    def element(n, row, column):
        is_kept = column - row >= k if upper else column - row <= k
        return x[n, row, column] if is_kept else x.dtype.type(0)

    return tabulate(x.shape, element)


@oracle("Where", Case(booleans(3, 4), DATA, normal(4)), Case(booleans(3, 4), DATA, -3.4e38))
def where(arithmetic, condition, a, b):
    a, b = arithmetic.move(a), arithmetic.move(b)
    return each(lambda condition, a, b: a if condition else b, condition, a, b)


@oracle(
    "ConstantOfShape",
    Case([2, 3]),
    *(Case([2], value=numpy_helper.from_array(f32([x]))) for x in (0.1, 7e4, -3.4e38, -np.inf)),
    Case([2], value=numpy_helper.from_array(np.int64([2**40 + 1]))),
)
def constant_of_shape(arithmetic, shape, *, value=None):
    value = f32([0]) if value is None else numpy_helper.to_array(value)
    return tabulate(list(shape), lambda *_: arithmetic.move(value.view(Constant))[0])


@oracle(
    "Dropout",
    Case(DATA, outputs=2),
    Case(DATA, 0.3, False, outputs=2),
    Case(DATA, 0.0, True, outputs=2),
    Case(DATA, 0.3, True, seed=5, outputs=2),
    Case(normal(60), 0.1, True, seed=6, outputs=2),
)
def dropout(arithmetic, x, ratio=None, training=False, *, seed=0):
    if not training:
        return arithmetic.move(x), np.ones(x.shape, bool)
    mask = np.random.RandomState(seed).uniform(0, 1, x.shape) >= ratio
    x = arithmetic.read(x)
    y = each(lambda x, is_kept: x * f32(is_kept) / (ONE - x.dtype.type(ratio)), x, mask)
    return arithmetic.write(y), mask
