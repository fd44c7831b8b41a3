"""Activations that are float32 formulas, rounded once at the end."""

import math
from collections.abc import Callable, Sequence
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
from fakelowp.ops.standard.casts import to_integers

SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def _read(ctx: Context, x: Array) -> Term:
    check_float(x)
    return ctx.read(x)


def _elu(v: Term, alpha: float) -> Term:
    return (alpha * v.apply("expm1")).where(v < 0, v)


@operator("Elu")
def elu(ctx: Context, x: Array, *, alpha: float = 1.0) -> Array:
    return ctx.write(_elu(_read(ctx, x), alpha))


@operator("Celu")
def celu(ctx: Context, x: Array, *, alpha: float = 1.0) -> Array:
    if not alpha:
        raise ValueError("alpha must not be zero")
    v = _read(ctx, x)
    return ctx.write((alpha * v.divided_by(alpha).apply("expm1")).where(v < 0, v))


@operator("Selu")
def selu(ctx: Context, x: Array, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Array:
    return ctx.write(gamma * _elu(_read(ctx, x), alpha))


@operator("Mish")
def mish(ctx: Context, x: Array) -> Array:
    v = _read(ctx, x)
    return ctx.write(v * v.apply("softplus").apply("tanh"))


@operator("Softsign")
def softsign(ctx: Context, x: Array) -> Array:
    v = _read(ctx, x)
    return ctx.write(v.divided_by(1 + abs(v)))


@operator("ThresholdedRelu", selects=True, takes_float64=True)
def thresholded_relu(ctx: Context, x: Array, *, alpha: float = 1.0) -> Array:
    if x.dtype == np.float64:
        return np.where(x > alpha, x, 0)
    v = _read(ctx, x)
    return ctx.write(v.where(v > alpha, 0))


@operator("Shrink", takes_float64=True)
def shrink(ctx: Context, x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    if x.dtype == np.float32:
        v = ctx.read(x)
        return ctx.write((v + bias).where(v < -lambd, (v - bias).where(v > lambd, 0)))
    # A whole bias keeps integers out of float64, which cannot hold them all.
    step = np.asarray(bias)
    step = step.astype(np.int64).astype(x.dtype) if x.dtype.kind in "iu" and not bias % 1 else step
    y = np.where(x < -lambd, x + step, np.where(x > lambd, x - step, 0))
    return y if y.dtype == x.dtype else to_integers(y, x.dtype)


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


def log_softmax_along(v: Term, axes: Sequence[int]) -> Term:
    ctx, gaps = v.ctx, v - v.reduce("max", axes)
    if ctx.numerics.functions or chain_length(v.numerics_of_sum(axes).sums) is None:
        return gaps - gaps.apply("exp").sum(axes).apply("log")
    # Where no device is described, the sum less 1: so a probability near 1 keeps the digits of its
    # logarithm.
    at_top = gaps.equals(0)
    below = ctx.float32(0).where(at_top, gaps.apply("exp")).sum(axes)
    return gaps - (below + (at_top.sum(axes) - 1)).apply("log1p")


@operator("LogSoftmax", since=13, order="other")
def log_softmax(ctx: Context, x: Array, *, axis: int = -1) -> Array:
    return ctx.write(log_softmax_along(_read(ctx, x), trailing_axes(x, axis)[:1]))


@operator("Hardmax", since=13, takes_float64=True)
def hardmax(ctx: Context, x: Array, *, axis: int = -1) -> Array:
    check_float(x)
    axis, y = trailing_axes(x, axis).start, np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(y, ctx.load_if_float(x).argmax(axis, keepdims=True), 1, axis)
    return y


def _on_trailing_axes(
    name: str, newest: Callable[..., Array], ctx: Context, x: Array, *, axis: int = 1
) -> Array:
    """The operator as it was before opset 13, with all the axes from `axis` on as one."""
    first = trailing_axes(x, axis).start
    rows = x.reshape(*x.shape[:first], math.prod(x.shape[first:]))
    y: Array = NotImplemented
    if own := find_implementation(ctx.numerics, name):
        y = own.function(ctx, rows, **own.arguments(REGISTERED["", name][0], {}))
    return (newest(ctx, rows) if y is NotImplemented else y).reshape(x.shape)


operator("Softmax", order="other")(partial(_on_trailing_axes, "Softmax", softmax))
operator("LogSoftmax", order="other")(partial(_on_trailing_axes, "LogSoftmax", log_softmax))
operator("Hardmax", takes_float64=True)(partial(_on_trailing_axes, "Hardmax", hardmax))
