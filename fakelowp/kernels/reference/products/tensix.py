"""Tenstorrent's matrix instruction, MVMUL, in float64. Operands are [..., M, N, block].

The left operand is what the vendor calls SrcB, and the right one SrcA. The multipliers are
narrower than a significand, so each phase multiplies one piece of either operand. A product's
weight comes from the operands' exponents and the phase alone, even if its pieces are zero.

The unit knows no subnormals, infinities or NaN. It takes the first for zeros, and the others for
numbers in the binade after the largest.
"""

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.units import PhasedSum
from fakelowp.kernels.reference.rounding import round_doubles

_LEFT_BITS, _RIGHT_BITS = 7, 5  # The widths of the pieces.
_GROUP, _GROUPS = 8, 2  # An instruction adds two groups of eight products.

# Each width counts the bits kept below the exponent that the step aligns to.
_GROUP_BITS = 10
_SUM_BITS = 23
_NARROW_SUM_BITS = 10  # With a 16-bit accumulator.

_NO_EXPONENT = FP32.min_exponent - 1  # Of a zero c, and of a group that underflows.
_NAN_SIGNIFICAND = 1.5  # The default NaN's.
_ERRATUM_FACTOR = 2.0**27  # Wormhole's.


def phased_block(unit: PhasedSum, c: Array, a: Array, b: Array) -> Array:
    """Each phase goes through the whole block, an instruction at a time."""
    a, b = map(_as_numbers, (a, b), unit.inputs)

    # A product with a zero weighs as if both exponent fields were 0.
    lowest = sum(format.min_exponent - 1 for format in unit.inputs)
    weights = np.where((a == 0) | (b == 0), lowest, _exponent(a) + _exponent(b))
    by_group = (*weights.shape[:-1], -1, _GROUPS, _GROUP)

    for phase in unit.phases:
        products = np.multiply(*multiplied_pieces(a, b, phase)).reshape(by_group)
        lowered = weights.reshape(by_group) - sum(_skipped_bits(phase))
        for i in range(products.shape[-3]):
            c = _instruction(unit, c, products[..., i, :, :], lowered[..., i, :, :])
    return c


def multiplied_pieces(a: Array, b: Array, phase: int) -> tuple[Array, Array]:
    """The parts of the operands' values that a phase multiplies."""
    skipped_a, skipped_b = _skipped_bits(phase)
    return (
        _top_bits(a, skipped_a + _LEFT_BITS) - _top_bits(a, skipped_a),
        _top_bits(b, skipped_b + _RIGHT_BITS) - _top_bits(b, skipped_b),
    )


def _instruction(unit: PhasedSum, c: Array, products: Array, weights: Array) -> Array:
    # Round each group's products below its largest weight, and add them.
    group_exponents = weights.max(-1)
    sums = _ties_away(products, group_exponents[..., None] - _GROUP_BITS).sum(-1)
    sums = np.where(group_exponents > _NO_EXPONENT, sums, 0)

    # Round the two sums and c below the largest exponent. A 16-bit accumulator rounds them twice.
    c = _as_numbers(c, FP32)
    common = np.maximum(group_exponents.max(-1), np.where(c == 0, _NO_EXPONENT, _exponent(c)))
    for bits in [_SUM_BITS] if unit.output == FP32 else [_SUM_BITS, _NARROW_SUM_BITS]:
        sums, c = _ties_upward(sums, common[..., None] - bits), _ties_away(c, common - bits)

    # Add them exactly.
    total = sums.sum(-1) + c
    if unit.wormhole:
        is_minus_one = total == -np.ldexp(1.0, common - _SUM_BITS)
        total = np.where(is_minus_one, total * _ERRATUM_FACTOR, total)

    # Round the result. One that is still subnormal is +0, and one that overflows is infinite.
    d = _ties_away(total, _exponent(total) - unit.output.mantissa_bits)
    return np.where(np.abs(d) < FP32.smallest_normal, 0, round_doubles(d, Conversion(unit.output)))


def _skipped_bits(phase: int) -> tuple[int, int]:
    """How many leading bits of the left and of the right operand a phase leaves out."""
    return _LEFT_BITS * (phase // 2), _RIGHT_BITS * (phase % 2)


def _as_numbers(x: Array, format: Format) -> Array:
    beyond = 2.0 ** (format.max_exponent + 1)
    x = np.nan_to_num(x, nan=_NAN_SIGNIFICAND * beyond, posinf=beyond, neginf=-beyond)
    return np.where(np.abs(x) < format.smallest_normal, 0, x)


def _exponent(x: Array) -> Array:
    return np.asarray(np.frexp(x)[1] - 1)


def _top_bits(x: Array, count: int) -> Array:
    fraction, exponent = np.frexp(x)
    return np.asarray(np.ldexp(np.trunc(np.ldexp(fraction, count)), exponent - count))


def _ties_upward(x: Array, last_bit: Array) -> Array:
    """Rounds to the nearest multiple of 2 ** last_bit."""
    return np.asarray(np.ldexp(np.floor(np.ldexp(x, -last_bit) + 0.5), last_bit))


def _ties_away(x: Array, last_bit: Array) -> Array:
    return np.asarray(np.copysign(_ties_upward(np.abs(x), last_bit), x))
