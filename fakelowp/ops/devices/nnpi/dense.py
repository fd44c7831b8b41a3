"""Fully connected layers, sums, the logit and embedding bags."""

import decimal
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP16, TO_FP32
from fakelowp.arithmetic.formats import FP16
from fakelowp.arithmetic.units import Chain
from fakelowp.kernels.protocol import Packed, Pooling
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.implementations.operators import implementation
from fakelowp.ops.custom.embedding import Mode, pool
from fakelowp.ops.standard.products import matmul

_BLOCK = 128
_HALF_BLOCKS = Chain(FP16, product=FP16, accumulator=FP16, flush_products=True)


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) >= FP16.smallest_normal, x, np.float32(0))


def _bias(ctx: Context, c: Array, flush: bool) -> Array:
    beta = (ctx.read(c) + 0).values
    return _flushed(beta) if flush else beta


@implementation("nnpi", "Gemm", takes_packed=True)
def gemm(
    ctx: Context, a: Array, b: Array | Packed, c: Array | None = None, **attributes: Any
) -> Array:
    """The sum starts from the bias, and its result is not clamped."""
    if attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1 or a.dtype.kind in "iu":
        return matmul.gemm(ctx, a, b, c, **attributes)
    a, b = matmul.gemm_operands(a, b, c, attributes.get("transA", 0), attributes.get("transB", 0))
    # The bias is the first sum, so a unit that flushes its sums flushes it too.
    flushes_sums = isinstance(ctx.numerics.unit, Chain) and ctx.numerics.unit.flush_sums
    return ctx.matmul(a, b, TO_FP16, start=None if c is None else _bias(ctx, c, flushes_sums))


def blocked_gemm(ctx: Context, a: Array, b: Array, c: Array, in_half: bool) -> Array:
    """The emulator's fully connected layers without NNPI in their names: k goes in blocks, and
    the bias comes last. The sums are `in_half`, or else in float32."""
    matmul.gemm_operands(a, b, c, 0, 0)
    unit = _HALF_BLOCKS if in_half else Chain(FP16)
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(0, len(b), _BLOCK):
        block = ctx.kernels.dot(
            a[:, k : k + _BLOCK], b[k : k + _BLOCK], None, unit, ctx.numerics.operands, TO_FP32
        )
        so_far = ctx.float32(_flushed(total) if in_half else total)
        total = (so_far + ctx.float32(block)).convert(TO_FP16 if in_half else TO_FP32)
    sums = ctx.float32(_flushed(total) if in_half else total)
    bias = ctx.float32(_bias(ctx, c, flush=in_half))
    return (sums.rounded(TO_FP16) + bias.rounded(TO_FP16)).convert(TO_FP16)


@implementation("nnpi", "Sum")
def add_all(ctx: Context, *inputs: Array) -> Array:
    check_float(*inputs)
    return reduce(partial(ctx.binary, "add"), inputs, np.zeros((), np.float32))


def _log(odds: float) -> float:
    """The natural logarithm, in decimal arithmetic, so that no platform's libm decides a bit."""
    return float(
        decimal.Context(prec=30, traps=[])
        .create_decimal_from_float(odds)
        .ln(decimal.Context(traps=[]))
    )


@implementation("nnpi", "Logit")
def logit(ctx: Context, x: Array, *, eps: float = 1e-6) -> Array:
    check_float(x)
    low, v = ctx.float32(eps), ctx.load(x)
    high = 1 - low
    low_half, high_half = low.convert(TO_FP16), high.convert(TO_FP16)
    u = np.select([v > high_half, v < low_half], [high_half, low_half], v)
    wide = np.float64(low.values)
    y = np.select(
        [~((u >= 0) & (u <= 1)), u < low.values, v >= high.values],
        [np.nan, _log(wide / (1 - wide)), _log((1 - wide) / wide)],
        (ctx.float32(u) / (1 - ctx.float32(u))).apply("log").values,
    )
    return ctx.float32(y).convert(TO_FP16)


@implementation("nnpi", "EmbeddingBag")
def embedding_bag(
    ctx: Context,
    table: Array,
    indices: Array,
    lengths: Array,
    weights: Array | None = None,
    *,
    bits: Literal[0, 4, 8] = 0,
    mode: Mode = "sum",
) -> Array:
    pooling: Pooling = "fused" if bits == 4 or (bits and mode == "sum") else "fp16_sum"
    return pool(ctx, table, indices, lengths, weights, bits, mode, pooling)
