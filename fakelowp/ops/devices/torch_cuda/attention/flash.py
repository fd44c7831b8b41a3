"""FlashAttention-2, as it is built into PyTorch.

A query visits the tiles of keys from the last to the first. It keeps the largest score so far, four
sums of powers and the weighted sum of values, and shrinks those sums whenever the largest grows.

If there are too few queries to occupy the GPU, as in decoding, the keys are split among thread
blocks. Each split gives a float32 result and the logarithm of its sum, and a second kernel combines
them. Splits of one length are computed together here, along an axis of their own.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.devices.torch_cuda import Gpu
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.orders import Halves, Lanes
from fakelowp.arithmetic.units import Chain
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term, evaluate
from fakelowp.ops.devices.torch_cuda.attention.tiles import (
    LOG2_E,
    causally_hidden,
    in_blocks,
    in_causal_blocks,
    product,
    tiles,
)
from fakelowp.ops.devices.torch_cuda.functions.exponentials import exp, exp2
from fakelowp.ops.devices.torch_cuda.functions.logarithms import log
from fakelowp.ops.devices.torch_cuda.mufu import mufu
from fakelowp.ops.standard.products.attention_inputs import HIDDEN, Heads, zero_if_hidden


class _Kernel(NamedTuple):
    """The key tile without and with splits, and how many threads add up the splits' weights."""

    key_tile: int
    split_key_tile: int
    combining_lanes: int


class _Tiling(NamedTuple):
    """The keys in a tile. Only in the first `masked` tiles that it visits does the kernel allow for
    a largest score of -inf; in a later one, infinite inputs that cause it give NaN."""

    size: int
    masked: int


# By the largest head that each takes. The zeros that pad a smaller one change no sum.
_KERNELS = {
    32: _Kernel(128, 256, 8),
    64: _Kernel(128, 256, 16),
    96: _Kernel(64, 128, 8),
    128: _Kernel(64, 128, 32),
    192: _Kernel(64, 64, 16),
    256: _Kernel(64, 64, 32),
}
LARGEST_HEAD = max(_KERNELS)
_LARGEST_EVEN_HEAD = 128  # Up to this, there is a kernel for sizes that need no padding.

_QUERY_BLOCK, _SPLIT_QUERY_BLOCK = 128, 64
_OTHER_QUERY_BLOCKS = {("h100", 256): 64}
_BLOCKS_PER_MULTIPROCESSOR = 2
_MOST_SPLITS = 128
_FULL_ENOUGH = np.float32(0.8)
_NEAR_THE_BEST = 0.85

# Four threads share a row of scores, and take its columns two at a time.
_THREADS, _NEIGHBOURS = 4, 2
_FIRST_OF_EACH_THREAD = slice(0, _THREADS * _NEIGHBOURS, _NEIGHBOURS)
_SPLITS = 2  # The axis.


def attention(ctx: Context, heads: Heads, gpu: Gpu) -> Array:
    batch, groups, group_size, queries, size = heads.q.shape
    largest = min(largest for largest in _KERNELS if size <= largest)
    kernel = _KERNELS[largest]

    # With one query, the heads of a group stand in for queries.
    tasks, rows = (groups, group_size) if queries == 1 else (groups * group_size, queries)
    blocks = batch * tasks * math.ceil(rows / _SPLIT_QUERY_BLOCK)
    tile_count = math.ceil(heads.keys / kernel.split_key_tile)
    splits = count_splits(blocks, tile_count, gpu.multiprocessors)

    tile, query_block = kernel.split_key_tile, _SPLIT_QUERY_BLOCK
    if splits == 1:
        tile = kernel.key_tile
        query_block = _OTHER_QUERY_BLOCKS.get((gpu.name, largest), _QUERY_BLOCK)
    is_even = size == largest <= _LARGEST_EVEN_HEAD and not (
        queries % query_block or heads.keys % tile
    )
    on_the_diagonal = math.ceil(query_block / tile) + (0 if is_even else 1)
    tiling = _Tiling(tile, masked=1 if heads.last is None else on_the_diagonal)

    compute = partial(_unsplit, ctx, tiling)
    if splits > 1:
        length = math.ceil(tile_count / splits) * tile
        compute = partial(_split, ctx, tiling, length, kernel.combining_lanes)
    whole = partial(in_blocks, function=compute, keys_at_once=tile * splits)
    return whole(heads) if heads.last is None else in_causal_blocks(heads, whole, query_block, tile)


def count_splits(blocks: int, tile_count: int, multiprocessors: int) -> int:
    """The fewest that fill the GPU's waves of thread blocks nearly as well as any number does."""
    places = np.float32(_BLOCKS_PER_MULTIPROCESSOR * multiprocessors)
    if blocks >= _FULL_ENOUGH * places:
        return 1
    # Of the numbers that give splits of one length, only the smallest counts.
    candidates = range(min(tile_count, _MOST_SPLITS), 0, -1)
    counts = sorted({math.ceil(tile_count / n): n for n in candidates}.values())
    waves = np.array([blocks * n for n in counts], np.float32) / places
    fullness = (waves / np.ceil(waves)).tolist()
    enough = _NEAR_THE_BEST * max(fullness)
    return next(n for n, full in zip(counts, fullness, strict=True) if full >= enough)


def _unsplit(ctx: Context, tiling: _Tiling, heads: Heads) -> Array:
    output, _ = _attend(ctx, heads, slice(0, heads.keys), 1, tiling)
    return ctx.write(output)


def _split(ctx: Context, tiling: _Tiling, length: int, lanes: int, heads: Heads) -> Array:
    """Each split has `length` keys, but the last may have fewer."""
    whole, rest = divmod(heads.keys, length)
    runs = (slice(0, whole * length), whole), (slice(whole * length, heads.keys), min(rest, 1))
    parts = [evaluate(_attend(ctx, heads, keys, count, tiling)) for keys, count in runs if count]
    outputs, logs = (np.concatenate(arrays, _SPLITS) for arrays in zip(*parts, strict=True))
    weights = _shares(ctx.float32(logs.swapaxes(_SPLITS, -1)), lanes)
    rows = weights.values.swapaxes(_SPLITS, -2), outputs.swapaxes(_SPLITS, -2)
    return _fused_product(ctx, *rows, write=ctx.numerics.storage)


def _shares(logs: Term, lanes: int) -> Term:
    """The splits' weights, from a row of their log-sum-exps."""
    top = zero_if_hidden(logs.reduce("max", [-1]))
    total = exp(logs - top).sum([-1], Lanes(lanes, combine=Halves()))
    whole = (log(total) + top).where(total > 0, math.inf)
    return exp(logs - whole)


def _attend(
    ctx: Context, heads: Heads, keys: slice, count: int, tiling: _Tiling
) -> tuple[Term, Term]:
    """Cuts `keys` into `count` equal splits, and gives each one's result and log-sum-exp.

    They are [batch, groups, splits, rows, size or 1], with all the queries of a group for rows.
    """
    batch, groups, group_size, queries, size = heads.q.shape
    q = heads.q.reshape(batch, groups, 1, group_size * queries, size)
    k, v = (
        x[..., keys, :].reshape(batch, groups, count, -1, size)
        for x in (heads.k_columns.mT, heads.v_rows)
    )
    numbers = np.arange(keys.start, keys.stop, dtype=np.float32).reshape(count, 1, -1)
    last = None if heads.last is None else np.tile(heads.last, (group_size, 1))
    scale = float(np.float32(heads.scale))

    def scores_of(tile: slice) -> Term:
        return causally_hidden(product(ctx, q, k[..., tile, :].mT), numbers[..., tile], last)

    def powers_of(scores: Term, base: Term) -> Term:
        """PyTorch's build keeps these products from fusing with the subtraction."""
        return exp2(scores * (scale * LOG2_E) - base * (scale * LOG2_E))

    *others, first = tiles(k.shape[-2], tiling.size)
    scores = scores_of(first)
    largest = scores.reduce("max", [-1])
    powers, top = evaluate([powers_of(scores, zero_if_hidden(largest)), largest])
    sums, output = _thread_sums(ctx, powers), product(ctx, powers, v[..., first, :])

    for visited, tile in enumerate(reversed(others), 1):
        scores, before = scores_of(tile), ctx.float32(top)
        largest = scores.reduce("max", [-1]).maximum(before)
        base = zero_if_hidden(largest)
        shrink = exp2((before - (base if visited < tiling.masked else largest)) * (scale * LOG2_E))
        powers, top, factor = evaluate([powers_of(scores, base), largest, shrink])
        shrink = ctx.float32(factor)
        start = sums.fma(shrink, ctx.float32(powers[..., _FIRST_OF_EACH_THREAD]))
        sums = _thread_sums(ctx, powers, start)
        output = product(ctx, powers, v[..., tile, :], output * shrink)

    total = ctx.float32(sums.sum([-1], Halves()).values)
    logarithm = ctx.float32(top).fma(scale, mufu("lg2", total) * math.log(2))
    return output * (1 / total).where(total > 0, 1), logarithm.where(total > 0, HIDDEN)


def _thread_sums(ctx: Context, powers: Array, start: Term | None = None) -> Term:
    """Each thread adds its columns in order. A `start` already has the first of them.

    As a product with ones and zeros, that is a single kernel call.
    """
    *rows, columns = powers.shape
    owners = _owners(columns, start is not None)
    begun = None if start is None else start.values.reshape(-1, _THREADS)
    sums = _fused_product(ctx, powers.reshape(-1, columns), owners, begun)
    return ctx.float32(sums.reshape(*rows, _THREADS))


@cache
def _owners(columns: int, without_first: bool) -> Array:
    owners = np.eye(_THREADS, dtype=np.float32)[np.arange(columns) // _NEIGHBOURS % _THREADS]
    if without_first:
        owners[_FIRST_OF_EACH_THREAD] = 0
    return owners


def _fused_product(
    ctx: Context, a: Array, b: Array, start: Array | None = None, write: Conversion = TO_FP32
) -> Array:
    """The product by float32 fused multiply-adds, in order."""
    return ctx.kernels.dot(a, b, start, Chain(FP32), (TO_FP32, TO_FP32), write)
