"""Element-wise comparison, by bits or in units in the last place."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

import ml_dtypes
import numpy as np

from fakelowp._messages import ShownAsText
from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.formats import (
    DTYPE_FORMATS,
    DTYPE_OF,
    Format,
    FormatLike,
    get_format,
    is_float,
)
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import to_numpy

IN_THEIR_BITS = "in their bits"
_WORST_SHOWN = 5
_FLOAT64 = np.finfo(np.float64)
_SPREAD = {
    "0 (sign of zero)": 0,
    "≤1": 1,
    "≤2": 2,
    "≤4": 4,
    "≤16": 16,
    "≤256": 256,
    "more": 1e300,
    "NaN or infinite": np.inf,
}


@dataclass(frozen=True)
class Comparison(ShownAsText):
    """How two arrays differ, as `fl.compare` finds it.

    `ok` means that no element differs; `status` also says whether that proves anything.

    Attributes:
        mismatches: The number of elements that differ.
        size: The number of elements.
        max_ulp: The largest distance found; infinite where only one side is finite.

    Examples:
        >>> fl.compare([np.nan], [np.nan]).status
        'inconclusive'
    """

    mismatches: int
    size: int
    max_ulp: float
    _explanation: str = field(repr=False)
    _has_evidence: bool = field(default=True, repr=False)

    @property
    def status(self) -> Literal["passed", "failed", "inconclusive"]:
        """It is inconclusive if all is NaN or empty, or a bound is too wide to judge anything."""
        if self.mismatches:
            return "failed"
        return "passed" if self._has_evidence else "inconclusive"

    @property
    def ok(self) -> bool:
        """Whether no element mismatches. An inconclusive comparison is ok; `status` tells."""
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._explanation


@ieee_defaults
def compare(
    actual: ArrayLike, expected: ArrayLike, *, format: FormatLike | None = None, max_ulp: float = 0
) -> Comparison:
    """Compares two arrays of the same shape. Any NaN equals any NaN.

    Distances count steps of `format`, by default the arrays' dtype (the coarser, if they differ).
    Nothing is rounded first: a value between two steps is a fraction of a step away. At
    `max_ulp=0`, +0 and -0 differ.

    Args:
        actual: An array or a tensor.
        expected: What it should be.
        format: The format whose steps are counted.
        max_ulp: The largest distance that is no mismatch.

    Returns:
        The mismatches. Print it to see the worst.

    Examples:
        >>> result = fl.compare([1.0, 2050.0], [1.0, 2048.0], format="fp16")
        >>> result.mismatches, result.max_ulp
        (1, 1)
    """
    if not isinstance(max_ulp, Real) or not float(max_ulp) >= 0:
        raise ValueError(f"max_ulp must be a number, 0 or more, not {max_ulp!r}")
    pair = Pair(actual, expected, format)
    if max_ulp:
        return pair.judge(pair.distances > max_ulp, f"by more than {max_ulp:g} ulp")
    return pair.judge(pair.differs, IN_THEIR_BITS)


def bits_differ(a: Array, b: Array) -> Array:
    """Marks the floats that do not have the same bits: +0 and -0 differ, and NaNs are equal."""
    same_number = (a == b) & (np.signbit(a) == np.signbit(b))
    return np.asarray(~(same_number | (np.isnan(a) & np.isnan(b))))


class Pair:
    """Two arrays, flattened, and how far apart their elements are."""

    def __init__(self, actual: ArrayLike, expected: ArrayLike, format: FormatLike | None) -> None:
        a, b = to_numpy(actual, "actual"), to_numpy(expected, "expected")
        if a.dtype == b.dtype == ml_dtypes.float8_e8m0fnu:  # It has no Format; its codes are steps.
            a, b = a.view(np.uint8), b.view(np.uint8)
        if a.shape != b.shape:
            raise ValueError(
                f"actual has shape {a.shape} and expected has shape {b.shape}; they must be equal,"
                " as comparisons never broadcast"
            )
        self.shape, self.floats = a.shape, is_float(a.dtype) and is_float(b.dtype)
        integers = all(x.dtype.kind in "biu" or "int" in x.dtype.name for x in (a, b))
        if not self.floats and not integers:
            raise TypeError(
                f"actual has dtype {a.dtype} and expected has dtype {b.dtype}; both must be"
                " floating-point, or both integer or boolean"
            )
        formats = [DTYPE_FORMATS[x.dtype] for x in (a, b) if x.dtype in DTYPE_FORMATS]
        coarsest = min(formats, key=lambda f: f.mantissa_bits, default=None)
        self.format = coarsest if format is None else get_format(format)
        a, b = (x.astype(np.float64 if self.floats else x.dtype).ravel() for x in (a, b))
        self.actual, self.expected = a, b
        self.differs = bits_differ(a, b) if self.floats else a != b
        self.distances = np.zeros(a.shape)
        self.distances[self.differs] = self._distances(a[self.differs], b[self.differs])

    def _distances(self, a: Array, b: Array) -> Array:
        if not self.floats:
            return np.asarray(np.abs(a.astype(object) - b.astype(object)).astype(np.float64))
        binade_a, steps_a = _position(a, self.format)
        binade_b, steps_b = _position(b, self.format)
        distances = np.abs((binade_a - binade_b) + (steps_a - steps_b))
        return np.where(np.isfinite(a) & np.isfinite(b), distances, np.inf)

    def judge(self, wrong: Array, how: str) -> Comparison:
        count, size, largest = int(wrong.sum()), wrong.size, float(self.distances.max(initial=0))
        lines = [self.summary(wrong, how)]
        if count:
            limits = list(_SPREAD.values())
            buckets = np.bincount(np.searchsorted(limits, self.distances[wrong]))
            spread = (f"{label}: {n:,}" for label, n in zip(_SPREAD, buckets, strict=False) if n)
            lines += [f"  {self.values_with_distance(position)}" for position in self.worst(wrong)]
            lines.append(f"  distances: {', '.join(spread)}")
        elif size and self.floats and np.isnan(self.expected).all():
            lines.append("  every element is NaN on both sides, which proves nothing")
        max_ulp = int(largest) if largest.is_integer() else largest
        return Comparison(count, size, max_ulp, "\n".join(lines), count_numbers(self.expected) > 0)

    def summary(self, wrong: Array, how: str) -> str:
        unit = f" ulp of {self.format or 'float64'}" if self.floats else ""
        return (
            f"{wrong.sum():,} of {wrong.size:,} elements differ {how};"
            f" the largest distance is {self.distances.max(initial=0):g}{unit}"
        )

    def worst(self, wrong: Array) -> list[int]:
        """The positions of the first few `wrong` elements, the most distant first."""
        positions = np.flatnonzero(wrong)
        order = np.argsort(-self.distances[positions], kind="stable")
        return list(positions[order[:_WORST_SHOWN]])

    def values_at(self, position: int) -> str:
        index = [int(i) for i in np.unravel_index(position, self.shape)]
        actual, expected = (
            _with_bits(x[position], self.format) if self.floats else x[position]
            for x in (self.actual, self.expected)
        )
        return f"at {index}: actual {actual}, expected {expected}"

    def values_with_distance(self, position: int) -> str:
        return f"{self.values_at(position)}, distance {self.distances[position]:g}"


def _position(x: Array, format: Format | None) -> tuple[Array, Array]:
    """Counts x's steps from zero as a sum of two parts, since float64 cannot count its own."""
    mantissa_bits = format.mantissa_bits if format else _FLOAT64.nmant
    lowest = format.min_exponent if format else _FLOAT64.minexp
    exponent = np.where(x == 0, lowest, np.maximum(np.frexp(x)[1] - 1, lowest))
    binades = np.copysign(np.ldexp(exponent - lowest + 0.0, mantissa_bits), x)
    return binades, np.ldexp(x, mantissa_bits - exponent)


def _with_bits(value: np.float64, format: Format | None) -> str:
    """Shows a value with its encoding in `format`, or in float32 or float64 if it has none."""
    dtypes = [DTYPE_OF[format]] if format in DTYPE_OF else []
    for dtype in *dtypes, np.dtype(np.float32), np.dtype(np.float64):
        encoded = np.array(value).astype(dtype)
        if np.array_equal(encoded.astype(np.float64), value, equal_nan=True):
            break
    return f"{float(value)!r} (0x{int(encoded.view(f'u{dtype.itemsize}')):0{2 * dtype.itemsize}x})"


@ieee_defaults
def count_numbers(x: Array) -> int:
    return int((~np.isnan(x)).sum()) if is_float(x.dtype) else x.size


def proves_nothing(outputs: Iterable[Array]) -> bool:
    """Whether the outputs are all empty or NaN.

    Integer outputs count only where there are no floats, since they may be indices of NaNs.
    """
    filled = [x for x in outputs if x.size]
    return not any(map(count_numbers, [x for x in filled if is_float(x.dtype)] or filled))
