"""Layer and batch normalisation."""

import math
from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.ops.core.checks import check_float, checked_affine, per_channel, trailing_axes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.implementations import implementation
from fakelowp.ops.standard import normalization


@implementation("nnpi", "LayerNorm")
def layer_norm(
    ctx: Context,
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Array, ...]:
    affine, outer = checked_affine(x, axis, gamma, beta), x.shape[: trailing_axes(x, axis).start]
    rows = x.reshape(math.prod(outer), math.prod(x.shape[len(outer) :]))
    flat = (affine[0].ravel(), affine[1].ravel()) if affine else None
    y, mean, deviation = ctx.kernels.nnpi_layer_norm(rows, flat, epsilon, ctx.numerics.storage)
    return y.reshape(x.shape), mean.reshape(*outer, 1), deviation.reshape(*outer, 1)


@implementation("nnpi", "LayerNormalization")
def layer_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, ...]:
    """The affine step is apart, since ONNX lets its parameters broadcast."""
    check_float(scale, bias)
    y, mean, deviation = layer_norm(ctx, x, axis=axis, epsilon=epsilon)
    beta = np.zeros((), np.float32) if bias is None else ctx.load(bias)
    gamma, beta = (np.broadcast_to(p, y.shape) for p in (ctx.load(scale), beta))
    kept = (*mean.shape, *[1] * (x.ndim - mean.ndim))
    inverse = ctx.write(1 / ctx.float32(deviation))
    return (
        ctx.kernels.mac(y, gamma, beta, TO_FP32, TO_FP32),
        mean.reshape(kept),
        inverse.reshape(kept),
    )


@implementation("nnpi", "BatchNormalization")
def batch_normalization(
    ctx: Context, x: Array, *parameters: Array, **attributes: Any
) -> tuple[Array, ...]:
    if attributes.get("training_mode"):
        return normalization.batch_normalization(ctx, x, *parameters, **attributes)
    check_float(x, *parameters)
    gamma, beta, mean, variance = map(ctx.read, per_channel(x, *parameters))
    a = gamma / (variance + attributes.get("epsilon", 1e-5)).apply("sqrt")
    half = ctx.numerics.storage
    return (ctx.kernels.mac(x, ctx.write(a), ctx.write(beta - a * mean), half, half),)


def lowered_batch_normalization(
    ctx: Context, x: Array, *parameters: Array, epsilon: float
) -> Array:
    """As a compiler lowers it: five element-wise operators, each of which rounds."""
    check_float(x, *parameters)
    gamma, beta, mean, variance = per_channel(x, *parameters)
    deviation = ctx.unary("sqrt", ctx.binary("add", variance, np.asarray(epsilon, np.float32)))
    scaled = ctx.binary("mul", ctx.binary("sub", x, mean), ctx.binary("div", gamma, deviation))
    return ctx.binary("add", scaled, beta)
