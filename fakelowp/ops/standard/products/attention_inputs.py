"""The inputs of ONNX's Attention in one form, whichever arithmetic then takes them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Literal, NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.standard.activations import softmax_of_rows

HIDDEN = -math.inf
_SCORES_AT_ONCE = 1 << 16  # They then stay in the second-level cache.
_FEWEST_ROWS = 96  # With fewer, laying out the keys for each block would take too long.


def split_heads(x: Array, heads: int) -> Array:
    """`x` as [batch, heads, sequence, size], from that or from [batch, sequence, heads * size]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1:
        raise ValueError("inputs need four axes, or three and the number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(y: Array) -> Array:
    batch, heads, length, size = y.shape
    return y.swapaxes(1, 2).reshape(batch, length, heads * size)


def _added_mask(ctx: Context, mask: Array, keys: int) -> Array:
    """Booleans stay as they are. A mask that is too short hides the last keys."""
    is_boolean = mask.dtype == bool
    mask = mask if is_boolean else ctx.load(mask.astype(np.float32))
    if mask.shape[-1] == keys:
        return mask
    padding = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    return np.pad(mask, padding, constant_values=False if is_boolean else HIDDEN)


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


class Heads(NamedTuple):
    """`q` is [batch, groups, heads of a group, queries, size]. The others broadcast to that, with
    [size, keys], [keys, size] or [queries, keys] for their last axes.

    `mask` is boolean, or is added to the scores. A query sees the keys from its `first` to its
    `last`, which are known without running unless the node has `lengths`.
    """

    q: Array
    k_columns: Array
    v_rows: Array
    mask: Array | None
    first: Array | None
    last: Array | None
    scale: float
    softcap: float
    may_see_nothing: bool

    @property
    def keys(self) -> int:
        count: int = self.k_columns.shape[-1]
        return count

    def bias(self, ctx: Context, tile: slice = slice(None)) -> Term:
        """What is added to the scores of these keys."""
        bias, mask = ctx.float32(0), self.mask
        if mask is not None:
            given = ctx.float32(mask[..., tile])
            bias = bias.where(given, HIDDEN) if mask.dtype == bool else given
        if self.first is None and self.last is None:
            return bias
        key = ctx.float32(np.arange(*tile.indices(self.keys), dtype=np.float32))
        if self.first is not None:
            bias = bias.where(key >= ctx.float32(self.first), HIDDEN)
        return bias if self.last is None else bias.where(key <= ctx.float32(self.last), HIDDEN)

    def blind(self, ctx: Context) -> Term | None:
        """Whether a query sees no key at all; None if each sees one."""
        if not self.may_see_nothing or not (bias := self.bias(ctx)).shape:
            return None
        return bias.reduce("max", [-1]).equals(HIDDEN)

    def capped(self, scores: Term) -> Term:
        if not self.softcap:
            return scores
        return scores.divided_by(self.softcap).apply("tanh") * self.softcap

    def in_blocks(
        self,
        function: Callable[["Heads"], Array],
        keys_at_once: int,
        scores_at_once: int = _SCORES_AT_ONCE,
    ) -> Array:
        """Queries are independent, so the scores need exist for only one block of them at a time.
        `function` gives a row for each query of a block."""
        *rows, size = self.q.shape
        most = max(scores_at_once // max(keys_at_once, 1), min(_FEWEST_ROWS, 2 * size), 1)
        parts = [function(self._block(block)) for block in _blocks(rows, most)]
        parts = [y.reshape(math.prod(y.shape[:-1]), y.shape[-1]) for y in parts]
        whole = np.concatenate(parts) if parts[1:] else parts[0]
        return whole.reshape(*rows, whole.shape[-1])

    def _block(self, block: Sequence[slice]) -> "Heads":
        mask, first, last = (
            None if x is None else _part(x, block) for x in (self.mask, self.first, self.last)
        )
        return self._replace(
            q=_part(self.q, block),
            k_columns=_part(self.k_columns, block[:3]),
            v_rows=_part(self.v_rows, block[:3]),
            mask=mask,
            first=first,
            last=last,
        )


def _shown(ctx: Context, mode: int, heads: Heads) -> Array:
    """ONNX's fourth output: whole rows of scores, at one of four stages."""
    raw = ctx.float32(ctx.matmul(heads.q, heads.k_columns, TO_FP32)) * heads.scale
    capped = heads.capped(raw)
    biased = capped + heads.bias(ctx)
    weights, blind = softmax_of_rows(biased), heads.blind(ctx)
    weights = weights if blind is None else ctx.float32(0).where(blind, weights)
    return ctx.write((raw, capped, biased, weights)[mode])


def attend(
    arithmetic: Callable[[Context, Heads], Array],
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
    """The operator, given the `arithmetic` that makes a stored row for each query."""
    check_float(q, k, v)
    rank, q = q.ndim, split_heads(q, q_num_heads)
    k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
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
    inputs = Heads(
        q=q.reshape(*rows, size),
        k_columns=k.mT[:, :, None],
        v_rows=v[:, :, None],
        mask=None if mask is None else by_group(_added_mask(ctx, mask, keys)),
        first=by_group(position - left_window_size) if left_window_size >= 0 else None,
        last=by_group(reduce(np.minimum, ends)) if ends else None,
        scale=1 / math.sqrt(size) if scale is None else scale,
        softcap=softcap,
        may_see_nothing=mask is not None or lengths is not None or left_window_size >= 0,
    )
    y = arithmetic(ctx, inputs).reshape(batch, heads, queries, v.shape[-1])
    results = merge_heads(y) if rank == 3 else y, k, v
    if outputs < 4:
        return results
    shown = inputs.in_blocks(partial(_shown, ctx, qk_matmul_output_mode), keys)
    return *results, shown.reshape(batch, heads, queries, keys)


def zero_if_hidden(top: Term) -> Term:
    """The largest score, or 0 while every key is hidden, so that their powers are 0 and not NaN."""
    return top.ctx.float32(0).where(top.equals(HIDDEN), top)
