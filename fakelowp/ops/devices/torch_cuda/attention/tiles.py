"""What both kernels do alike, as they go through the keys tile by tile."""

import math
from collections.abc import Callable

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.arithmetic.orders import SEQUENTIAL
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.standard.products.attention_inputs import HIDDEN, Heads

LOG2_E = math.log2(math.e)
# Every tile costs several kernel calls, so larger blocks than usual pay.
SCORES_AT_ONCE = 1 << 18


def tiles(keys: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, keys)) for first in range(0, keys, size)]


def product(ctx: Context, a: Array, b: Array, start: Term | None = None) -> Term:
    """A product on the tensor cores. Rules that split cuBLAS's products do not reach these."""
    sums = None if start is None else ctx.starting(start)
    return ctx.float32(ctx.matmul(a, b, TO_FP32, sums, SEQUENTIAL))


def causally_hidden(scores: Term, keys: Array, last: Array | None) -> Term:
    """`keys` numbers the columns, and a row sees those up to its `last`."""
    if last is None or keys.max() <= last.min():
        return scores
    ctx = scores.ctx
    return scores.where(ctx.float32(keys) <= ctx.float32(last), HIDDEN)


def in_blocks(heads: Heads, function: Callable[[Heads], Array], keys_at_once: int) -> Array:
    return heads.in_blocks(function, min(keys_at_once, heads.keys), SCORES_AT_ONCE)


def in_causal_blocks(
    heads: Heads, function: Callable[[Heads], Array], query_block: int, key_tile: int
) -> Array:
    """A block of queries leaves out the tiles that none of them sees.

    These are the kernel's own blocks, so that a NaN or an infinity among the hidden values reaches
    the same rows.
    """
    assert heads.last is not None
    parts = []
    for queries in tiles(heads.q.shape[-2], query_block):
        last = heads.last[..., queries, :]
        seen = slice((int(last.max()) // key_tile + 1) * key_tile)
        block = heads._replace(
            q=heads.q[..., queries, :],
            k_columns=heads.k_columns[..., seen],
            v_rows=heads.v_rows[..., seen, :],
            last=last,
        )
        parts.append(function(block))
    return np.concatenate(parts, -2) if parts[1:] else parts[0]
