"""Intervals of real numbers, held in float64, and their way into a format."""

from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.kernels import reference
from fakelowp.kernels.reference.rounding import round_doubles

DOUBLE_ROUNDOFF = 2.0**-52


class Interval(NamedTuple):
    """An end that is NaN means that anything can happen."""

    low: Array
    high: Array

    @classmethod
    def around(cls, centre: Array, radius: Array | float) -> "Interval":
        return cls(np.asarray(centre - radius), np.asarray(centre + radius))

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high))

    def widened(self, relative: Array | float, absolute: Array | float = 0) -> "Interval":
        """The interval with an error on either side. An infinite end stays where it is."""
        low, high = (np.where(np.isinf(x), 0, np.abs(x) * relative + absolute) for x in self)
        return Interval(self.low - low, self.high + high)

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def times(self, other: "Interval") -> "Interval":
        corners = [x * y for x in self for y in other]
        return Interval(np.minimum.reduce(corners), np.maximum.reduce(corners))

    def joined(self, other: "Interval") -> "Interval":
        return Interval(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def at_least(self, limit: Array | float) -> "Interval":
        return Interval(np.maximum(self.low, limit), np.maximum(self.high, limit))

    def only_where(self, holds: Array) -> "Interval":
        return Interval(np.where(holds, self.low, np.nan), np.where(holds, self.high, np.nan))

    def stored(self, write: Conversion, held_in: Format = FP32) -> "Interval":
        """Where a value of `held_in` from inside lies after `write`, which is monotonic."""
        low = round_doubles(np.asarray(self.low, np.float64), Conversion(held_in), "up")
        high = round_doubles(np.asarray(self.high, np.float64), Conversion(held_in), "down")
        # Beyond the largest number, a kernel may have rounded either way.
        low = np.where(self.low < -held_in.max, -np.inf, low)
        high = np.where(self.high > held_in.max, np.inf, high)

        is_random = write.rounding == "stochastic"
        ends = Interval(
            reference.round(low, write, "down" if is_random else None),
            reference.round(high, write, "up" if is_random else None),
        )
        return ends.only_where(ends.low <= ends.high)


def binade(x: Array) -> Array:
    """The largest power of two that is not above the magnitude; 0, infinity and NaN stay."""
    is_ordinary = np.isfinite(x) & (x != 0)
    return np.where(is_ordinary, np.ldexp(0.5, np.frexp(x)[1]), np.abs(x))


def ulp(x: Array, format: Format) -> Array:
    return np.asarray(format.eps * np.maximum(binade(x), format.smallest_normal))
