"""PyTorch: a torch.compile backend, conversion to ONNX, and a device."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError(
        'fakelowp.torch needs PyTorch: pip install ".[torch]" in a clone, or pip install torch'
    ) from error

from fakelowp.torch.compile.plans import CompiledGraph, compiled_graphs
from fakelowp.torch.eager.device import enable_device, host_operators
from fakelowp.torch.export.conversion import to_onnx
from fakelowp.torch.resampling import resample

__all__ = [
    "CompiledGraph",
    "compiled_graphs",
    "enable_device",
    "host_operators",
    "resample",
    "to_onnx",
]
