"""Operators that ONNX lacks, in the domain ai.fakelowp, as the general rule defines them."""

from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.core.checks import check_float, checked_affine, trailing_axes
from fakelowp.ops.core.context import Context, matmul_shape
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import DOMAIN, operator
from fakelowp.ops.custom.embedding import Mode, pool
from fakelowp.ops.standard.normalization import moments
from fakelowp.ops.standard.quantization import offset_product, to_codes

UINT8 = np.dtype(np.uint8)


@operator(
    "EmbeddingBag", domain=DOMAIN, control_inputs=[0, 1, 2], types_outputs=True, order="other"
)
def embedding_bag(
    ctx: Context,
    table: Array,
    indices: Array,
    lengths: Array,
    weights: Array | None = None,
    *,
    bits: Literal[0, 4, 8] = 0,
    mode: Mode = "sum",
) -> Array:
    if ctx.numerics.results == "declared":  # The result is float32, whatever the weights' dtype.
        ctx = ctx._replace(numerics=ctx.numerics.in_float32())
    return pool(ctx, table, indices, lengths, weights, bits, mode, "float32")


@operator("Logit", domain=DOMAIN)
def logit(ctx: Context, x: Array, *, eps: float = 1e-6) -> Array:
    check_float(x)
    p = ctx.read(x).minimum(1 - ctx.float32(eps)).maximum(eps)
    return ctx.write(p.divided_by(1 - p).apply("log"))


@operator("Function", domain=DOMAIN)
def elementary_function(ctx: Context, x: Array, *, of: Literal["exp2", "expm1", "log1p"]) -> Array:
    check_float(x)
    return ctx.write(ctx.read(x).apply(of))


@operator("MultiplyAdd", domain=DOMAIN, adds=True)
def multiply_add(ctx: Context, a: Array, b: Array, c: Array) -> Array:
    check_float(a, b, c)
    return ctx.write(ctx.read(a).fma(ctx.read(b), ctx.read(c)))


@operator("LayerNorm", domain=DOMAIN, order="other")
def layer_norm(
    ctx: Context,
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Array, ...]:
    """Caffe2's: the affine step is optional, and the statistics are the mean and the deviation."""
    affine, axes, v = checked_affine(x, axis, gamma, beta), trailing_axes(x, axis), ctx.read(x)
    mean, centred, variance = moments(v, axes)
    deviation = (variance + epsilon).apply("sqrt")
    y = centred.divided_by(deviation)
    y = y * ctx.read(affine[0]) + ctx.read(affine[1]) if affine else y
    return ctx.write(y), *(
        ctx.write(s).reshape(*x.shape[: axes.start], 1) for s in (mean, deviation)
    )


@operator("Int8Quantize", domain=DOMAIN, control_inputs=[1, 2])
def int8_quantize(ctx: Context, x: Array, scale: Array, zero_point: Array) -> Array:
    """QuantizeLinear to uint8, with a zero point that may be any int32."""
    check_float(x)
    return to_codes(
        (ctx.read(x) / ctx.float32(scale)).apply("rint") + ctx.float32(zero_point), UINT8
    )


def integer_sums(
    ctx: Context, x: Array, x_zero: Array, w: Array, w_zero: Array, bias: Array
) -> Array:
    """`w` is [N, K], and may have a zero point per row. Sums wrap as int32 does."""
    if x.ndim != 2 or w.ndim != 2 or bias.shape != w.shape[:1]:
        raise ValueError("X must be [M, K], W [N, K] and the bias [N]")
    matmul_shape(x.shape, w.T.shape)
    return np.asarray(offset_product(ctx, x, w.T, x_zero, w_zero) + bias, np.int64).astype(np.int32)


def integer_bias(ctx: Context, bias: Array, x_scale: Array, w_scale: Array) -> Array:
    if bias.dtype.kind == "i":
        return bias
    steps: Term = (1 / ctx.float32(x_scale)) * (1 / ctx.float32(w_scale)) * ctx.float32(bias)
    whole = np.nan_to_num(steps.apply("round_away").values.astype(np.float64))
    return np.asarray(whole.clip(-(2**31), 2**31 - 1), np.int32)


@operator("Int8Gemm", domain=DOMAIN, control_inputs=range(9))
def int8_gemm(
    ctx: Context,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    bias: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    sums = integer_sums(ctx, x, x_zero, w, w_zero, integer_bias(ctx, bias, x_scale, w_scale))
    multiplier = ctx.float32(x_scale) * ctx.float32(w_scale) / ctx.float32(y_scale)
    return to_codes((ctx.float32(sums) * multiplier).apply("rint") + ctx.float32(y_zero), UINT8)
