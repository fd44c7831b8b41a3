"""Operators on bit patterns. Nothing here is rounded."""

from functools import partial
from typing import Any, Literal

import ml_dtypes
import numpy as np

from fakelowp._types import Array
from fakelowp.ops.core.checks import check_same_dtype, dtype_of
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator

_BYTE = 8


def _check_integers(*inputs: Array) -> None:
    check_same_dtype(*inputs)
    if inputs[0].dtype.kind not in "iu":
        raise TypeError(f"the inputs must be integers, not {inputs[0].dtype}; insert a Cast")


def _bitwise(ufunc: np.ufunc, ctx: Context, *inputs: Array) -> Array:
    _check_integers(*inputs)
    return np.asarray(ufunc(*inputs))


operator("BitwiseAnd")(partial(_bitwise, np.bitwise_and))
operator("BitwiseNot")(partial(_bitwise, np.invert))
operator("BitwiseOr")(partial(_bitwise, np.bitwise_or))
operator("BitwiseXor")(partial(_bitwise, np.bitwise_xor))


@operator("BitShift")
def bit_shift(ctx: Context, x: Array, y: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    """For a negative shift, or one beyond the width, NumPy and ONNX both shift every bit out."""
    return _bitwise(np.left_shift if direction == "LEFT" else np.right_shift, ctx, x, y)


def _width(dtype: np.dtype[Any]) -> int:
    """The dtype's width in bits. What is narrower than a byte still takes a whole one in NumPy."""
    if dtype.itemsize > 1 or dtype == np.bool:
        return _BYTE * dtype.itemsize
    return int((ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits)


@operator("BitCast", control_inputs=[0], types_outputs=True, takes_float64=True)
def bit_cast(ctx: Context, x: Array, *, to: int) -> Array:
    dtype = dtype_of(to)
    if dtype.hasobject or (width := _width(x.dtype)) != _width(dtype):
        raise TypeError(f"{x.dtype} and {dtype} do not have the same number of bits")
    if width < _BYTE:
        x = np.asarray(x.view(np.uint8) & (1 << width) - 1)
    return x.view(dtype)
