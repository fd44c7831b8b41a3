"""Sums along the last axis, in a device's order. Results keep that axis, with extent 1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.orders import Order
from fakelowp.kernels.reference.orders import Summation, of_arrays, rounded
from fakelowp.kernels.reference.rounding import fma


def sum_rows(order: Order, x: Array) -> Array:
    def extend(total: Array, terms: Sequence[int], accumulator: Format) -> Array:
        if accumulator == FP32:  # Unlike NumPy's sum, accumulate has to go in order.
            chain = np.concatenate([total, x[..., terms]], -1)
            return np.array(np.add.accumulate(chain, -1)[..., -1:])
        for k in terms:
            total = rounded(total + x[..., k, None], accumulator)
        return total

    return of_arrays((*x.shape[:-1], 1), extend).in_order(order, x.shape[-1])


def dot_rows(order: Order, x: Array, y: Array) -> Array:
    def extend(total: Array, terms: Sequence[int], accumulator: Format) -> Array:
        for k in terms:
            total = fma(x[..., k, None], y[..., k, None], total, Conversion(accumulator))
        return total

    return of_arrays((*x.shape[:-1], 1), extend).in_order(order, x.shape[-1])


class Moments(NamedTuple):
    """The mean of `terms` values, and the sum of their squared distances from it."""

    terms: int
    mean: Array
    squares: Array


def _rounded(moments: Moments, to: Format) -> Moments:
    return Moments(moments.terms, rounded(moments.mean, to), rounded(moments.squares, to))


def _merged(a: Moments, b: Moments, accumulator: Format) -> Moments:
    """The moments of both sets of terms, by the formula of Chan, Golub and LeVeque."""
    if not a.terms or not b.terms:
        return _rounded(a if a.terms else b, accumulator)
    share, gap = np.float32(b.terms) / np.float32(a.terms + b.terms), b.mean - a.mean
    between = gap * gap * (np.float32(a.terms) * share)
    merged = Moments(a.terms + b.terms, a.mean + gap * share, a.squares + b.squares + between)
    return _rounded(merged, accumulator)


def running_moments(order: Order, x: Array) -> Moments:
    """Welford's method."""

    def extend(moments: Moments, terms: Sequence[int], accumulator: Format) -> Moments:
        count, mean, squares = moments
        for k in terms:
            count, term = count + 1, x[..., k, None]
            gap = term - mean
            mean = rounded(mean + gap / np.float32(count), accumulator)
            squares = rounded(squares + gap * (term - mean), accumulator)
        return Moments(count, mean, squares)

    zero = np.zeros((*x.shape[:-1], 1), np.float32)
    return Summation(Moments(0, zero, zero), extend, _merged, _rounded).in_order(order, x.shape[-1])
