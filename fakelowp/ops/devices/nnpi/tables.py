"""Sigmoid, tanh and swish, interpolated in the device's tables.

Each depends on an fp16 value alone, so it is worked out once for all 65,536, and then looked up.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.conversions import TO_FP16
from fakelowp.arithmetic.devices.nnpi_tables import TableFunction, coefficients
from fakelowp.arithmetic.formats import FP16
from fakelowp.arithmetic.functions import CODES
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term, evaluate_function
from fakelowp.ops.core.implementations.operators import implementation
from fakelowp.ops.devices.nnpi.rounding import multiply_add

# The tanh table is indexed by the encoding of an fp16 magnitude.
_TANH_TABLE_START = 0x2740  # 0.0283; below it, tanh(x) is x.
_TANH_TABLE_END = 0x4482  # 4.508; from it on, tanh(x) is 1.
_TANH_CODES_PER_ENTRY = 64


class _Grid(NamedTuple):
    """Evenly spaced knots from `low` to `high`. x lies near knot number x * gain + offset.

    `gain` and `offset` are the device's fp16 figures for 1 / spacing and -low / spacing.
    """

    low: float
    high: float
    spacing: float
    gain: float
    offset: float


_SIGMOID = _Grid(low=-18, high=10, spacing=7 / 64, gain=9.140625, offset=164.5)
_SWISH = _Grid(low=-20.5, high=8, spacing=19 / 256, gain=13.4765625, offset=276.25)


def _half(x: Term) -> Term:
    return x.rounded(TO_FP16)


def _interval(position: Term, knots: Array) -> Term:
    """The number of the knot below `position`, which is never the last."""
    return position.primitive("floor").maximum(0).minimum(len(knots) - 2)


def _sigmoid(x: Term, knots: Array) -> Term:
    # Find the interval, and how far into it x lies. That fraction can fall outside [0, 1].
    x = x.maximum(_SIGMOID.low).minimum(_SIGMOID.high)
    j = _interval(_half(x.fma(_SIGMOID.gain, _SIGMOID.offset)), knots)
    start = _half(j * _SIGMOID.spacing + _SIGMOID.low)
    fraction = _half(_half(x - start) * _SIGMOID.gain)

    # Interpolate, rounding each knot's share.
    lower, upper = j.look_up(knots), (j + 1).look_up(knots)
    return _half(_half(upper * fraction) + _half((-fraction).fma(lower, lower)))


def _tanh_of_magnitude(x: Term, code: Term, bases: Array, slopes: Array) -> Term:
    # The high bits of the code choose a line, and the low bits a point on it.
    position = code - _TANH_TABLE_START
    j = (position / _TANH_CODES_PER_ENTRY).primitive("floor")
    remainder = position - j * _TANH_CODES_PER_ENTRY
    on_line = _half(remainder.fma(j.look_up(slopes), j.look_up(bases)))

    # The codes of infinity and NaN lie beyond the table, so both give 1.
    return x.where(code < _TANH_TABLE_START, on_line.where(code < _TANH_TABLE_END, 1))


def _swish(x: Term, knots: Array) -> Term:
    # Find the interval and the fraction as for the sigmoid, but by NNPI's multiply-add.
    limited = x.maximum(_SWISH.low)
    j = _interval(multiply_add(limited, _SWISH.gain, _SWISH.offset), knots)
    start = multiply_add(j, _SWISH.spacing, _SWISH.low)
    fraction = _half(_half(limited - start) * _SWISH.gain)

    # Interpolate. These knots are float32, and only the lower one is rounded first.
    lower, upper = _half(j.look_up(knots)), (j + 1).look_up(knots)
    y = _half(_half(upper * fraction) + multiply_add(-fraction, lower, lower))

    # Zeros, NaN and values beyond the table pass through.
    return x.where(x.equals(0), y.where(x <= _SWISH.high, x))


@cache
def _by_code(function: TableFunction, kernels: Kernels) -> bytes:
    ctx = Context(kernels, PROFILES["fp32"].resolve())
    codes = np.arange(CODES, dtype=np.uint16)
    if function == "tanh":
        positive = codes[: CODES // 2]
        x, code = ctx.float32(positive.view(np.float16)), ctx.float32(positive)
        y = _tanh_of_magnitude(x, code, *coefficients(function)).values
        return np.concatenate([y, -y]).tobytes()
    interpolated = _sigmoid if function == "sigmoid" else _swish
    return interpolated(
        ctx.float32(codes.view(np.float16)), *coefficients(function)
    ).values.tobytes()


def _entries(x: Term, *, table: TableFunction) -> list[Term]:
    values = _by_code(table, x.ctx.kernels)  # type: ignore[arg-type]
    return [x.look_up_code(FP16, values, raw_nan=True)]


def _looked_up(table: TableFunction, ctx: Context, x: Array) -> Array:
    check_float(x)
    return evaluate_function(_entries, ctx, x, table=table)[0]


@implementation("nnpi", "Sigmoid")
def sigmoid(ctx: Context, x: Array) -> Array:
    return _looked_up("sigmoid", ctx, x)


@implementation("nnpi", "Tanh")
def tanh(ctx: Context, x: Array) -> Array:
    return _looked_up("tanh", ctx, x)


@implementation("nnpi", "Swish")
def swish(ctx: Context, x: Array, *, alpha: float) -> Any:
    return _looked_up("swish", ctx, x) if alpha == 1 else NotImplemented
