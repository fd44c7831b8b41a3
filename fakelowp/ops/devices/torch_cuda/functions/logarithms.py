"""log and log1p, which need no special-function unit; and pow, from a longer logarithm."""

import math

from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.functions import function
from fakelowp.ops.devices.torch_cuda.functions.pieces import (
    LN_2,
    LOG2_E,
    all_from_bits,
    from_bits,
    horner,
    is_odd,
    split_exponent,
)
from fakelowp.ops.devices.torch_cuda.mufu import mufu

_TWO_THIRDS = from_bits(0x3F2AAAAB)
_LOG = all_from_bits(
    0xBE055027, 0x3E1039F6, 0xBDF8CDCC, 0x3E0F2955, 0xBE2AD8B9, 0x3E4CED0B, 0xBE7FFF22, 0x3EAAAA78,
    0xBF000000,
)  # fmt: skip
_LOG1P = all_from_bits(
    0xBD39BF78, 0x3DD80012, 0xBE0778E0, 0x3E146475, 0xBE2A68DD, 0x3E4CAF9E, 0xBE800042, 0x3EAAAAE6,
    0xBF000000,
)  # fmt: skip
_TOWARD_ZERO = Conversion(FP32, rounding="toward_zero")

_ROOT_OF_HALF = from_bits(0x3F3504F3)
_LOG2_E_REST = from_bits(0x32A55E34)
_LOG2_SERIES = all_from_bits(0x3A2C32E4, 0x3B52E7DB, 0x3C93BB73, 0x3DF6384F)
_EXP2 = all_from_bits(
    0x391FCB8E, 0x3AAF85ED, 0x3C1D9856, 0x3D6357BB, 0x3E75FDEC, 0x3F317218, 0x3F800000
)
_LARGEST_POWER = 152  # Of two. Beyond it, a result is 0 or infinite.


def _with_limits(y: Term, argument: Term) -> Term:
    """`y`, but for the arguments whose logarithm is not finite."""
    y = y.where(argument < math.inf, argument).where(argument > 0, -math.inf)
    return y.where(argument >= 0, math.nan)


@function("torch-cuda.log")
def log(x: Term) -> Term:
    mantissa, exponent = split_exponent(x, _TWO_THIRDS)
    f = mantissa - 1
    return _with_limits(exponent.fma(LN_2, (f * horner(f, _LOG)).fma(f, f)), x)


@function("torch-cuda.log1p")
def log1p(x: Term) -> Term:
    """1 + x gives only the exponent, so that no digit of x is lost."""
    _, exponent = split_exponent(x.fma(1, 1, to=_TOWARD_ZERO), 0.75)
    f = x.scaled(-exponent) + (x.ctx.float32(1).scaled(-exponent) - 1)
    y = exponent.fma(LN_2, (f * horner(f, _LOG1P)).fma(f, f))
    return x.where(x.equals(0), _with_limits(y, x + 1))


def _long_log2(x: Term) -> tuple[Term, Term]:
    """log2 x as a sum of two floats, by the series in u = 2 (m - 1) / (m + 1)."""
    mantissa, exponent = split_exponent(x, _ROOT_OF_HALF)
    f, inverse = mantissa - 1, mufu("rcp", mantissa + 1)
    u = inverse * (f + f)
    u_rest = inverse * f.fma(-u, (f - u) * 2)
    series = u * u * horner(u * u, _LOG2_SERIES)

    high = u.fma(LOG2_E, exponent)
    low = u.fma(_LOG2_E_REST, u_rest.fma(LOG2_E, u.fma(LOG2_E, exponent - high)))
    low = u.fma(series, u_rest.fma(series * 3, low))
    total = high + low
    return total, low - (total - high)


def power(x: Term, y: Term) -> Term:
    """CUDA's powf: 2^(y log2 |x|), with the special cases of C."""
    size, constant = abs(x), x.ctx.float32
    high, low = _long_log2(size)
    product = high * y
    whole = product.primitive("rint")
    fraction = low.fma(y, high.fma(y, -product)) + (product - whole)
    result = horner(fraction, _EXP2).scaled(whole)

    # Beyond the range, and for x of 0 or infinity, only the sign of y log |x| counts.
    growth = y * (size - 1).primitive("sign")
    limit = constant(math.inf).where(growth > 0, constant(0).where(growth < 0, math.nan))
    result = result.where(abs(product) <= _LARGEST_POWER, limit)
    result = constant(1).where(size.equals(1) * abs(y).equals(math.inf), result)

    result = result.copysign(x).where(is_odd(y), result)
    has_no_root = (x < 0) * (size < math.inf) * (y > y.primitive("floor"))
    result = constant(math.nan).where(has_no_root, result)
    return constant(1).where(x.equals(1) + y.equals(0), result)
