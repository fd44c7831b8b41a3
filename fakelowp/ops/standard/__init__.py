"""ONNX's operators, by family. Importing this package registers them."""

from fakelowp.ops.standard import (
    activations,
    casts,
    elementwise,
    indexing,
    linalg,
    normalization,
    quantization,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "activations",
    "casts",
    "elementwise",
    "indexing",
    "linalg",
    "normalization",
    "quantization",
    "reductions",
    "shapes",
    "windows",
]
