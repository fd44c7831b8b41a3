"""Checks and conversions of inputs that several families share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.kernels.protocol import Packed


def integers(values: Array | Sequence[int] | None) -> list[int]:
    """A list of axes or extents, which older opsets give as an attribute and newer as an input."""
    return [] if values is None else [int(value) for value in np.ravel(values)]


def trailing_axes(x: Array, axis: int) -> range:
    return range(normalize_axis_index(axis, x.ndim), x.ndim)


def check_same_dtype(*inputs: Array | Packed) -> None:
    kinds = {"float" if is_float(x.dtype) else x.dtype for x in inputs}
    if len(kinds) > 1:
        raise TypeError("the inputs must have the same dtype; insert a Cast")


def check_float(*inputs: Array | None) -> None:
    if any(x is not None and not is_float(x.dtype) for x in inputs):
        raise TypeError("the inputs must be floating-point; insert a Cast")


def dtype_of(data_type: int) -> np.dtype[Any]:
    # Imported late, because the array functions use these operators and must not load onnx.
    from onnx.helper import tensor_dtype_to_np_dtype

    return tensor_dtype_to_np_dtype(data_type)


def per_channel(x: Array, *parameters: Array) -> list[Array]:
    """The parameters, shaped to broadcast along axis 1 of `x`."""
    if x.ndim < 2 or any(p.size != x.shape[1] for p in parameters):
        raise ValueError("X must have channels on axis 1, and each parameter one value per channel")
    return [p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters]


def checked_affine(
    x: Array, axis: int, gamma: Array | None, beta: Array | None
) -> tuple[Array, Array] | None:
    """Gamma and beta in the shape of the normalised axes, or None if there are neither."""
    check_float(x, gamma, beta)
    shape = x.shape[trailing_axes(x, axis).start :]
    if 0 in shape:
        raise ValueError("the normalised axes must not be empty")
    if gamma is None and beta is None:
        return None
    if gamma is None or beta is None or not gamma.size == beta.size == np.prod(shape):
        raise ValueError(f"gamma and beta must both have {np.prod(shape)} elements")
    return gamma.reshape(shape), beta.reshape(shape)
