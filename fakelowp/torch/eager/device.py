"""Registers the device "fakelowp" with PyTorch."""

import warnings
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch

from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.kernels import get_kernels
from fakelowp.torch import _private
from fakelowp.torch.aten import decompositions, lowering_of
from fakelowp.torch.eager import dispatch
from fakelowp.torch.eager.memory import DEVICE, as_host, device_storage, host_storage, on_device

# They touch only a tensor's description, so the CPU's kernels can take the device tensor itself.
_METADATA = """
    view as_strided _reshape_alias unfold view_as_real view_as_complex
    set_.source_Storage_storage_offset set_.source_Storage set_.source_Tensor
"""
_SPARSE_METADATA = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _indices _values indices
    values _nnz sparse_dim dense_dim is_coalesced _coalesced_ copy_ copy_sparse_to_sparse_
    empty.memory_format
"""

_states: list[dispatch.State] = []
_libraries: list[torch.library.Library] = []


def enable_device(
    profile: ProfileLike = DEFAULT_PROFILE, *, backend: str = "native", strict: bool = False
) -> torch.device:
    """After this, tensors and modules moved `.to("fakelowp")` compute in the profile's arithmetic.

    It holds for the whole process; call it again to change the profile. Call it before the first
    backward pass of any kind. With `strict`, an operator that is not emulated is an error.
    """
    _states[:] = [dispatch.State((get_kernels(backend), get_profile(profile)), strict)]
    if not _libraries:
        _private.register_device(DEVICE, _device_module(), _device_type)
        _register_kernels()
        _guard_storages()
    return torch.device(DEVICE, 0)


def host_operators() -> dict[str, int]:
    """How often each operator ran without emulation, since `enable_device` was last called."""
    return dict(_states[0].host) if _states else {}


def _device_type() -> Any:
    # PyTorch calls this in a destructor, where a hook's pending exception would abort the process.
    for _ in range(2):
        try:
            return attrgetter("DEVICE_TYPE")(_private)
        except SystemError as error:
            warnings.warn(f"a hook raised {error.__cause__!r} during backward", stacklevel=1)
    return _private.DEVICE_TYPE


def _device_module() -> Any:
    """Random numbers come from the CPU's generator."""
    return SimpleNamespace(
        is_initialized=lambda: True,
        is_available=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        synchronize=lambda device=None: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        device=lambda device: nullcontext(),
        **{_private.BAD_FORK_QUERY: lambda: False},
    )


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    return dispatch.run(_states[0], op, *args, **kwargs)


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    (as_host(target) if on_device(target) else target).copy_(
        as_host(source) if on_device(source) else source
    )
    return target


def _overload(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _register_kernels() -> None:
    fallbacks, aten = (torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))  # type: ignore[no-untyped-call]
    _libraries.extend([fallbacks, aten])
    kernels: Any = aten
    for key, names, host_key in (
        ("PrivateUse1", _METADATA, "CPU"),
        ("SparsePrivateUse1", _SPARSE_METADATA, "SparseCPU"),
    ):
        fallbacks.fallback(_run, key)  # type: ignore[no-untyped-call]
        for name in names.split():
            kernels.impl(name, partial(_private.redispatch, _overload(name), host_key), key)
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    for key in "Conjugate", "Negative":  # Their fallbacks copy first, and so would never end.
        kernels.impl("_copy_from", torch.library.fallthrough_kernel, key)

    # PyTorch would otherwise split these up in its own way before the fallback sees them.
    for name in _private.operator_names():
        generic = any(
            _private.has_kernel(name, f"CompositeExplicitAutograd{kind}")
            for kind in ("", "NonFunctional")
        )
        if generic and name.startswith("aten::") and not name.startswith("aten::__"):
            op = _overload(name)
            lowered = lowering_of(op) and not dispatch.moves_data(op)
            if lowered or (
                op in decompositions()
                and _private.has_kernel(name, "CPU")
                and not _private.schema(op).is_mutable
            ):
                kernels.impl(op, partial(_run, op), "PrivateUse1")


def _guard_storages() -> None:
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
        5,
        lambda found: DEVICE if ours(found) else None,
        lambda found, location: device_storage(found) if location.startswith(DEVICE) else None,
    )
