"""Attention, as a profile's `attention` describes it, and rotary embeddings."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.attention import Attention
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.arithmetic.formats import Format
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term, evaluate
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.products.attention_inputs import (
    Heads,
    attend,
    merge_heads,
    split_heads,
    zero_if_hidden,
)

_LOG2_E = 1.4426950408889634
_KEYS = [-1]  # The axis.


class _Running(NamedTuple):
    """After a tile: its powers, the maximum and the sum so far, and the factor for earlier sums."""

    tile: slice
    weights: Array
    top: Term
    total: Term
    shrink: Term


class _Tiles:
    """One block of queries, against one tile of keys after another."""

    def __init__(self, ctx: Context, how: Attention, heads: Heads) -> None:
        self._ctx, self._how, self._heads = ctx, how, heads
        self._unit = _LOG2_E if how.base == "2" else 1.0
        # A cap applies to scores that have been scaled.
        self._scale = "scores" if heads.softcap else how.scale
        self._queries = heads.q
        if self._scale == "queries":
            self._queries = ctx.write(ctx.read(heads.q) * (heads.scale * self._unit))

    def __iter__(self) -> Iterator[slice]:
        keys = self._heads.keys
        size = self._how.key_tile or max(keys, 1)
        tiles = [slice(first, min(first + size, keys)) for first in range(0, max(keys, 1), size)]
        return reversed(tiles) if self._how.direction == "backward" else iter(tiles)

    def _stored(self, x: Term, format: Format | None) -> Term:
        return x.rounded(self._ctx.numerics.storing(format)) if format else x

    def _scores(self, tile: slice) -> Term:
        ctx, heads = self._ctx, self._heads
        products = ctx.float32(ctx.matmul(self._queries, heads.k_columns[..., tile], TO_FP32))
        scores, bias = self._stored(products, self._how.scores), heads.bias(ctx, tile)
        if self._scale == "exponent":
            return scores + bias / heads.scale
        if heads.softcap:
            scores = heads.capped(scores * heads.scale)
            scores = scores if self._unit == 1 else scores * self._unit
        elif self._scale == "scores":
            scores = scores * (heads.scale * self._unit)
        return scores + (bias if self._unit == 1 else bias * self._unit)

    def _power(self, x: Term, top: Term) -> Term:
        gap = x - top
        if self._scale == "exponent":
            gap = gap * (self._heads.scale * self._unit)
        return gap.apply("exp2" if self._how.base == "2" else "exp")

    def _rounded(self, probabilities: Term) -> Term:
        return self._stored(probabilities, self._how.probabilities)

    def _total(self, powers: Term) -> Term:
        return (self._rounded(powers) if self._how.summed == "rounded" else powers).sum(_KEYS)

    def _weighted(self, weights: Array, tile: slice, so_far: Term | None) -> Term:
        ctx, values = self._ctx, self._heads.v_rows[..., tile, :]
        if so_far is None or self._how.carry == "added":
            product = ctx.float32(ctx.matmul(weights, values, TO_FP32))
            return product if so_far is None else so_far + product
        return ctx.float32(ctx.matmul(weights, values, TO_FP32, start=ctx.starting(so_far)))

    def _zero_if_blind(self, x: Term) -> Term:
        """A query that may see no key gives zeros."""
        blind = self._heads.blind(self._ctx)
        return x if blind is None else self._ctx.float32(0).where(blind, x)

    def whole_rows(self) -> Array:
        (tile,) = self
        scores = self._scores(tile)
        powers = self._power(scores, scores.reduce("max", _KEYS))
        weights = self._rounded(self._zero_if_blind(powers.divided_by(self._total(powers))))
        return self._ctx.matmul(weights.values, self._heads.v_rows)

    def _running(self) -> Iterator[_Running]:
        """What has been summed shrinks whenever the running maximum grows."""
        ctx, before = self._ctx, None
        for tile in self:
            scores = self._scores(tile)
            top = scores.reduce("max", _KEYS)
            top = top if before is None else top.maximum(before.top)
            base = zero_if_hidden(top)
            powers = self._power(scores, base)
            shrink = self._power(top if before is None else before.top, base)
            total = self._total(powers)
            total = total if before is None else before.total * shrink + total
            weights, *of_rows = evaluate([self._rounded(powers), top, total, shrink])
            yield (before := _Running(tile, weights, *map(ctx.float32, of_rows)))

    def dividing_last(self) -> Array:
        steps = self._running()
        step = next(steps)
        output = self._weighted(step.weights, step.tile, None)
        for step in steps:
            output = self._weighted(step.weights, step.tile, output * step.shrink)
        return self._ctx.write(self._zero_if_blind(output.divided_by(step.total)))

    def dividing_first(self) -> Array:
        (last,) = deque(self._running(), maxlen=1)

        def weights(tile: slice) -> Array:
            shares = self._power(self._scores(tile), zero_if_hidden(last.top)).divided_by(
                last.total
            )
            return self._rounded(self._zero_if_blind(shares)).values

        first, *others = self
        output = self._weighted(weights(first), first, None)
        for tile in others:
            output = self._weighted(weights(tile), tile, output)
        return self._ctx.write(output)


def as_described(ctx: Context, heads: Heads) -> Array:
    how = ctx.numerics.for_sum(heads.keys, heads.q.shape[-2], heads.q.shape[-1]).attention
    at_once = min(how.key_tile or heads.keys, heads.keys)
    method = _Tiles.dividing_last if how.normalize == "after" else _Tiles.dividing_first
    if not heads.keys or (how.normalize == "before" and at_once == heads.keys):
        method = _Tiles.whole_rows
    if ctx.numerics.quantized:  # A scale may be that of a whole tensor.
        return method(_Tiles(ctx, how, heads))
    return heads.in_blocks(lambda block: method(_Tiles(ctx, how, block)), at_once)


operator("Attention", operands=[0, 1, 2, 4, 5], control_inputs=[6], order="other")(
    partial(attend, as_described)
)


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
    y = ctx.load(split_heads(x, num_heads))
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
    return merge_heads(y) if x.ndim == 3 else y
