"""Bounds for layer and RMS normalisation.

The mean errs by e, that of a sum in any order. A variance in two passes is then too large by at
most e². Welford's running means each err by e, which moves the deviation by as much; that is the
wider of the two, so it is what is allowed. A variance in one pass, the mean square less the squared
mean, loses digits to an offset. It is allowed only if the profile has it.

A kernel may scale x and the mean apart and subtract afterwards, as PyTorch's does, so the centred
value errs by a few roundings of x itself.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike
from fakelowp.arithmetic.fields import real_number
from fakelowp.arithmetic.formats import FP16, FormatLike
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import to_floats
from fakelowp.ops.core.checks import trailing_axes
from fakelowp.ops.core.implementations.operators import find_implementation
from fakelowp.testing.bounds.intervals import Interval
from fakelowp.testing.bounds.precision import Precision, precision_of
from fakelowp.testing.compare.bounds import Bound

_NNPI_LANES, _NNPI_TREE = 32, 5
SOURCE = "a correct normalisation"


class Normalized(NamedTuple):
    """Statistics keep their axes, with an extent of 1."""

    y: Interval
    mean: Interval
    deviation: Interval
    inverse_deviation: Interval


def for_layer_norm(precision: Precision, x: Array, axis: int) -> Precision:
    """NNP-I's kernel is in fp16 throughout, and takes one pass."""
    numerics = precision.numerics
    if numerics.operators != "nnpi" or not find_implementation(numerics, "LayerNorm"):
        return precision
    length = math.prod(x.shape[trailing_axes(x, axis).start :])
    depth = precision.depth or math.ceil(length / _NNPI_LANES) + _NNPI_TREE
    return replace(
        precision, numerics=numerics._replace(variance="one_pass"), inner=FP16, depth=depth
    )


def _mean(precision: Precision, terms: Array) -> tuple[Array, Array]:
    """The exact mean and its error. Each term may be rounded, or multiplied by a rounded 1 / n."""
    length = terms.shape[-1]
    of_division = 3 * precision.roundoff + length * precision.underflow
    if precision.approximates("reciprocal"):
        count = np.full(1, float(length))
        low, high = precision.function("reciprocal", Interval(count, count))
        of_division += float((high - low)[0]) * length
    error = precision.sum_error(terms) / length + length * precision.underflow
    error = error + of_division * np.abs(terms).sum(-1, keepdims=True) / length
    return terms.sum(-1, keepdims=True) / length, error


def _moments(precision: Precision, rows: Array) -> tuple[Array, Array, Interval]:
    """The exact mean, its error, and the variance."""
    length, roundoff = rows.shape[-1], precision.roundoff
    mean, mean_error = _mean(precision, rows)
    variance, error = _mean(precision, (rows - mean) ** 2)
    if precision.numerics.for_sum(length, rows.size // max(length, 1)).variance == "one_pass":
        mean_square, error = _mean(precision, rows**2)
        error = error + mean_error * (2 * np.abs(mean) + mean_error) + 3 * roundoff * mean_square
        error = error + precision.underflow * np.abs(rows).sum(-1, keepdims=True)
        return mean, mean_error, Interval.around(variance, error).at_least(0)

    # Each level of Welford's merging rounds a difference of means three times.
    levels = math.log2(length + 1)
    mean_error = mean_error + 3 * roundoff * levels * np.sqrt(variance)
    low, high = Interval.around(np.sqrt(variance), mean_error).at_least(0)
    squares = Interval(low**2, high**2)
    # The terms that are summed are those about the computed mean, which are larger.
    error = error + precision.sum_error(np.broadcast_to(high**2 - variance, rows.shape)) / length
    result = squares.widened(roundoff * (3 + levels), error).at_least(0)
    return mean, mean_error, result.only_where(2 * length * squares.high <= precision.inner.max)


def standardized(precision: Precision, rows: Array, eps: float, centres: bool) -> Normalized:
    """Bounds the standardisation along the last axis of values that have been read."""
    roundoff = precision.roundoff
    if centres:
        mean, mean_error, variance = _moments(precision, rows)
        centred = Interval.around(rows - mean, mean_error + 2 * roundoff * (abs(rows) + abs(mean)))
    else:
        mean = mean_error = np.zeros((*rows.shape[:-1], 1))
        variance = Interval.around(*_mean(precision, rows**2)).at_least(0)
        centred = Interval(rows, rows)

    shifted = Interval(variance.low + eps, variance.high + eps)
    shifted = shifted.widened(2 * roundoff, precision.underflow)
    shifted = shifted.only_where(shifted.low > 0)
    deviation = precision.function("sqrt", shifted)
    inverse = precision.function("rsqrt", shifted).joined(
        precision.function("reciprocal", deviation)
    )
    y = centred.times(inverse).widened(roundoff, precision.underflow)
    return Normalized(y, Interval.around(mean, mean_error), deviation, inverse)


def affine(precision: Precision, y: Interval, weight: Array | None, bias: Array | None) -> Interval:
    """Bounds y * weight + bias, for parameters that have been read and that broadcast."""
    roundoff = precision.roundoff
    if weight is not None:
        y = y.times(Interval(weight, weight)).widened(2 * roundoff, precision.underflow)
    y = y.only_where(y.magnitude <= precision.inner.max)
    if bias is not None:
        y = y.plus(Interval(bias, bias)).widened(roundoff, roundoff * np.abs(bias))
    return y.only_where(y.magnitude <= precision.inner.max)


def normalized(
    precision: Precision,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    axis: int,
    eps: float,
    centres: bool = True,
) -> Normalized:
    """Bounds a normalisation over the axes from `axis` on."""
    outer = x.shape[: trailing_axes(x, axis).start]
    if not (length := math.prod(x.shape[len(outer) :])):
        raise ValueError("the normalised axes must not be empty")
    parameters = [None if p is None else precision.read(p) for p in (weight, bias)]
    for name, p in zip(("weight", "bias"), parameters, strict=True):
        if p is not None and not _broadcasts(p.shape, x.shape):
            raise ValueError(f"{name} has shape {p.shape}; it must broadcast to x's, {x.shape}")

    y, *statistics = standardized(
        precision, precision.read(x).reshape(*outer, length), eps, centres
    )
    y = affine(precision, Interval(*(end.reshape(x.shape) for end in y)), *parameters)
    kept = (*outer, *[1] * (x.ndim - len(outer)))
    return Normalized(y, *(Interval(s.low.reshape(kept), s.high.reshape(kept)) for s in statistics))


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(extent in (1, wanted) for extent, wanted in pairs)


@ieee_defaults
def layer_norm_bound(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    profile: ProfileLike = DEFAULT_PROFILE,
    limits: str | None = None,
    inner: FormatLike = "fp32",
    depth: int | None = None,
) -> Bound:
    """Where a layer normalisation lies, with a variance in two passes or by Welford's method.

    Args:
        x: The input.
        weight: Multiplies the normalised values.
        bias: Is added after that.
        axis: The first of the normalised axes.
        eps: Is added to the variance.
        profile: Gives the format of the inputs and of the result, and may allow one pass.
        limits: The standard whose limits the root and the division meet; see `function_bound`.
        inner: The format of the values inside the kernel.
        depth: The most additions that a term passes through; by default any number.

    Returns:
        An interval for each element. Anything passes in a row whose squares can overflow.

    Example: `assert_within(my_layer_norm(x, w, b), layer_norm_bound(x, w, b, profile="ieee"))`.
    """
    values = to_floats(x, "x")
    precision = precision_of("LayerNormalization", profile, {"x": x}, limits, inner, depth)
    precision = for_layer_norm(precision, values, axis)
    weight, bias = _optional(weight, "weight"), _optional(bias, "bias")
    y = normalized(precision, values, weight, bias, axis, real_number("eps", eps)).y
    return precision.bound(y, SOURCE)


@ieee_defaults
def rms_norm_bound(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    profile: ProfileLike = DEFAULT_PROFILE,
    limits: str | None = None,
    inner: FormatLike = "fp32",
    depth: int | None = None,
) -> Bound:
    """Where `x / sqrt(mean(x²) + eps) * weight` lies, if it is rounded once.

    Args:
        x: The input.
        weight: Multiplies the normalised values.
        axis: The first of the normalised axes.
        eps: Is added to the mean square.
        profile: Gives the format of the inputs and of the result.
        limits: The standard whose limits the root and the division meet; see `function_bound`.
        inner: The format of the values inside the kernel.
        depth: The most additions that a term passes through; by default any number.

    Returns:
        An interval for each element. Anything passes in a row whose squares can overflow.

    Example: `assert_within(my_rms_norm(x, w), rms_norm_bound(x, w, eps=1e-6, profile="ieee"))`.
    """
    precision = precision_of("RMSNormalization", profile, {"x": x}, limits, inner, depth)
    values, weight = to_floats(x, "x"), _optional(weight, "weight")
    y = normalized(precision, values, weight, None, axis, real_number("eps", eps), centres=False).y
    return precision.bound(y, SOURCE)


def _optional(x: ArrayLike | None, name: str) -> Array | None:
    return None if x is None else to_floats(x, name)
