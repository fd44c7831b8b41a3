"""Float32 functions of the libraries that PyTorch calls on an x86 CPU, which work in float64.

glibc's `expf` is Szabolcs Nagy's published method. MKL is closed: its sine's form was guessed, and
the coefficients were fitted to its outputs by linear programming.
"""

from decimal import Context, Decimal
from math import pi

import numpy as np

from fakelowp._types import Array
from fakelowp.kernels.reference.formulas import elementary

_STEPS = 32  # Of the table, for each power of two.
_PRECISE = Context(prec=40)
_POWERS = np.array([float(_PRECISE.power(2, Decimal(i / _STEPS))) for i in range(_STEPS)])
_STEPS_PER_UNIT = 46.16624130844683  # 32 / ln 2
# A float32 times either part is exact, which stands in for a fused multiply-add.
_STEPS_PER_UNIT_HIGH = float(np.float32(_STEPS_PER_UNIT))
_STEPS_PER_UNIT_LOW = _STEPS_PER_UNIT - _STEPS_PER_UNIT_HIGH
_EXP2_CUBIC = 0.6931471806916203, 0.2402284522445722, 0.05550361559341535


def glibc_exp(x: Array) -> Array:
    x = np.clip(x, -elementary.EXP_LIMIT, elementary.EXP_LIMIT)
    steps = np.rint(x * _STEPS_PER_UNIT)
    r = (x * _STEPS_PER_UNIT_HIGH - steps + x * _STEPS_PER_UNIT_LOW) / _STEPS
    exponent, index = np.divmod(np.nan_to_num(steps).astype(np.int32), _STEPS)
    linear, square, cube = _EXP2_CUBIC
    fraction = (cube * r + square) * (r * r) + (linear * r + 1)
    return np.asarray(fraction * np.ldexp(_POWERS[index], exponent))


_LARGEST_ANGLE = 10000  # Beyond it MKL has another method, and these are the accurate functions.
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10
_SINE = -0.16666659550428337, 0.008333066246101976, -0.00019809602903419482, 2.605780641098888e-06


def _shifted_sine(angle: Array, half_turns: float) -> Array:
    """sin(angle + half_turns * pi). The nearest multiple of pi is found in float32."""
    shifted = angle.astype(np.float32) + np.float32(half_turns * pi)
    nearest = np.rint(shifted * np.float32(1 / pi)).astype(np.float64)
    r = angle - (nearest - half_turns) * _PI_HIGH - (nearest - half_turns) * _PI_LOW
    square = r * r
    series = _SINE[0] + square * (_SINE[1] + square * (_SINE[2] + square * _SINE[3]))
    sine = r + r * square * series
    return np.where(nearest % 2 == 1, -sine, sine)


def mkl_sin(x: Array) -> Array:
    near = _shifted_sine(np.abs(x), 0) * np.copysign(1, x)
    return np.where(np.abs(x) <= _LARGEST_ANGLE, near, elementary.sin(x))


def mkl_cos(x: Array) -> Array:
    return np.where(np.abs(x) <= _LARGEST_ANGLE, _shifted_sine(np.abs(x), 0.5), elementary.cos(x))
