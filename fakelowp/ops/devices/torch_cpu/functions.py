"""The elementary functions of PyTorch's vector code.

The methods and constants of exp, log and sin are those of SLEEF, by Naoki Shibata. erf is formula
7.1.26 of Abramowitz and Stegun.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from fakelowp.arithmetic.devices.torch_cpu import NAME
from fakelowp.arithmetic.formats import HALF_DTYPE_OF, Format
from fakelowp.arithmetic.functions import CODES
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.functions import function

_LOG2_E = 1.4426950408889634

_LN2_PARTS = 0.693145751953125, 1.428606765330187e-06
_EXP_SERIES = (
    0.000198527617612853646278381, 0.00139304355252534151, 0.00833336077630519867,
    0.0416664853692054749, 0.166666671633720398, 0.5,
)  # fmt: skip
_EXP_IS_ZERO, _EXP_IS_INFINITE = -104.5, 100

_QUICK_EXP_CORRECTION = (
    -0.079204240219773236, -0.22433836478672356, 0.30354260500649682, 0.00010703434948458272,
)  # fmt: skip
_LOG_OF_SMALLEST_NORMAL = -87.336548
_EXPONENT_BIAS = 127

_LN2_HIGH, _LN2_LOW = 0.69314718246459960938, -1.904654323148236017e-09
_LOG_SERIES = 0.3027294874, 0.3996108174, 0.6666694880

_PI_PARTS = 3.140625, 0.0009670257568359375, 6.2771141529083251953e-07, 1.2154201256553420762e-10
_SINE_SERIES = (
    2.6083159809786593541503e-06, -0.0001981069071916863322258, 0.00833307858556509017944336,
    -0.166666597127914428710938,
)  # fmt: skip
_LARGEST_SHORT_ANGLE = 39000

_ERF_SCALE = 0.3275911
_ERF_SERIES = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592

_GELU_CUBIC = 0.044715
_TANH_IS_ONE = 8.664339742


def _polynomial(x: Term, descending: Sequence[float]) -> Term:
    total = x.ctx.float32(descending[0])
    for coefficient in descending[1:]:
        total = total.fma(x, coefficient)
    return total


def _less_multiple(x: Term, count: Term, parts: Sequence[float]) -> Term:
    for part in parts:
        x = count.fma(-part, x)
    return x


@function(f"{NAME}.exp")
def exp(x: Term) -> Term:
    x = x.maximum(_EXP_IS_ZERO).minimum(_EXP_IS_INFINITE)
    twos = (x * _LOG2_E).primitive("rint")
    rest = _less_multiple(x, twos, _LN2_PARTS)
    return (1 + (rest * rest).fma(_polynomial(rest, _EXP_SERIES), rest)).scaled(twos)


def scalar_exp(x: Term) -> Term:
    return x.primitive("glibc_exp")


def quick_exp(x: Term) -> Term:
    """Attention's, for x up to 0. It writes x * log2(e), with a cubic correction, straight into
    the bits of a float: the whole part becomes the exponent, and the rest the mantissa."""
    twos = x * _LOG2_E
    correction = _polynomial(twos - twos.primitive("floor"), _QUICK_EXP_CORRECTION)
    biased = twos - correction + _EXPONENT_BIAS
    exponent = biased.primitive("floor")
    power = (biased - exponent + 1).scaled(exponent - _EXPONENT_BIAS)
    return x.ctx.float32(0).where(x < _LOG_OF_SMALLEST_NORMAL, power)


def _sum_and_error(a: Term, b: Term) -> tuple[Term, Term]:
    total = a + b
    of_b = total - a
    return total, (a - (total - of_b)) + (b - of_b)


@function(f"{NAME}.log")
def log(x: Term) -> Term:
    """twos * ln 2 + 2 atanh((m - 1) / (m + 1)). A `_low` is its namesake's rounding error."""
    ctx = x.ctx
    twos = x.exponent()
    twos = twos + (x.scaled(-twos) * (1 / 0.75)).exponent()
    m = x.scaled(-twos)
    base = twos * _LN2_HIGH
    base_low = twos.fma(_LN2_LOW, twos.fma(_LN2_HIGH, -base))

    above, above_low = _sum_and_error(ctx.float32(-1), m)
    below, below_low = _sum_and_error(ctx.float32(1), m)
    inverse = 1 / below
    ratio = above * inverse
    shortfall = (-below_low).fma(inverse, (-below).fma(inverse, 1))
    ratio_low = ratio.fma(shortfall, above_low.fma(inverse, inverse.fma(above, -ratio)))

    first = base + 2 * ratio
    first_low = base - first + 2 * ratio + base_low + 2 * ratio_low
    square = ratio * ratio
    higher = square * ratio * _polynomial(square, _LOG_SERIES)
    total = first + higher
    finite = total + (first - total + higher + first_low)
    return finite.where((x > 0) * (x < math.inf), x.accurate("log"))


def sin_of_16_bits(x: Term) -> Term:
    """For larger angles, the accurate sine rounds to the same 16 bits."""
    half_turns = (x * (1 / math.pi)).primitive("rint")
    rest = _less_multiple(x, half_turns, _PI_PARTS)
    is_even = (half_turns * 0.5).primitive("floor").equals(half_turns * 0.5)
    rest, square = rest.where(is_even, -rest), rest * rest
    sine = square * (_polynomial(square, _SINE_SERIES) * rest) + rest
    return sine.where((abs(x) < _LARGEST_SHORT_ANGLE) * (abs(x) > 0), x.accurate("sin"))


@function(f"{NAME}.erf")
def erf(x: Term) -> Term:
    t = 1 / abs(x).fma(_ERF_SCALE, 1)
    y = (-exp(-(x * x)) * t).fma(_polynomial(t, _ERF_SERIES), 1)
    return y * x.ctx.float32(1).copysign(x)


@function(f"{NAME}.sigmoid")
def sigmoid(x: Term) -> Term:
    return 1 / (1 + exp(-x))


@function(f"{NAME}.silu")
def silu(x: Term) -> Term:
    return x / (1 + exp(-x))


@function(f"{NAME}.gelu")
def gelu(x: Term) -> Term:
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def scalar_gelu(x: Term, format: Format) -> Term:
    """GELU of a 16-bit value. libm's erf rounds correctly where it shows; ours can just miss."""
    return x * 0.5 * (1 + x.look_up_code(format, _gelu_erfs(format)))


@cache
def _gelu_erfs(format: Format) -> bytes:
    """erf for each code. No value is so near a tie that the host's float64 erf could matter."""
    with np.errstate(all="ignore"):
        inputs = np.arange(CODES, dtype=np.uint16).view(HALF_DTYPE_OF[format]).astype(np.float32)
        arguments = (inputs * np.float32(math.sqrt(0.5))).tolist()
        return np.array(list(map(math.erf, arguments)), np.float32).tobytes()


def scalar_gelu_tanh(x: Term) -> Term:
    return 0.5 * x * (1 + _gelu_argument(x).accurate("tanh"))


def _gelu_argument(x: Term) -> Term:
    return math.sqrt(2 / math.pi) * (x * x * x).fma(_GELU_CUBIC, x)


@function(f"{NAME}.gelu_tanh")
def gelu_tanh(x: Term) -> Term:
    """SLEEF's tanh reaches 1 early. Its other errors never show in 16 bits."""
    z = _gelu_argument(x)
    return 0.5 * x * (1 + z.primitive("sign").where(abs(z) > _TANH_IS_ONE, z.accurate("tanh")))
