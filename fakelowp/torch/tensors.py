"""Between torch's tensors and NumPy's arrays."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from fakelowp._types import Array
from fakelowp.graph.builders import Spec


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(numpy_dtype(tensor.dtype), tuple(map(int, tensor.shape)))


def is_plain(tensor: torch.Tensor) -> bool:
    """Dense, and of a dtype that the operators take."""
    return tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_quantized)


def from_array(x: Array) -> torch.Tensor:
    x = np.require(x, requirements=["C", "W"])
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))


def laid_out_like(x: Array, model: torch.Tensor) -> torch.Tensor:
    """With the strides and the offset of `model`, on which later views may rely."""
    values, offset = from_array(x), int(model.storage_offset())
    shape, strides = values.shape, tuple(map(int, model.stride()))
    if values.stride() == strides and not offset:
        return values
    span = (
        sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + 1
        if values.numel()
        else 0
    )
    result = values.new_zeros(offset + span).as_strided(shape, strides, offset)
    once = tuple(slice(None if step else 1) for step in strides)
    result[once] = values[once]
    return result
