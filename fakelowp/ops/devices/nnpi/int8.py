"""Quantisation, the integer fully connected layer, and the activations fused with a quantiser."""

from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP16, Conversion
from fakelowp.ops.core.checks import check_float, dtype_of
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.implementations.fusions import FusedNode, fusion
from fakelowp.ops.core.implementations.operators import implementation
from fakelowp.ops.custom.operators import UINT8, integer_bias, integer_sums
from fakelowp.ops.devices.nnpi.rounding import multiply_add
from fakelowp.ops.standard import quantization
from fakelowp.ops.standard.quantization import code_dtype, less_zero_point, spread, to_codes

_TANH_LIMIT = 6.30859375
_ZERO_POINTS = range(-128, 256)
_QUANTIZERS = "QuantizeLinear", "Int8Quantize"


@implementation("nnpi", "Int8Quantize")
def quantize(
    ctx: Context,
    x: Array,
    scale: Array,
    zero_point: Array,
    dtype: np.dtype[Any] = UINT8,
    read: Conversion = TO_FP16,
) -> Array:
    check_float(x)
    gain, zero = (1 / ctx.float32(scale)).convert(TO_FP16), ctx.float32(zero_point).convert(read)
    steps = multiply_add(ctx.float32(x).rounded(read), ctx.float32(gain), ctx.float32(zero))
    return to_codes(steps.apply("round_away"), dtype)


@implementation("nnpi", "QuantizeLinear")
def quantize_linear(
    ctx: Context, x: Array, scale: Array, zero_point: Array | None = None, **attributes: Any
) -> Array:
    dtype = code_dtype(zero_point, attributes.get("output_dtype", 0))
    if dtype not in (np.uint8, np.int8) or x.dtype != np.float32:
        return quantization.quantize_linear(ctx, x, scale, zero_point, **attributes)
    layout = x, attributes.get("axis", 1), attributes.get("block_size", 0)
    return quantize(ctx, x, spread(scale, *layout), spread(zero_point, *layout), dtype)


@implementation("nnpi", "DequantizeLinear")
def dequantize_linear(
    ctx: Context,
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    """A division by the reciprocal, not rounded to fp16."""
    steps = less_zero_point(ctx, x, spread(zero_point, x, axis, block_size))
    y = (steps / (1 / ctx.float32(spread(scale, x, axis, block_size)))).values
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    return y.astype(ctx.result_dtype(dtype), copy=False)


@implementation("nnpi", "Int8Gemm")
def int8_gemm(ctx: Context, *inputs: Array) -> Array:
    """Requantises with an 8-bit multiplier and a shift; ties go up."""
    x, x_scale, x_zero, w, w_scale, w_zero, bias, y_scale, y_zero = inputs
    sums = integer_sums(ctx, x, x_zero, w, w_zero, integer_bias(ctx, bias, x_scale, w_scale))
    m = (ctx.float32(x_scale) * ctx.float32(w_scale) / ctx.float32(y_scale)).values
    if not (np.isfinite(m) & (m > 0)).all():
        raise ValueError("X's scale times W's, over Y's, must be a positive float32")
    # floor(log2(255 / m)), without a logarithm.
    fraction, exponent = np.frexp(m.astype(np.float64))
    shift = 8 - exponent - (fraction > 255 / 256)
    multiplier = np.floor(np.ldexp(m.astype(np.float64), shift))
    # Exact: the product has 39 bits, and a shift that the half does not survive leaves 0 anyway.
    steps = np.floor(np.ldexp(sums * multiplier, -shift) + 0.5)
    return np.asarray((steps + y_zero).clip(0, 255), np.uint8)


def swish_and_quantize(ctx: Context, x: Array, scale: Array, zero_point: Array) -> Array:
    """`x` comes straight from the dequantiser, in float32."""
    d = ctx.float32(x)
    steps = d / (1 + d.apply("neg").apply("exp")) / ctx.float32(scale) + ctx.float32(zero_point)
    return to_codes(steps.apply("round_away"), UINT8)


def tanh_and_quantize(ctx: Context, x: Array, scale: Array, zero_point: Array) -> Array:
    """The true tanh of the magnitude is quantised, and then mirrored about the zero point."""
    check_float(x)
    if not scale > 0 or zero_point.item() not in _ZERO_POINTS:
        raise ValueError(
            "the scale must be positive and the zero point from -128 to 255,"
            f" not {scale} and {zero_point}"
        )
    v, zero = ctx.float32(x).convert(TO_FP16), ctx.float32(zero_point)
    magnitude = ctx.float32(np.where(np.abs(v) < _TANH_LIMIT, np.abs(v), _TANH_LIMIT))
    steps = magnitude.apply("tanh") * (1 / ctx.float32(scale)) + zero
    codes = to_codes(steps.apply("round_away"), UINT8)
    return np.where(np.signbit(v), to_codes(2 * zero - ctx.float32(codes), UINT8), codes)


def _parameters(quantizer: FusedNode) -> tuple[Any, Any]:
    zero_point = quantizer.input(2)
    return quantizer.input(1), np.zeros((), np.uint8) if zero_point is None else zero_point


def _can_fuse(activation: FusedNode, quantizer: FusedNode) -> bool:
    """Only a quantiser to uint8 with one constant scale and zero point is fused."""
    scale, zero_point = _parameters(quantizer)
    if not all(isinstance(p, np.ndarray) and p.size == 1 for p in (scale, zero_point)):
        return False
    output_dtype = quantizer.attributes.get("output_dtype", 0)
    return (
        activation.attributes.get("alpha", 1) == 1
        and zero_point.dtype in (np.uint8, np.int32)
        and (not output_dtype or dtype_of(output_dtype) == UINT8)
        and scale.item() > 0
        and zero_point.item() in _ZERO_POINTS
    )


@fusion("tanh-quantize", ["Tanh", _QUANTIZERS], when=_can_fuse)
def fused_tanh(ctx: Context, tanh: FusedNode, quantizer: FusedNode) -> Array:
    scale, zero_point = (p.reshape(()) for p in _parameters(quantizer))
    return tanh_and_quantize(ctx, tanh.input(0), scale, zero_point)


@fusion(
    "dequantize-swish-quantize", ["Swish", _QUANTIZERS], after=["DequantizeLinear"], when=_can_fuse
)
def fused_swish(ctx: Context, swish: FusedNode, quantizer: FusedNode) -> Array:
    scale, zero_point = (p.reshape(()) for p in _parameters(quantizer))
    return swish_and_quantize(ctx, swish.input(0), scale, zero_point)
