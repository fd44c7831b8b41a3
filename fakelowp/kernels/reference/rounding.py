"""Rounding, on float64 values scaled so that the format's neighbours are integers."""

from collections.abc import Callable

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion, Rounding

# Each mode answers one question: does a magnitude of whole + fraction steps move away from zero?
_MOVES_AWAY: dict[Rounding, Callable[[Array, Array, Array], Array]] = {
    "nearest_away": lambda whole, fraction, negative: fraction >= 0.5,
    "toward_zero": lambda whole, fraction, negative: np.zeros_like(negative),
    "up": lambda whole, fraction, negative: (fraction > 0) & ~negative,
    "down": lambda whole, fraction, negative: (fraction > 0) & negative,
    "odd": lambda whole, fraction, negative: (fraction > 0) & (whole % 2 == 0),
}

# Where a finite value stops at the format's largest instead of overflowing.
_STAYS_FINITE: dict[Rounding, Callable[[Array], Array]] = {
    "toward_zero": np.isfinite,
    "odd": np.isfinite,
    "up": lambda x: np.isfinite(x) & (x < 0),
    "down": lambda x: np.isfinite(x) & (x > 0),
}


def round(
    x: Array,
    to: Conversion,
    rounding: Rounding | None = None,
    seed: int = 0,
    out: Floats | None = None,
) -> Floats:
    out = np.empty(x.shape, np.float32) if out is None else out
    out[...] = round_doubles(x.astype(np.float64), to, rounding, seed)
    return out


def convert(x: Array, to: Conversion) -> Floats:
    """`round`, but without a copy where float32 stays float32."""
    return np.asarray(x, np.float32) if to == TO_FP32 else round(np.asarray(x), to)


def round_doubles(
    x: Array, to: Conversion, rounding: Rounding | None = None, seed: int = 0
) -> Array:
    """From float64 to float64."""
    format, rounding = to.format, rounding or to.rounding
    step_exponent = np.maximum(np.frexp(x)[1] - 1, format.min_exponent) - format.mantissa_bits
    steps = np.ldexp(np.abs(x), -step_exponent)
    if rounding == "nearest_even":
        steps = np.rint(steps)
    else:
        fraction, whole = np.modf(steps)
        if rounding == "stochastic":
            steps = whole + (np.floor(fraction * 2**32) + random_bits(seed, x.shape) >= 2**32)
        else:
            steps = whole + _MOVES_AWAY[rounding](whole, fraction, np.signbit(x))
    magnitude = np.ldexp(steps, step_exponent)

    if (beyond := magnitude > format.max).any():
        stays_finite = rounding in _STAYS_FINITE and _STAYS_FINITE[rounding](x)
        magnitude = np.where(beyond, np.where(stays_finite, format.max, to.overflow), magnitude)
    rounded: Array = np.copysign(magnitude, x)
    if to.flush != "none":
        zero = np.copysign(0.0, x) if to.flush == "signed" else 0.0
        rounded = np.where(magnitude < format.smallest_normal, zero, rounded)
    return rounded + 0.0 if format.specials == "fnuz" else rounded


def random_bits(seed: int, shape: tuple[int, ...]) -> Array:
    """32 bits per element, from the seed and the element's row-major index.

    Each run of 2^32 elements takes its key from SplitMix64 (Steele, Lea and Flood). The
    multipliers that mix key and index are those of Wellons's lowbias32.
    """
    index = np.arange(np.prod(shape, dtype=np.int64), dtype=np.uint64)
    key = ((index >> 32) + 1) * 0x9E3779B97F4A7C15 + np.uint64(seed)
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    bits = index.astype(np.uint32) * 0x9E3779B9 + key.astype(np.uint32)
    bits = (bits ^ bits >> 16) * 0x7FEB352D + (key >> 32).astype(np.uint32)
    bits = (bits ^ bits >> 15) * 0x846CA68B
    mixed: Array = bits ^ bits >> 16
    return mixed.reshape(shape)


def add_to_odd(a: Array, b: Array) -> Array:
    """a + b in float64, rounded to odd, so that a later rounding acts as if on the exact sum."""
    total = np.asarray(a + b)
    b_share = total - a
    error = (a - (total - b_share)) + (b - b_share)
    needs_nudge = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    nudged: Array = np.nextafter(total, error * np.inf, out=total, where=needs_nudge)
    return nudged


def fma(a: Array, b: Array | float, c: Array | float, to: Conversion = TO_FP32) -> Floats:
    """a * b + c of float32 values, rounded once."""
    product = np.multiply(a, b, dtype=np.float64)
    return convert(add_to_odd(product, np.asarray(c, np.float64)), to)


def flush(x: Array, smallest_normal: float) -> Array:
    """Subnormals, -0 and NaN become +0."""
    return np.where(np.abs(x) >= smallest_normal, x, 0)
