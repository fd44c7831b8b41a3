"""Layer and batch normalisation."""

import math
from typing import Any

import numpy as np

from fakelowp.arithmetic.formats import FLOAT32
from fakelowp.kernels.protocol import Array
from fakelowp.ops.extensions import checked_affine
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import DOMAIN, variant
from fakelowp.ops.standard import normalization
from fakelowp.ops.standard.checks import check_float, per_channel, trailing_axes


@variant("nnpi", "LayerNorm", DOMAIN)
def layer_norm(
    on: Machine,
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
    y, mean, deviation = on.kernels.nnpi_layer_norm(rows, flat, epsilon, on.profile.to_storage)
    return y.reshape(x.shape), mean.reshape(*outer, 1), deviation.reshape(*outer, 1)


@variant("nnpi", "LayerNormalization")
def layer_normalization(
    on: Machine,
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
    y, mean, deviation = layer_norm(on, x, axis=axis, epsilon=epsilon)
    beta = np.zeros((), np.float32) if bias is None else on.rounded(bias)
    gamma, beta = (np.broadcast_to(p, y.shape) for p in (on.rounded(scale), beta))
    kept = (*mean.shape, *[1] * (x.ndim - mean.ndim))
    inverse = on.write(1 / on.exact(deviation))
    return (
        on.kernels.mac(y, gamma, beta, FLOAT32, FLOAT32),
        mean.reshape(kept),
        inverse.reshape(kept),
    )


@variant("nnpi", "BatchNormalization")
def batch_normalization(
    on: Machine, x: Array, *parameters: Array, **attributes: Any
) -> tuple[Array, ...]:
    if attributes.get("training_mode"):
        return normalization.batch_normalization(on, x, *parameters, **attributes)
    check_float(x, *parameters)
    gamma, beta, mean, variance = map(on.read, per_channel(x, *parameters))
    a = gamma / (variance + attributes.get("epsilon", 1e-5)).apply("sqrt")
    half = on.profile.to_storage
    return (on.kernels.mac(x, on.write(a), on.write(beta - a * mean), half, half),)


def lowered_batch_normalization(on: Machine, x: Array, *parameters: Array, epsilon: float) -> Array:
    """As a compiler lowers it: five element-wise operators, each of which rounds."""
    check_float(x, *parameters)
    gamma, beta, mean, variance = per_channel(x, *parameters)
    deviation = on.unary("sqrt", on.binary("add", variance, np.asarray(epsilon, np.float32)))
    scaled = on.binary("mul", on.binary("sub", x, mean), on.binary("div", gamma, deviation))
    return on.binary("add", scaled, beta)
