"""Cases for the operators of object detection."""

import math

import numpy as np

from fakelowp._types import Array, Shape
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe


def _quarters(draw: CaseDrawer, shape: Shape, low: int, high: int) -> Array:
    """Coordinates that 16-bit floats hold."""
    return draw.integers(shape, 4 * low, 4 * high, np.float32) / 4


def _boxes(draw: CaseDrawer, *shape: int) -> Array:
    first = _quarters(draw, (*shape, 2), -2, 6)
    return np.concatenate([first, first + _quarters(draw, (*shape, 2), 1, 7)], -1)


@recipe("RoiAlign", "MaxRoiPool")
def regions(draw: CaseDrawer) -> Case:
    x = draw.floats((draw.choice(2, 1), draw.size(3), 6, draw.length(12)))
    count, scale = draw.integer(1, 4), draw.choice(1.0, 0.5)
    boxes, images = _boxes(draw, count), draw.integers((count,), 0, len(x) - 1)
    height, width = draw.choice(2, 1), draw.choice(2, 1, 4)
    if draw.op_type == "MaxRoiPool":
        rois = np.column_stack([images, boxes]).astype(np.float32)
        return draw.node(x, rois, pooled_shape=[height, width], spatial_scale=scale)
    is_old = draw.choice(False, False, True)
    options = draw.attributes("mode", *([] if is_old else ["coordinate_transformation_mode"]))
    options |= {"output_height": height, "output_width": width, "spatial_scale": scale}
    options |= {"sampling_ratio": draw.choice(2, 0, 1), "opset": 15 if is_old else None}
    if options["mode"] == "max" and draw.theme.portable:  # onnxruntime disowns its other results.
        options["sampling_ratio"] = 1
    return draw.node(x, boxes, images, may_feed=[1, 2], **options)


@recipe("NonMaxSuppression")
def non_max_suppression(draw: CaseDrawer) -> Case:
    """ONNX does not say where a NaN ranks."""
    batch, classes, count = draw.choice(1, 2), draw.size(3), draw.length()
    scores = draw.floats((batch, classes, count))
    scores[np.isnan(scores)] = 0
    thresholds = np.float32(draw.choice(0.47, 0.13)), draw.maybe(np.float32(-0.5))
    limits = (x if x is None else np.array([x]) for x in (draw.integer(1, 9), *thresholds))
    boxes = _boxes(draw, batch, count)
    return draw.node(boxes, scores, *limits, **draw.attributes())


@recipe("DeformConv")
def deformable_convolution(draw: CaseDrawer) -> Case:
    kernel, group, offset_group = [draw.choice(2, 1), 2], draw.choice(1, 2), draw.choice(1, 2)
    stride, dilation, pad = draw.maybe(2), draw.maybe(2), draw.maybe(1)
    batch, channels, filters = draw.choice(1, 2), offset_group * draw.length(4), draw.size(3)
    x = draw.floats((batch, group * channels, 3, 4))
    w = draw.floats((group * filters, channels, *kernel))
    extents = [
        (n + 2 * (pad or 0) - (k - 1) * (dilation or 1) - 1) // (stride or 1) + 1
        for n, k in zip(x.shape[2:], kernel, strict=True)
    ]
    taps = offset_group * math.prod(kernel)
    return draw.node(
        x,
        w,
        _quarters(draw, (batch, 2 * taps, *extents), -2, 2),
        draw.maybe(draw.floats((len(w),))),
        draw.maybe(draw.floats((batch, taps, *extents))),
        dilations=dilation and [dilation] * 2,
        group=group,
        kernel_shape=draw.maybe(kernel),
        offset_group=offset_group,
        pads=pad and [pad] * 4,
        strides=stride and [stride] * 2,
        may_feed=[2],
    )
