"""The fused kernel of `scaled_dot_product_attention`.

It takes 512 keys at a time, and keeps a running maximum and sum. The powers are rounded to 16 bits
before they are normalised, and both products are MKL's.
"""

from functools import partial
from typing import Any

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.devices.torch_cpu import (
    ATTENTION_SOFTMAX,
    KEYS_AT_ONCE,
    LANES,
    MKL_FEWEST_COLUMNS,
    MKL_FEWEST_ROWS,
    QUERIES_AT_ONCE,
    mkl_product,
)
from fakelowp.arithmetic.formats import FP32
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import evaluate
from fakelowp.ops.devices.torch_cpu.coverage import input_format, kernel, not_described
from fakelowp.ops.devices.torch_cpu.functions import quick_exp, scalar_exp
from fakelowp.ops.devices.torch_cpu.softmax import body_or_tail
from fakelowp.ops.standard.products.attention_inputs import HIDDEN, Heads, attend


def _last_block(length: int, block: int) -> int:
    return length % block or block


def _objection(ctx: Context, heads: Heads) -> str | None:
    *_, queries, size = heads.q.shape
    tensors, masks = ctx.node.strides[:3], ctx.node.strides[3:4]
    is_fused = (
        size == heads.v_rows.shape[-1]
        and all(strides[-1:] == (1,) for strides in tensors)
        and all(len(strides) in (2, 4) for strides in masks)
    )
    if not is_fused:
        return "in a form that its fused kernel does not take"
    at_once = next(count for least, count in QUERIES_AT_ONCE.items() if queries >= least)
    if _last_block(queries, at_once) < MKL_FEWEST_ROWS:
        return f"on a block of fewer than {MKL_FEWEST_ROWS} queries, which MKL adds in other orders"
    if min(_last_block(heads.keys, KEYS_AT_ONCE), size) < MKL_FEWEST_COLUMNS:
        return (
            f"on a block of fewer than {MKL_FEWEST_COLUMNS} keys, or with smaller heads than that,"
            " which MKL adds in other orders"
        )
    return None


def _block_of_queries(ctx: Context, heads: Heads) -> Array:
    zero, narrow = ctx.float32(0), Conversion(input_format(ctx))
    top, total, output = ctx.float32(HIDDEN), zero, None
    for first in range(0, max(heads.keys, 1), KEYS_AT_ONCE):
        tile = slice(first, min(first + KEYS_AT_ONCE, heads.keys))
        order = mkl_product(heads.q.shape[-1])
        products = ctx.matmul(heads.q, heads.k_columns[..., tile], TO_FP32, order=order)
        scores = ctx.float32(products).fma(heads.scale, heads.bias(ctx, tile))

        old_top, top = top, top.maximum(scores.reduce("max", [-1]))
        base = zero.where(top.equals(HIDDEN), top)  # While every key is hidden, the powers are 0.
        gaps, shrink = scores - base, scalar_exp(old_top - base)
        powers = body_or_tail(quick_exp(gaps), scalar_exp(gaps), -1, LANES)
        total = shrink.fma(total, powers.sum([-1], ATTENTION_SOFTMAX))
        weights, *of_rows = evaluate([powers.rounded(narrow), top, total, shrink])
        top, total, shrink = map(ctx.float32, of_rows)

        start = None if output is None else (output * shrink).values
        order = mkl_product(tile.stop - first)
        output = ctx.float32(ctx.matmul(weights, heads.v_rows[..., tile, :], TO_FP32, start, order))
    assert output is not None
    return ctx.write(output * (1 / ctx.float32(1).where(total.equals(0), total)))


def _fused(ctx: Context, heads: Heads) -> Array:
    if objection := _objection(ctx, heads):
        not_described(ctx, objection)
    return heads.in_blocks(partial(_block_of_queries, ctx), min(heads.keys, KEYS_AT_ONCE))


@kernel("Attention", "scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
def attention(ctx: Context, q: Array, *inputs: Any, **attributes: Any) -> Any:
    # The quick exp is too rough to stand in for these.
    if input_format(ctx) == FP32 or attributes["softcap"]:
        return not_described(ctx, "in float32, or with a cap")
    return attend(_fused, ctx, q, *inputs, **attributes)
