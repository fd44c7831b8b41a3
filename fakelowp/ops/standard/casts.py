"""Conversions between dtypes."""

from typing import Any, Literal

import numpy as np

from fakelowp.arithmetic.formats import DTYPE_FORMATS, Narrowing, is_float
from fakelowp.kernels.protocol import Array
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import operator
from fakelowp.ops.standard.checks import dtype_of

# Of TensorProto.DataType: bool, the integers of 8 bits or more, and the floats that have a sign.
_DataType = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16, 17, 18, 19, 20, 23]
_RoundMode = Literal["up", "down", "nearest"]  # Applies only to e8m0, which is not supported.


def _integers_to_double(x: Array) -> Array:
    """Exact up to 2^53, and rounded to odd beyond, so that the next rounding is the only one."""
    if x.dtype.itemsize == 8:
        x = np.where((x >= 2**53) | (x <= -(2**53)), (x >> 11 | (x & 2047 != 0)) << 11, x)
    return x.astype(np.float64)


def _to_integers(x: Array, dtype: np.dtype[Any]) -> Array:
    """Truncates. What C leaves undefined is fixed as GPUs have it: saturate, and NaN gives 0."""
    limits = np.iinfo(dtype)
    x = np.nan_to_num(x.astype(np.float64))
    too_large = x >= float(limits.max)
    truncated = np.where(too_large, 0, np.maximum(x, limits.min)).astype(dtype)
    return np.where(too_large, dtype.type(limits.max), truncated)


def convert(on: Machine, x: Array, dtype: np.dtype[Any], saturate: bool = True) -> Array:
    if not is_float(x.dtype) and not is_float(dtype):
        return x.astype(dtype)
    x = on.rounded(x if is_float(x.dtype) else _integers_to_double(x))
    if dtype.kind in "iu":
        return _to_integers(x, dtype)
    if format := DTYPE_FORMATS.get(dtype):
        x = on.kernels.round(x, Narrowing(format, saturate and format.bits <= 8))
    return x.astype(dtype, copy=False)


@operator("Cast", types_outputs=True)
def cast(
    on: Machine, x: Array, *, to: _DataType, saturate: int = 1, round_mode: _RoundMode = "up"
) -> Array:
    return convert(on, x, dtype_of(to), bool(saturate))


@operator("CastLike", parameters=[1], types_outputs=True)
def cast_like(
    on: Machine, x: Array, like: Array, *, saturate: int = 1, round_mode: _RoundMode = "up"
) -> Array:
    return convert(on, x, like.dtype, bool(saturate))
