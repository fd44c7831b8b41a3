"""Every private PyTorch name that fakelowp uses. A new release may move any of them."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import _C, _decomp
from torch._ops import OpOverload as OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_c: Any = _C


def schema(op: OpOverload) -> Any:
    return op._schema


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_decomp._core_aten_decompositions_post_autograd())


def decompositions_of(ops: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(_decomp.get_decompositions(list(ops)))


def aot_backend(**compilers: Any) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**compilers)


def boxed(function: Callable[..., Any]) -> Any:
    from torch._functorch._aot_autograd.utils import make_boxed_func

    return make_boxed_func(function)


def trace(
    function: Callable[..., Any], mode: Literal["real", "fake"], fixes_branches: bool = False
) -> Any:
    return make_fx(
        function,
        tracing_mode=mode,
        _allow_non_fake_inputs=True,
        _error_on_data_dependent_ops=not fixes_branches,
    )


def inlined(module: Any) -> tuple[Callable[..., Any], Any]:
    """A script module's forward without calls or forks, and its graph; the module is unchanged."""
    graph = module.graph.copy()
    _c._jit_pass_inline(graph)
    _c._jit_pass_inline_fork_wait(graph)
    function = _c._create_function_from_graph("forward", graph)
    return lambda *inputs: function(module._c, *inputs), graph


def register_device(name: str, module: Any, guard_type: Callable[[], Any]) -> None:
    class Guard(_c._acc.DeviceGuard):  # type: ignore[misc]
        def type_(self) -> Any:
            return guard_type()

    _setup_privateuseone_for_python_backend(name, module, None, Guard())


DEVICE_TYPE = _c._autograd.DeviceType.PrivateUse1


def redispatch(op: OpOverload, key: str, *args: Any, **kwargs: Any) -> Any:
    return op.redispatch(_c.DispatchKeySet(getattr(_c.DispatchKey, key)), *args, **kwargs)


def has_kernel(op_name: str, key: str) -> bool:
    return bool(_c._dispatch_has_kernel_for_dispatch_key(op_name, key))


def operator_names() -> list[str]:
    return list(_c._dispatch_get_all_op_names())


def empty_device_tensor(dtype: torch.dtype) -> torch.Tensor:
    tensor: torch.Tensor = _c._acc.create_empty_tensor((0,), dtype)
    return tensor


def storage_at(pointer: int, device: torch.device, size: int) -> Any:
    return _c._construct_storage_from_data_pointer(pointer, device, size)


def copy_view_flags(source: torch.Tensor, target: torch.Tensor) -> None:
    _c._set_conj(target, source.is_conj())
    _c._set_neg(target, source.is_neg())


def sparse_indices(x: torch.Tensor) -> torch.Tensor:
    return x._indices()


def sparse_values(x: torch.Tensor) -> torch.Tensor:
    return x._values()


BAD_FORK_QUERY = "_is_in_bad_fork"
