"""Tensors of a known layout as NumPy arrays, without asking PyTorch anything but an address."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fakelowp._types import Array
from fakelowp.torch.tensors import as_array, numpy_dtype

_CPU = torch.device("cpu")


class Layout:
    """The dtype, the shape and the strides of `like`."""

    def __init__(self, like: Tensor) -> None:
        self.dtype, self._shape, self._strides = like.dtype, tuple(like.shape), like.stride()
        self.array_dtype = numpy_dtype(like.dtype)
        size = self.array_dtype.itemsize
        self._byte_strides = tuple(step * size for step in self._strides)
        last = sum((n - 1) * step for n, step in zip(self._shape, self._strides, strict=True))
        self.is_empty = not like.numel()
        self._memory: Any = ctypes.c_char * (0 if self.is_empty else (last + 1) * size)

    def empty(self) -> Tensor:
        return torch.empty_strided(self._shape, self._strides, dtype=self.dtype, device=_CPU)

    def holding(self, values: Array) -> Tensor:
        """PyTorch allocates it: a tensor on NumPy's memory could never be resized."""
        x = self.empty()
        memory = self._memory.from_address(x.data_ptr())
        np.ndarray(self._shape, self.array_dtype, memory, 0, self._byte_strides)[...] = values
        return x

    def array(self, x: Tensor) -> Array:
        """A view of `x`, which has this layout. It takes a tenth of the time of `as_array`."""
        address = x.data_ptr()
        if not address or self.is_empty or x.is_neg():  # Its values are not in memory as they are.
            return as_array(x.clone())
        memory = self._memory.from_address(address)
        memory.owner = x
        return np.ndarray(self._shape, self.array_dtype, memory, 0, self._byte_strides)
