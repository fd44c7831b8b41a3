"""Activations that are float32 formulas, rounded once at the end."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.orders import chain_length
from fakelowp.ops.core.checks import check_float, check_same_dtype, trailing_axes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.operators import find_implementation
from fakelowp.ops.core.registry import REGISTERED, operator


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
    return ctx.write(v.apply("silu") if alpha == 1 else v * (alpha * v).apply("sigmoid"))


@operator("Gelu")
def gelu(ctx: Context, x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return ctx.write(_read(ctx, x).apply("gelu_tanh" if approximate == "tanh" else "gelu"))


def softmax_of_rows(scores: Term) -> Term:
    powers = (scores - scores.reduce("max", [-1])).apply("exp")
    return powers.divided_by(powers.sum([-1]))


@operator("Softmax", since=13, order="other")
def softmax(ctx: Context, x: Array, *, axis: int = -1) -> Array:
    check_float(x)
    rows = np.moveaxis(x, axis, -1)
    return np.moveaxis(ctx.write(softmax_of_rows(ctx.read(rows))), -1, axis)


@operator("LogSoftmax", since=13, order="other")
def log_softmax(ctx: Context, x: Array, *, axis: int = -1) -> Array:
    v, axes = _read(ctx, x), trailing_axes(x, axis)[:1]
    gaps = v - v.reduce("max", axes)
    if ctx.numerics.functions or chain_length(v.numerics_of_sum(axes).sums) is None:
        return ctx.write(gaps - gaps.apply("exp").sum(axes).apply("log"))
    # Where no device is described, the sum less 1: so a probability near 1 keeps the digits of its
    # logarithm.
    at_top = gaps.equals(0)
    below = ctx.float32(0).where(at_top, gaps.apply("exp")).sum(axes)
    return ctx.write(gaps - (below + (at_top.sum(axes) - 1)).apply("log1p"))


def _on_trailing_axes(
    name: str, newest: Callable[..., Array], ctx: Context, x: Array, *, axis: int = 1
) -> Array:
    """Before opset 13, all the axes from `axis` on were one."""
    first = trailing_axes(x, axis).start
    rows = x.reshape(*x.shape[:first], math.prod(x.shape[first:]))
    y: Array = NotImplemented
    if own := find_implementation(ctx.numerics, name):
        y = own.function(ctx, rows, **own.arguments(REGISTERED["", name][0], {}))
    return (newest(ctx, rows) if y is NotImplemented else y).reshape(x.shape)


operator("Softmax", order="other")(partial(_on_trailing_axes, "Softmax", softmax))
operator("LogSoftmax", order="other")(partial(_on_trailing_axes, "LogSoftmax", log_softmax))
