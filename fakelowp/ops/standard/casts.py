"""Conversions between dtypes."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import ml_dtypes
import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import DTYPE_FORMATS, FP32, is_float
from fakelowp.ops.core.checks import dtype_of
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator

# Of TensorProto.DataType: all but strings and complex numbers.
_DataType = Literal[
    1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28
]  # fmt: skip
_RoundMode = Literal["up", "down", "nearest"]  # Applies only to e8m0.

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_E8M0_BIAS, _E8M0_LARGEST, _E8M0_NAN = 127, 254, 255
_BELOW_A_BYTE = {np.dtype(getattr(ml_dtypes, name)) for name in ("int2", "uint2", "int4", "uint4")}


def _integers_to_double(x: Array) -> Array:
    """Exact up to 2^53, and rounded to odd beyond, so that the next rounding is the only one."""
    if x.dtype.itemsize == 8:
        x = np.where((x >= 2**53) | (x <= -(2**53)), (x >> 11 | (x & 2047 != 0)) << 11, x)
    return x.astype(np.float64)


def to_integers(x: Array, dtype: np.dtype[Any]) -> Array:
    """Truncates. What C leaves undefined is fixed as GPUs have it: saturate, and NaN gives 0."""
    limits = np.iinfo(dtype)
    x = x.astype(np.float64)
    x = np.where(np.isnan(x), 0, x)
    too_large = x >= float(limits.max)
    truncated = np.where(too_large, 0, np.maximum(x, limits.min)).astype(dtype)
    return np.where(too_large, dtype.type(limits.max), truncated)


def _to_e8m0(x: Array, saturate: bool, mode: _RoundMode) -> Array:
    """A power of two near the magnitude. A tie goes up."""
    magnitude = np.abs(x.astype(np.float64))
    fraction, exponent = np.frexp(magnitude)
    goes_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[mode]
    code = np.select(
        [magnitude == 0, np.isinf(magnitude)], [-1, _E8M0_NAN], exponent - 1 + goes_up + _E8M0_BIAS
    )
    limited = code.clip(0, _E8M0_LARGEST)
    is_number = ~np.isnan(magnitude) & (saturate | (limited == code))
    return np.asarray(np.where(is_number, limited, _E8M0_NAN).astype(np.uint8).view(E8M0))


def convert(
    ctx: Context, x: Array, dtype: np.dtype[Any], saturate: bool = True, mode: _RoundMode = "up"
) -> Array:
    if x.dtype == E8M0 or x.dtype in _BELOW_A_BYTE:
        x = x.astype(np.float32 if x.dtype == E8M0 else np.int8)
    if dtype in _BELOW_A_BYTE:  # The low bits, as in onnxruntime.
        return convert(ctx, x, np.dtype(np.int32)).astype(dtype)
    if dtype == E8M0:
        return _to_e8m0(convert(ctx, x, np.dtype(np.float64)), saturate, mode)
    if not is_float(x.dtype) and not is_float(dtype):
        return x.astype(dtype)
    dtype = ctx.result_dtype(dtype)
    if ctx.numerics.results != "declared":
        x = ctx.store(x if is_float(x.dtype) else _integers_to_double(x))
    elif not is_float(x.dtype):
        x = x.astype(np.float64) if dtype == np.float64 else _integers_to_double(x)
    if dtype.kind in "iu":
        return to_integers(x, dtype)
    if format := DTYPE_FORMATS.get(dtype):
        saturates = saturate if format.bits <= 8 else ctx.numerics.saturate_results
        x = ctx.round(x, ctx.numerics.storing(format, saturates and format != FP32))
    return ctx.cast(x, dtype)


def _convert_before_24(
    ctx: Context, x: Array, dtype: np.dtype[Any], saturate: bool, mode: _RoundMode
) -> Array:
    """An infinity did not saturate in the fnuz formats, but became NaN."""
    y, format = convert(ctx, x, dtype, saturate, mode), DTYPE_FORMATS.get(dtype)
    if not format or format.specials != "fnuz" or ctx.numerics.legacy:
        return y
    return np.where(np.isinf(convert(ctx, x, np.dtype(np.float64))), dtype.type(np.nan), y)


def _cast(
    converter: Callable[..., Array],
    ctx: Context,
    x: Array,
    *,
    to: _DataType,
    saturate: int = 1,
    round_mode: _RoundMode = "up",
) -> Array:
    return converter(ctx, x, dtype_of(to), bool(saturate), round_mode)


def _cast_like(
    converter: Callable[..., Array],
    ctx: Context,
    x: Array,
    like: Array,
    *,
    saturate: int = 1,
    round_mode: _RoundMode = "up",
) -> Array:
    return converter(ctx, x, like.dtype, bool(saturate), round_mode)


_caster = partial(operator, like_newest=True, types_outputs=True, takes_float64=True)
for _since, _converter in (24, convert), (1, _convert_before_24):
    _caster("Cast", since=_since, truncates=True)(partial(_cast, _converter))
    _caster("CastLike", since=_since, control_inputs=[1])(partial(_cast_like, _converter))
