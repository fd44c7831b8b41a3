"""Activations that are float32 formulas, rounded once at the end."""

import math
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.core.checks import check_float, check_same_dtype, trailing_axes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import operator


def _read(ctx: Context, x: Array) -> Term:
    check_float(x)
    return ctx.read(x)


@operator("Elu")
def elu(ctx: Context, x: Array, *, alpha: float = 1.0) -> Array:
    v = _read(ctx, x)
    return ctx.write((alpha * v.apply("expm1")).where(v < 0, v))


@operator("LeakyRelu")
def leaky_relu(ctx: Context, x: Array, *, alpha: float = 0.01) -> Array:
    v = _read(ctx, x)
    return ctx.write((alpha * v).where(v < 0, v))


@operator("PRelu")
def prelu(ctx: Context, x: Array, slope: Array) -> Array:
    check_same_dtype(x, slope)
    if x.dtype != np.float32:
        return np.where(x < 0, x * slope, x)
    v = ctx.read(x)
    return ctx.write((ctx.read(slope) * v).where(v < 0, v))


def _ramp(v: Term, alpha: float, beta: float) -> Term:
    return (alpha * v + beta).minimum(1).maximum(0)


@operator("HardSigmoid")
def hard_sigmoid(ctx: Context, x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return ctx.write(_ramp(_read(ctx, x), alpha, beta))


@operator("HardSwish")
def hard_swish(ctx: Context, x: Array) -> Array:
    v = _read(ctx, x)
    return ctx.write(v * _ramp(v, 1 / 6, 0.5))


@operator("Swish")
def swish(ctx: Context, x: Array, *, alpha: float = 1.0) -> Array:
    v = _read(ctx, x)
    return ctx.write(v * (alpha * v).apply("sigmoid"))


@operator("Gelu")
def gelu(ctx: Context, x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    v = _read(ctx, x)
    if approximate == "tanh":
        gate = (math.sqrt(2 / math.pi) * (v + 0.044715 * v.power(3))).apply("tanh")
    else:
        gate = (v * math.sqrt(0.5)).apply("erf")
    return ctx.write(0.5 * v * (1 + gate))


def softmax_of_rows(scores: Term) -> Term:
    last = [len(scores.shape) - 1]
    powers = (scores - scores.reduce("max", last)).apply("exp")
    return powers / powers.reduce("sum", last)


@operator("Softmax", since=13, order="other")
def softmax(ctx: Context, x: Array, *, axis: int = -1) -> Array:
    check_float(x)
    rows = np.moveaxis(x, axis, -1)
    return np.moveaxis(ctx.write(softmax_of_rows(ctx.read(rows))), -1, axis)


@operator("Softmax", order="other")
def softmax_of_trailing_axes(ctx: Context, x: Array, *, axis: int = 1) -> Array:
    first = trailing_axes(x, axis).start
    rows = x.reshape(*x.shape[:first], math.prod(x.shape[first:]))
    return softmax(ctx, rows).reshape(x.shape)


def _log_softmax(ctx: Context, x: Array, axes: range) -> Array:
    v = _read(ctx, x)
    gaps = v - v.reduce("max", axes)
    # The sum less 1, so that a probability near 1 keeps the digits of its logarithm.
    at_top = gaps.equals(0)
    below = ctx.float32(0).where(at_top, gaps.apply("exp")).reduce("sum", axes)
    ties = at_top.reduce("sum", axes) - 1
    return ctx.write(gaps - (below + ties).apply("log1p"))


@operator("LogSoftmax", since=13, order="other")
def log_softmax(ctx: Context, x: Array, *, axis: int = -1) -> Array:
    return _log_softmax(ctx, x, trailing_axes(x, axis)[:1])


@operator("LogSoftmax", order="other")
def log_softmax_of_trailing_axes(ctx: Context, x: Array, *, axis: int = 1) -> Array:
    return _log_softmax(ctx, x, trailing_axes(x, axis))
