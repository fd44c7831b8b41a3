"""A tensor's base, version, identity and storage."""

from typing import Any

import torch

from fakelowp.torch._private import extension


def base_of(x: torch.Tensor) -> torch.Tensor:
    base = x._base
    return x if base is None else base


def version_of(x: torch.Tensor) -> int | None:
    return None if x.is_inference() else x._version


def identity(x: torch.Tensor) -> int:
    """A number for the tensor which, unlike `id`, outlasts the Python object."""
    return int(x._cdata)


def storage_at(pointer: int, device: torch.device, size: int) -> Any:
    return extension._construct_storage_from_data_pointer(pointer, device, size)


def copy_view_flags(source: torch.Tensor, target: torch.Tensor) -> None:
    extension._set_conj(target, source.is_conj())
    extension._set_neg(target, source.is_neg())


def sparse_indices(x: torch.Tensor) -> torch.Tensor:
    return x._indices()


def sparse_values(x: torch.Tensor) -> torch.Tensor:
    return x._values()
