"""Transcendental functions of float32 values, as fixed sequences of float64 operations.

Each is accurate to about 1e-10, so that its float32 rounding is almost always the correct one.
"""

from collections.abc import Sequence
from math import factorial, ldexp, pi, sqrt

import numpy as np

from fakelowp._types import Array

_LN2 = 0.6931471805599453
_LOG2_E = 1.4426950408889634
EXP_LIMIT = 200  # Beyond it, e^x is 0 or infinite in float32, but still finite in float64.
_TAN_EIGHTH_PI = 0.41421356237309503

_EXPM1_OVER_X = [1 / factorial(n) for n in range(1, 11)]
_ATANH_OVER_X_DOUBLED = [2 / n for n in range(1, 16, 2)]
_ATAN_OVER_X = [1 / n for n in range(1, 26, 2)]
_SIN_OVER_X = [1 / factorial(n) for n in range(1, 14, 2)]
_COS = [1 / factorial(n) for n in range(0, 15, 2)]

# mpmath.chebyfit of erf(x) / x against x² / 8 - 1, for x up to 4; from there erf is 1 in float32.
_ERF_OVER_X = [
    0.35353099561954215, -0.1765762332932892, 0.13167512166462025, -0.10771044414410302,
    0.09020883714494014, -0.07472781257074841, 0.059888903555390775, -0.04576578772582612,
    0.03304775025622779, -0.02246919993772733, 0.014397091965097183, -0.008622341358686591,
    0.0047476391993702015, -0.0025422212206154073, 0.0014372159312613072, -0.0006622194966461363,
    0.0001587696196752785, -7.775892249416875e-05, 9.725663769924159e-05, -3.5566795785810666e-05,
]  # fmt: skip

_TWO_OVER_PI_216_BITS = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163
_TWO_OVER_PI_PIECES = [
    ldexp(_TWO_OVER_PI_216_BITS >> 216 - end & 0xFFFFFF, -end) for end in range(24, 217, 24)
]


def _polynomial(x: Array, ascending: Sequence[float]) -> Array:
    total = np.full_like(x, ascending[-1])
    for coefficient in ascending[-2::-1]:
        total = total * x + coefficient
    return total


def _split_exp(x: Array) -> tuple[Array, Array]:
    """(scale, excess), with e^x = scale * (1 + excess) and scale a power of two."""
    x = np.clip(x, -EXP_LIMIT, EXP_LIMIT)
    n = np.rint(x * _LOG2_E)
    r = x - n * _LN2
    return np.ldexp(1.0, np.nan_to_num(n).astype(np.int32)), r * _polynomial(r, _EXPM1_OVER_X)


def exp(x: Array) -> Array:
    scale, excess = _split_exp(x)
    return np.asarray(scale * (1 + excess))


def expm1(x: Array) -> Array:
    scale, excess = _split_exp(x)
    return np.asarray(np.copysign(scale * excess + (scale - 1), x))


def tanh(x: Array) -> Array:
    e = expm1(2 * np.abs(x))
    return np.asarray(np.copysign(e / (e + 2), x))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + exp(-x)))


def _twice_atanh(s: Array) -> Array:
    return s * _polynomial(s * s, _ATANH_OVER_X_DOUBLED)


def log(x: Array) -> Array:
    m, exponent = np.frexp(x)
    low = m < sqrt(2) / 2
    m, exponent = np.where(low, 2 * m, m), exponent - low
    finite = exponent * _LN2 + _twice_atanh((m - 1) / (m + 1))
    return np.select([x == 0, x == np.inf, x > 0], [-np.inf, np.inf, finite], np.nan)


def log1p(x: Array) -> Array:
    return np.where(np.abs(x) < 0.25, _twice_atanh(x / (2 + x)), log(1 + x))


def softplus(x: Array) -> Array:
    return np.asarray(np.where(x < 0, 0, x) + log1p(exp(-np.abs(x))))


def erf(x: Array) -> Array:
    x = np.clip(x, -4, 4)
    return x * _polynomial(x * x / 8 - 1, _ERF_OVER_X)


def _split_angle(quarter_turns: int, x: Array) -> tuple[Array, Array, Array]:
    """The nearest whole number of quarter turns, and the sine and the cosine of the rest."""
    # x times a 24-bit piece is exact, and so is dropping whole turns from it, however large x is.
    quadrant, fraction = np.full_like(x, quarter_turns), np.zeros_like(x)
    for piece in _TWO_OVER_PI_PIECES:
        fraction = fraction + (x * piece - 4 * np.rint(x * piece / 4))
        quadrant, fraction = quadrant + np.rint(fraction), fraction - np.rint(fraction)
    r = fraction * (pi / 2)
    return quadrant, r * _polynomial(-r * r, _SIN_OVER_X), _polynomial(-r * r, _COS)


def _sin_after(quarter_turns: int, x: Array) -> Array:
    quadrant, sine, cosine = _split_angle(quarter_turns, x)
    return np.select([quadrant % 4 == n for n in range(4)], [sine, cosine, -sine, -cosine], np.nan)


def sin(x: Array) -> Array:
    return np.where(x == 0, x, _sin_after(0, x))


def cos(x: Array) -> Array:
    return _sin_after(1, x)


def tan(x: Array) -> Array:
    quadrant, sine, cosine = _split_angle(0, x)
    return np.select([x == 0, quadrant % 2 == 1], [x, -cosine / sine], sine / cosine)


def _angle(opposite: Array, adjacent: Array) -> Array:
    """A right triangle's angle. The series measures it from the nearest of 0, 45 and 90 degrees."""
    short, long = np.minimum(opposite, adjacent), np.maximum(opposite, adjacent)
    near_diagonal = short > long * _TAN_EIGHTH_PI
    tangent = np.where(near_diagonal, (short - long) / (short + long), short / long)
    rest = tangent * _polynomial(-tangent * tangent, _ATAN_OVER_X)
    smaller_angle = np.where(near_diagonal, pi / 4 + rest, rest)
    return np.where(opposite > adjacent, pi / 2 - smaller_angle, smaller_angle)


def atan(x: Array) -> Array:
    return np.asarray(np.copysign(_angle(np.abs(x), np.ones_like(x)), x))


def asin(x: Array) -> Array:
    return np.asarray(np.copysign(_angle(np.abs(x), np.sqrt((1 - x) * (1 + x))), x))


def acos(x: Array) -> Array:
    acute = _angle(np.sqrt((1 - x) * (1 + x)), np.abs(x))
    return np.where(x < 0, pi - acute, acute)


def sinh(x: Array) -> Array:
    e = expm1(np.abs(x))
    return np.asarray(np.copysign((e + e / (e + 1)) / 2, x))


def cosh(x: Array) -> Array:
    e = exp(np.abs(x))
    return np.asarray((e + 1 / e) / 2)


def asinh(x: Array) -> Array:
    root_less_one = x * x / (1 + np.sqrt(1 + x * x))
    return np.where(np.isinf(x), x, np.copysign(log1p(np.abs(x) + root_less_one), x))


def acosh(x: Array) -> Array:
    return np.where(x < 1, np.nan, log(x + np.sqrt((x - 1) * (x + 1))))


def atanh(x: Array) -> Array:
    return np.asarray(np.copysign(log1p(2 * np.abs(x) / (1 - np.abs(x))) / 2, x))


def pow(x: Array, y: Array) -> Array:
    """x to the power of y, with the special cases of IEEE 754."""
    x, y = np.broadcast_arrays(x, y)
    magnitude = np.where((x == -1) & ~np.isnan(y), 1, exp(y * log(np.abs(x))))
    cases: list[tuple[Array, Array | float]] = [
        ((x == 1) | (y == 0), 1.0),
        (y == 2, x * x),
        (y == 3, x * x * x),
        ((x < 0) & np.isfinite(x) & (np.rint(y) != y), np.nan),
        (y % 2 == 1, np.copysign(magnitude, x)),
    ]
    return np.select([when for when, _ in cases], [then for _, then in cases], magnitude)
