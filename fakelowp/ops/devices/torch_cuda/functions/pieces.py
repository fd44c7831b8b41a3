"""What several of CUDA's functions are made of."""

import struct
from collections.abc import Sequence

from fakelowp.ops.core.formulas import Term


def from_bits(bits: int) -> float:
    value: float = struct.unpack("f", struct.pack("I", bits))[0]
    return value


def all_from_bits(*bits: int) -> tuple[float, ...]:
    return tuple(map(from_bits, bits))


SMALLEST_NORMAL = 2.0**-126
LN_2 = from_bits(0x3F317218)
LOG2_E = from_bits(0x3FB8AA3B)


def horner(t: Term, coefficients: Sequence[float]) -> Term:
    """A polynomial in fused multiply-adds, from its highest coefficient down."""
    first, second, *others = coefficients
    total = t.fma(first, second)
    for coefficient in others:
        total = total.fma(t, coefficient)
    return total


def split_exponent(x: Term, lowest: float) -> tuple[Term, Term]:
    """m and e with x = m * 2^e and lowest <= m < 2 * lowest, for a `lowest` from 1/2 to 1."""
    below = x.exponent()
    exponent = below + (x.scaled(-below) >= 2 * lowest)
    return x.scaled(-exponent), exponent


def is_odd(whole: Term) -> Term:
    half = whole * 0.5
    return (half - half.primitive("floor")).equals(0.5)
