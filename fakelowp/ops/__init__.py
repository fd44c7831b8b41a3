"""Operators on plain arrays, in any profile's arithmetic."""

from fakelowp.ops.api.basic import matmul, round
from fakelowp.ops.api.layers import (
    add,
    batch_norm,
    dequantize,
    div,
    embedding_bag,
    layer_norm,
    linear,
    logit,
    mul,
    quantize,
    quantize_rowwise,
    quantized_linear,
    relu,
    sigmoid,
    softmax,
    sub,
    swish,
    tanh,
)
from fakelowp.ops.api.mma import mma
from fakelowp.ops.api.scaling import Scaled, quantize_blocks, quantize_tensor

__all__ = [
    "Scaled",
    "add",
    "batch_norm",
    "dequantize",
    "div",
    "embedding_bag",
    "layer_norm",
    "linear",
    "logit",
    "matmul",
    "mma",
    "mul",
    "quantize",
    "quantize_blocks",
    "quantize_rowwise",
    "quantize_tensor",
    "quantized_linear",
    "relu",
    "round",
    "sigmoid",
    "softmax",
    "sub",
    "swish",
    "tanh",
]
