"""Registers the device "fakelowp" with PyTorch."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch

from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike
from fakelowp.arithmetic.per_node.selectors import Selectors
from fakelowp.kernels import get_kernels
from fakelowp.torch._private import device_hooks, dispatch_keys
from fakelowp.torch.aten.calls.overloads import (
    functional_form,
    moves_data,
    only_compares,
    out_names,
    overload_named,
)
from fakelowp.torch.aten.kernels import can_lower
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.aten.whole.definition import FORMULAS
from fakelowp.torch.aten.whole.replacements import REPLACEMENTS, replaced
from fakelowp.torch.eager.device import running
from fakelowp.torch.eager.device.autocast import register_autocast
from fakelowp.torch.eager.device.memory import (
    DEVICE,
    guard_storages,
    on_device,
)
from fakelowp.torch.eager.device.transformer import FAST_PATH
from fakelowp.torch.eager.dispatch import Dispatcher
from fakelowp.torch.eager.emulation import Emulation
from fakelowp.torch.eager.planning.weights import packed_weights

# They touch only a tensor's description, so the CPU's kernels can take the device tensor itself.
_METADATA = [
    "view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "set_.source_Storage_storage_offset", "set_.source_Storage", "set_.source_Tensor",
]  # fmt: skip
_SPARSE_METADATA = [
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_indices",
    "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim", "is_coalesced",
    "_coalesced_", "copy_", "copy_sparse_to_sparse_", "empty.memory_format",
]  # fmt: skip
_COMPRESSED_METADATA = [
    "crow_indices", "col_indices", "ccol_indices", "row_indices", "values", "_nnz", "sparse_dim",
    "dense_dim", "copy_", "empty.memory_format", "empty_like", "resize_as_sparse_",
]  # fmt: skip

_FILLS = "masked_fill", "full", "full_like"

_libraries: list[torch.library.Library] = []


def enable_device(
    profile: ProfileLike = DEFAULT_PROFILE,
    *,
    backend: str = "native",
    strict: bool = False,
    keep_fp32: Selectors = (),
) -> torch.device:
    """After this, tensors and modules moved `.to("fakelowp")` compute in the profile's arithmetic.

    It holds for the whole process; call it again to change the profile.

    Args:
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".
        strict: Whether an operator that is not emulated is an error.
        keep_fp32: Selectors of operators or modules to compute in float32.

    Returns:
        The device.

    Example: `model.to(enable_device("h100"))`.
    """
    dispatcher = Dispatcher(Emulation(profile, strict, keep_fp32), get_kernels(backend))
    earlier, running.current[:] = running.current[:], [dispatcher]
    packed_weights.clear()
    if not _libraries:
        device_hooks.register_device(DEVICE, _device_module(), _device_type)
        _register_kernels()
        guard_storages()
    # Autograd has no thread for a device that is registered after the first backward pass.
    torch.autograd.set_multithreading_enabled(False)
    for emulation in (d.emulation for d in earlier if d.places and d.places.has_met_operator):
        emulation.report_unmatched()
    return torch.device(DEVICE, 0)


def device_emulation() -> Emulation:
    """What the device has done since `enable_device` was last called, as `emulate` tells it.

    Example: `device_emulation().coverage`.
    """
    if not running.current:
        raise RuntimeError("the device is not enabled; call enable_device first")
    return running.current[0].emulation


def host_operators() -> dict[str, int]:
    """How often each operator ran without emulation, since `enable_device` was last called.

    Example: `assert not host_operators()`.
    """
    return dict(device_emulation().host) if running.current else {}


def _device_type() -> Any:
    # PyTorch calls this in a destructor, where a hook's pending exception would abort the process.
    for _ in range(2):
        try:
            return attrgetter("DEVICE_TYPE")(device_hooks)
        except SystemError as error:
            warnings.warn(f"a hook raised {error.__cause__!r} during backward", stacklevel=1)
    return device_hooks.DEVICE_TYPE


def _device_module() -> Any:
    """Random numbers come from the CPU's generator."""
    return SimpleNamespace(
        is_initialized=lambda: True,
        # Code that asks whether there is an accelerator, to pin memory for it or to move there,
        # must go on as it did on the CPU.
        is_available=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        synchronize=lambda device=None: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        device=lambda device: nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        **{device_hooks.BAD_FORK_QUERY: lambda: False},
    )


def _can_swap_data(x: torch.Tensor, y: torch.Tensor) -> bool:
    """`Module.to` then keeps each Parameter and gives it new data, as it does for CUDA. So tied
    weights stay tied, and an optimizer keeps its parameters."""
    return all(t.layout == torch.strided and (t.is_cpu or on_device(t)) for t in (x, y))


def _register_kernels() -> None:
    fallbacks: Any
    kernels: Any
    ours: Any
    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten", "fakelowp"))  # type: ignore[no-untyped-call]
    fallbacks, kernels, ours = _libraries
    for key, names, host_key in (
        ("PrivateUse1", _METADATA, "CPU"),
        ("SparsePrivateUse1", _SPARSE_METADATA, "SparseCPU"),
        ("SparseCsrPrivateUse1", _COMPRESSED_METADATA, "SparseCsrCPU"),
    ):
        fallbacks.fallback(running.run, key)
        for name in names:
            kernels.impl(name, partial(running.redescribe, overload_named(name), host_key), key)
    kernels.impl("_copy_from", running.copy, "PrivateUse1")
    kernels.impl("_efficientzerotensor", running.zeros, "PrivateUse1")
    for op, kernel in FAST_PATH.items():
        kernels.impl(op, kernel, "PrivateUse1")
    for key in "Conjugate", "Negative":  # Their fallbacks copy first, and so would never end.
        kernels.impl("_copy_from", torch.library.fallthrough_kernel, key)
    for key in "PrivateUse1", "AutogradPrivateUse1":
        kernels.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
        for op in REPLACEMENTS:
            kernels.impl(op, partial(replaced, op), key)
    for op in FORMULAS:
        ours.impl(op, partial(running.run, op), "PrivateUse1")
    for op in filter(_would_be_split, _aten_operators()):
        kernels.impl(op, partial(running.run, op), "PrivateUse1")
    for op in filter(_has_own_compressed_kernel, _aten_operators()):
        kernels.impl(op, partial(running.run, op), "SparseCsrPrivateUse1")
    register_autocast(fallbacks, kernels)


def _aten_operators() -> Iterator[Any]:
    for name in dispatch_keys.operator_names():
        if name.startswith("aten::") and not name.startswith("aten::__"):
            yield overload_named(name)


def _has_own_compressed_kernel(op: Any) -> bool:
    """The generic kernel, which the device would get, is then only for dense tensors."""
    name = op.name()
    is_ours = name.removeprefix("aten::") not in _COMPRESSED_METADATA and not op.is_view
    is_generic = dispatch_keys.generic_key(op) is not None and dispatch_keys.has_cpu_kernel(op)
    return is_ours and is_generic and dispatch_keys.has_kernel(name, "SparseCsrCPU")


def _would_be_split(op: Any) -> bool:
    """Whether PyTorch would take it apart in its own way, before the fallback sees it."""
    if dispatch_keys.generic_key(op) is None:
        # Such as mish_backward, which has a kernel on the CPU and a formula for other devices.
        has_both = dispatch_keys.is_composite(op) and dispatch_keys.has_cpu_kernel(op)
        return has_both and can_lower(op) and not moves_data(op)
    if op is torch.ops.aten._to_copy.default or base_name(op) in _FILLS:
        return not out_names(op)
    if only_compares(op):
        return True
    functional = functional_form(op)
    return functional is not None and can_lower(functional) and not moves_data(op)
