"""onnxruntime's Attention, which includes the projections, and its MultiHeadAttention."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.kernels.protocol import Packed
from fakelowp.ops.contrib.masks import DEFAULT_FILTER, score_terms
from fakelowp.ops.contrib.rotary import positions_of, rotated
from fakelowp.ops.contrib.steps import check_vector, run_step, stored_sum
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import MICROSOFT, operator
from fakelowp.ops.standard.products.attention_inputs import merge_heads, split_heads

_ROTARY_BASE = 10000.0
_SCORES_WITH_MASK = 2  # A `qk_matmul_output_mode`.


def in_heads(x: Array, heads: int) -> Array:
    if heads < 1 or (x.shape[1] != heads if x.ndim == 4 else x.ndim != 3 or x.shape[2] % heads):
        raise ValueError(f"a tensor of shape {x.shape} does not divide into {heads} heads")
    return split_heads(x, heads)


def check_caches(k: Array, v: Array, past_key: Array | None, past_value: Array | None) -> None:
    if k.shape[:3] != v.shape[:3] or (past_key is None) != (past_value is None):
        raise ValueError("keys and values must come in pairs, also those of the past")
    check_float(past_key, past_value)
    for new, past in (k, past_key), (v, past_value):
        if past is not None and past_key is not None:
            wanted = (*new.shape[:2], *past_key.shape[2:3], new.shape[3])
            if past.shape != wanted:
                raise ValueError(f"the past must have the shape {wanted}, not {past.shape}")


def _tokens_seen(past: Array | None, length: Array | None, new: int) -> int:
    """The number of past tokens. With a `length`, the past is a buffer with room for new ones."""
    room = 0 if past is None else past.shape[2]
    if length is None:
        return room
    if not 0 <= (seen := int(length.item())) <= room - new:
        raise ValueError(f"a buffer of {room} tokens cannot hold {seen} past and {new} new ones")
    return seen


def _attended(
    ctx: Context,
    qkv: Sequence[Array],
    pasts: Sequence[Array | None],
    past_length: Array | None,
    mask: Array | None,
    bias: Array | None,
    *,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    with_scores: bool = False,
) -> tuple[Array, ...]:
    """The result with its heads merged, the present key and value, and perhaps the scores."""
    q, k, v = qkv
    check_caches(k, v, *pasts)
    if len(q) != len(k):
        raise ValueError("the queries and the keys must have the same batch")
    seen = _tokens_seen(pasts[0], past_length, k.shape[2])
    (batch, heads, queries, _), keys = q.shape, seen + k.shape[2]
    terms = score_terms(ctx, mask, bias, mask_filter_value, (batch, heads, queries, keys), seen)
    filled = [None if past is None else past[:, :, :seen] for past in pasts]
    shown = {"outputs": 4, "qk_matmul_output_mode": _SCORES_WITH_MASK} if with_scores else {}
    is_causal = int(bool(unidirectional) and queries > 1)  # A lone query is the newest token.
    y, *others = run_step(
        ctx, "Attention", q, k, v, terms, *filled, is_causal=is_causal, scale=scale or None,
        **{"outputs": 3, **shown},
    )  # fmt: skip
    for i, past in enumerate(pasts):
        if past is not None and past_length is not None:
            others[i] = np.concatenate([others[i], past[:, :, keys:]], 2)
    return merge_heads(y), *others


def _turned(ctx: Context, x: Array, first: int, width: int) -> Array:
    """GPT-NeoX's rotary embedding. Its angles are float64."""
    batch, _, length, size = x.shape
    width = width or size
    rates = _ROTARY_BASE ** (-np.arange(0, width, 2) / width)
    angles = np.outer(first + np.arange(length), rates)
    cos, sin = (function(angles).astype(np.float32) for function in (np.cos, np.sin))
    return rotated(ctx, x, cos, sin, positions_of(np.array(0), batch, length), 0, width)


def self_attention(
    ctx: Context,
    projected: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None = None,
    past_length: Array | None = None,
    *,
    num_heads: int,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    outputs: int,
    widths: Sequence[int] = (),
    rotary_width: int | None = None,
) -> tuple[Array, ...]:
    """Attention on queries, keys and values side by side. `past` stacks its keys on its values."""
    total = projected.shape[2]
    widths = widths or [total // 3] * 3
    if len(widths) != 3 or widths[0] != widths[1] or sum(widths) != total or min(widths) < 1:
        raise ValueError(
            f"the weights' {total} columns are not those of Q, K and V: {list(widths)}"
        )
    if past is not None and (past.ndim != 5 or len(past) != 2):
        raise ValueError("past must be [2, batch, heads, sequence, head size]")
    if outputs > 1 and widths[1] != widths[2]:
        raise ValueError("present needs keys and values of the same size")
    q, k, v = (
        in_heads(projected[..., start : start + width], num_heads)
        for start, width in zip((0, widths[0], 2 * widths[0]), widths, strict=True)
    )
    pasts = [None, None] if past is None else [past[0], past[1]]
    if rotary_width is not None:
        seen = _tokens_seen(pasts[0], past_length, k.shape[2])
        q, k = (_turned(ctx, x, seen, rotary_width) for x in (q, k))
    # A recipe is for the product with the weights.
    y, keys, values = _attended(
        ctx._replace(numerics=ctx.numerics._replace(quantized=None)), (q, k, v), pasts, past_length,
        mask, bias, mask_filter_value=mask_filter_value, scale=scale, unidirectional=unidirectional,
    )  # fmt: skip
    return (y,) if outputs == 1 else (y, np.concatenate([keys[None], values[None]]))


def check_projection(x: Array, weights: Array | Packed, bias: Array | None) -> None:
    if x.ndim != 3 or weights.ndim != 2:
        raise ValueError("the input must be [batch, sequence, features], and the weights a matrix")
    check_vector("the bias", bias, weights.shape[1])


@operator(
    f"{MICROSOFT}.Attention",
    domain=MICROSOFT,
    operands=[0, 1, 4],
    control_inputs=[3, 6],
    as_matrix=lambda weights, attributes: weights,
    order="other",
    result_types=[0, 0],
    steps=["Gemm", "RotaryEmbedding", "Attention"],
)
def attention(
    ctx: Context,
    x: Array,
    weights: Array | Packed,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_length: Array | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = DEFAULT_FILTER,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Array, ...]:
    check_float(x)
    check_projection(x, weights, bias)
    shares_buffer = bool(past_present_share_buffer) and past is not None
    if shares_buffer and past_length is None:
        raise ValueError("past_present_share_buffer needs the input past_sequence_length")
    batch, length, features = x.shape
    (projected,) = run_step(ctx, "Gemm", x.reshape(batch * length, features), weights, bias)
    return self_attention(
        ctx,
        projected.reshape(batch, length, weights.shape[1]),
        mask,
        None if past is None else ctx.widen(past),
        attention_bias,
        past_length if shares_buffer else None,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        outputs=outputs,
        widths=qkv_hidden_sizes,
        rotary_width=rotary_embedding_dim if do_rotary else None,
    )


def _unpacked(x: Array, parts: int) -> list[Array]:
    if x.ndim != 5 or x.shape[3] != parts:
        raise ValueError(f"a packed input must be [batch, sequence, heads, {parts}, head size]")
    return [x[:, :, :, part].swapaxes(1, 2) for part in range(parts)]


def _with_bias(ctx: Context, qkv: Sequence[Array], bias: Array, parts: int) -> list[Array]:
    """Adds each part of the bias, to the first `parts` of the three."""
    widths = [x.shape[1] * x.shape[3] for x in qkv]
    check_vector("the bias", bias, sum(widths))
    results = list(qkv)
    for i, x in enumerate(qkv[:parts]):
        own = bias[sum(widths[:i]) : sum(widths[: i + 1])]
        results[i] = stored_sum(ctx, x, own.reshape(x.shape[1], 1, x.shape[3]))
    return results


@operator(
    "MultiHeadAttention",
    domain=MICROSOFT,
    operands=[0, 1, 2, 6, 7],
    control_inputs=[4, 8],
    order="other",
    result_types=[0, 0, 0, 0],
    refused_inputs={9: "cache_indirection"},
    steps=["Attention"],
)
def multi_head_attention(
    ctx: Context,
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    mask_filter_value: float = DEFAULT_FILTER,
    scale: float = 0.0,
    unidirectional: Literal[0, 1] = 0,
    outputs: int = 1,
) -> tuple[Array, ...]:
    check_float(query, key, value, bias)
    if key is None and value is not None:
        raise ValueError("a value needs a key")
    given = (
        _unpacked(query, 3)
        if key is None
        else [query, *(_unpacked(key, 2) if value is None else (key, value))]
    )
    qkv = [in_heads(x, num_heads) for x in given]
    if bias is not None:
        # Keys and values that come in heads are an encoder's, cached with their bias.
        qkv = _with_bias(ctx, qkv, bias, 1 if key is not None and key.ndim == 4 else 3)
    return _attended(
        ctx, qkv, (past_key, past_value), past_length, mask, attention_bias,
        mask_filter_value=mask_filter_value, scale=scale, unidirectional=unidirectional,
        with_scores=outputs > 3,
    )  # fmt: skip
