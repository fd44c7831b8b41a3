"""Cases for quantised operators and embedding bags."""

import ml_dtypes
import numpy as np
from onnx import TensorProto

from fakelowp._types import Array
from fakelowp.ops import quantize_rowwise
from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.drawer import CaseDrawer, recipe
from fakelowp.testing.generate.cases.products import window
from fakelowp.testing.generate.samples import Shape


def _scale(draw: CaseDrawer, shape: Shape = ()) -> Array:
    return np.asarray(draw.rng().uniform(0.01, 0.5, shape), np.float32)


def _codes(draw: CaseDrawer, shape: Shape, dtype: type = np.uint8) -> Array:
    return draw.integers(shape, 0, 255).astype(dtype)


@recipe("DequantizeLinear", "QuantizeLinear")
def linear_quantization(draw: CaseDrawer) -> Case:
    shape, dtype = draw.shape(1), draw.choice(np.uint8, np.int8)
    axis = draw.axis(len(shape))
    layout = draw.choice((), (shape[axis],))
    x = draw.floats(shape) if draw.op_type == "QuantizeLinear" else _codes(draw, shape, dtype)
    return draw.node(x, _scale(draw, layout), draw.maybe(_codes(draw, layout, dtype)), axis=axis)


@recipe("DynamicQuantizeLinear")
def dynamic_quantization(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape(1)), outputs=3)


@recipe("Int8Quantize")
def int8_quantize(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    return draw.node(x, _scale(draw), draw.integers((), -128, 255, np.int32))


@recipe("Int8Gemm", "MatMulInteger")
def integer_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.integer(1, 9), draw.integer(1, 300), draw.integer(1, 20)
    a, a_zero = _codes(draw, (m, k)), _codes(draw, ())
    if draw.op_type == "MatMulInteger":
        dtype = _weight_dtype(draw)
        b = _codes(draw, (k, n), dtype)
        zero_points = draw.maybe(a_zero), draw.maybe(_codes(draw, (), dtype))
        return draw.node(a, b, *zero_points, labels=["MK", "KN"])
    w = _codes(draw, (n, k), np.int8), _scale(draw), _codes(draw, (), np.int8)
    a_scale, bias = _scale(draw), draw.floats((n,))
    y_scale, y_zero = 1000 * _scale(draw), _codes(draw, ())
    return draw.node(a, a_scale, a_zero, *w, bias, y_scale, y_zero)


def _weight_dtype(draw: CaseDrawer) -> type:
    """Only signed weights reach a unit that saturates."""
    return np.uint8 if draw.profile.integer_unit == "exact" else np.int8


@recipe("QLinearMatMul")
def quantized_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.integer(1, 9), draw.integer(1, 300), draw.integer(1, 20)
    dtype, layout = _weight_dtype(draw), draw.choice((), (n,))
    a = _codes(draw, (m, k)), _scale(draw), _codes(draw, ())
    b = _codes(draw, (k, n), dtype), _scale(draw, layout), _codes(draw, layout, dtype)
    return draw.node(*a, *b, 1000 * _scale(draw), _codes(draw, ()))


@recipe("ConvInteger", "QLinearConv")
def quantized_convolution(draw: CaseDrawer) -> Case:
    extents, kernel, attributes = window(draw)
    group, inputs, outputs = draw.integer(1, 2), draw.integer(1, 4), draw.integer(1, 7)
    dtype, filters = _weight_dtype(draw), group * outputs
    x, x_zero = _codes(draw, (draw.integer(1, 2), group * inputs, *extents)), _codes(draw, ())
    w, w_zero = _codes(draw, (filters, inputs, *kernel), dtype), _codes(draw, (), dtype)
    if draw.op_type == "ConvInteger":
        return draw.node(x, w, draw.maybe(x_zero), draw.maybe(w_zero), group=group, **attributes)
    given = x, _scale(draw), x_zero, w, _scale(draw, draw.choice((), (filters,))), w_zero
    result = 100 * _scale(draw), _codes(draw, ())
    bias = draw.maybe(draw.integers((filters,), -9999, 9999, np.int32))
    return draw.node(*given, *result, bias, group=group, **attributes)


@recipe("MatMulNBits")
def low_bit_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.integer(1, 5), draw.integer(1, 100), draw.integer(1, 9)
    bits, block_size = draw.choice(4, 8, 2), draw.choice(16, 32)
    blocks = -(-k // block_size)
    weights = _codes(draw, (n, blocks, block_size * bits // 8)), _scale(draw, (n, blocks))
    zero_points = draw.maybe(_codes(draw, (n, -(-blocks * bits // 8))))
    inputs = draw.floats((m, k)), *weights, zero_points, None, draw.maybe(draw.floats((n,)))
    return draw.node(*inputs, K=k, N=n, bits=bits, block_size=block_size)


@recipe("ScaledMatMul")
def scaled_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.integer(1, 5), draw.integer(1, 300), draw.integer(1, 9)
    a, b = (
        (30 * draw.rng().standard_normal(shape)).astype(ml_dtypes.float8_e4m3fn)
        for shape in ((m, k), (k, n))
    )
    scales = (
        [_scale(draw, (m, 1)), _scale(draw, (1, n))]
        if draw.flag()
        else [_scale(draw), _scale(draw)]
    )
    return draw.node(
        a,
        b,
        *scales,
        draw.maybe(draw.floats((n,))),
        output_dtype=draw.choice(TensorProto.FLOAT, TensorProto.FLOAT16),
        fast_accumulation=draw.flag(),
    )


@recipe("EmbeddingBag")
def embedding_bag(draw: CaseDrawer) -> Case:
    rows, columns, bits = draw.integer(1, 9), draw.integer(1, 50), draw.choice(0, 8, 4)
    if bits:
        values = draw.rng().standard_normal((rows, columns * 8 // bits), np.float32)
        table = quantize_rowwise(values, 4 if bits == 4 else 8, backend="reference")
    else:
        table = draw.floats((rows, columns))
    lengths = draw.integers((draw.integer(1, 4),), 0, 20, np.int32)
    indices = draw.integers((lengths.sum(),), 0, rows - 1)
    weights = draw.maybe(draw.floats(indices.shape))
    return draw.node(table, indices, lengths, weights, bits=bits, mode=draw.choice("sum", "mean"))
