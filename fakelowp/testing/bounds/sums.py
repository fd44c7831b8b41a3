"""Rigorous limits on a sum whose order is unknown.

A sum of n terms takes at most n additions, whatever the order or the shape of the tree. No partial
sum is further from zero than the sum of the positive terms, or of the negative ones: the *peak*.
An addition errs by at most a fixed part of the peak's power of two, which the unit's precision
gives. So the sum errs by n times that, plus what rounding the products and underflow can add.

Where n additions could double the peak, the classical ((1 + u)^n - 1) times the sum of the
magnitudes may be smaller, and then that holds.

A block unit may be given a single product in each instruction, so each term may end a block. On
NVIDIA's, a block of m terms still loses only m steps: truncating the terms leaves a multiple of the
alignment's step, from which rounding the result takes at most its own step less that one.
"""

from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import FP32, Format, FormatLike, get_format
from fakelowp.arithmetic.orders import Order
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.arithmetic.units import (
    AlignedSum,
    BlockUnit,
    Chain,
    LaneSum,
    OddPairSum,
    PairwiseSum,
    PhasedSum,
    Unit,
    WidenedSum,
)
from fakelowp.errors import Unsupported
from fakelowp.kernels import reference
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import product_shape
from fakelowp.kernels.reference.products.dot import walks_in_order
from fakelowp.kernels.reference.products.tensix import multiplied_pieces
from fakelowp.kernels.reference.rounding import flush
from fakelowp.ops.api.arrays import product_numerics, to_declared, to_floats
from fakelowp.ops.core.context import matmul_shape
from fakelowp.testing.bounds.intervals import DOUBLE_ROUNDOFF, Interval, binade
from fakelowp.testing.compare.bounds import Bound

_FLUSHING = OddPairSum, PairwiseSum, PhasedSum  # Of subnormal operands, products and sums.
# CDNA3 aligns a term, aligns its lane and rounds the result, each at 24 bits, and twice more at 31.
_LANE_STEP = 3 * 2.0**-24 + 2 * 2.0**-31


class SumErrors(NamedTuple):
    """What a unit can lose in a sum of so many `terms`."""

    terms: int
    step: float  # In one addition, as a part of the partial sum's power of two.
    of_terms: float  # In all, as a part of the sum of the magnitudes.
    underflow: float  # For each term.
    largest: float  # What a partial sum can reach.
    truncates: bool = False  # Then no partial sum outgrows the exact peak.

    @property
    def growth(self) -> float:
        return float((1 + self.of_terms) * np.float64(1 + self.step) ** self.terms)

    @property
    def absolute(self) -> float:
        return self.terms * self.underflow * (1 if self.truncates else self.growth)

    def radius(self, magnitude: Array, peak: Array) -> Array:
        """NaN where some order overflows."""
        reach = (peak if self.truncates else peak * self.growth) + self.absolute
        by_peak = self.terms * self.step * binade(reach) + self.of_terms * magnitude
        radius = np.minimum(by_peak, (self.growth - 1) * magnitude) + self.absolute
        radius = radius + (self.terms + 4) * DOUBLE_ROUNDOFF * magnitude
        return np.where(peak + radius <= self.largest, radius, np.nan)


def _chain_errors(unit: Chain, terms: int) -> SumErrors:
    product, accumulator = unit.product, unit.accumulator
    lost = accumulator.smallest_normal if unit.flush_sums else accumulator.smallest_subnormal / 2
    if product:
        lost += product.smallest_normal if unit.flush_products else product.smallest_subnormal / 2
    largest = min(accumulator.max, (product or accumulator).max)
    # An exact product that no chain takes up is rounded by itself, like a sum.
    of_terms = (product or accumulator).eps / 2
    return SumErrors(terms, accumulator.eps / 2, of_terms, lost, largest)


def _aligned_errors(unit: AlignedSum, terms: int) -> SumErrors:
    alignment, result = 2.0**-unit.alignment_bits, unit.result
    truncates = unit.rounding == "toward_zero"
    step = max(alignment, result.eps if truncates else min(result.eps, result.eps / 2 + alignment))
    floor = max(2.0**unit.exponent_floor, result.smallest_normal)
    lost = 2 * (alignment * floor + result.smallest_subnormal)
    # A block's largest term also truncates c. And a chain's first block takes no addition's place.
    return SumErrors(terms, step, 2 * alignment + result.eps, lost, result.max, truncates)


def _block_errors(unit: BlockUnit, terms: int) -> SumErrors:
    if isinstance(unit, AlignedSum):
        return _aligned_errors(unit, terms)
    output = unit.output
    if isinstance(unit, WidenedSum):  # Two aligned steps, and then a plain addition.
        half = _aligned_errors(unit.step, terms)
        step = half.step + output.eps / 2
        return SumErrors(terms, step, 2 * half.of_terms, 2 * half.underflow, output.max)
    steps: dict[type[BlockUnit], float] = {LaneSum: _LANE_STEP, OddPairSum: output.eps}
    step = steps.get(type(unit), output.eps / 2)
    lost = 3 * (
        output.smallest_normal if isinstance(unit, _FLUSHING) else output.smallest_subnormal
    )
    return SumErrors(terms, step, 2 * step, lost, output.max)


def _phased_errors(unit: PhasedSum, terms: int) -> SumErrors:
    """Each term may have instructions to itself, one per phase, which align three values and round.

    Seven products of a group may each lose 2^-11 of the eighth, and a little in the later phases.
    """
    if unit.wormhole and unit.output == FP32:  # Its erratum can make a sum 16 times its terms.
        return SumErrors(terms, 0, np.inf, np.inf, unit.output.max)
    instructions = terms * len(unit.phases)
    alignment = 2.0**-24 + (0 if unit.output == FP32 else 2.0**-11)
    growth = (1 + 2.0**-8) * np.float64(1 + 4 * alignment + unit.output.eps / 2) ** instructions
    # A group that underflows is dropped, and a zero product weighs as two of the smallest values.
    smallest_weight = unit.input.smallest_normal**2
    lost = 3 * unit.output.smallest_normal + 3 * alignment * smallest_weight
    return SumErrors(terms, 0, float(growth - 1), len(unit.phases) * lost, unit.output.max)


def errors_of(unit: Unit, terms: int) -> SumErrors:
    if isinstance(unit, Chain):
        return _chain_errors(unit, terms)
    if isinstance(unit, PhasedSum):
        return _phased_errors(unit, terms)
    return _block_errors(unit, terms)


def flushes_operands(unit: Unit) -> bool:
    if isinstance(unit, Chain):
        return unit.flush_products
    return unit.flush_operands or isinstance(unit, _FLUSHING)


def as_multiplied(x: Array, unit: Unit, read: Conversion) -> Array:
    """An operand as the unit sees it, in float64."""
    x = reference.round(x, read).astype(np.float64)
    if not flushes_operands(unit):
        return x
    smallest = read.format.smallest_normal
    return flush(x, smallest) if isinstance(unit, Chain) else x * ~(np.abs(x) < smallest)


def as_aligned(sizes: Array, unit: Unit, side: int) -> Array:
    """A subnormal operand aligns the other products of its block as if it were normal."""
    if isinstance(unit, Chain | PhasedSum):
        return sizes
    return np.asarray(np.maximum(sizes, unit.inputs[side].smallest_normal * (sizes > 0)))


def _interval(exact: Array, magnitude: Array, aligned: Array, errors: SumErrors) -> Interval:
    peak = (magnitude + np.abs(exact)) / 2 + (aligned - magnitude)
    # The last factor covers what float64 has lost of the peak.
    radius = errors.radius(aligned, peak * (1 + (errors.terms + 4) * DOUBLE_ROUNDOFF))
    # Terms of one sign cannot sum to the other.
    low = np.where(exact == magnitude, np.maximum(exact - radius, 0), exact - radius)
    return Interval(low, np.asarray(exact + radius))


def unrounded_dot(
    a: Array, b: Array, c: Array | None, unit: Unit, read: tuple[Conversion, Conversion]
) -> Interval:
    a, b = as_multiplied(a, unit, read[0]), as_multiplied(b, unit, read[1])
    start, terms = 0 if c is None else c.astype(np.float64), a.shape[-1] + (c is not None)
    exact: Any = a @ b
    if isinstance(unit, PhasedSum):  # The bits that no phase multiplies are lost in any order.
        exact = sum(np.matmul(*multiplied_pieces(a, b, phase)) for phase in unit.phases)
    a, b = np.abs(a), np.abs(b)
    magnitude = aligned = a @ b + np.abs(start)
    if isinstance(unit, BlockUnit):
        aligned = as_aligned(a, unit, 0) @ as_aligned(b, unit, 1) + np.abs(start)
    return _interval(exact + start, magnitude, aligned, errors_of(unit, terms))


def dot_interval(
    a: Array,
    b: Array,
    c: Array | None,
    unit: Unit,
    read: tuple[Conversion, Conversion],
    write: Conversion,
    order: Order | None = None,
) -> Interval:
    """Partial sums that `order` rounds to fewer bits than float32's stay where it has them."""
    if order is None or order.narrowest == FP32:
        return unrounded_dot(a, b, c, unit, read).stored(write)

    def end(which: int) -> Array:
        def walk(start: Array, ks: slice) -> Array:
            return dot_interval(a[..., ks], b[..., ks, :], start, unit, read, TO_FP32)[which]

        shape = product_shape(a.shape, b.shape)
        return walks_in_order(order, unit, walk, shape, a.shape[-1], c)

    return Interval(end(0), end(1)).stored(write)


def sum_interval(
    x: Array, axis: Any, accumulator: Format, read: Conversion, write: Conversion
) -> Interval:
    x = reference.round(x, read).astype(np.float64)
    exact, magnitude = np.asarray(x.sum(axis)), np.abs(x).sum(axis)
    errors = _chain_errors(Chain(FP32, accumulator=accumulator), x.size // max(exact.size, 1))
    if accumulator == FP32:  # It holds each term exactly.
        errors = errors._replace(of_terms=0)
    return _interval(exact, magnitude, magnitude, errors).stored(write)


@ieee_defaults
def matmul_bound(a: ArrayLike, b: ArrayLike, *, profile: ProfileLike = DEFAULT_PROFILE) -> Bound:
    """Where `a @ b` lies if a device has the profile's unit, but sums in an order of its own.

    Args:
        a: The left operand, shaped as for `numpy.matmul`.
        b: The right one.
        profile: Gives the unit and the result's format; the operands' dtypes may choose them.

    Returns:
        An interval for each element of the product.

    Example: `assert_within(my_gemm(a, b), matmul_bound(a, b, profile="h100-bf16"))`.
    """
    left, right = to_floats(a, "a"), to_floats(b, "b")
    numerics = product_numerics(get_profile(profile), a, b)
    if numerics.quantized:
        raise Unsupported(
            "no bound is derived for a recipe; bound the dequantised operands' product"
        )
    shape = matmul_shape(left.shape, right.shape)
    left = left[None] if left.ndim == 1 else left
    right = right[:, None] if right.ndim == 1 else right
    rows = int(np.prod(left.shape[:-1])) if right.ndim == 2 else left.shape[-2]
    order = numerics.for_sum(left.shape[-1], rows, right.shape[-1]).products
    write = numerics.storage
    low, high = dot_interval(left, right, None, numerics.unit, numerics.operands, write, order)
    return Bound(low.reshape(shape), high.reshape(shape), write.format)


@ieee_defaults
def sum_bound(
    x: ArrayLike,
    axis: int | tuple[int, ...] | None = None,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    accumulator: FormatLike = "fp32",
) -> Bound:
    """Where `x.sum(axis)` lies, in any order.

    Args:
        x: The terms.
        axis: The axes to sum along; by default all.
        profile: Gives the format of the terms and of the result.
        accumulator: The format of the partial sums.

    Returns:
        An interval for each sum.

    Example: `assert_within(x.sum(1), sum_bound(x, 1, profile="fp32"))`.
    """
    chosen = get_profile(profile)
    numerics = chosen.resolve(NodeLabels("ReduceSum"), [to_declared(x, "x", chosen).dtype])
    read, write = numerics.load, numerics.storage
    ends = sum_interval(to_floats(x, "x"), axis, get_format(accumulator), read, write)
    return Bound(*ends, write.format)
