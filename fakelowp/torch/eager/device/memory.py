"""Device tensors are views of host memory. These functions cross over without copying."""

from collections.abc import Callable
from typing import Any

import torch

from fakelowp.torch._private import device_hooks, dispatch_keys, tensor_internals

DEVICE = "fakelowp"
_LOADING_PRIORITY = 5  # `torch.load` tries the lowest first, and PyTorch's own start at 10.
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_BY_ROWS = torch.Tensor.crow_indices, torch.Tensor.col_indices
_BY_COLUMNS = torch.Tensor.ccol_indices, torch.Tensor.row_indices
_COMPRESSED_INDICES = {
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}


def on_device(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == DEVICE


def host_storage(storage: Any) -> Any:
    if not storage.nbytes():  # A fresh one, which an `out=` argument may have to grow.
        return torch.empty(0, device="cpu").untyped_storage()
    if hasattr(storage, "host"):
        return storage.host
    # PyTorch has made this one around a pointer of ours, as it does when unpickling.
    return tensor_internals.storage_at(storage.data_ptr(), torch.device("cpu"), storage.nbytes())


def device_storage(host: Any) -> Any:
    storage = tensor_internals.storage_at(host.data_ptr(), torch.device(DEVICE, 0), host.nbytes())
    storage.host = host  # PyTorch keeps this Python object for as long as the storage lives.
    return storage


def attach(tensor: torch.Tensor, host: torch.Tensor, storage: Any = None) -> torch.Tensor:
    """Makes the device tensor a view like `host`."""
    storage = device_storage(host.untyped_storage()) if storage is None else storage
    dispatch_keys.redispatch(
        _SET, "CPU", tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def is_sparse(x: torch.Tensor) -> bool:
    return x.is_sparse or x.layout in _COMPRESSED_INDICES


def _sparse_like(x: torch.Tensor, cross: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The sparse tensor with each of its dense parts taken across by `cross`."""
    if x.is_sparse:
        parts = cross(tensor_internals.sparse_indices(x)), cross(tensor_internals.sparse_values(x))
        return torch.sparse_coo_tensor(
            *parts, x.shape, is_coalesced=x.is_coalesced(), check_invariants=False
        )
    starts, positions = (cross(indices_of(x)) for indices_of in _COMPRESSED_INDICES[x.layout])
    values = cross(x.values())
    return torch.sparse_compressed_tensor(
        starts,
        positions,
        values,
        x.shape,
        layout=x.layout,
        device=values.device,
        check_invariants=False,
    )


def as_host(x: torch.Tensor) -> torch.Tensor:
    if is_sparse(x):
        return _sparse_like(x, as_host)
    host = torch.empty(0, dtype=x.dtype, device="cpu").set_(
        host_storage(x.untyped_storage()), x.storage_offset(), x.shape, x.stride()
    )
    tensor_internals.copy_view_flags(x, host)
    return host


def as_device(host: torch.Tensor, storage: Any = None) -> torch.Tensor:
    if is_sparse(host):
        return _sparse_like(host, as_device)
    tensor = attach(device_hooks.empty_device_tensor(host.dtype), host, storage)
    tensor_internals.copy_view_flags(host, tensor)
    return tensor


def moved(x: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """Keeps the strides, and shares the memory where one side is the fakelowp device."""
    wanted = torch.device(device).type
    if {x.device.type, wanted} == {DEVICE, "cpu"}:
        return as_host(x) if wanted == "cpu" else as_device(x)
    return x.to(device)


def guard_storages() -> None:
    """The device has no allocator, so PyTorch's own ways of making its storages would crash."""
    storage: Any = torch.UntypedStorage
    clone, to_cpu, new, to = storage.clone, storage.cpu, storage.new, storage.to

    def ours(self: Any) -> bool:
        return bool(self.device.type == DEVICE)

    storage.clone = lambda self: (
        device_storage(clone(host_storage(self))) if ours(self) else clone(self)
    )
    storage.cpu = lambda self: clone(host_storage(self)) if ours(self) else to_cpu(self)
    storage.new = lambda self: device_storage(new(host_storage(self))) if ours(self) else new(self)

    def move(self: Any, *, device: Any, **options: Any) -> Any:
        if torch.device(device).type == DEVICE:
            return self if ours(self) else device_storage(clone(to_cpu(self)))
        return to(self.cpu() if ours(self) else self, device=device, **options)

    storage.to = move
    torch.serialization.register_package(
        _LOADING_PRIORITY,
        lambda found: DEVICE if ours(found) else None,
        lambda found, location: device_storage(found) if location.startswith(DEVICE) else None,
    )
