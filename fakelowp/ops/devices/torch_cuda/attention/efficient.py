"""The memory-efficient kernel, which PyTorch has from xFormers. It takes masks.

A query visits the tiles of keys from the first to the last. As in FlashAttention, it keeps the
largest score so far, and shrinks its sums whenever that grows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.orders import Lanes, Neighbours
from fakelowp.arithmetic.units import AlignedSum
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term, evaluate
from fakelowp.ops.devices.torch_cuda.attention.tiles import (
    LOG2_E,
    SCORES_AT_ONCE,
    causally_hidden,
    in_blocks,
    in_causal_blocks,
    product,
    tiles,
)
from fakelowp.ops.devices.torch_cuda.functions.exponentials import exp2
from fakelowp.ops.standard.products.attention_inputs import HIDDEN, Heads, zero_if_hidden

ALIGNMENT = 8  # Of a head's size.

_SMALL_HEAD, _SMALL_KEY_TILE, _KEY_TILE = 64, 64, 128
# Larger heads than this have their sums of values in memory, and not in registers.
_LARGEST_IN_REGISTERS = 128
_QUERY_BLOCK, _QUERY_BLOCK_IN_MEMORY = 64, 32
_INSTRUCTION_DEPTH = 8  # It uses mma.m16n8k8, which is half of a block of Hopper's.
_MOST_TILES_AT_ONCE = 32
_WARP_COLUMNS = 32
_WARP_SUM = Lanes(4, run=2, combine=Neighbours())


class _Step(NamedTuple):
    """A tile's powers and values, the sum so far, and the factor by which earlier sums shrank."""

    powers: Array
    values: Array
    total: Term
    shrink: Term


def attention(ctx: Context, heads: Heads, is_causal: bool) -> Array:
    unit = ctx.numerics.unit
    if isinstance(unit, AlignedSum) and unit.block > _INSTRUCTION_DEPTH:
        unit = replace(unit, block=_INSTRUCTION_DEPTH)
        ctx = ctx._replace(numerics=ctx.numerics._replace(unit=unit))
    size = max(heads.q.shape[-1], heads.v_rows.shape[-1])
    tile = _SMALL_KEY_TILE if size <= _SMALL_HEAD else _KEY_TILE
    weighted_sum, query_block = (
        (_in_registers, _QUERY_BLOCK)
        if size <= _LARGEST_IN_REGISTERS
        else (_in_memory, _QUERY_BLOCK_IN_MEMORY)
    )

    def compute(block: Heads) -> Array:
        return ctx.write(weighted_sum(ctx, _steps(ctx, block, tile, is_causal)))

    whole = partial(in_blocks, function=compute, keys_at_once=tile)
    return in_causal_blocks(heads, whole, query_block, tile) if is_causal else whole(heads)


def _steps(ctx: Context, heads: Heads, tile_size: int, is_causal: bool) -> Iterator[_Step]:
    rows = heads.q.shape[:-1]
    top, total = ctx.float32(HIDDEN), ctx.float32(0)
    for keys, width in _spans(heads.keys, tile_size, math.prod(rows)):
        exponents = _exponents(ctx, heads, keys, is_causal).values.reshape(*rows, -1, width)
        powers, tops, shrinks = _powers(ctx.float32(exponents), top)
        top = ctx.float32(tops[..., -1:, :])
        warps = (ctx.float32(powers[..., columns]) for columns in tiles(width, _WARP_COLUMNS))
        sums = evaluate([warp.sum([-1], _WARP_SUM) for warp in warps])
        for number, tile in enumerate(tiles(keys.stop - keys.start, width)):
            shrink = ctx.float32(shrinks[..., number, :])
            total = sum((ctx.float32(x[..., number, :]) for x in sums), total * shrink)
            values = heads.v_rows[..., keys.start + tile.start : keys.start + tile.stop, :]
            yield _Step(powers[..., number, :], values, total, shrink)


def _spans(keys: int, tile_size: int, rows: int) -> list[tuple[slice, int]]:
    """Runs of equal tiles, and their width. In decoding, a single tile is too little work."""
    count = min(max(SCORES_AT_ONCE // (rows * tile_size), 1), _MOST_TILES_AT_ONCE)
    rest = keys % tile_size
    whole = [(span, tile_size) for span in tiles(keys - rest, count * tile_size)]
    return [*whole, (slice(keys - rest, keys), rest)] if rest else whole


def _exponents(ctx: Context, heads: Heads, keys: slice, is_causal: bool) -> Term:
    """Whatever hides keys is a mask that is added to the scores, unless it `is_causal`."""
    scores = product(ctx, heads.q, heads.k_columns[..., keys]) * heads.scale
    if not is_causal:
        return (scores + heads.bias(ctx, keys)) * LOG2_E
    numbers = np.arange(keys.start, keys.stop, dtype=np.float32)
    return causally_hidden(scores, numbers, heads.last) * LOG2_E


def _powers(exponents: Term, before: Term) -> list[Array]:
    """From [..., tiles, keys], and the largest exponent before them. Also gives the largest after
    each tile, and the factor by which that shrinks earlier sums."""
    ctx, count = exponents.ctx, exponents.shape[-2]
    largest = exponents.reduce("max", [-1])
    if count > 1:
        is_earlier = ctx.float32(np.tri(count, k=-1, dtype=bool))
        earlier = ctx.float32(largest.values.mT).where(is_earlier, HIDDEN).reduce("max", [-1])
        before = ctx.float32(earlier.maximum(before).values)
    top = largest.maximum(before)
    shrink = exp2(before - top).where(before < top, 1)
    return evaluate([exp2(exponents - zero_if_hidden(top)), top, shrink])


def _reciprocal(total: Term) -> Term:
    """A query that sees no key gives zeros."""
    return total.ctx.float32(1).where(total.equals(0), 1 / total)


def _in_registers(ctx: Context, steps: Iterator[_Step]) -> Term:
    """The tensor cores continue from the shrunk sums."""
    step = next(steps)
    output = product(ctx, step.powers, step.values)
    for step in steps:
        output = product(ctx, step.powers, step.values, output * step.shrink)
    return output * _reciprocal(step.total)


def _in_memory(ctx: Context, steps: Iterator[_Step]) -> Term:
    """Each tile's product starts from zero. The last is normalised before it is added."""
    step, earlier = next(steps), None
    latest = product(ctx, step.powers, step.values)
    for following in steps:
        earlier = (
            latest if earlier is None else ctx.float32(earlier.fma(step.shrink, latest).values)
        )
        step, latest = following, product(ctx, following.powers, following.values)
    factor = _reciprocal(step.total)
    if earlier is None:
        return latest * factor
    return latest.fma(factor, earlier * (factor * step.shrink))
