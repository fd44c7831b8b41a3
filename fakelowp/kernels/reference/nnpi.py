"""NNPI's multiply-add, table functions and layer normalisation. All values are float32."""

from functools import partial

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP16, Conversion
from fakelowp.arithmetic.devices.nnpi_tables import TableFunction, coefficients
from fakelowp.kernels.reference.rounding import convert, fma

_LANES = 32

h = partial(convert, to=TO_FP16)


def multiply_add(a: Array | float, b: Array | float, c: Array | float) -> Floats:
    """To fp16's precision by way of float64. It never overflows, and never gives -0."""
    t = np.multiply(a, b, dtype=np.float64) + c
    step_exponent = np.maximum(np.frexp(t)[1] - 1, -14) - 10
    return np.asarray(np.ldexp(np.rint(np.ldexp(t, -step_exponent)), step_exponent) + 0.0, "f4")


def mac(a: Floats, b: Floats, c: Floats, read: Conversion, write: Conversion) -> Floats:
    return convert(multiply_add(convert(a, read), b, c), write)


def _interval(position: Array, last: int) -> Array:
    return np.asarray(np.clip(np.floor(np.nan_to_num(position)), 0, last), np.intp)


def _sigmoid(v: Floats, knots: Floats) -> Array:
    u, gain = np.clip(v, -18, 10), 9.140625
    j = _interval(h(fma(u, gain, 164.5)), 254)
    p = h(h(u - h(j * 7 / 64 - 18)) * gain)
    return h(h(knots[j + 1] * p) + h(fma(-p, knots[j], knots[j])))


def _tanh(v: Floats, bases: Floats, slopes: Floats) -> Array:
    m = v.astype(np.float16).view(np.int16) & 0x7FFF
    j, r = np.divmod(np.clip(m, 10048, 17537) - 10048, 64)
    magnitude = np.select([m < 10048, m < 17538], [np.abs(v), h(fma(r, slopes[j], bases[j]))], 1)
    return np.asarray(np.copysign(magnitude, v))


def _swish(v: Floats, knots: Floats) -> Array:
    u, gain = np.maximum(v, -20.5), 13.4765625
    j = _interval(multiply_add(u, gain, 276.25), 382)
    p = h(h(u - multiply_add(19 / 256, j, -20.5)) * gain)
    y = h(h(knots[j + 1] * p) + multiply_add(-p, h(knots[j]), h(knots[j])))
    return np.where((v > 8) | (v == 0) | np.isnan(v), v, y)


def table_function(function: TableFunction, x: Floats) -> Floats:
    if function == "tanh":
        return _tanh(h(x), *coefficients(function))
    return (_sigmoid if function == "sigmoid" else _swish)(h(x), coefficients(function)[0])


def nnpi_layer_norm(
    x: Floats, affine: tuple[Floats, Floats] | None, epsilon: float, half: Conversion
) -> tuple[Floats, Floats, Floats]:
    r = partial(convert, to=half)
    x, share = r(x), r(np.asarray(1 / x.shape[1], np.float32))

    lanes = np.zeros((2, len(x), _LANES), np.float32)
    for first in range(0, x.shape[1], _LANES):
        chunk = x[:, first : first + _LANES]
        sums, squares = lanes[..., : chunk.shape[1]]
        sums[...] = multiply_add(chunk, share, sums)
        squares[...] = multiply_add(chunk, r(chunk * share), squares)
    while lanes.shape[-1] > 1:
        lanes = r(lanes[..., 0::2] + lanes[..., 1::2])
    mean, mean_square = lanes

    variance = _not_negative(multiply_add(mean, -mean, mean_square))
    deviation = r(np.sqrt(_not_negative(r(variance + r(np.asarray(epsilon, np.float32))))))
    y = r(r(x - mean) * r(1 / deviation))
    if affine:
        y = multiply_add(y, r(affine[0]), r(affine[1]))
    return y, mean[:, 0], deviation[:, 0]


def _not_negative(x: Floats) -> Floats:
    return np.where(x < 0, np.float32(0), x)
