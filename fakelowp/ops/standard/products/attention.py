"""Attention and rotary embeddings."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.activations import softmax_of_rows

_HIDDEN = -math.inf
_SCORES_AT_ONCE = 1 << 16  # They then stay in the second-level cache.
_FEWEST_ROWS = 96  # With fewer, laying out the keys for each block would take too long.


def _split_heads(x: Array, heads: int) -> Array:
    """To [batch, heads, sequence, size], from that or from [batch, sequence, heads * size]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1:
        raise ValueError("inputs need four axes, or three and the number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _merge_heads(y: Array) -> Array:
    batch, heads, length, size = y.shape
    return y.swapaxes(1, 2).reshape(batch, length, heads * size)


def _added_mask(ctx: Context, mask: Array, keys: int) -> Array:
    """Booleans stay as they are. A mask that is too short hides the last keys."""
    is_boolean = mask.dtype == bool
    mask = mask if is_boolean else ctx.store(mask.astype(np.float32))
    if mask.shape[-1] == keys:
        return mask
    padding = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    return np.pad(mask, padding, constant_values=False if is_boolean else _HIDDEN)


def _bias(
    ctx: Context, mask: Array | None, first: Array | None, last: Array | None, key: Term
) -> Term:
    """`key` numbers the keys, and a query sees those from `first` to `last`."""
    bias = ctx.float32(0)
    if mask is not None:
        bias = bias.where(ctx.float32(mask), _HIDDEN) if mask.dtype == bool else ctx.float32(mask)
    if first is not None:
        bias = bias.where(key >= ctx.float32(first), _HIDDEN)
    return bias if last is None else bias.where(key <= ctx.float32(last), _HIDDEN)


def _blocks(shape: Sequence[int], rows: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut `shape` into consecutive parts of at most `rows` elements."""
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= rows)
    step = max(rows // max(math.prod(shape[axis + 1 :]), 1), 1)
    if math.prod(shape) <= rows:
        yield ()
        return
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield *(slice(i, i + 1) for i in outer), slice(start, start + step)


def _part(x: Array, block: Sequence[slice]) -> Array:
    """An axis of extent 1 is broadcast, and so serves every block."""
    return x[tuple(slice(None) if n == 1 else s for n, s in zip(x.shape, block, strict=False))]


@operator("Attention", operands=[0, 1, 2, 4, 5], control_inputs=[6], order="other")
def attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 11] = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int = 1,
) -> tuple[Array, ...]:
    """Scores and probabilities stay float32, until the unit takes the probabilities."""
    check_float(q, k, v)
    rank, q = q.ndim, _split_heads(q, q_num_heads)
    k, v = _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    (batch, heads, queries, size), (_, groups, keys, _) = q.shape, k.shape

    rows = batch, groups, heads // groups, queries

    def by_group(x: Array) -> Array:
        """From what broadcasts to [batch, heads, queries, keys]."""
        b, h, *last_two = x.shape if x.ndim == 4 else (*[1] * (4 - x.ndim), *x.shape)
        np.broadcast_shapes(x.shape, (batch, heads, queries, keys))
        return x.reshape(b, *((1, 1) if h == 1 else rows[1:3]), *last_two)

    position, ends = np.arange(queries)[:, None], []
    if past_key is not None:
        position = position + past_key.shape[2]
    elif lengths is not None:
        position = position + lengths.reshape(-1, 1, 1, 1) - queries
        ends.append(lengths.reshape(-1, 1, 1, 1) - 1)
    if is_causal or right_window_size >= 0:
        ends.append(position + (0 if is_causal else right_window_size))
    limits = [
        None if mask is None else by_group(_added_mask(ctx, mask, keys)),
        by_group(position - left_window_size) if left_window_size >= 0 else None,
        by_group(reduce(np.minimum, ends)) if ends else None,
    ]
    may_see_nothing = mask is not None or lengths is not None or left_window_size >= 0

    # Rows are independent, so the scores exist for one block of them at a time.
    grouped, k_columns, v_rows = q.reshape(*rows, size), k.mT[:, :, None], v[:, :, None]
    fewest_rows = min(_FEWEST_ROWS, 2 * size)
    key = ctx.float32(np.arange(keys, dtype=np.float32))
    parts, shown = [], []
    for block in _blocks(rows, max(_SCORES_AT_ONCE // max(keys, 1), fewest_rows, 1)):
        products = ctx.matmul(_part(grouped, block), _part(k_columns, block[:3]), TO_FP32)
        raw = ctx.float32(products) * (1 / math.sqrt(size) if scale is None else scale)
        capped = (raw / softcap).apply("tanh") * softcap if softcap else raw
        its_mask, first, last = (None if x is None else _part(x, block) for x in limits)
        bias = _bias(ctx, its_mask, first, last, key)
        biased = capped + bias
        weights = softmax_of_rows(biased)
        if may_see_nothing and bias.shape:
            blind = bias.reduce("max", [len(bias.shape) - 1]).equals(_HIDDEN)
            weights = ctx.float32(0).where(blind, weights)
        y = ctx.matmul(weights.values, _part(v_rows, block[:3]))
        count = math.prod(y.shape[:-1])
        parts.append(y.reshape(count, v.shape[-1]))
        if outputs >= 4:
            chosen = (raw, capped, biased, weights)[qk_matmul_output_mode]
            shown.append(ctx.write(chosen).reshape(count, keys))

    def joined(blocks: list[Array]) -> Array:
        whole = np.concatenate(blocks) if blocks[1:] else blocks[0]
        return whole.reshape(batch, heads, queries, whole.shape[-1])

    results = _merge_heads(joined(parts)) if rank == 3 else joined(parts), k, v
    return (*results, joined(shown)) if shown else results


@operator("RotaryEmbedding", control_inputs=[3])
def rotary_embedding(
    ctx: Context,
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    check_float(x, cos, sin)
    y = ctx.store(_split_heads(x, num_heads))
    half = (rotary_embedding_dim or y.shape[-1]) // 2
    c, s = (
        ctx.read((t if positions is None else t[positions])[:, None, :, :half]) for t in (cos, sin)
    )
    first, second = (
        (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2])
        if interleaved
        else (np.s_[:half], np.s_[half : 2 * half])
    )
    a, b = ctx.float32(y[..., first]), ctx.float32(y[..., second])
    y[..., first], y[..., second] = ctx.write(c * a - s * b), ctx.write(s * a + c * b)
    return _merge_heads(y) if x.ndim == 3 else y
