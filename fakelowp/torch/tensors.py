"""Between torch's tensors and NumPy's arrays."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from fakelowp._types import Array
from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Spec

HALVES = torch.float16, torch.bfloat16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


@cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(numpy_dtype(tensor.dtype), tuple(map(int, tensor.shape)))


class Results(NamedTuple):
    """What an operator returns: a tensor, or `several` in a list, where some may be None."""

    specs: Sequence[Spec | None]
    several: bool

    @property
    def first(self) -> Spec:
        return next(spec for spec in self.specs if spec)


def results_of(example: Any) -> Results:
    several = isinstance(example, list | tuple)
    values = example if several else [example]
    if not all(y is None or (isinstance(y, torch.Tensor) and is_plain(y)) for y in values):
        raise Unsupported("a result is not a dense, real tensor")
    return Results([None if y is None else spec_of(y) for y in values], several)


def is_plain(tensor: torch.Tensor) -> bool:
    """Dense, and of a dtype that the operators take."""
    special = tensor.is_complex() or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not special


def has_floats(values: Sequence[Any]) -> bool:
    tensors = (x for x in values if isinstance(x, torch.Tensor))
    return any(x.is_floating_point() or x.is_complex() for x in tensors)


def as_array(x: torch.Tensor) -> Array:
    """A view of a CPU tensor. `x.numpy()` would forbid resizing its storage ever after."""
    dtype, x = numpy_dtype(x.dtype), x.detach().resolve_neg()
    if x.is_complex():
        return np.from_dlpack(x.resolve_conj())
    return np.from_dlpack(x.view(_INTEGERS[dtype.itemsize])).view(dtype)


def as_tensor(x: Array) -> torch.Tensor:
    """A tensor to copy from, which shares the array's memory where it can."""
    if not x.flags.writeable or min(x.strides, default=0) < 0:
        x = x.copy()
    if x.dtype.kind == "c":
        return torch.from_numpy(x)
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(torch_dtype(x.dtype))


def from_array(x: Array) -> torch.Tensor:
    return as_tensor(np.require(x, requirements=["C", "W"]))


def laid_out_like(x: Array, model: torch.Tensor) -> torch.Tensor:
    """`x` as a tensor with the strides and the offset of `model`, on which later views may rely."""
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
