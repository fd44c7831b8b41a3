"""Finds the expression behind a constant, from its values at several sizes."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import combinations
from typing import Any

import numpy as np
import sympy

from fakelowp.errors import Unsupported
from fakelowp.torch._private import fx
from fakelowp.torch.export.dynamic.axes import Expression, Point

_MOST_FACTORS = 4


def _products(factors: Sequence[Expression]) -> Iterator[Expression]:
    for count in range(1, _MOST_FACTORS + 1):
        yield from map(math.prod, combinations(factors, count))


def fitted_integer(
    values: Sequence[int], points: Sequence[Point], sizes: Sequence[Expression]
) -> Expression:
    """One of the `sizes` or a product of some; failing that, a linear function of such."""
    if len(set(values)) == 1:
        return sympy.Integer(values[0])
    columns = {p: [point.number(p) for point in points] for p in _products(sizes)}
    if same := [product for product, column in columns.items() if column == list(values)]:
        return same[0]
    other = next(i for i, value in enumerate(values) if value != values[0])
    for product, column in columns.items():
        if column[other] == column[0]:
            continue
        slope = Fraction(values[other] - values[0], column[other] - column[0])
        if all(
            y - values[0] == slope * (x - column[0]) for x, y in zip(column, values, strict=True)
        ):
            offset = values[0] * slope.denominator - slope.numerator * column[0]
            return fx.floor_divided(slope.numerator * product + offset, slope.denominator)
    raise Unsupported("a constant in it follows no size")


def fitted_float(
    values: Sequence[Any], points: Sequence[Point], shape: Sequence[Expression]
) -> Expression:
    """A count of elements along some axes, its reciprocal, or a variance's correction for it."""
    for count in _products(shape):
        for above, below in (count, 1), (1, count), (count, count - 1):
            with np.errstate(divide="ignore"):
                ratios = [np.divide(point.number(above), point.number(below)) for point in points]
            if all(y == y.dtype.type(ratio) for y, ratio in zip(values, ratios, strict=True)):
                return fx.true_divided(above, below)
    raise Unsupported("a constant in it follows no size")
