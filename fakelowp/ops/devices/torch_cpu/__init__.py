"""PyTorch 2.13's CPU kernels for AVX2, on one thread. docs/torch-cpu.md describes them."""

from fakelowp.ops.devices.torch_cpu import (
    attention,
    elementwise,
    functions,
    normalization,
    products,
    reductions,
    softmax,
)

__all__ = [
    "attention",
    "elementwise",
    "functions",
    "normalization",
    "products",
    "reductions",
    "softmax",
]
