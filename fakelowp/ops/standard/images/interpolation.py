"""Interpolation along one axis: which pixels a coordinate draws on, and with what weights.

Coordinates and weights are never rounded to storage. They take only IEEE's basic operations.
"""

from collections.abc import Iterable
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term


class Tap(NamedTuple):
    pixel: Array
    weight: Array


def triangle(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def keys_cubic(distance: Array, a: float) -> Array:
    d = np.abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def normalized(taps: list[Tap]) -> list[Tap]:
    total = reduce(add, (tap.weight for tap in taps))
    return [Tap(tap.pixel, tap.weight / np.where(total == 0, 1, total)) for tap in taps]


def weighted_sum(ctx: Context, terms: Iterable[tuple[Array, Array]]) -> Term:
    """The sum over (pixels, weight) pairs, in their order."""
    return reduce(add, (ctx.float32(pixels) * ctx.float32(weight) for pixels, weight in terms))


def filter_axis(ctx: Context, x: Array, axis: int, taps: list[Tap]) -> Array:
    """Applies the taps along one axis, in float32. An index beyond an end reads the end."""
    trailing = (slice(None), *[None] * (x.ndim - 1 - axis))
    return weighted_sum(
        ctx, ((x.take(tap.pixel, axis, mode="clip"), tap.weight[trailing]) for tap in taps)
    ).values
