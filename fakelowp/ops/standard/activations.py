"""Activations that are float32 formulas, rounded once at the end."""

import math
from typing import Literal

import numpy as np

from fakelowp.kernels.protocol import Array
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import operator
from fakelowp.ops.standard.checks import check_float, check_same_dtype, trailing_axes
from fakelowp.ops.terms import Term


def _read(on: Machine, x: Array) -> Term:
    check_float(x)
    return on.read(x)


@operator("Elu")
def elu(on: Machine, x: Array, *, alpha: float = 1.0) -> Array:
    v = _read(on, x)
    return on.write((alpha * v.apply("expm1")).where(v.values < 0, v))


@operator("LeakyRelu")
def leaky_relu(on: Machine, x: Array, *, alpha: float = 0.01) -> Array:
    v = _read(on, x)
    return on.write((alpha * v).where(v.values < 0, v))


@operator("PRelu")
def prelu(on: Machine, x: Array, slope: Array) -> Array:
    check_same_dtype(x, slope)
    if x.dtype != np.float32:
        return np.where(x < 0, x * slope, x)
    v = on.read(x)
    return on.write((on.read(slope) * v).where(v.values < 0, v))


def _ramp(v: Term, alpha: float, beta: float) -> Term:
    return (alpha * v + beta).minimum(1).maximum(0)


@operator("HardSigmoid")
def hard_sigmoid(on: Machine, x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return on.write(_ramp(_read(on, x), alpha, beta))


@operator("HardSwish")
def hard_swish(on: Machine, x: Array) -> Array:
    v = _read(on, x)
    return on.write(v * _ramp(v, 1 / 6, 0.5))


@operator("Swish")
def swish(on: Machine, x: Array, *, alpha: float = 1.0) -> Array:
    v = _read(on, x)
    return on.write(v * (alpha * v).apply("sigmoid"))


@operator("Gelu")
def gelu(on: Machine, x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    v = _read(on, x)
    if approximate == "tanh":
        gate = (math.sqrt(2 / math.pi) * (v + 0.044715 * v.power(3))).apply("tanh")
    else:
        gate = (v * math.sqrt(0.5)).apply("erf")
    return on.write(0.5 * v * (1 + gate))


@operator("Softmax", since=13)
def softmax(on: Machine, x: Array, *, axis: int = -1) -> Array:
    check_float(x)
    return on.softmax(x, axis)


@operator("Softmax")
def softmax_of_trailing_axes(on: Machine, x: Array, *, axis: int = 1) -> Array:
    first = trailing_axes(x, axis).start
    rows = x.reshape(*x.shape[:first], math.prod(x.shape[first:]))
    return softmax(on, rows).reshape(x.shape)


def _log_softmax(on: Machine, x: Array, axes: range) -> Array:
    v = _read(on, x)
    gaps = v - v.reduce("max", axes)
    # The sum less 1, so that a probability near 1 keeps the digits of its logarithm.
    at_top = gaps.values == 0
    below = on.exact(0).where(at_top, gaps.apply("exp")).reduce("sum", axes)
    ties = on.exact(at_top.sum(tuple(axes), keepdims=True) - 1)
    return on.write(gaps - (below + ties).apply("log1p"))


@operator("LogSoftmax", since=13)
def log_softmax(on: Machine, x: Array, *, axis: int = -1) -> Array:
    return _log_softmax(on, x, trailing_axes(x, axis)[:1])


@operator("LogSoftmax")
def log_softmax_of_trailing_axes(on: Machine, x: Array, *, axis: int = 1) -> Array:
    return _log_softmax(on, x, trailing_axes(x, axis))
