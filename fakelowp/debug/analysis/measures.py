"""How far one tensor is from another, and whether that is too far."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.kernels import native

_STEPS_ALLOWED, _LOOSEST_DEFAULT = 8, 0.25


def is_numeric(x: object) -> bool:
    return isinstance(x, np.ndarray) and (is_float(x.dtype) or x.dtype.kind in "biu")


def as_floats(x: Array) -> Array:
    return x.astype(np.float32 if is_float(x.dtype) and x.itemsize <= 4 else np.float64, copy=False)


def largest_magnitude(x: Array) -> float:
    """Of the finite values."""
    top = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    return top if math.isfinite(top) else float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def _gaps(found: Array, wanted: Array) -> Array:
    """Infinite where only one side is finite."""
    gaps = np.abs(found.astype(np.float64) - wanted)
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


class Distance(NamedTuple):
    gap: float  # The largest difference.
    magnitude: float  # The largest finite one that is wanted.

    @property
    def relative(self) -> float:
        return self.gap if self.gap in (0, math.inf) else self.gap / (self.magnitude or self.gap)


def distance(found: Array, wanted: Array) -> Distance:
    found, wanted = as_floats(found), as_floats(wanted)
    if found.shape != wanted.shape:
        return Distance(math.inf, largest_magnitude(wanted))
    if found.dtype == wanted.dtype == np.float32:
        return Distance(*native.distance(found, wanted))
    return Distance(float(_gaps(found, wanted).max(initial=0)), largest_magnitude(wanted))


def relative_error(found: Mapping[str, Array], wanted: Mapping[str, Array]) -> float:
    return max((distance(found[name], x).relative for name, x in wanted.items()), default=0)


class Tolerance(NamedTuple):
    """As in numpy.allclose. An `atol` of None is `rtol` times each output's largest magnitude."""

    rtol: float
    atol: float | None

    def excess(self, found: Mapping[str, Array], wanted: Mapping[str, Array]) -> float:
        """The worst error as a multiple of what is allowed: above 1, the tolerance is missed."""
        return max(
            (self._excess(found[name], x) for name, x in wanted.items() if is_numeric(x)), default=0
        )

    def _excess(self, found: Array, wanted: Array) -> float:
        if found.shape != wanted.shape:
            return math.inf
        found, wanted = as_floats(found), as_floats(wanted)
        atol = self.rtol * largest_magnitude(wanted) if self.atol is None else self.atol
        gaps = _gaps(found, wanted)
        allowed = atol + self.rtol * np.where(np.isfinite(wanted), np.abs(wanted), 0)
        return float((gaps / allowed).max(initial=0, where=gaps > 0))

    def __str__(self) -> str:
        atol = "that share of the largest output" if self.atol is None else f"{self.atol:.3g}"
        return f"rtol {self.rtol:.3g}, atol {atol}"


def tolerance_for(step: float, rtol: float | None, atol: float | None) -> Tolerance:
    """By default eight times the `step` of the coarsest format, or 0 if bits must agree."""
    for name, value in ("rtol", rtol), ("atol", atol):
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {value}")
    return Tolerance(min(_STEPS_ALLOWED * step, _LOOSEST_DEFAULT) if rtol is None else rtol, atol)
