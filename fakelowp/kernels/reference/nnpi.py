"""NNPI's multiply-add, table functions and layer normalisation. All values are float32."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP16, Conversion
from fakelowp.arithmetic.devices.nnpi_tables import TableFunction, coefficients
from fakelowp.arithmetic.formats import FP16
from fakelowp.kernels.reference.rounding import convert, fma

_LANES = 32

# The tanh table is indexed by the encoding of an fp16 magnitude.
_MAGNITUDE_MASK = 0x7FFF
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

_to_fp16 = partial(convert, to=TO_FP16)


def multiply_add(a: Array | float, b: Array | float, c: Array | float) -> Floats:
    """Rounds a * b + c to float64, then to fp16's precision. It never overflows or gives -0."""
    wide = np.multiply(a, b, dtype=np.float64) + c
    last_bit = np.maximum(np.frexp(wide)[1] - 1, FP16.min_exponent) - FP16.mantissa_bits
    return np.asarray(np.ldexp(np.rint(np.ldexp(wide, -last_bit)), last_bit) + 0.0, np.float32)


def mac(a: Floats, b: Floats, c: Floats, read: Conversion, write: Conversion) -> Floats:
    return convert(multiply_add(convert(a, read), b, c), write)


def _interval(position: Array, knots: Floats) -> Array:
    """The number of the knot below `position`, which is never the last."""
    return np.asarray(np.clip(np.floor(np.nan_to_num(position)), 0, len(knots) - 2), np.intp)


def _sigmoid(x: Floats, knots: Floats) -> Array:
    # Find the interval, and how far into it x lies. That fraction can fall outside [0, 1].
    x = np.clip(x, _SIGMOID.low, _SIGMOID.high)
    j = _interval(_to_fp16(fma(x, _SIGMOID.gain, _SIGMOID.offset)), knots)
    start = _to_fp16(j * _SIGMOID.spacing + _SIGMOID.low)
    fraction = _to_fp16(_to_fp16(x - start) * _SIGMOID.gain)

    # Interpolate, rounding each knot's share.
    lower, upper = knots[j], knots[j + 1]
    return _to_fp16(_to_fp16(upper * fraction) + _to_fp16(fma(-fraction, lower, lower)))


def _tanh(x: Floats, bases: Floats, slopes: Floats) -> Array:
    # The high bits of the code choose a line, and the low bits a point on it.
    code = x.astype(np.float16).view(np.int16) & _MAGNITUDE_MASK
    position = np.clip(code, _TANH_TABLE_START, _TANH_TABLE_END - 1) - _TANH_TABLE_START
    j, remainder = np.divmod(position, _TANH_CODES_PER_ENTRY)
    on_line = _to_fp16(fma(remainder, slopes[j], bases[j]))

    # The codes of infinity and NaN lie beyond the table, so both give 1.
    ranges = [code < _TANH_TABLE_START, code < _TANH_TABLE_END]
    return np.asarray(np.copysign(np.select(ranges, [np.abs(x), on_line], 1), x))


def _swish(x: Floats, knots: Floats) -> Array:
    # Find the interval and the fraction as for the sigmoid, but by NNPI's multiply-add.
    limited = np.maximum(x, _SWISH.low)
    j = _interval(multiply_add(limited, _SWISH.gain, _SWISH.offset), knots)
    start = multiply_add(_SWISH.spacing, j, _SWISH.low)
    fraction = _to_fp16(_to_fp16(limited - start) * _SWISH.gain)

    # Interpolate. These knots are float32, and only the lower one is rounded first.
    lower, upper = _to_fp16(knots[j]), knots[j + 1]
    y = _to_fp16(_to_fp16(upper * fraction) + multiply_add(-fraction, lower, lower))

    # Zeros, NaN and values beyond the table pass through.
    return np.where((x > _SWISH.high) | (x == 0) | np.isnan(x), x, y)


def table_function(function: TableFunction, x: Floats) -> Floats:
    if function == "tanh":
        return _tanh(_to_fp16(x), *coefficients(function))
    interpolate = _sigmoid if function == "sigmoid" else _swish
    return interpolate(_to_fp16(x), coefficients(function)[0])


def nnpi_layer_norm(
    x: Floats, affine: tuple[Floats, Floats] | None, epsilon: float, half: Conversion
) -> tuple[Floats, Floats, Floats]:
    to_storage = partial(convert, to=half)
    x, inverse_length = to_storage(x), to_storage(np.asarray(1 / x.shape[1], np.float32))

    # Element i adds its share of the mean and of the mean square to lane i mod 32.
    lanes = np.zeros((2, len(x), _LANES), np.float32)
    for first in range(0, x.shape[1], _LANES):
        chunk = x[:, first : first + _LANES]
        sums, squares = lanes[..., : chunk.shape[1]]
        sums[...] = multiply_add(chunk, inverse_length, sums)
        squares[...] = multiply_add(chunk, to_storage(chunk * inverse_length), squares)

    # Add neighbouring lanes until one is left.
    while lanes.shape[-1] > 1:
        lanes = to_storage(lanes[..., 0::2] + lanes[..., 1::2])
    mean, mean_square = lanes

    # Take the deviation from those two. Rounding can make the variance negative.
    variance = _not_negative(multiply_add(mean, -mean, mean_square))
    variance = to_storage(variance + to_storage(np.asarray(epsilon, np.float32)))
    deviation = to_storage(np.sqrt(_not_negative(variance)))

    # Normalise by the reciprocal. Nothing clamps the result of the affine step.
    y = to_storage(to_storage(x - mean) * to_storage(1 / deviation))
    if affine:
        y = multiply_add(y, to_storage(affine[0]), to_storage(affine[1]))
    return y, mean[:, 0], deviation[:, 0]


def _not_negative(x: Floats) -> Floats:
    return np.where(x < 0, np.float32(0), x)
