"""PyTorch: a torch.compile backend, conversion to ONNX, and a device."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError(
        'fakelowp.torch needs PyTorch: pip install ".[torch]" in a clone, or pip install torch'
    ) from error

from fakelowp.torch.device import enable_device, host_operators
from fakelowp.torch.export import to_onnx
from fakelowp.torch.functions import resample
from fakelowp.torch.plans import CompiledGraph, compiled_graphs

__all__ = [
    "CompiledGraph",
    "compiled_graphs",
    "enable_device",
    "host_operators",
    "resample",
    "to_onnx",
]
