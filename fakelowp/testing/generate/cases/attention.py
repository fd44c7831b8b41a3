"""Cases for attention and its rotary embedding."""

from typing import Any

import numpy as np
from onnx import TensorProto

from fakelowp._types import Array
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe
from fakelowp.testing.generate.samples import mirrored

_WINDOWS_SINCE = 25


def queries_keys_values(draw: CaseDrawer) -> tuple[Array, Array, Array]:
    """Each is [batch, heads, positions, head size]. Both of attention's products can cancel."""
    batch, groups = (1, 1) if draw.is_long else (draw.integer(1, 2), draw.integer(1, 2))
    batch = draw.batch(batch)
    heads, queries, keys, size = draw.choice(1, 2), draw.size(), draw.length(12), draw.size(20)
    size = size if draw.theme.size or draw.theme.is_open else 4 * size
    q_shape, k_shape = (batch, groups * heads, queries, size), (batch, groups, keys, size)
    q, k = draw.operands(q_shape, k_shape, axes=(-1, -1))
    v = draw.floats((batch, groups, keys, draw.choice(size, size, 3)))
    if draw.cancels:  # The rounding errors of the scores must be large enough to move a weight.
        k, v = mirrored(draw.rng(), k, v, (-2, -2))
        return 4 * q, k, 16 * v
    return q, k, v


def merged_heads(x: Array) -> Array:
    """[batch, positions, heads * head size]"""
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


@recipe("Attention")
def attention(draw: CaseDrawer) -> Case:
    q, k, v = queries_keys_values(draw)
    queries, keys = q.shape[2], k.shape[2]
    visible = draw.booleans((queries, keys)) | (np.arange(keys) == 0)
    if not draw.theme.portable and draw.flag():  # A query that sees no key gives zeros.
        visible[-1] = False
    mask = draw.choice(None, None, visible, draw.floats((queries, keys)))
    options: dict[str, Any] = {"scale": draw.choice(None, None, 0.3, 1.7)}
    options |= {"is_causal": draw.choice(0, 0, 1), "softcap": draw.choice(0.0, 0.0, 2.0, 30.0)}
    past: list[Array] = []
    if keys > 1 and draw.rare():
        seen = draw.integer(1, keys - 1)
        past, (k, v) = [x[:, :, :seen].copy() for x in (k, v)], (x[:, :, seen:] for x in (k, v))
        options |= {"outputs": draw.choice(4, 3), **draw.attributes("qk_matmul_output_mode")}
    if draw.choice(False, False, True):
        options |= {"q_num_heads": q.shape[1], "kv_num_heads": k.shape[1]}
        q, k, v = map(merged_heads, (q, k, v))
    if draw.rare():
        options["softmax_precision"] = draw.choice(TensorProto.DOUBLE, TensorProto.FLOAT)
    if draw.rare():
        options |= {f"{side}_window_size": draw.choice(2, 0, -1) for side in ("left", "right")}
        options["opset"] = _WINDOWS_SINCE
    return draw.node(q, k.copy(), v.copy(), mask, *past, **options)


@recipe("RotaryEmbedding")
def rotary_embedding(draw: CaseDrawer) -> Case:
    batch, heads, length, half = draw.integer(1, 2), draw.integer(1, 3), draw.size(), draw.length(9)
    kept = draw.choice(0, 0, 2)
    x = draw.floats((batch, heads, length, 2 * half + kept))
    positions = draw.choice(draw.integers((batch, length), 0, length), None)
    cos, sin = (
        draw.floats((batch, length, half) if positions is None else (length + 1, half))
        for _ in range(2)
    )
    options = {"rotary_embedding_dim": 2 * half if kept else 0, **draw.attributes("interleaved")}
    if draw.flag():
        x, options["num_heads"] = merged_heads(x), heads
    return draw.node(x, cos, sin, positions, may_feed=[3], **options)
