"""Cases for the operators that rearrange blocks, sequences, caches and bits."""

from typing import Any

import numpy as np
from onnx import TensorProto

from fakelowp.ops.standard.packing.fields import BLOCK_FORMATS
from fakelowp.testing.generate.cases.movement import resized
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe


@recipe("SpaceToDepth")
def space_to_depth(draw: CaseDrawer) -> Case:
    (n, channels, height, width), block = draw.shape(4), draw.choice(2, 1, 2 if draw.is_long else 3)
    x = draw.floats((n, channels, height * block, width * block))
    if draw.rare():
        return draw.node(x, blocksize=block, mode="CRD", opset=28)
    return draw.node(x, blocksize=block)


@recipe("EyeLike")
def eye_like(draw: CaseDrawer) -> Case:
    dtype = draw.choice(None, TensorProto.FLOAT, TensorProto.INT64)
    return draw.node(draw.floats(draw.shape(2, 2)), dtype=dtype, k=draw.choice(0, 1, -2, 50))


@recipe("ReverseSequence")
def reverse_sequence(draw: CaseDrawer) -> Case:
    time_axis = draw.flag()
    x = np.moveaxis(draw.floats(draw.shape(2)), -1, time_axis).copy()
    lengths = draw.integers((x.shape[1 - time_axis],), 1, x.shape[time_axis])
    return draw.node(x, lengths, time_axis=time_axis, batch_axis=1 - time_axis, may_feed=[1])


@recipe("CenterCropPad")
def center_crop_pad(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    axes = draw.maybe(draw.axes(x.ndim))
    shape = [max(x.shape[axis] + draw.integer(-3, 3), 1) for axis in axes or range(x.ndim)]
    return draw.node(x, shape, axes=axes)


@recipe("TensorScatter")
def tensor_scatter(draw: CaseDrawer) -> Case:
    shape, options = draw.shape(3), draw.attributes("mode")
    axis = draw.choice(-2, 1, -1)
    steps = draw.integer(1, shape[axis])
    last = shape[axis] - steps if options["mode"] == "linear" else 2 * shape[axis]
    cache, update = draw.floats(shape), draw.floats(resized(shape, axis, steps))
    starts = draw.choice(draw.integers(shape[:1], 0, last), None)
    return draw.node(cache, update, starts, axis=axis, may_feed=[2], **options)


@recipe("Pack", "Unpack")
def bit_stream(draw: CaseDrawer) -> Case:
    shape, bits = draw.shape(1), draw.choice(4, 1, 3, 8)
    radix, size = draw.choice((1 << bits, 1), (3, 5), (11, 6))
    options: dict[str, Any] = {"bits": bits} if size == 1 else {"radix": radix, "group_size": size}
    word: Any = draw.choice(np.uint8, np.uint32)
    if draw.op_type == "Pack":
        x, axis = draw.along(draw.integers(shape, 0, radix - 1, np.uint8))
        output_type = TensorProto.UINT8 if word == np.uint8 else TensorProto.UINT32
        return draw.node(x, axis=axis, output_type=output_type, **options)
    # With every other bit clear, no group's number is too large.
    used = -(-shape[-1] // size) * (radix**size - 1).bit_length()
    limits = np.iinfo(word)
    words = draw.integers(resized(shape, -1, -(-used // limits.bits)), 0, limits.max, word)
    x, axis = draw.along(words if size == 1 else words & limits.max // 15 * 5)
    return draw.node(x, np.array(shape[-1]), axis=axis, **options)


@recipe("DequantizePacked")
def dequantize_packed(draw: CaseDrawer) -> Case:
    name = draw.choice("gguf:q4_0", *BLOCK_FORMATS)
    elements, field_bytes, _ = BLOCK_FORMATS[name]
    rows, blocks = draw.choice(1, 2), -(-draw.length() // elements)
    x = draw.integers((rows * blocks * sum(field_bytes),), 0, 255, np.uint8)
    dtype = TensorProto.DOUBLE if draw.rare() else TensorProto.FLOAT
    return draw.node(x, format=name, shape=[rows, blocks * elements], output_dtype=dtype)
