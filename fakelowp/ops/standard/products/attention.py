"""Attention and rotary embeddings."""

import math
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator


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


def _bias(ctx: Context, mask: Array | None, keys: int, visible: Array) -> Array:
    hidden = np.float32(-np.inf)
    if mask is None:
        return np.where(visible, np.float32(0), hidden)
    added = (
        np.where(mask, np.float32(0), hidden)
        if mask.dtype == bool
        else ctx.store(mask.astype(np.float32))
    )
    padding = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    return np.where(visible, np.pad(added, padding, constant_values=hidden), hidden)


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

    position, key = np.arange(queries)[:, None], np.arange(keys)
    visible = np.ones((), bool)
    if past_key is not None:
        position = position + past_key.shape[2]
    elif lengths is not None:
        position = position + lengths.reshape(-1, 1, 1, 1) - queries
        visible = key < lengths.reshape(-1, 1, 1, 1)
    if left_window_size >= 0:
        visible = visible & (key >= position - left_window_size)
    if is_causal or right_window_size >= 0:
        visible = visible & (key <= position + (0 if is_causal else right_window_size))

    grouped = q.reshape(batch, groups, heads // groups, queries, size)
    products = ctx.matmul(grouped, k.mT[:, :, None], TO_FP32).reshape(batch, heads, queries, keys)
    raw = ctx.float32(products) * (1 / math.sqrt(size) if scale is None else scale)
    capped = (raw / softcap).apply("tanh") * softcap if softcap else raw
    bias = np.atleast_1d(_bias(ctx, mask, keys, visible))
    biased = capped + ctx.float32(bias)
    weights = ctx.softmax(biased.values.reshape(products.shape), -1, TO_FP32)
    if (blind := (bias == -np.inf).all(-1, keepdims=True)).any():
        weights = np.where(blind, np.float32(0), weights)

    y = ctx.matmul(weights.reshape(*grouped.shape[:-1], keys), v[:, :, None]).reshape(
        batch, heads, queries, v.shape[-1]
    )
    results = _merge_heads(y) if rank == 3 else y, k, v
    if outputs < 4:
        return results
    return *results, ctx.write((raw, capped, biased, ctx.float32(weights))[qk_matmul_output_mode])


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
