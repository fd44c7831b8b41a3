"""sin and cos: the angle is reduced to a rest within an eighth of a turn, and its quarter turns.

Three fused multiply-adds reduce a small angle. For a large one the kernels multiply its 24 bits by
192 bits of 2 / pi, in integers, which is Payne and Hanek's method. No formula of float32 operations
says that well, so it is done here on integers too, for the large angles alone.
"""

import math

import numpy as np

from fakelowp._types import Floats
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.functions import function
from fakelowp.ops.devices.torch_cuda.functions.pieces import (
    all_from_bits,
    from_bits,
    horner,
    is_odd,
)

_LARGE_FROM = 105615
_QUARTERS_PER_RADIAN = from_bits(0x3F22F983)
_MINUS_QUARTER_TURN = all_from_bits(0xBFC90FDA, 0xB3A22168, 0xA7C234C5)  # In three parts.
_COSINE = all_from_bits(0x37CBAC00, 0xBAB607ED, 0x3D2AAABB, 0xBEFFFFFF, 0x3F800000)
_SINE = all_from_bits(0xB94D4153, 0x3C0885E4, 0xBE2AAAA8)

_TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041
_TWO_OVER_PI_BITS = 192
_MANTISSA_BITS = 24
_FRACTION_BITS = 62  # Of a quarter turn. Two more bits count the quarters.
# One float64 step above pi / 2, as the kernels have it.
_QUARTER_TURN = math.nextafter(math.pi / 2, math.inf)


def _reduce_large(angles: Floats) -> tuple[Floats, Floats]:
    fractions, exponents = np.frexp(np.abs(angles))
    mantissas = np.ldexp(fractions, _MANTISSA_BITS).astype(np.int64).astype(object)
    dropped = _TWO_OVER_PI_BITS + _MANTISSA_BITS - _FRACTION_BITS - exponents
    turns = (((mantissas * _TWO_OVER_PI) >> dropped.astype(object)) % 2**64).astype(np.uint64)

    # As a signed number, the fraction is the distance from the nearest quarter turn.
    fraction = (turns << 2).view(np.int64)
    is_before = fraction < 0
    quarters = (turns >> _FRACTION_BITS).astype(np.float32) + is_before
    distance = np.where(is_before, ~fraction, fraction).astype(np.float64)
    rest = np.ldexp(distance * _QUARTER_TURN, -64).astype(np.float32)
    return np.where(is_before ^ (angles < 0), -rest, rest), np.copysign(quarters, angles)


def _reduce(x: Term) -> tuple[Term, Term]:
    """The rest and the quarter turns."""
    angles = np.asarray(x.values)
    quarters, rest = (x * _QUARTERS_PER_RADIAN).primitive("rint") + 0, x
    for part in _MINUS_QUARTER_TURN:
        rest = quarters.fma(part, rest)
    is_large = np.isfinite(angles) & (np.abs(angles) >= _LARGE_FROM)
    if not is_large.any():
        return rest, quarters
    rests, all_quarters = np.array(rest.values), np.array(quarters.values)
    rests[is_large], all_quarters[is_large] = _reduce_large(angles[is_large])
    return x.ctx.float32(rests), x.ctx.float32(all_quarters)


def _sine(rest: Term, quarters: Term) -> Term:
    square = rest * rest
    sine = horner(square, _SINE).fma(square.fma(rest, 0), rest)
    y = horner(square, _COSINE).where(is_odd(quarters), sine)
    return (0 - y).where(is_odd((quarters * 0.5).primitive("floor")), y)


@function("torch-cuda.sin")
def sin(x: Term) -> Term:
    return _sine(*_reduce(x))


@function("torch-cuda.cos")
def cos(x: Term) -> Term:
    rest, quarters = _reduce(x)
    return _sine(rest, quarters + 1)
