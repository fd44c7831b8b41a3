"""How far one tensor is from another, and whether that is too far."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.kernels import native

_STEPS_ALLOWED, _LOOSEST_DEFAULT = 8, 0.25
# A small part of an output gets this many times `rtol` of its own scale, up to a limit.
_SLACK_OF_PARTS, _LOOSEST_OF_PARTS = 4, 0.5
# A logit that is this much larger makes its class 7.4 times as likely.
DECISIVE_MARGIN = 2.0


def is_numeric(x: object) -> bool:
    return isinstance(x, np.ndarray) and (is_float(x.dtype) or x.dtype.kind in "biu")


def as_one_tensor(x: object) -> object:
    """An output as real numbers, if it holds any: complex ones as pairs, narrow integers widened,
    and the members of a sequence or a map in a row."""
    if isinstance(x, list | dict):
        members = map(as_one_tensor, x.values() if isinstance(x, dict) else x)
        rows = [
            as_floats(y).ravel() for y in members if isinstance(y, np.ndarray) and is_numeric(y)
        ]
        return np.concatenate(rows) if rows else x
    if isinstance(x, float):
        return np.array(x)
    if not isinstance(x, np.ndarray) or is_numeric(x):
        return x
    if x.dtype.kind == "c":
        return np.stack([x.real, x.imag], -1)
    return x.astype(np.float32) if x.dtype.kind == "V" else x


def numbers_of(outputs: Mapping[str, Any]) -> list[Array]:
    tensors = map(as_one_tensor, outputs.values())
    return [x for x in tensors if isinstance(x, np.ndarray) and is_numeric(x)]


def as_floats(x: Array) -> Array:
    return x.astype(np.float32 if is_float(x.dtype) and x.itemsize <= 4 else np.float64, copy=False)


def largest_magnitude(x: Array) -> float:
    """The largest magnitude among the finite values."""
    if x.dtype == np.float32 and x.flags.c_contiguous:
        return native.distance(x, x)[1]
    top = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    return top if math.isfinite(top) else float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def gaps_between(found: Array, wanted: Array) -> Array:
    """Infinite where only one side is finite."""
    gaps = np.asarray(np.abs(found - wanted))
    if math.isfinite(gaps.max(initial=0)):
        return gaps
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
        # Transposed alike, they can be read in the order in which they lie.
        if found.strides == wanted.strides and not wanted.flags.c_contiguous:
            found, wanted = found.ravel("K"), wanted.ravel("K")
        return Distance(*native.distance(found, wanted))
    return Distance(float(gaps_between(found, wanted).max(initial=0)), largest_magnitude(wanted))


def relative_error(found: Mapping[str, Array], wanted: Mapping[str, Array]) -> float:
    return max((distance(found[name], x).relative for name, x in wanted.items()), default=0)


def lost_margins(found: Array, wanted: Array) -> Array:
    """For each row, by how much its largest value should have beaten the one that is found so."""
    chosen = np.take_along_axis(wanted, found.argmax(-1, keepdims=True), -1)
    return np.asarray(np.nan_to_num(wanted.max(-1) - chosen[..., 0]))


class Meaning(NamedTuple):
    """What an output holds, as far as that decides how it is judged.

    Attributes:
        scales: For each element, the largest magnitude among those of its kind; NaN for a label
            that is stored as a float. None if they are all of one kind.
        is_index: Its integers are indices, labels or flags, and not steps of a quantity.
        is_logits: Its user will take the largest of each row.
        least_scale: For an output that is zero but for rounding, the scale of its terms.
    """

    scales: Array | None = None
    is_index: bool = False
    is_logits: bool = False
    least_scale: float = 0


class Expected(dict[str, Array]):
    """A baseline's outputs by name, with what each of them holds."""

    def __init__(self, outputs: Mapping[str, Array], meanings: Mapping[str, Meaning]) -> None:
        super().__init__(outputs)
        self.meanings = meanings


def meaning_of(name: str, wanted: Mapping[str, Array]) -> Meaning:
    """Outputs that a user has supplied come without a graph, so their dtypes have to tell."""
    if isinstance(wanted, Expected):
        return wanted.meanings[name]
    dtype = wanted[name].dtype
    return Meaning(is_index=dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 2))


class Tolerance(NamedTuple):
    """As in numpy.allclose, but `rtol` is no excuse for a changed index.

    An `atol` of None is `rtol` times each output's largest magnitude, and less for a part of the
    output that has a smaller scale.
    """

    rtol: float
    atol: float | None

    def excess(self, found: Mapping[str, Array], wanted: Mapping[str, Array]) -> float:
        """The worst error as a multiple of what is allowed: above 1, the tolerance is missed.
        For indices it is 1 more than the number that have changed."""
        excesses = (
            self._excess(found[name], x, meaning_of(name, wanted))
            if is_numeric(x)
            else self._excess_of_other(as_one_tensor(found[name]), as_one_tensor(x))
            for name, x in wanted.items()
            if found[name] is not x
        )
        return max(excesses, default=0)

    def _excess_of_other(self, found: Any, wanted: Any) -> float:
        """Strings are labels."""
        if is_numeric(wanted):
            return self._excess(found, wanted, Meaning()) if is_numeric(found) else math.inf
        if _is_text(wanted) and np.shape(found) == wanted.shape:
            return _of_changes(found != wanted)
        return math.inf if _is_text(wanted) or is_numeric(found) else 0

    def _excess(self, found: Array, wanted: Array, meaning: Meaning) -> float:
        if found.shape != wanted.shape:
            return math.inf
        is_integer = not is_float(wanted.dtype)
        if meaning.is_index and not self.atol:
            return _of_changes(found != wanted)
        found, wanted = as_floats(found), as_floats(wanted)
        gaps = gaps_between(found, wanted)
        if meaning.is_index:
            return _of_changes(gaps > (self.atol or 0))
        allowed = self._absolute(wanted, meaning) + self.rtol * _finite(np.abs(wanted))
        if is_integer and self.rtol:  # The least error can tip a quantity into its next step.
            allowed = np.maximum(allowed, 1)
        excess = float((gaps / allowed).max(initial=0, where=gaps > 0))
        if self.atol is not None:
            return excess
        if meaning.scales is not None:
            excess = max(excess, _of_changes(np.isnan(meaning.scales) & (gaps > 0)))
        if meaning.is_logits:
            excess = max(excess, float(lost_margins(found, wanted).max()) / DECISIVE_MARGIN)
        return excess

    def _absolute(self, wanted: Array, meaning: Meaning) -> Array | float:
        if self.atol is not None:
            return self.atol
        overall = self.rtol * max(largest_magnitude(wanted), meaning.least_scale)
        if meaning.scales is None:
            return overall
        share = max(min(_SLACK_OF_PARTS * self.rtol, _LOOSEST_OF_PARTS), self.rtol)
        return np.asarray(np.fmin(share * meaning.scales, overall))

    def __str__(self) -> str:
        atol = "that share of the largest output" if self.atol is None else f"{self.atol:.3g}"
        return f"rtol {self.rtol:.3g}, atol {atol}"


def _is_text(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "OSU"


def _finite(x: Array) -> Array:
    return x if math.isfinite(x.max(initial=0)) else np.where(np.isfinite(x), x, 0)


def _of_changes(changed: Array) -> float:
    count = np.count_nonzero(changed)
    return float(count and count + 1)


def tolerance_for(step: float, rtol: float | None, atol: float | None) -> Tolerance:
    """The tolerance: by default eight `step`s of the coarsest format, or 0 for the same bits."""
    for name, value in ("rtol", rtol), ("atol", atol):
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {value}")
    return Tolerance(min(_STEPS_ALLOWED * step, _LOOSEST_DEFAULT) if rtol is None else rtol, atol)
