"""ONNX's operators, by family. Importing this package registers them."""

from fakelowp.ops.standard import (  # noqa: F401
    activations,
    attention,
    casts,
    einsum,
    elementwise,
    indexing,
    linalg,
    normalization,
    quantization,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    windows,
)
