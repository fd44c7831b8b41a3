"""Operators' kernels and dispatch keys."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch

from fakelowp.torch._private import OpOverload, extension, schema


def direct_call(op: OpOverload) -> Callable[..., Any]:
    call: Callable[..., Any] = op._op if op.namespace == "aten" else op
    return call


def excluding(key: str) -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = extension._ExcludeDispatchKeyGuard(
        extension.DispatchKeySet(getattr(extension.DispatchKey, key))
    )
    return guard


@contextmanager
def overriding(kernels: Mapping[Any, Callable[..., Any]], key: str) -> Iterator[None]:
    """Kernels for ATen operators, in C++'s dispatcher and in the one that tracing uses."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    dispatch_key = getattr(extension.DispatchKey, key)
    for op, kernel in kernels.items():
        library.impl(op, kernel, key)
        op.py_kernels[dispatch_key] = kernel
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        library._destroy()
        for op in kernels:
            del op.py_kernels[dispatch_key]
            op._dispatch_cache.clear()


def is_composite(op: Any) -> bool:
    return op.namespace != "prim" and has_kernel(op.name(), "CompositeImplicitAutograd")


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite operator as eager PyTorch does."""
    return op._op_dk(extension.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_autocast_kernel(op: Any) -> bool:
    return op.namespace == "aten" and has_kernel(op.name(), "AutocastCPU")


def has_cpu_kernel(op: Any) -> bool:
    return has_kernel(op.name(), "CPU")


@cache
def generic_key(op: Any) -> Any:
    """The dispatch key of an ATen operator's kernel for all devices, if it has one."""
    names = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    found = (name for name in names if op.namespace == "aten" and has_kernel(op.name(), name))
    return next((getattr(extension.DispatchKey, name) for name in found), None)


def has_generic_kernel_only(op: Any) -> bool:
    return generic_key(op) is not None and not has_cpu_kernel(op)


def run_generic_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(generic_key(op), *args, **kwargs)


def numbers_as_tensors(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """A kernel may pass a number on as a tensor, which reaches a mode as a number again."""
    positions = _tensor_positions(op)
    if not any(isinstance(x, (int, float)) for x in args[: max(positions, default=-1) + 1]):
        return args
    return [
        torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu")
        if isinstance(x, (int, float)) and position in positions
        else x
        for position, x in enumerate(args)
    ]


@cache
def _tensor_positions(op: OpOverload) -> list[int]:
    if extension._should_allow_numbers_as_tensors(op.__name__.partition(".")[0]):
        return []
    arguments = enumerate(schema(op).arguments)
    return [i for i, argument in arguments if isinstance(argument.type, torch.TensorType)]


def redispatch(op: OpOverload, key: str, *args: Any, **kwargs: Any) -> Any:
    return op.redispatch(
        extension.DispatchKeySet(getattr(extension.DispatchKey, key)), *args, **kwargs
    )


def has_kernel(op_name: str, key: str) -> bool:
    return bool(extension._dispatch_has_kernel_for_dispatch_key(op_name, key))


def operator_names() -> list[str]:
    return list(extension._dispatch_get_all_op_names())
