"""Quantisation, the integer fully connected layer, and the activations fused with a quantiser."""

from typing import Any

import numpy as np

from fakelowp.arithmetic.formats import FLOAT32, HALF, Narrowing
from fakelowp.kernels.protocol import Array
from fakelowp.ops.extensions import UINT8, integer_bias, integer_sums
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import DOMAIN, variant
from fakelowp.ops.standard import quantization
from fakelowp.ops.standard.checks import check_float, dtype_of
from fakelowp.ops.standard.quantization import code_dtype, less_zero_point, spread, to_codes

_TANH_LIMIT = 6.30859375
TANH_ZERO_POINTS = range(-128, 256)


@variant("nnpi", "Int8Quantize", DOMAIN)
def quantize(
    on: Machine,
    x: Array,
    scale: Array,
    zero_point: Array,
    dtype: np.dtype[Any] = UINT8,
    read: Narrowing = HALF,
) -> Array:
    check_float(x)
    gain, zero = (1 / on.exact(scale)).rounded(HALF), on.exact(zero_point).rounded(read)
    steps = on.kernels.mac(x, gain, zero, read, FLOAT32)
    return to_codes(on.exact(steps).apply("round_away"), dtype)


@variant("nnpi", "QuantizeLinear")
def quantize_linear(
    on: Machine, x: Array, scale: Array, zero_point: Array | None = None, **attributes: Any
) -> Array:
    dtype = code_dtype(zero_point, attributes.get("output_dtype", 0))
    if dtype not in (np.uint8, np.int8) or x.dtype != np.float32:
        return quantization.quantize_linear(on, x, scale, zero_point, **attributes)
    layout = x, attributes.get("axis", 1), attributes.get("block_size", 0)
    return quantize(on, x, spread(scale, *layout), spread(zero_point, *layout), dtype)


@variant("nnpi", "DequantizeLinear")
def dequantize_linear(
    on: Machine,
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    """A division by the reciprocal, not rounded to fp16."""
    steps = less_zero_point(on, x, spread(zero_point, x, axis, block_size))
    y = (steps / (1 / on.exact(spread(scale, x, axis, block_size)))).values
    return y.astype(dtype_of(output_dtype) if output_dtype else scale.dtype, copy=False)


@variant("nnpi", "Int8Gemm", DOMAIN)
def int8_gemm(on: Machine, *inputs: Array) -> Array:
    """Requantises with an 8-bit multiplier and a shift; ties go up."""
    x, x_scale, x_zero, w, w_scale, w_zero, bias, y_scale, y_zero = inputs
    sums = integer_sums(on, x, x_zero, w, w_zero, integer_bias(on, bias, x_scale, w_scale))
    m = (on.exact(x_scale) * on.exact(w_scale) / on.exact(y_scale)).values
    if not (np.isfinite(m) & (m > 0)).all():
        raise ValueError("X's scale times W's, over Y's, must be a positive float32")
    # floor(log2(255 / m)), without a logarithm.
    fraction, exponent = np.frexp(m.astype(np.float64))
    shift = 8 - exponent - (fraction > 255 / 256)
    multiplier = np.floor(np.ldexp(m.astype(np.float64), shift))
    # Exact: the product has 39 bits, and a shift that the half does not survive leaves 0 anyway.
    steps = np.floor(np.ldexp(sums * multiplier, -shift) + 0.5)
    return np.asarray((steps + y_zero).clip(0, 255), np.uint8)


def swish_and_quantize(on: Machine, x: Array, scale: Array, zero_point: Array) -> Array:
    """`x` comes straight from the dequantiser, in float32."""
    d = on.exact(x)
    steps = d / (1 + d.apply("neg").apply("exp")) / on.exact(scale) + on.exact(zero_point)
    return to_codes(steps.apply("round_away"), UINT8)


def tanh_and_quantize(on: Machine, x: Array, scale: Array, zero_point: Array) -> Array:
    """The true tanh of the magnitude is quantised, and then mirrored about the zero point."""
    check_float(x)
    if not scale > 0 or zero_point.item() not in TANH_ZERO_POINTS:
        raise ValueError(
            "the scale must be positive and the zero point from -128 to 255,"
            f" not {scale} and {zero_point}"
        )
    v, zero = on.exact(x).rounded(HALF), on.exact(zero_point)
    magnitude = on.exact(np.where(np.abs(v) < _TANH_LIMIT, np.abs(v), _TANH_LIMIT))
    steps = magnitude.apply("tanh") * (1 / on.exact(scale)) + zero
    codes = to_codes(steps.apply("round_away"), UINT8)
    return np.where(np.signbit(v), to_codes(2 * zero - on.exact(codes), UINT8), codes)
