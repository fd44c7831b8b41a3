"""PyTorch's eager CUDA kernels: the operators and functions of `torch-a100` and `torch-h100`."""

from fakelowp.ops.devices.torch_cuda import (  # noqa: F401
    attention,
    elementwise,
    functions,
    products,
    sums,
)
