"""MUFU, NVIDIA's special-function unit, in integers.

Each instruction reduces its operand to a position in a table of quadratics, adds up that row's
quadratic exactly, and truncates the sum to float32. A subnormal operand is a zero, a subnormal
result is flushed, and every NaN is 0x7fffffff.
"""

from collections.abc import Callable

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.devices.mufu.table import QUADRATICS, MufuFunction, MufuOp

_MANTISSA_BITS = 23
_EXPONENT_MASK, _EXPONENT_BIAS = 0xFF, 127
_ONE = 1 << _MANTISSA_BITS
_SQUARER_BITS = 17
_SMALLEST_NORMAL = 2.0**-126
_NAN_BITS = np.uint32(0x7FFFFFFF)
_EX2_LIMIT = 256  # Beyond this, 2**x is 0 or infinite anyway.
_LG2_FRACTION_BITS = 36


def truncated_square(k: Array) -> Array:
    """About k² / 2**19, for a 17-bit k: the squarer lacks the low bits of each partial product."""
    total = np.zeros_like(k)
    for j in range(_SQUARER_BITS):
        total += (k >> j & 1) * (k >> (_SQUARER_BITS + 1 - j))
    return total >> 1


def factors(op: MufuOp, k: Array) -> tuple[int, Array, Array]:
    """What c0, c1 and c2 are multiplied by, at the offsets `k` into a row."""
    quadratic = QUADRATICS[op]
    w0, w1, w2 = quadratic.weights
    return w0, w1 * k, w2 * truncated_square(k << (_SQUARER_BITS - quadratic.offset_bits))


def _quadratic(op: MufuOp, rows: Array, position: Array) -> Array:
    """The high bits of `position` choose the row, and the low bits are the offset into it."""
    row, k = np.divmod(position, 1 << QUADRATICS[op].offset_bits)
    f0, f1, f2 = factors(op, k)
    total: Array = rows[row, 0] * f0 + rows[row, 1] * f1 + rows[row, 2] * f2 + QUADRATICS[op].bias
    return total


def _pack(total: Array, exponent: Array | int) -> Array:
    """total · 2**exponent, truncated to 24 bits. What float32 cannot hold as a normal is 0 or ∞."""
    fraction, binade = np.frexp(np.maximum(total, 0).astype(np.float64))
    value = np.ldexp(np.floor(fraction * (2 * _ONE)) / (2 * _ONE), binade + exponent)
    return np.select([value < _SMALLEST_NORMAL, value >= 2.0**128], [0, np.inf], value)


def _fields(x: Array) -> tuple[Array, Array]:
    """e and m, where |x| = 2**e · (1 + m / 2**23)."""
    bits = x.astype(np.float32).view(np.uint32).astype(np.int64)
    return (bits >> _MANTISSA_BITS & _EXPONENT_MASK) - _EXPONENT_BIAS, bits % _ONE


def _ex2(rows: Array, x: Array) -> Array:
    fixed = (np.fmin(np.abs(x), _EX2_LIMIT) * _ONE).astype(np.int64)
    n, f = np.divmod(fixed, _ONE)
    # A negative operand's fraction is complemented, not negated.
    borrows = (x < 0) & (f != 0)
    n, f = np.where(x < 0, -n, n) - borrows, np.where(borrows, _ONE - 1 - f, f)
    return _pack(_quadratic("ex2", rows, f), n - QUADRATICS["ex2"].fraction_bits)


def _rcp(rows: Array, x: Array) -> Array:
    e, m = _fields(x)
    y = _pack(_quadratic("rcp", rows, m), -e - QUADRATICS["rcp"].fraction_bits)
    magnitude = np.select([x == 0, np.isinf(x)], [np.inf, 0], y)
    return np.asarray(np.copysign(magnitude, x))


def _rsq(rows: Array, x: Array) -> Array:
    e, m = _fields(x)
    position, bits = e % 2 * _ONE + m, QUADRATICS["rsq"].fraction_bits
    total = np.where(position == 0, 1 << bits, _quadratic("rsq", rows, position))
    y = _pack(total, -(e // 2) - bits)
    return np.select([x == 0, x < 0, np.isinf(x)], [np.copysign(np.inf, x), np.nan, 0], y)


def _sqrt(rows: Array, x: Array) -> Array:
    e, m = _fields(x)
    total = _quadratic("sqrt", rows, e % 2 * _ONE + m)
    y = _pack(total, e // 2 - QUADRATICS["sqrt"].fraction_bits)
    return np.select([x == 0, x < 0, np.isinf(x)], [x, np.nan, np.inf], y)


def _lg2(rows: Array, x: Array) -> Array:
    e, m = _fields(x)
    dropped = QUADRATICS["lg2"].fraction_bits - _LG2_FRACTION_BITS
    t = (_quadratic("lg2", rows, m) >> dropped) + (e << _LG2_FRACTION_BITS)
    y = np.where(t < 0, -_pack(-t - 1, -_LG2_FRACTION_BITS), _pack(t, -_LG2_FRACTION_BITS))
    return np.select([x == 0, x < 0, np.isinf(x), x == 1], [-np.inf, np.nan, np.inf, 0], y)


def _sine(rows: Array, x: Array, quarters_ahead: int) -> Array:
    """The sine of |x| turns and so many quarters more."""
    within_turn = np.where(np.isfinite(x), np.abs(x), 0) % 1
    quadrant, f = np.divmod((within_turn * 4 * _ONE).astype(np.int64), _ONE)
    quadrant = quadrant + quarters_ahead
    f = np.where(quadrant & 1, _ONE - 1 - f, f)
    y = _pack(_quadratic("sin", rows, f), -QUADRATICS["sin"].fraction_bits)
    return np.select([np.isinf(x), quadrant & 2 != 0], [np.nan, -y], y)


_INSTRUCTIONS: dict[MufuOp, Callable[[Array, Array], Array]] = {
    "ex2": _ex2,
    "rcp": _rcp,
    "rsq": _rsq,
    "sqrt": _sqrt,
    "lg2": _lg2,
    "sin": lambda rows, x: _sine(rows, x, 0) * np.copysign(1, x),
    "cos": lambda rows, x: _sine(rows, x, 1),
}


def mufu(function: MufuFunction, x: Floats) -> Floats:
    with np.errstate(invalid="ignore"):  # Signalling NaNs
        wide = x.astype(np.float64)
        wide = np.where(np.abs(wide) < _SMALLEST_NORMAL, np.copysign(0, wide), wide)
        y = np.asarray(_INSTRUCTIONS[function.op](function.rows, wide), np.float32)
    return np.where(np.isnan(x) | np.isnan(y), _NAN_BITS, y.view(np.uint32)).view(np.float32)
