"""Normalisations. Statistics stay float32 inside the operator."""

from collections.abc import Sequence
from typing import Literal

from fakelowp.kernels.protocol import Array
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import operator
from fakelowp.ops.standard.checks import check_float, trailing_axes
from fakelowp.ops.terms import Term


def _inverse_root(variance: Term, epsilon: float) -> Term:
    return 1 / (variance + epsilon).apply("sqrt")


def _standardize(x: Term, axes: Sequence[int], epsilon: float) -> tuple[Term, Term, Term]:
    mean = x.mean(axes)
    centred = x - mean
    inverse_deviation = _inverse_root((centred * centred).mean(axes), epsilon)
    return centred * inverse_deviation, mean, inverse_deviation


@operator("LayerNormalization")
def layer_normalization(
    on: Machine,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> tuple[Array, ...]:
    check_float(x, scale, bias)
    y, mean, inverse_deviation = _standardize(on.read(x), trailing_axes(x, axis), epsilon)
    y = y * on.read(scale)
    return tuple(map(on.write, (y if bias is None else y + on.read(bias), mean, inverse_deviation)))


@operator("RMSNormalization")
def rms_normalization(
    on: Machine,
    x: Array,
    scale: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Array:
    check_float(x, scale)
    v = on.read(x)
    mean_square = (v * v).mean(trailing_axes(x, axis))
    return on.write(v * _inverse_root(mean_square, epsilon) * on.read(scale))
