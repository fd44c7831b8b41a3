"""Matrix units, one block at a time, in float64. Operands are [..., M, N, block] when broadcast.

Infinities and NaNs need no cases of their own: they pass through every step as IEEE 754 has it.

Aligning units look at exponents, not at values. An operand's exponent is that of its encoding, so
a subnormal has its format's smallest. A product's is the sum of its operands', which
docs/unit-algorithms.md calls its weight: products are not normalised. A zero has no say in the
alignment.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.units import (
    SCALE_MIN_EXPONENTS,
    AlignedSum,
    BlockUnit,
    ExactSum,
    FusedPairSum,
    LaneSum,
    OddPairSum,
    PairwiseSum,
    PhasedSum,
    WidenedSum,
)
from fakelowp.kernels.reference.products.tensix import phased_block
from fakelowp.kernels.reference.rounding import add_to_odd, convert, round_doubles

# Exponents below any real one. float64 has the first as a power of two, and the second stays below
# the first when any real exponent is added to it.
_LOWEST_EXPONENT = -500
_EXPONENT_OF_ZERO = 2 * _LOWEST_EXPONENT

# CDNA3. Each width counts the bits kept below the exponent that the step aligns to.
_LANE_TERM_BITS = 24  # Of a product, a lane's sum, and c.
_LANE_TOTAL_BITS = 32  # Of the sum of all products, when it meets c.
_LANE_RESULT_BITS = 31  # Of the normalised result, before it is rounded to float32.
_TWO_LANE_C_RANGE = 25  # With two lanes, a c more binades than this below the products is dropped.
_PRODUCT_OVERFLOW = 2.0**128

# Up to 65 terms of at most 24 bits add exactly in float64 if their sizes are within this ratio.
_EXACT_SPREAD = 2.0**22


def sum_by_blocks(
    a: Array, b: Array, c: Array, unit: BlockUnit, scales: tuple[Array, Array] | None
) -> Array:
    depth = a.shape[-1]
    # Put k last in both operands, and give each k its own copy of the scales.
    operands = [a, b.mT]
    if unit.flush_operands:
        operands = list(map(_flush_to_plus_zero, operands, unit.inputs))
    if scales and isinstance(unit, AlignedSum):
        run_of_k = np.arange(depth) // unit.scale_block
        operands += [scales[0][..., run_of_k], scales[1].mT[..., run_of_k]]

    # Pad k to whole blocks with +0, and set each row of A against each column of B.
    padded = [_pad_last_axis(x.astype(np.float64), -depth % unit.block) for x in operands]
    crossed = [x[..., None, :, :] if i % 2 else x[..., :, None, :] for i, x in enumerate(padded)]

    # Each block's rounded result is the next block's c.
    step = _STEPS[type(unit)]
    c = c.astype(np.float64)
    for k in range(0, depth, unit.block):
        block = [x[..., k : k + unit.block] for x in crossed]
        c = step(unit, c, *block).astype(np.float64)
    return c


def _flush_to_plus_zero(x: Array, format: Format) -> Array:
    return np.where(np.abs(x) < format.smallest_normal, 0, x)


def _pad_last_axis(x: Array, count: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count)])


def _exponent(x: Array, lowest: int) -> Array:
    return np.asarray(np.maximum(np.frexp(x)[1] - 1, lowest))


def _alignment_exponent(x: Array, lowest: int) -> Array:
    return np.where(x == 0, _EXPONENT_OF_ZERO, _exponent(x, lowest))


def _product_exponents(unit: BlockUnit, a: Array, b: Array) -> Array:
    lowest_a, lowest_b = (format.min_exponent for format in unit.inputs)
    return np.asarray(_alignment_exponent(a, lowest_a) + _alignment_exponent(b, lowest_b))


def _truncate(x: Array, last_bit: Array) -> Array:
    """Rounds toward zero, to a multiple of 2 ** last_bit."""
    return np.asarray(np.ldexp(np.trunc(np.ldexp(x, -last_bit)), last_bit))


def _round_down(x: Array, last_bit: Array) -> Array:
    """Rounds toward minus infinity, to a multiple of 2 ** last_bit."""
    return np.asarray(np.ldexp(np.floor(np.ldexp(x, -last_bit)), last_bit))


def _aligned(unit: AlignedSum, c: Array, a: Array, b: Array, *scales: Array) -> Array:
    """One block of an NVIDIA tensor core."""
    # Multiply exactly.
    terms, exponents = a * b, _product_exponents(unit, a, b)

    # Add each group exactly. Its exponent is 0 whatever its sum, unless all its products are zero.
    if unit.group > 1:
        groups = terms.reshape(*terms.shape[:-1], unit.block // unit.group, unit.group)
        terms, exponents = groups.sum(-1), np.where(groups.any(-1), 0, _EXPONENT_OF_ZERO)

    # Scales multiply the terms, and add to their exponents.
    if unit.scale:
        for per_k in scales:
            scale = per_k[..., :: unit.group]
            terms = terms * scale
            exponents = exponents + _alignment_exponent(scale, SCALE_MIN_EXPONENTS[unit.scale])

    # Truncate the terms and c below the largest exponent, and add them exactly.
    c_exponent = _alignment_exponent(c, unit.output.min_exponent)
    largest = np.maximum(exponents.max(-1, initial=unit.exponent_floor), c_exponent)
    last_bit = largest - unit.alignment_bits
    total = _truncate(c, last_bit) + _truncate(terms, last_bit[..., None]).sum(-1)

    # Round the sum. A zero is +0, and even truncation overflows to infinity.
    result = unit.result
    if unit.rounding == "nearest_even":
        return round_doubles(total, Conversion(result)) + 0.0
    d = _truncate(total, _exponent(total, result.min_exponent) - result.mantissa_bits)
    return np.where(np.abs(d) > result.max, d * np.inf, d + 0.0)


def _widened(unit: WidenedSum, c: Array, a: Array, b: Array) -> Array:
    """One block of fp8 through `mma.sync`."""
    # Run two fp16 steps from +0, on alternate pairs of k.
    first = np.arange(unit.block) % 4 < 2
    half = _aligned(unit.step, np.zeros_like(c), a[..., first], b[..., first])
    whole = _aligned(unit.step, half, a[..., ~first], b[..., ~first])

    # Add c as IEEE 754 does.
    return convert(add_to_odd(whole, c), Conversion(unit.output))


def _lanes(unit: LaneSum, c: Array, a: Array, b: Array) -> Array:
    """One block of CDNA3."""
    # Multiply exactly, but overflow where float32 would.
    products = a * b
    products = np.where(np.abs(products) >= _PRODUCT_OVERFLOW, products * np.inf, products)

    # Product k belongs to lane k mod lanes. Truncate below each lane's largest exponent, and add.
    by_lane = (*products.shape[:-1], unit.block // unit.lanes, unit.lanes)
    exponents = _product_exponents(unit, a, b).reshape(by_lane)
    lane_exponents = exponents.max(-2, initial=_LOWEST_EXPONENT)
    last_bits = lane_exponents[..., None, :] - _LANE_TERM_BITS
    lane_sums = _truncate(products.reshape(by_lane), last_bits).sum(-2)

    # Align the lanes with each other, rounding down from here on, and add them.
    total_exponent = lane_exponents.max(-1)
    total = _round_down(lane_sums, total_exponent[..., None] - _LANE_TERM_BITS).sum(-1)

    # Align that total and c. A zero c has float32's smallest exponent.
    c_exponent = np.where(c == 0, FP32.min_exponent, _exponent(c, FP32.min_exponent))
    largest = np.maximum(total_exponent, c_exponent)
    total = _round_down(total, largest - _LANE_TOTAL_BITS)
    c = _round_down(c, largest - _LANE_TERM_BITS)
    if unit.lanes == 2:
        c = np.where((c_exponent < largest - _TWO_LANE_C_RANGE) & np.isfinite(c), 0, c)

    # Add them, normalise and round down, and then round to the nearest float32.
    d = total + c + 0.0
    return _round_down(d, _exponent(d, FP32.min_exponent) - _LANE_RESULT_BITS).astype(np.float32)


def _exact(unit: ExactSum, c: Array, a: Array, b: Array) -> Array:
    """One block of CDNA1."""
    # Add in float64, which is exact for most blocks.
    terms = np.concatenate([c[..., None], a * b], axis=-1)
    total = terms.sum(-1) + 0.0

    # Add the others again exactly, and round to odd, so that only the last rounding counts.
    sizes = np.abs(terms)
    smallest = sizes.min(-1, initial=np.inf, where=terms != 0)
    inexact = (sizes.max(-1) > _EXACT_SPREAD * smallest) & np.isfinite(total)
    rows = terms[inexact].tolist()
    nearest = list(map(math.fsum, rows))
    rest = [math.fsum([*row, -s]) for row, s in zip(rows, nearest, strict=True)]
    total[inexact] = add_to_odd(np.array(nearest), np.array(rest))
    return np.asarray(total, np.float32)


def _pairwise(unit: PairwiseSum, c: Array, a: Array, b: Array) -> Array:
    """One block of CDNA2."""

    def flushed(x: Array) -> Array:
        return np.where(np.abs(x) < FP32.smallest_normal, np.copysign(np.float32(0), x), x)

    # Subnormal inputs count as +0.
    inputs = map(_flush_to_plus_zero, (a, b, c), (*unit.inputs, FP32))
    a, b, c = (x.astype(np.float32) for x in inputs)

    # Multiply, add neighbours, and add c, all in float32. A subnormal result keeps only its sign.
    terms = flushed(a * b)
    while terms.shape[-1] > 1:
        terms = flushed(terms[..., 0::2] + terms[..., 1::2])
    return flushed(c + terms[..., 0])


def _odd_pairs(unit: OddPairSum, c: Array, a: Array, b: Array) -> Array:
    """One BFDOT of Arm, or with two pairs, one BFMMLA."""

    def flushed(x: Array, format: Format) -> Array:
        return np.where(np.abs(x) < format.smallest_normal, np.copysign(0.0, x), x)

    def rounded(x: Array) -> Array:
        """Rounds to odd. What lies beyond float32's last binade becomes infinite all the same."""
        odd = round_doubles(flushed(x, FP32), Conversion(FP32), "odd")
        return np.where(np.abs(x) >= _PRODUCT_OVERFLOW, x * np.inf, odd)

    # Subnormal inputs keep only their signs.
    a, b, c = map(flushed, (a, b, c), (*unit.inputs, FP32))

    # Multiply, add each pair, and add that to c. Every one of these results is rounded.
    products = rounded(a * b)
    for k in range(0, unit.block, 2):
        pair = rounded(add_to_odd(products[..., k], products[..., k + 1]))
        c = rounded(add_to_odd(c, pair))
    return c


def _fused_pairs(unit: FusedPairSum, c: Array, a: Array, b: Array) -> Array:
    """One rank-2 update of POWER10 for each pair."""
    products, c = a * b, c.astype(np.float32)
    for k in range(0, unit.block, 2):
        # Round the pair's exact sum to the nearest float32, and add c as IEEE 754 does.
        c = c + add_to_odd(products[..., k], products[..., k + 1]).astype(np.float32)
    return c


_STEPS: dict[type, Callable[..., Any]] = {
    AlignedSum: _aligned,
    WidenedSum: _widened,
    LaneSum: _lanes,
    ExactSum: _exact,
    PairwiseSum: _pairwise,
    OddPairSum: _odd_pairs,
    FusedPairSum: _fused_pairs,
    PhasedSum: phased_block,
}
