"""How a tensor's magnitudes are spread, from a sample that costs the same at any size."""

import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array

_SAMPLE = 1024
# The fields of a float64.
_FRACTION_BITS, _EXPONENT_MASK, _BIAS = 52, 0x7FF, 1023


class Histogram(NamedTuple):
    """Of the binary exponents in an evenly spaced sample of some 1,000 values.

    The tensor's largest finite magnitude is always counted, so a lone outlier shows.

    Attributes:
        lowest: The exponent of the first bin.
        counts: `counts[i]` values have a magnitude from `2 ** (lowest + i)` up to twice that.
        zeros: How many are zero.
        non_finite: How many are infinite or NaN.
    """

    lowest: int = 0
    counts: tuple[int, ...] = ()
    zeros: int = 0
    non_finite: int = 0


def sample_of(x: Array) -> Array:
    """Magnitudes, as float64. An odd stride does not fall in step with the rows."""
    flat = x.reshape(-1) if x.flags.c_contiguous else x.flat
    return np.abs(flat[:: max(1, x.size // _SAMPLE) | 1].astype(np.float64))


def least_of(sample: Array) -> float:
    """The least magnitude that is not zero, or 0 if there is none."""
    least = float(sample.min(initial=math.inf, where=sample > 0))
    return least if math.isfinite(least) else 0


def histogram_of(sample: Array, largest: float) -> Histogram:
    counts = np.bincount(sample.view(np.int64) >> _FRACTION_BITS, minlength=_EXPONENT_MASK + 1)
    if largest and not counts[top := math.frexp(largest)[1] - 1 + _BIAS]:
        counts[top] = 1
    used = counts[1:_EXPONENT_MASK].nonzero()[0] + 1
    first, end = (int(used[0]), int(used[-1]) + 1) if used.size else (_BIAS, _BIAS)
    return Histogram(
        first - _BIAS, tuple(counts[first:end].tolist()), int(counts[0]), int(counts[-1])
    )


def summed(histograms: Iterable[Histogram]) -> Histogram:
    """One histogram for several results, or several batches."""
    parts = list(histograms)
    lowest = min((part.lowest for part in parts if part.counts), default=0)
    aligned = ((0,) * (part.lowest - lowest) + part.counts for part in parts if part.counts)
    return Histogram(
        lowest,
        tuple(map(sum, zip_longest(*aligned, fillvalue=0))),
        sum(part.zeros for part in parts),
        sum(part.non_finite for part in parts),
    )
