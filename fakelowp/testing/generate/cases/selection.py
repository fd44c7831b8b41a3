"""Cases for the operators that select by values, or put windows back into an image."""

import math

import numpy as np

from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe


@recipe("NonZero")
def non_zero(draw: CaseDrawer) -> Case:
    (x,) = draw.numbers(draw.shape(1))
    return draw.node(np.where(draw.booleans(x.shape), x, 0))


@recipe("Compress")
def compress(draw: CaseDrawer) -> Case:
    x, axis = draw.along(draw.floats(draw.shape(1)))
    given = draw.choice(axis, None)
    extent = x.size if given is None else x.shape[axis]
    condition = draw.booleans((draw.choice(extent, draw.integer(1, extent)),))
    condition[0] = True
    return draw.node(x, condition, axis=given, may_feed=[1])


@recipe("OneHot")
def one_hot(draw: CaseDrawer) -> Case:
    shape, depth = (draw.size(), draw.choice(2, 1)), draw.length(9)
    indices = draw.integers(shape, -depth - 1, depth)
    return draw.node(indices, np.array(depth), draw.floats((2,)), axis=draw.axis(3))


@recipe("Unique")
def unique(draw: CaseDrawer) -> Case:
    """ONNX does not say where NaN goes, or which zero stays."""
    x = draw.floats(draw.shape(1))
    x = np.where(np.isnan(x) | (x == 0), 0, x)
    x, axis = draw.along(x[..., draw.integers(x.shape[-1:], 0, x.shape[-1] - 1)])
    outputs = draw.choice(4, 1)
    return draw.node(x, axis=draw.maybe(axis), outputs=outputs, **draw.attributes("sorted"))


@recipe("Col2Im")
def col2im(draw: CaseDrawer) -> Case:
    windows = [*draw.choice([2], [], [2, 2]), draw.length(9)]
    block = [draw.choice(2, 3, 1) for _ in windows]
    strides, dilations = (draw.maybe([draw.integer(1, 2) for _ in windows]) for _ in range(2))
    dilations = dilations if len(windows) == 2 else None  # Elsewhere onnxruntime is wrong.
    ones = [1] * len(windows)
    sizes = zip(windows, block, strides or ones, dilations or ones, strict=True)
    padded = [(n - 1) * stride + (k - 1) * dilation + 1 for n, k, stride, dilation in sizes]
    pads = draw.maybe([draw.integer(0, int(n > 2)) for n in padded * 2])
    image = np.array(padded) - (np.reshape(pads, (2, -1)).sum(0) if pads else 0)
    x = draw.floats((draw.choice(1, 2), draw.size(2) * math.prod(block), math.prod(windows)))
    return draw.node(x, image, block, strides=strides, dilations=dilations, pads=pads)


@recipe("MaxUnpool")
def max_unpool(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(3))
    rank = x.ndim - 2
    kernel, stride, pad = draw.choice(2, 3), draw.choice(None, 2), draw.choice(None, 1)
    extents = [(n - 1) * (stride or 1) + kernel - (pad or 0) for n in x.shape[2:]]
    shape = draw.maybe([*x.shape[:2], *(n + 1 for n in extents)])
    places = math.prod(shape or [*x.shape[:2], *extents])
    return draw.node(
        x,
        draw.rng().permutation(places)[: x.size].reshape(x.shape),
        shape,
        kernel_shape=[kernel] * rank,
        strides=[stride] * rank if stride else None,
        pads=[pad] * rank + [0] * rank if pad else None,
        may_feed=[1],
    )
