"""All that a capture does differently from one kind of device to another."""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fakelowp._types import Floats
from fakelowp.arithmetic.devices.mufu.table import MufuOp, MufuTable
from fakelowp.testing.capture.mufu_fit import fit_table
from fakelowp.torch._private import device_hooks

_PROFILES_BY_CAPABILITY = {(8, 0): "torch-a100", (9, 0): "torch-h100"}
_PTX_FUNCTION = (
    "template <typename T> T mufu_{name}(T x) {{ float y;"
    ' asm("{name}.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"((float)x)); return y; }}'
)


class Device:
    """A device of which nothing is known."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def settings(self) -> AbstractContextManager[Any]:
        """What the device's profile takes for granted, for as long as the cases run."""
        return nullcontext()

    def facts(self) -> dict[str, object]:
        return {"device": self.device.type}

    def profile(self) -> str | None:
        return None

    def mufu_table(self) -> MufuTable | None:
        return None


class Cpu(Device):
    @contextmanager
    def settings(self) -> Iterator[None]:
        threads, uses_mkldnn = torch.get_num_threads(), torch.backends.mkldnn.enabled
        torch.set_num_threads(1)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.backends.mkldnn.enabled = uses_mkldnn

    def facts(self) -> dict[str, object]:
        capability = torch.backends.cpu.get_cpu_capability()
        return {
            "device": f"{platform.machine()} CPU with PyTorch's {capability} kernels",
            "libc": " ".join(platform.libc_ver()),
            "mkldnn": torch.backends.mkldnn.enabled,
            "threads": torch.get_num_threads(),
        }

    def profile(self) -> str | None:
        return "torch-cpu" if torch.backends.cpu.get_cpu_capability() == "AVX2" else None


class Gpu(Device):
    """NVIDIA's. PyTorch also calls AMD's "cuda", but those have no PTX."""

    def settings(self) -> AbstractContextManager[Any]:
        only_flash_attention: AbstractContextManager[Any] = sdpa_kernel(SDPBackend.FLASH_ATTENTION)
        return only_flash_attention

    def facts(self) -> dict[str, object]:
        properties, matmul = (
            torch.cuda.get_device_properties(self.device),
            torch.backends.cuda.matmul,
        )
        return {
            "device": properties.name,
            "compute capability": f"{properties.major}.{properties.minor}",
            "multiprocessors": properties.multi_processor_count,
            "CUDA": torch.version.cuda,
            "attention": "FlashAttention only",
            "float32 products": matmul.fp32_precision,
            "fp16 reduced-precision reduction": matmul.allow_fp16_reduced_precision_reduction,
            "bf16 reduced-precision reduction": matmul.allow_bf16_reduced_precision_reduction,
        }

    def profile(self) -> str | None:
        properties = torch.cuda.get_device_properties(self.device)
        return _PROFILES_BY_CAPABILITY.get((properties.major, properties.minor))

    def mufu_table(self) -> MufuTable:
        with torch.cuda.device(self.device):
            return fit_table(self._instruction)

    def _instruction(self, op: MufuOp, x: Floats) -> Floats:
        source = _PTX_FUNCTION.format(name="rsqrt" if op == "rsq" else op)
        y: Floats = (
            device_hooks.cuda_kernel(source)(torch.from_numpy(x).to(self.device)).cpu().numpy()
        )
        return y


def open_device(name: str) -> Device:
    try:
        device = torch.device(name)
        torch.ones(1).to(device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"the device {name!r} cannot be used: {reason}") from None
    if device.type == "cuda" and not torch.version.hip:
        return Gpu(device)
    return Cpu(device) if device.type == "cpu" else Device(device)
