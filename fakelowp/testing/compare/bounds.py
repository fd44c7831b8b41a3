"""Rigorous limits on a sum whose order is unknown.

A term passes through at most n roundings on its way into a sum of n terms, whatever the order or
the shape of the tree. With a relative error u for each, the sum is within ((1 + u)^n - 1) times
the sum of the magnitudes of the exact one, plus what underflow can add.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array, ArrayLike, Floats
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import FP32, Format, FormatLike, get_format
from fakelowp.arithmetic.selectors import NodeLabels
from fakelowp.arithmetic.units import (
    AlignedSum,
    BlockUnit,
    Chain,
    OddPairSum,
    PairwiseSum,
    PhasedSum,
    Unit,
)
from fakelowp.kernels import reference
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.reference.rounding import flush
from fakelowp.kernels.reference.tensix import multiplied_pieces
from fakelowp.ops.api.arrays import product_numerics, to_declared, to_floats
from fakelowp.ops.core.context import matmul_shape
from fakelowp.testing.compare.comparison import Comparison, Pair

_DOUBLE_ROUNDOFF = 2.0**-52
_FLUSHING = OddPairSum, PairwiseSum, PhasedSum  # Of subnormal operands, products and sums.


@dataclass(frozen=True)
class Bound:
    """Each element of a result lies from `low` to `high`. Both are NaN where anything can happen:
    where a term is not finite, or some order would overflow."""

    low: Array
    high: Array
    format: Format

    @ieee_defaults
    def check(self, actual: ArrayLike) -> Comparison:
        """Distances are measured from the nearer end."""
        values = to_floats(actual, "actual")
        # An actual of another shape is left for Pair to refuse.
        nearest = (
            self.low
            if values.shape != self.low.shape
            else np.where(np.isnan(values), self.low, np.clip(values, self.low, self.high))
        )
        pair = Pair(values, nearest, self.format)
        free = np.isnan(pair.expected)
        pair.distances[free] = 0
        return pair.judge(
            (pair.actual != pair.expected) & ~free, "from what any order of summation gives"
        )


class _Errors(NamedTuple):
    relative: float  # Of the sum of the magnitudes.
    absolute: float
    largest: float  # What a partial sum can reach.


def _chain_errors(unit: Chain, terms: int) -> _Errors:
    product, accumulator = unit.product, unit.accumulator
    growth = np.float64(1 + accumulator.eps / 2) ** terms * (
        1 + (product.eps / 2 if product else 0)
    )
    lost = accumulator.smallest_normal if unit.flush_sums else accumulator.smallest_subnormal / 2
    if product:
        lost += product.smallest_normal if unit.flush_products else product.smallest_subnormal / 2
    return _Errors(
        float(growth - 1),
        float(terms * lost * growth),
        min(accumulator.max, (product or accumulator).max),
    )


def _block_errors(unit: BlockUnit, terms: int) -> _Errors:
    """Each term, and the c beside it, may lose a step of alignment, and each may end a block."""
    step = 2.0 ** -getattr(unit, "alignment_bits", 22)
    result = unit.result if isinstance(unit, AlignedSum) else unit.output
    growth = np.float64(1 + 2 * step + 2 * result.eps) ** terms
    floor = max(2.0 ** getattr(unit, "exponent_floor", -126), result.smallest_normal)
    lost = (
        3 * result.smallest_normal
        if isinstance(unit, _FLUSHING)
        else 2 * (step * floor + result.smallest_subnormal)
    )
    return _Errors(float(growth - 1), float(terms * lost * growth), result.max)


def _phased_errors(unit: PhasedSum, terms: int) -> _Errors:
    """Each term may have instructions to itself, one per phase, which align three values and round.

    Seven products of a group may each lose 2^-11 of the eighth, and a little in the later phases.
    """
    if unit.wormhole and unit.output == FP32:  # Its erratum can make a sum 16 times its terms.
        return _Errors(np.inf, np.inf, unit.output.max)
    instructions = terms * len(unit.phases)
    alignment = 2.0**-24 + (0 if unit.output == FP32 else 2.0**-11)
    growth = (1 + 2.0**-8) * np.float64(1 + 4 * alignment + unit.output.eps / 2) ** instructions
    # A group that underflows is dropped, and a zero product weighs as two of the smallest values.
    smallest_weight = unit.input.smallest_normal**2
    lost = 3 * unit.output.smallest_normal + 3 * alignment * smallest_weight
    return _Errors(float(growth - 1), float(instructions * lost * growth), unit.output.max)


def _interval(
    exact: Array, magnitude: Array, terms: int, errors: _Errors, write: Conversion
) -> tuple[Floats, Floats]:
    radius = (errors.relative + (terms + 4) * _DOUBLE_ROUNDOFF) * magnitude + errors.absolute
    radius = np.where(magnitude + radius <= errors.largest, radius, np.nan)
    # Terms of one sign cannot sum to the other.
    low = np.where(exact == magnitude, np.maximum(exact - radius, 0), exact - radius)
    # The sum is a float32 inside the interval, and the last rounding is monotonic.
    inner = (
        reference.round(np.asarray(low), TO_FP32, "up"),
        reference.round(np.asarray(exact + radius), TO_FP32, "down"),
    )
    ends = [reference.round(end, write) for end in inner]
    unknown = np.isnan(ends[0]) | np.isnan(ends[1])
    return np.where(unknown, np.nan, ends[0]), np.where(unknown, np.nan, ends[1])


def dot_interval(
    a: Array,
    b: Array,
    c: Array | None,
    unit: Unit,
    read: tuple[Conversion, Conversion],
    write: Conversion,
) -> tuple[Floats, Floats]:
    a, b = (reference.round(x, to).astype(np.float64) for x, to in zip((a, b), read, strict=True))
    smallest = [format.smallest_normal for format in unit.inputs]
    if isinstance(unit, _FLUSHING) or (isinstance(unit, BlockUnit) and unit.flush_operands):
        a, b = (x * ~(np.abs(x) < limit) for x, limit in zip((a, b), smallest, strict=True))
    if isinstance(unit, Chain) and unit.flush_products:
        a, b = map(flush, (a, b), smallest)
    start, terms = 0 if c is None else c.astype(np.float64), a.shape[-1] + (c is not None)
    sizes = [np.abs(a), np.abs(b)]
    exact: Any = a @ b
    if isinstance(unit, Chain):
        errors = _chain_errors(unit, terms)
    elif isinstance(unit, PhasedSum):  # The bits that no phase multiplies are lost in any order.
        exact = sum(np.matmul(*multiplied_pieces(a, b, phase)) for phase in unit.phases)
        errors = _phased_errors(unit, terms)
    else:  # A subnormal operand aligns the others as if it were normal.
        sizes = [np.maximum(x, limit * (x > 0)) for x, limit in zip(sizes, smallest, strict=True)]
        errors = _block_errors(unit, terms)
    return _interval(exact + start, sizes[0] @ sizes[1] + np.abs(start), terms, errors, write)


def sum_interval(
    x: Array, axis: Any, accumulator: Format, read: Conversion, write: Conversion
) -> tuple[Floats, Floats]:
    x = reference.round(x, read).astype(np.float64)
    exact = np.asarray(x.sum(axis))
    terms = x.size // max(exact.size, 1)
    return _interval(
        exact,
        np.abs(x).sum(axis),
        terms,
        _chain_errors(Chain(FP32, accumulator=accumulator), terms),
        write,
    )


@ieee_defaults
def matmul_bound(a: ArrayLike, b: ArrayLike, *, profile: ProfileLike = DEFAULT_PROFILE) -> Bound:
    """Where `a @ b` lies if a device has the profile's formats, but sums in an order of its own."""
    left, right = to_floats(a, "a"), to_floats(b, "b")
    numerics = product_numerics(get_profile(profile), a, b)
    if numerics.quantized:
        raise ValueError(
            "no bound is derived for a recipe; bound the dequantised operands' product"
        )
    a, b = (reference.round(x, to) for x, to in zip((left, right), numerics.operands, strict=True))
    matmul_shape(a.shape, b.shape)
    return Bound(
        *dot_interval(a, b, None, numerics.unit, numerics.operands, numerics.storage),
        numerics.storage.format,
    )


@ieee_defaults
def sum_bound(
    x: ArrayLike,
    axis: int | tuple[int, ...] | None = None,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    accumulator: FormatLike = "fp32",
) -> Bound:
    """Where `x.sum(axis)` lies, in any order, with terms and result in the profile's storage."""
    chosen = get_profile(profile)
    to = chosen.resolve(NodeLabels("ReduceSum"), [to_declared(x, "x", chosen).dtype]).storage
    return Bound(*sum_interval(to_floats(x, "x"), axis, get_format(accumulator), to, to), to.format)
