"""`softmax` and `log_softmax`. Both work on a contiguous copy, so strides do not matter."""

import math

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cpu import LANES, SOFTMAX_OF_16_BITS, register_sum
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.orders import SEQUENTIAL
from fakelowp.ops.core.checks import trailing_axes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.devices.torch_cpu.coverage import kernel, narrowed, register_width, result_format
from fakelowp.ops.devices.torch_cpu.functions import scalar_exp


def body_or_tail(body: Term, tail: Term, axis: int, width: int) -> Term:
    """`body` for the elements along a negative axis that fill whole registers."""
    length = body.shape[axis]
    if not length % width or length < width:
        return tail if length % width else body
    in_body = np.arange(length) < length - length % width
    return body.where(body.ctx.float32(in_body.reshape(-1, *[1] * (-1 - axis))), tail)


def _gaps(ctx: Context, rows: Array) -> Term:
    v = ctx.read(rows)
    return v - v.reduce("max", [-1])


def _columns(x: Array, axis: int) -> Array:
    """[outer, inner, the axis]: the vector code takes neighbouring columns together."""
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    return x.reshape(before, x.shape[axis], after).mT


@kernel("Softmax", "_softmax")
def softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    axis, format = trailing_axes(x, axis).start, result_format(ctx)
    if axis < x.ndim - 1:
        gaps = _gaps(ctx, _columns(x, axis))
        powers, in_tail = gaps.apply("exp"), scalar_exp(gaps)
        body = powers / powers.sum([-1], SEQUENTIAL)
        tail = narrowed(in_tail) / in_tail.sum([-1], SEQUENTIAL)
        return ctx.write(body_or_tail(body, tail, -2, register_width(format))).mT.reshape(x.shape)
    gaps = _gaps(ctx, x)
    powers, order = gaps.apply("exp"), register_sum(x.shape[-1], LANES)
    if format != FP32:
        powers, order = body_or_tail(powers, scalar_exp(gaps), -1, LANES), SOFTMAX_OF_16_BITS
    return ctx.write(powers * (1 / powers.sum([-1], order)))


@kernel("LogSoftmax", "_log_softmax")
def log_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    axis, width = trailing_axes(x, axis).start, register_width(result_format(ctx))
    if axis < x.ndim - 1:
        gaps = _gaps(ctx, _columns(x, axis))
        powers = body_or_tail(gaps.apply("exp"), scalar_exp(gaps), -2, width)
        return ctx.write(gaps - powers.sum([-1], SEQUENTIAL).apply("log")).mT.reshape(x.shape)
    gaps = _gaps(ctx, x)
    total = gaps.apply("exp").sum([-1], register_sum(x.shape[-1], width))
    return ctx.write(gaps - narrowed(narrowed(total).apply("log")))
