"""Keeps drawn values between two bounds, without rejecting any draw.

A value outside is reflected at the bounds until it lies inside. That is done on its position among
the format's values, so a value of the format stays one, and a tie stays a tie.
"""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from fakelowp._types import Array, ArrayLike, Floats
from fakelowp.arithmetic.formats import Format
from fakelowp.kernels.float_state import ieee_defaults


@dataclass(frozen=True)
class Range:
    """A range of a format's values, with both ends. -0 counts as less than +0, as in hypothesis."""

    format: Format
    low: float
    high: float

    @classmethod
    @ieee_defaults
    def of(cls, format: Format, min_value: float | None, max_value: float | None) -> "Range":
        for name, bound in ("min_value", min_value), ("max_value", max_value):
            if bound is not None and not (isinstance(bound, Real | np.generic) and bound == bound):
                raise ValueError(f"{name} must be a number, not {bound!r}")
        low = -math.inf if min_value is None else float(min_value)
        high = math.inf if max_value is None else float(max_value)
        result = cls(format, low, high)
        first, last = result._end_positions
        if first > last or low > format.max or high < -format.max:
            raise ValueError(f"{format} has no finite value from {low!r} to {high!r}")
        return result

    @property
    def _end_positions(self) -> tuple[float, float]:
        low, high = self._position(
            np.clip([self.low, self.high], -self.format.max, self.format.max)
        )
        return math.ceil(low), math.floor(high)

    @property
    def is_bounded(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    @ieee_defaults
    def ends(self) -> list[float]:
        """The format's first and last value in the range; the one nearer to zero comes first."""
        ends = self.folded(self._value(np.array(self._end_positions, np.float64)))
        return sorted(ends.tolist(), key=abs)

    @ieee_defaults
    def folded(self, values: ArrayLike) -> Floats:
        """Folds finite values into the range. Zero goes to the nearest end, as shrinking does."""
        x = np.asarray(values, np.float64)
        first, last = self._end_positions
        span = last - first
        travelled = (self._position(x) - first) % max(2 * span, 1) if span else 0
        inside = np.where(x == 0, np.clip(0, first, last), last - np.abs(span - travelled))
        x = np.where((self.low <= x) & (x <= self.high), x, self._value(inside))
        if math.copysign(1, self.low) > 0:
            x = np.abs(x)
        elif math.copysign(1, self.high) < 0 and self.format.specials != "fnuz":
            x = -np.abs(x)
        return np.asarray(x, np.float32)

    def _position(self, x: Array) -> Array:
        """0 for zero, 1 for the smallest subnormal, and so on; with a fraction in between."""
        format, magnitude = self.format, np.abs(x)
        exponent = np.frexp(np.maximum(magnitude, format.smallest_normal))[1] - 1
        binades = exponent - format.min_exponent + np.ldexp(magnitude, -exponent)
        return np.asarray(np.copysign(binades / format.eps, x))

    def _value(self, position: Array) -> Array:
        binades = np.abs(position) * self.format.eps
        whole = np.maximum(np.floor(binades).astype(np.int32) - 1, 0)
        magnitude = np.ldexp(binades - whole, whole + self.format.min_exponent)
        return np.asarray(np.copysign(magnitude, position))
