"""The memory-efficient kernel, which PyTorch has from xFormers. It takes masks.

A query visits the tiles of keys from the first to the last. As in FlashAttention, it keeps the
largest score so far, and shrinks its sums whenever that grows.
"""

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
    causally_hidden,
    in_blocks,
    in_causal_blocks,
    product,
    tiles,
    zero_if_hidden,
)
from fakelowp.ops.devices.torch_cuda.functions.exponentials import exp2
from fakelowp.ops.standard.products.attention_inputs import HIDDEN, Heads

ALIGNMENT = 8  # Of a head's size.

_SMALL_HEAD, _SMALL_KEY_TILE, _KEY_TILE = 64, 64, 128
# Larger heads than this have their sums of values in memory, and not in registers.
_LARGEST_IN_REGISTERS = 128
_QUERY_BLOCK, _QUERY_BLOCK_IN_MEMORY = 64, 32
_INSTRUCTION_DEPTH = 8  # It uses mma.m16n8k8, which is half of a block of Hopper's.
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
    """Whatever hides keys is a mask that is added to the scores, unless it `is_causal`."""
    top, total = ctx.float32(HIDDEN), ctx.float32(0)
    for tile in tiles(heads.keys, tile_size):
        scores = product(ctx, heads.q, heads.k_columns[..., tile]) * heads.scale
        if is_causal:
            numbers = np.arange(tile.start, tile.stop, dtype=np.float32)
            scores = causally_hidden(scores, numbers, heads.last)
        else:
            scores = scores + heads.bias(ctx, tile)
        exponents = scores * LOG2_E
        largest = exponents.reduce("max", [-1]).maximum(top)
        shrink = exp2(top - largest).where(top < largest, 1)
        powers, *of_rows = evaluate([exp2(exponents - zero_if_hidden(largest)), largest, shrink])
        top, shrink = map(ctx.float32, of_rows)

        total = total * shrink
        for columns in tiles(powers.shape[-1], _WARP_COLUMNS):
            total = total + ctx.float32(powers[..., columns]).sum([-1], _WARP_SUM)
        total = ctx.float32(total.values)
        yield _Step(powers, heads.v_rows[..., tile, :], total, shrink)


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
