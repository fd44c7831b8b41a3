"""Operators that ONNX lacks, in the domain ai.fakelowp, as the general rule defines them."""

from typing import Literal

import numpy as np

from fakelowp.kernels.protocol import Array
from fakelowp.ops.embedding import Mode, pool
from fakelowp.ops.machine import Machine, matmul_shape
from fakelowp.ops.registry import DOMAIN, operator
from fakelowp.ops.standard.checks import check_float, trailing_axes
from fakelowp.ops.standard.quantization import offset_product, to_codes
from fakelowp.ops.terms import Term

UINT8 = np.dtype(np.uint8)


@operator("EmbeddingBag", domain=DOMAIN, parameters=[0, 1, 2], types_outputs=True)
def embedding_bag(
    on: Machine,
    table: Array,
    indices: Array,
    lengths: Array,
    weights: Array | None = None,
    *,
    bits: Literal[0, 4, 8] = 0,
    mode: Mode = "sum",
) -> Array:
    return pool(on, table, indices, lengths, weights, bits, mode, "float32")


@operator("Logit", domain=DOMAIN)
def logit(on: Machine, x: Array, *, eps: float = 1e-6) -> Array:
    check_float(x)
    p = on.read(x).minimum(1 - on.exact(eps)).maximum(eps)
    return on.write((p / (1 - p)).apply("log"))


def checked_affine(
    x: Array, axis: int, gamma: Array | None, beta: Array | None
) -> tuple[Array, Array] | None:
    """Shaped like the normalised axes."""
    check_float(x, gamma, beta)
    shape = x.shape[trailing_axes(x, axis).start :]
    if 0 in shape:
        raise ValueError("the normalised axes must not be empty")
    if gamma is None and beta is None:
        return None
    if gamma is None or beta is None or not gamma.size == beta.size == np.prod(shape):
        raise ValueError(f"gamma and beta must both have {np.prod(shape)} elements")
    return gamma.reshape(shape), beta.reshape(shape)


@operator("LayerNorm", domain=DOMAIN)
def layer_norm(
    on: Machine,
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Array, ...]:
    """Caffe2's: the affine step is optional, and the statistics are the mean and the deviation."""
    affine, axes, v = checked_affine(x, axis, gamma, beta), trailing_axes(x, axis), on.read(x)
    mean = v.mean(axes)
    centred = v - mean
    deviation = ((centred * centred).mean(axes) + epsilon).apply("sqrt")
    y = centred / deviation
    y = y * on.read(affine[0]) + on.read(affine[1]) if affine else y
    return on.write(y), *(on.write(s).reshape(*x.shape[: axes.start], 1) for s in (mean, deviation))


@operator("Int8Quantize", domain=DOMAIN, parameters=[1, 2])
def int8_quantize(on: Machine, x: Array, scale: Array, zero_point: Array) -> Array:
    """QuantizeLinear to uint8, with a zero point that may be any int32."""
    check_float(x)
    return to_codes((on.read(x) / on.exact(scale)).apply("rint") + on.exact(zero_point), UINT8)


def integer_sums(
    on: Machine, x: Array, x_zero: Array, w: Array, w_zero: Array, bias: Array
) -> Array:
    """`w` is [N, K], and may have a zero point per row. Sums wrap as int32 does."""
    if x.ndim != 2 or w.ndim != 2 or bias.shape != w.shape[:1]:
        raise ValueError("X must be [M, K], W [N, K] and the bias [N]")
    matmul_shape(x.shape, w.T.shape)
    return np.asarray(offset_product(on, x, w.T, x_zero, w_zero) + bias, np.int64).astype(np.int32)


def integer_bias(on: Machine, bias: Array, x_scale: Array, w_scale: Array) -> Array:
    if bias.dtype.kind == "i":
        return bias
    steps: Term = (1 / on.exact(x_scale)) * (1 / on.exact(w_scale)) * on.exact(bias)
    whole = np.nan_to_num(steps.apply("round_away").values.astype(np.float64))
    return np.asarray(whole.clip(-(2**31), 2**31 - 1), np.int32)


@operator("Int8Gemm", domain=DOMAIN, parameters=range(9))
def int8_gemm(
    on: Machine,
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
    sums = integer_sums(on, x, x_zero, w, w_zero, integer_bias(on, bias, x_scale, w_scale))
    multiplier = on.exact(x_scale) * on.exact(w_scale) / on.exact(y_scale)
    return to_codes((on.exact(sums) * multiplier).apply("rint") + on.exact(y_zero), UINT8)
