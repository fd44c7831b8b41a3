"""Cases for onnxruntime's attention operators and its rotary embedding.

What its CPU kernels lack is `rare`: packed inputs, shared buffers and the longest masks.
"""

from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.contrib.masks import DEFAULT_FILTER
from fakelowp.testing.generate.cases.attention import merged_heads
from fakelowp.testing.generate.cases.contrib import quantized_weights
from fakelowp.testing.generate.cases.quantized import draw_codes, draw_scale
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

_ROTARY_FEATURES = 16  # GroupQueryAttention's kernels turn no fewer.


def _batch_and_heads(draw: CaseDrawer) -> tuple[int, int]:
    return (1, 1) if draw.is_long else (draw.integer(1, 2), draw.integer(1, 2))


def _mask(draw: CaseDrawer, batch: int, queries: int, keys: int) -> Array | None:
    """Each query keeps its first key, so that no softmax is of the filter's rounding errors."""
    ends, kept = draw.integers((batch,), 1, keys), draw.booleans((batch, queries, keys))
    kept[..., 0] = True
    mask = draw.choice(None, kept[:, 0], ends, kept)
    return None if mask is None else mask.astype(np.int32)


def _bias(draw: CaseDrawer, batch: int, heads: int, queries: int, keys: int) -> Array | None:
    return draw.maybe(draw.floats((draw.choice(batch, 1), draw.choice(heads, 1), queries, keys)))


def _options(draw: CaseDrawer, heads: int) -> dict[str, Any]:
    return {
        "num_heads": heads,
        "scale": draw.choice(0.0, 0.0, 0.3),
        "mask_filter_value": draw.choice(DEFAULT_FILTER, float(np.finfo(np.float32).min), -3.0),
        **draw.attributes("unidirectional"),
    }


@recipe("com.microsoft.Attention")
def attention(draw: CaseDrawer) -> Case:
    """The length is that of the projections' sums."""
    (batch, heads), size = _batch_and_heads(draw), draw.choice(2, 4, 8)
    tokens, features, seen = draw.integer(1, 5), draw.length(20), draw.choice(0, 0, 2)
    options, widths = _options(draw, heads), [heads * size] * 3
    if not seen and draw.flag():
        widths[2], options["qkv_hidden_sizes"] = heads * 3, widths
    x, w = draw.operands((batch, tokens, features), (features, sum(widths)))
    bias, mask = draw.floats((sum(widths),)), _mask(draw, batch, tokens, seen + tokens)
    if draw.rare():
        options |= {"do_rotary": 1, "rotary_embedding_dim": draw.choice(2, 0)}
    if not seen:
        return draw.node(
            x, w, bias, mask, None, _bias(draw, batch, heads, tokens, tokens), **options
        )
    shares_buffer = not draw.theme.portable and draw.flag()
    past = draw.floats((2, batch, heads, seen + tokens + 1 if shares_buffer else seen, size))
    length = np.array([seen], np.int32) if shares_buffer else None
    options["past_present_share_buffer"] = int(shares_buffer)
    return draw.node(x, w, bias, mask, past, None, length, outputs=2, **options)


@recipe("QAttention")
def quantized_attention(draw: CaseDrawer) -> Case:
    (batch, heads), size = _batch_and_heads(draw), draw.choice(2, 4, 8)
    tokens, features, seen = draw.integer(1, 5), draw.length(20), draw.choice(0, 0, 2)
    x, x_scale = draw_codes(draw, (batch, tokens, features)), np.asarray(draw_scale(draw) / 64)
    w, w_scale, w_zero = quantized_weights(draw, features, 3 * heads * size)
    bias, mask = draw.floats((3 * heads * size,)), _mask(draw, batch, tokens, seen + tokens)
    past = draw.floats((2, batch, heads, seen, size)) if seen else None
    inputs = x, w, bias, x_scale, w_scale, mask, draw.maybe(draw_codes(draw, ())), w_zero, past
    return draw.node(*inputs, outputs=2 if seen else 1, **_options(draw, heads))


@recipe("MultiHeadAttention")
def multi_head_attention(draw: CaseDrawer) -> Case:
    batch, heads = _batch_and_heads(draw)
    queries, keys, size, options = draw.size(), draw.length(12), draw.size(8), _options(draw, heads)
    q, k = draw.operands((batch, heads, queries, size), (batch, heads, keys, size), (-1, -1))
    v = draw.floats((batch, heads, keys, size))
    bias, mask = draw.maybe(draw.floats((3 * heads * size,))), _mask(draw, batch, queries, keys)
    others: list[Any] = [mask, _bias(draw, batch, heads, queries, keys)]
    if draw.rare():
        packed = np.stack([k, v], 3).swapaxes(1, 2).copy()
        return draw.node(merged_heads(q), packed, None, None, *others, **options)
    if keys > queries and draw.flag():
        others += [x[:, :, :-queries].copy() for x in (k, v)]
        k, v, options["outputs"] = k[:, :, -queries:], v[:, :, -queries:], 3
    elif keys != queries:  # It is for attention to one's own sequence.
        options["unidirectional"] = 0
    return draw.node(*(merged_heads(x).copy() for x in (q, k, v)), bias, *others, **options)


@recipe("GroupQueryAttention")
def group_query_attention(draw: CaseDrawer) -> Case:
    """The length is that of the whole sequence."""
    batch, groups = _batch_and_heads(draw)
    heads, total, turns = groups * draw.choice(1, 2), draw.length(12), draw.flag()
    size, new = _ROTARY_FEATURES if turns else 8, min(draw.choice(1, 3, 12), total)
    batch = batch if new in (1, total) else 1  # onnxruntime goes on with one prompt at a time.
    q, k = draw.operands((batch, heads, new, size), (batch, groups, total, size), (-1, -1))
    v = draw.floats((batch, groups, total, size))
    seen, last_keys = total - new, np.full(batch, total - 1, np.int32)
    if new == 1:
        last_keys[1:] = draw.integer(0, total - 1)
    pasts = [x[:, :, :seen].copy() if seen else None for x in (k, v)]
    qkv: list[Any] = [merged_heads(x).copy() for x in (q, k[:, :, seen:], v[:, :, seen:])]
    if draw.choice(False, False, True):
        qkv = [np.concatenate(qkv, 2), None, None]
    tables = [draw.floats((total, size // 2)) if turns else None for _ in range(2)]
    bias, sinks = (
        _bias(draw, batch, heads, new, total),
        draw.choice(None, None, draw.floats((heads,))),
    )
    options: dict[str, Any] = {"do_rotary": turns, "rotary_interleaved": turns and draw.flag()}
    options |= {"scale": draw.choice(0.0, 0.0, 0.3), "softcap": draw.choice(0.0, 0.0, 2.0)}
    options |= {"smooth_softmax": draw.choice(-1, -1, 1)}
    options |= draw.choice({}, {"local_window_size": draw.integer(1, 4)}, {"causal": 0})
    norms = []
    if draw.rare():
        norms = [None, None, draw.floats((size,)), draw.floats((size,))]
        options |= {
            f"{which}_norm_epsilon": draw.choice(0.3, 0.01, None) for which in ("q", "k", "qk")
        }
    inputs = *qkv, *pasts, last_keys, np.array(total, np.int32), *tables, None, bias, sinks, *norms
    return draw.node(
        *inputs, num_heads=heads, kv_num_heads=groups, outputs=3, may_feed=[5], **options
    )


@recipe("com.microsoft.RotaryEmbedding")
def rotary_embedding(draw: CaseDrawer) -> Case:
    (batch, heads), length, half = _batch_and_heads(draw), draw.size(), draw.length(9)
    kept = draw.choice(0, 0, 2)
    x = draw.floats((batch, heads, length, 2 * half + kept))
    cos, sin = (draw.floats((length + 1, half)) for _ in range(2))
    positions = draw.choice(draw.integers((batch, length), 0, length), draw.integers((1,), 0, 1))
    options = draw.attributes("interleaved")
    if kept:
        options |= {"rotary_embedding_dim": 2 * half, "num_heads": heads}
    return draw.node(draw.choice(merged_heads(x), x), positions, cos, sin, may_feed=[1], **options)
