"""PyTorch's activations. They take the profile's functions, so a rule can replace those."""

import math

from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.functions import function

_SOFTPLUS_THRESHOLD = 20


@function("torch-cuda.sigmoid")
def sigmoid(x: Term) -> Term:
    return 1 / (1 + (-x).apply("exp"))


@function("torch-cuda.silu")
def silu(x: Term) -> Term:
    return x / (1 + (-x).apply("exp"))


@function("torch-cuda.softplus")
def softplus(x: Term) -> Term:
    return x.where(x > _SOFTPLUS_THRESHOLD, x.apply("exp").apply("log1p"))


@function("torch-cuda.gelu")
def gelu(x: Term) -> Term:
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).apply("erf"))


@function("torch-cuda.gelu_tanh")
def gelu_tanh(x: Term) -> Term:
    inner = math.sqrt(2 / math.pi) * (x * x * x).fma(0.044715, x)
    return x * 0.5 * (1 + inner.apply("tanh"))
