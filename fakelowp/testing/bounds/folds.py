"""Bounds for Lp norms, logarithms of sums and losses, by interval arithmetic on their formulas.

Each rule takes a node's inputs and attributes, and gives the intervals of its outputs before they
are rounded. An interval needs its output's elements in order, but not its shape.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fakelowp._types import Array
from fakelowp.errors import Unsupported
from fakelowp.ops.core.checks import integers
from fakelowp.ops.standard.images.window_geometry import Axis, lay_out, windows_of
from fakelowp.testing.bounds import normalization, softmax
from fakelowp.testing.bounds.intervals import Interval
from fakelowp.testing.bounds.limits import DEFAULT
from fakelowp.testing.bounds.precision import Precision, allowed

_Attributes = Mapping[str, Any]
_GEOMETRY = "kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode"


def _rows(x: Array, axes: Sequence[int]) -> Array:
    """`x` with these axes joined into one, which is the last."""
    axes = sorted(normalize_axis_tuple(tuple(axes), x.ndim))
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[i] for i in axes))


def _windows(x: Array, axes: Sequence[Axis]) -> Array:
    return _rows(windows_of(x, axes, 0), range(2, 2 + len(axes)))


def _sum(precision: Precision, terms: Interval) -> Interval:
    error = precision.sum_error(terms.magnitude)
    low, high = (end.sum(-1, keepdims=True) for end in terms)
    return Interval(low - error, high + error)


def _power(precision: Precision, x: Interval, exponent: float) -> Interval:
    """A power of what is not negative. The limit of `pow` has room for the exponent's rounding."""
    low, high = (allowed(DEFAULT, "pow", precision.inner, end, np.array(exponent)) for end in x)
    return low.joined(high).widened(0, precision.underflow).at_least(0)


def _quotient(precision: Precision, a: Interval, b: Interval) -> Interval:
    b = b.only_where((b.low > 0) | (b.high < 0))
    quotient = a.times(precision.function("reciprocal", b))
    return quotient.widened(precision.roundoff, precision.underflow)


def _sum_of_powers(precision: Precision, rows: Array, p: int) -> Interval:
    sizes = np.abs(rows)
    return _sum(precision, _power(precision, Interval(sizes, sizes), p)).at_least(0)


def _norm(precision: Precision, rows: Array, p: int) -> Interval:
    total = _sum_of_powers(precision, rows, p)
    root = _power(precision, total, 1 / p)
    return root.joined(precision.function("sqrt", total)) if p == 2 else root


def global_lp_pool(precision: Precision, x: Array, **given: Any) -> list[Interval]:
    return [_norm(precision, _rows(precision.read(x), range(2, x.ndim)), given["p"])]


def lp_pool(precision: Precision, x: Array, **given: Any) -> list[Interval]:
    axes = lay_out(x.shape[2:], *(given[name] for name in _GEOMETRY))
    return [_norm(precision, _windows(precision.read(x), axes), given["p"])]


def lp_normalization(precision: Precision, x: Array, *, axis: int, p: int) -> list[Interval]:
    rows = _rows(precision.read(x), [axis])
    y = _quotient(precision, Interval(rows, rows), _norm(precision, rows, p))
    return [Interval(*(np.moveaxis(end, -1, axis) for end in y))]


def local_response(
    precision: Precision, x: Array, *, alpha: float, beta: float, bias: float, size: int
) -> list[Interval]:
    if not x.size or alpha < 0 or bias < 0:
        raise Unsupported("no bound is derived for it if it is empty, or alpha or bias is negative")
    x = precision.read(x).reshape(len(x), 1, x.shape[1], -1)
    axes = lay_out(x.shape[2:], [size, 1], (), (), (), "SAME_UPPER")
    low, high = (end[..., 0] for end in _sum_of_powers(precision, _windows(x, axes), 2))
    energy = Interval(bias + alpha / size * low, bias + alpha / size * high)
    # A kernel may slide one sum along the channels, which then keeps the errors of earlier terms.
    passed = bias + alpha / size * np.square(x).sum(2, keepdims=True)
    energy = energy.widened(0, (2 * x.shape[2] + 2 * size) * precision.roundoff * passed)
    divisor = _power(precision, energy.only_where(energy.low > 0), beta)
    return [_quotient(precision, Interval(x, x), divisor)]


def mean_variance(
    precision: Precision, x: Array, *, axes: Sequence[int], epsilon: float
) -> list[Interval]:
    if not x.size:
        raise Unsupported("no bound is derived for the statistics of nothing")
    axes = axes or range(x.ndim)
    found = normalization.standardized(precision, _rows(precision.read(x), axes), 0, centres=True)
    damping = Interval(*(end / (end + epsilon) for end in found.deviation))
    y = found.y.times(damping).widened(2 * precision.roundoff)
    back = np.argsort(_rows(np.arange(x.size).reshape(x.shape), axes), axis=None)
    return [Interval(*(end.ravel()[back] for end in y))]


def _reduced_rows(precision: Precision, x: Array, axes: Array | None, given: _Attributes) -> Array:
    every_axis = range(0 if given["noop_with_empty_axes"] else x.ndim)
    return _rows(precision.read(x), given["axes"] or integers(axes) or every_axis)


def log_sum(
    precision: Precision, x: Array, axes: Array | None = None, /, **given: Any
) -> list[Interval]:
    rows = _reduced_rows(precision, x, axes, given)
    return [precision.function("log", _sum(precision, Interval(rows, rows)))]


def log_sum_exp(
    precision: Precision, x: Array, axes: Array | None = None, /, **given: Any
) -> list[Interval]:
    rows = _reduced_rows(precision, x, axes, given)
    peak = rows.max(-1, keepdims=True, initial=-np.inf)
    logarithm = precision.function("log", softmax.softmax_steps(precision, rows)[2])
    return [logarithm.plus(Interval(peak, peak)).widened(precision.roundoff)]


def _loss(
    precision: Precision, logs: Interval, labels: Array, weights: Array | None, given: _Attributes
) -> Interval:
    counted = np.not_equal(labels, given["ignore_index"])
    classes = np.where(counted, labels, 0)
    shares = np.where(counted, 1.0 if weights is None else precision.read(weights)[classes], 0)
    picked = (np.take_along_axis(end, classes[:, None], 1)[:, 0] for end in logs)
    losses = Interval(*picked).times(Interval(-shares, -shares))
    losses = losses.widened(precision.roundoff, precision.underflow)
    losses = Interval(*(np.where(counted, end, 0).ravel() for end in losses))
    if given["reduction"] == "none":
        return losses
    total = _sum(precision, losses)
    if given["reduction"] == "sum":
        return total
    return _quotient(precision, total, _sum(precision, Interval(shares.ravel(), shares.ravel())))


def negative_log_likelihood(
    precision: Precision, x: Array, labels: Array, weights: Array | None = None, **given: Any
) -> list[Interval]:
    logs = precision.read(x)
    return [_loss(precision, Interval(logs, logs), labels, weights, given)]


def cross_entropy(
    precision: Precision, x: Array, labels: Array, weights: Array | None = None, **given: Any
) -> list[Interval]:
    logs = softmax.log_softmax(precision, x, 1)
    return [_loss(precision, logs, labels, weights, given), logs]


RULES: dict[str, Callable[..., list[Interval]]] = {
    "GlobalLpPool": global_lp_pool,
    "LpNormalization": lp_normalization,
    "LpPool": lp_pool,
    "LRN": local_response,
    "MeanVarianceNormalization": mean_variance,
    "NegativeLogLikelihoodLoss": negative_log_likelihood,
    "ReduceLogSum": log_sum,
    "ReduceLogSumExp": log_sum_exp,
    "SoftmaxCrossEntropyLoss": cross_entropy,
}
