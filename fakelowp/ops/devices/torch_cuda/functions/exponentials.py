"""The functions that rest on the special-function unit's 2^x, and its inverse square root."""

import math

from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.functions import function
from fakelowp.ops.devices.torch_cuda.functions.pieces import (
    LOG2_E,
    SMALLEST_NORMAL,
    all_from_bits,
    from_bits,
    horner,
)
from fakelowp.ops.devices.torch_cuda.mufu import mufu

_LOWEST_EXPONENT = -126
_EXPONENT_RANGE = 252
_LOG2_E_OVER_RANGE = from_bits(0x3BBB989D)
_LOG2_E_REST = from_bits(0x32A57060)

_LN_2_HIGH, _LN_2_REST = all_from_bits(0x3F317200, 0x35BFBE8E)
_EXPM1_UNREDUCED_BELOW = from_bits(0x3ED1EB85)
_EXPM1 = all_from_bits(0x3AB5EBE6, 0x3C095663, 0x3D2AABE3, 0x3E2AA9F6, 0x3EFFFFFE)
_OVERFLOWING_EXPONENT = 128
_VANISHING_EXPONENT = -25  # Below this power of two, nothing is left beside 1.

_TANH_POLYNOMIAL_BELOW = from_bits(0x3F19999A)
_TANH_IS_ONE_FROM = from_bits(0x41102CB4)
_TANH = all_from_bits(0x3C80F082, 0xBD563CAE, 0x3E085941, 0xBEAAA9ED, 0)

_ERF_POLYNOMIAL_BELOW = from_bits(0x3F8060FE)
_ERF = all_from_bits(
    0x38B1E96A, 0xBA574D20, 0x3BAAD5EA, 0xBCDC1BE7, 0x3DE718AF, 0xBEC093AC, 0x3E0375D3
)
_ERF_TAIL = all_from_bits(
    0x38EB4C3A, 0xBAAE005B, 0x3C09919F, 0xBD24D99A, 0x3E235519, 0x3F69B4F9, 0x3F210A14
)


@function("torch-cuda.exp")
def exp(x: Term) -> Term:
    """2^n * 2^f, with n a whole number that is limited to the normal exponents."""
    place = x.fma(_LOG2_E_OVER_RANGE, 0.5).maximum(0).minimum(1)
    # The kernels take the floor of the exact product. A multiplication that rounds down is slow.
    steps = (place * _EXPONENT_RANGE).primitive("floor")
    minus_n = -_LOWEST_EXPONENT - steps + (place.fma(-_EXPONENT_RANGE, steps) > 0)
    return mufu("ex2", x.fma(_LOG2_E_REST, x.fma(LOG2_E, minus_n))).scaled(-minus_n)


@function("torch-cuda.exp2")
def exp2(x: Term) -> Term:
    """The unit has no subnormal results, so those are squares."""
    is_subnormal = x < _LOWEST_EXPONENT
    power = mufu("ex2", (x * 0.5).where(is_subnormal, x))
    return (power * power).where(is_subnormal, power)


@function("torch-cuda.expm1")
def expm1(x: Term) -> Term:
    """2^n * expm1(r) + (2^n - 1). If 2^n would overflow, half of that is doubled."""
    n = (x * LOG2_E).primitive("rint").where(abs(x) >= _EXPM1_UNREDUCED_BELOW, 0)
    r = n.fma(-_LN_2_REST, n.fma(-_LN_2_HIGH, x))
    is_halved = n.equals(_OVERFLOWING_EXPONENT)
    power = mufu("ex2", n - is_halved)
    y = (r * horner(r, _EXPM1)).fma(r, r).fma(power, power - 1)
    y = (y + y).where(is_halved, y)
    y = y.where(n <= _OVERFLOWING_EXPONENT, math.inf).where(n >= _VANISHING_EXPONENT, -1)
    return x.where(x.equals(0), y)


@function("torch-cuda.tanh")
def tanh(x: Term) -> Term:
    size = abs(x)
    small = horner(x * x, _TANH).fma(x, x)
    large = mufu("rcp", mufu("ex2", size * (2 * LOG2_E)) + 1).fma(-2, 1)
    large = large.where(size < _TANH_IS_ONE_FROM, 1).copysign(x)
    return large.where(size >= _TANH_POLYNOMIAL_BELOW, small)


@function("torch-cuda.erf")
def erf(x: Term) -> Term:
    size = abs(x)
    small = horner(x * x, _ERF).fma(x, x)
    large = 1 - mufu("ex2", horner(size, _ERF_TAIL).fma(-size, -size))
    return large.copysign(x).where(size >= _ERF_POLYNOMIAL_BELOW, small)


@function("torch-cuda.rsqrt")
def rsqrt(x: Term) -> Term:
    """The unit takes a subnormal for zero, so those are scaled up first."""
    is_subnormal = abs(x) < SMALLEST_NORMAL
    root = mufu("rsq", (x * 2.0**24).where(is_subnormal, x))
    return (root * 2.0**12).where(is_subnormal, root)
