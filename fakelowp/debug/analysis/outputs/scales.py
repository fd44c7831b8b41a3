"""Finds, from its values alone, the elements of a tensor that live on a smaller scale.

An error is judged against the largest magnitude nearby, since a value that is small by chance has
the same absolute error as its neighbours. A value that is small by its nature does not, and the
largest of the whole tensor would excuse anything that happens to it. Two signs tell such values:

- A gap. Several binades are empty between them and the large ones, as beside a mask of -1e9. The
  k least of many random values fall b binades below the rest about once in 2^(k b) tensors.
- A channel. Along one axis, a slice has no zeros, varies, and still stays small, as scores do
  beside coordinates. A channel that a ReLU has nearly shut does not count.

The tail of an activation such as GELU shows both signs. So a scale is at least 1, except below a
mask, which no activation comes near.
"""

import numpy as np

from fakelowp._types import Array
from fakelowp.debug.analysis.measures import largest_magnitude

# Values up to this hide nothing. In particular, the tail of a distribution is no kind of its own.
_ORDINARY = 16.0
_LEAST_GAP, _EVIDENCE = 4, 12  # In binades, and in binades times values.
_CLUSTER = 8  # The binades below a gap whose values count as evidence for it.
_LEAST_SCALE, _MASK_EXPONENT = 1, 127 + 13  # The second is that of 8,192, with float32's bias.
_LEAST_SLICE, _MOST_CHANNELS = 16, 1024
_FRACTION_BITS, _EXPONENTS = 23, 256  # Of a float32.


def scales_within(x: Array) -> Array | None:
    """The scale of each part of float32 `x`, broadcasting to it; None if it has only one."""
    largest = largest_magnitude(x)
    if largest <= _ORDINARY:
        return None
    magnitudes = np.abs(x)
    scales = _across_gaps(magnitudes)
    for axis, length in enumerate(x.shape):
        if 1 < length <= _MOST_CHANNELS and x.size >= length * _LEAST_SLICE:
            scales = least(scales, _of_channels(x, magnitudes, axis, largest))
    return scales


def least(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else np.minimum(a, b)


def _across_gaps(magnitudes: Array) -> Array | None:
    exponents = magnitudes.view(np.int32) >> _FRACTION_BITS
    counts = np.bincount(exponents.ravel(), minlength=_EXPONENTS)
    counts[[0, -1]] = 0  # Zeros, infinities and NaN have no scale.
    used = counts.nonzero()[0]
    nearby, empty = np.convolve(counts, np.ones(_CLUSTER, int))[used[:-1]], np.diff(used) - 1
    gaps = ((empty >= _LEAST_GAP) & (empty * nearby >= _EVIDENCE)).nonzero()[0]
    if not gaps.size:
        return None
    by_exponent = np.full(_EXPONENTS, np.inf, np.float32)
    for gap in gaps:
        top, is_mask = used[gap], used[gap + 1] >= _MASK_EXPONENT
        scale = magnitudes.max(initial=0 if is_mask else _LEAST_SCALE, where=exponents == top)
        by_exponent[: top + 1] = np.minimum(by_exponent[: top + 1], scale)
    return np.asarray(by_exponent[exponents])


def _of_channels(x: Array, magnitudes: Array, axis: int, largest: float) -> Array | None:
    others = tuple(other for other in range(x.ndim) if other != axis)
    top = magnitudes.max(others, keepdims=True)
    if not (is_small := top * _ORDINARY < largest).any():
        return None
    varies = 2 * np.ptp(x, others, keepdims=True) >= top
    is_dense = magnitudes.min(others, keepdims=True) > 0
    return np.where(is_small & varies & is_dense, np.maximum(top, _LEAST_SCALE), np.float32(np.inf))
