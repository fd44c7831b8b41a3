"""Registering a device of one's own, and compiling a kernel for a CUDA one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from fakelowp.torch._private import extension


def register_device(name: str, module: Any, guard_type: Callable[[], Any]) -> None:
    class Guard(extension._acc.DeviceGuard):  # type: ignore[misc]
        def type_(self) -> Any:
            return guard_type()

    _setup_privateuseone_for_python_backend(name, module, None, Guard())


DEVICE_TYPE = extension._autograd.DeviceType.PrivateUse1


def empty_device_tensor(dtype: torch.dtype) -> torch.Tensor:
    tensor: torch.Tensor = extension._acc.create_empty_tensor((0,), dtype)
    return tensor


def cuda_kernel(source: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """An element-wise CUDA function, which PyTorch compiles with the NVRTC that it ships."""
    from torch.cuda import jiterator

    return jiterator._create_jit_fn(source)


BAD_FORK_QUERY = "_is_in_bad_fork"
