"""Cases for quantised operators and embedding bags."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from fakelowp._types import Array, Shape
from fakelowp.ops import quantize_rowwise
from fakelowp.testing.generate.cases.movement import resized
from fakelowp.testing.generate.cases.products import channels, window
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

_E4M3, _E4M3_MAX = ml_dtypes.float8_e4m3fn, 448
_OUTPUT_DTYPE_SINCE = 23
_FLOAT_TYPES = TensorProto.FLOAT, TensorProto.FLOAT16


def draw_scale(draw: CaseDrawer, shape: Shape = ()) -> Array:
    """Scales of few digits let a quotient be exactly a tie."""
    rng = draw.rng()
    few_digits, power_of_two = rng.integers(1, 32, shape) / 64, 0.5 ** rng.integers(1, 6, shape)
    any_scale = rng.uniform(0.01, 0.5, shape)
    return np.asarray(draw.choice(few_digits, power_of_two, any_scale), np.float32)


def _result_scale(draw: CaseDrawer, terms: int) -> Array:
    """A scale for a sum of this many products of codes, so that few results saturate."""
    return np.asarray(draw_scale(draw) * 2 ** (5 + terms.bit_length()))


def draw_codes(draw: CaseDrawer, shape: Shape, dtype: type = np.uint8) -> Array:
    return draw.integers(shape, 0, 255).astype(dtype)


@recipe("DequantizeLinear", "QuantizeLinear")
def linear_quantization(draw: CaseDrawer) -> Case:
    shape, quantizes = draw.shape(1), draw.op_type == "QuantizeLinear"
    dtype, axis, block_size = draw.choice(np.uint8, np.int8), draw.axis(len(shape)), 0
    layout: Shape = draw.choice((), (shape[axis],))
    if shape[axis] > 1 and draw.rare():
        block_size = min(draw.choice(2, 16), shape[axis] - 1)
        layout = resized(shape, axis, -(-shape[axis] // block_size))
    x = draw.floats(shape) if quantizes else draw_codes(draw, shape, dtype)
    scale, zero_point = draw_scale(draw, layout), draw.maybe(draw_codes(draw, layout, dtype))
    options: dict[str, Any] = {"axis": axis if layout else None, "block_size": block_size}
    if draw.rare():
        zero_point, options["opset"] = None, _OUTPUT_DTYPE_SINCE
        types = (TensorProto.FLOAT8E4M3FN, TensorProto.INT8) if quantizes else _FLOAT_TYPES
        options["output_dtype"] = draw.choice(*types)
        options |= draw.attributes("saturate", "precision") if quantizes else {}
    return draw.node(x, scale, zero_point, **options)


@recipe("DynamicQuantizeLinear")
def dynamic_quantization(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape(1)), outputs=3)


@recipe("Int8Quantize")
def int8_quantize(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    return draw.node(x, draw_scale(draw), draw.integers((), -128, 255, np.int32))


@recipe("Int8Gemm", "MatMulInteger")
def integer_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.size(9), draw.length(300), draw.size(20)
    a, a_zero = draw_codes(draw, (m, k)), draw_codes(draw, ())
    if draw.op_type == "MatMulInteger":
        dtype = _weight_dtype(draw)
        b = draw_codes(draw, (k, n), dtype)
        zero_points = draw.maybe(a_zero), draw.maybe(draw_codes(draw, (), dtype))
        return draw.node(a, b, *zero_points, labels=["MK", "KN"])
    w = draw_codes(draw, (n, k), np.int8), draw_scale(draw), draw_codes(draw, (), np.int8)
    a_scale, bias = draw_scale(draw), draw.floats((n,))
    y_scale, y_zero = _result_scale(draw, k), draw_codes(draw, ())
    return draw.node(a, a_scale, a_zero, *w, bias, y_scale, y_zero)


def _weight_dtype(draw: CaseDrawer) -> type:
    """On some CPUs, onnxruntime's sums with signed weights saturate."""
    return np.uint8 if draw.theme.portable else draw.choice(np.int8, np.uint8)


@recipe("QLinearMatMul")
def quantized_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.size(9), draw.length(300), draw.size(20)
    dtype, layout = _weight_dtype(draw), draw.choice((), (n,))
    a = draw_codes(draw, (m, k)), draw_scale(draw), draw_codes(draw, ())
    b = draw_codes(draw, (k, n), dtype), draw_scale(draw, layout), draw_codes(draw, layout, dtype)
    return draw.node(*a, *b, _result_scale(draw, k), draw_codes(draw, ()))


@recipe("ConvInteger", "QLinearConv")
def quantized_convolution(draw: CaseDrawer) -> Case:
    extents, kernel, attributes = window(draw)
    group, inputs, outputs = channels(draw, kernel)
    dtype, filters = _weight_dtype(draw), group * outputs
    x, x_zero = (
        draw_codes(draw, (draw.integer(1, 2), group * inputs, *extents)),
        draw_codes(draw, ()),
    )
    w, w_zero = draw_codes(draw, (filters, inputs, *kernel), dtype), draw_codes(draw, (), dtype)
    attributes["kernel_shape"] = draw.maybe(kernel)
    if draw.op_type == "ConvInteger":
        return draw.node(x, w, draw.maybe(x_zero), draw.maybe(w_zero), group=group, **attributes)
    given = x, draw_scale(draw), x_zero, w, draw_scale(draw, draw.choice((), (filters,))), w_zero
    result = _result_scale(draw, w[0].size), draw_codes(draw, ())
    bias = draw.maybe(draw.integers((filters,), -9999, 9999, np.int32))
    return draw.node(*given, *result, bias, group=group, **attributes)


@recipe("MatMulNBits")
def low_bit_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.size(), draw.length(100), draw.size(9)
    bits, block_size = draw.choice(4, 8, 2), draw.choice(16, 32)
    blocks = -(-k // block_size)
    x = draw.floats((m, k))
    codes, scales = (
        draw_codes(draw, (n, blocks, block_size * bits // 8)),
        draw_scale(draw, (n, blocks)),
    )
    zero_points = draw.maybe(draw_codes(draw, (n, -(-blocks * bits // 8))))
    if draw.cancels:  # Activations cancel only where they meet equal weights.
        codes[...], scales[...] = codes[:, :1, :1] >> 8 - bits, scales[:, :1]
        codes, zero_points = codes * np.uint8(255 // (2**bits - 1)), None
    inputs = x, codes, scales, zero_points, None, draw.maybe(draw.floats((n,)))
    level = draw.flag()  # Both ask for float32.
    return draw.node(*inputs, K=k, N=n, bits=bits, block_size=block_size, accuracy_level=level)


@recipe("ScaledMatMul")
def scaled_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.size(), draw.length(300), draw.size(9)
    a, b = (np.clip(x, -_E4M3_MAX, _E4M3_MAX).astype(_E4M3) for x in draw.operands((m, k), (k, n)))
    scales = (
        [draw_scale(draw, (m, 1)), draw_scale(draw, (1, n))]
        if draw.flag()
        else [draw_scale(draw), draw_scale(draw)]
    )
    return draw.node(
        a,
        b,
        *scales,
        draw.maybe(draw.floats((n,))),
        output_dtype=draw.choice(*_FLOAT_TYPES),
        fast_accumulation=draw.flag(),
    )


@recipe("EmbeddingBag")
def embedding_bag(draw: CaseDrawer) -> Case:
    rows, columns, bits = draw.length(20, slow=True), draw.size(50), draw.choice(0, 8, 4)
    if bits:
        values = draw.rng().standard_normal((rows, columns * 8 // bits), np.float32)
        table = quantize_rowwise(values, 4 if bits == 4 else 8, backend="reference")
    else:
        table = draw.floats((columns, rows)).T.copy()
    # The first bag takes each row once, so it cancels if the table's columns do.
    others = draw.integers((draw.integer(0, 3),), 0, 20, np.int32)
    lengths, whole_table = np.append(np.int32(rows), others), draw.rng().permutation(rows)
    indices = np.append(whole_table, draw.integers((others.sum(),), 0, rows - 1))
    weights = draw.maybe(draw.floats(indices.shape))
    return draw.node(table, indices, lengths, weights, bits=bits, **draw.attributes("mode"))
