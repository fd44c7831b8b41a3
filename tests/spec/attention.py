"""Attention and rotary embeddings."""

import math

import numpy as np

from spec.activations import softmax_row
from spec.cases import ABOVE_A_TIE, Case, booleans, integers, normal, oracle, planted
from spec.scalars import INFINITY, ZERO, f32, tanh

# Batch, head, position, feature. The square root of the 5 features is inexact.
Q, K, V = normal(1, 2, 3, 5), normal(1, 2, 4, 5), normal(1, 2, 4, 3)
PAST = normal(1, 2, 2, 5), normal(1, 2, 2, 3)
MASK = 3 * normal(3, 4)
NO_KEY_FOR_ROW_1 = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], bool)


def split_heads(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def join_heads(y, rank):
    return y if rank == 4 else y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)


def mask_terms(arithmetic, mask, shape):
    """What is added to each score. Keys beyond the end of a short mask are hidden."""
    if mask is None:
        return np.zeros(shape, f32)
    terms = np.full(shape, -INFINITY)
    given = np.where(mask, ZERO, -INFINITY) if mask.dtype == bool else arithmetic.read(mask)
    terms[..., : mask.shape[-1]] = given
    return terms


@oracle(
    "Attention",
    Case(Q, K, V),
    Case(Q, K, V, MASK, scale=0.37),
    Case(Q, K, V, MASK.astype(f32)),
    Case(Q, K, V, NO_KEY_FOR_ROW_1),
    Case(Q, K, V, np.where(NO_KEY_FOR_ROW_1, 0, -3.4e38)),
    Case(Q, K, V, MASK[:, :3], is_causal=1),
    Case(Q, K, V, softmax_precision=11),
    Case(Q, K, V, left_window_size=1, right_window_size=0),
    Case(Q, K, V, None, None, None, [3]),
    Case(Q, K, V, None, None, None, [2], is_causal=1),
    Case(Q, K, V, booleans(3, 6), *PAST, is_causal=1, outputs=3),
    Case(Q, K, V, None, PAST[0], planted(PAST[1], 7e4), outputs=3),
    *(
        Case(Q, K, V, normal(3, 6), *PAST, softcap=1.7, qk_matmul_output_mode=mode, outputs=4)
        for mode in range(4)
    ),
    Case(normal(2, 2, 12), normal(2, 3, 6), normal(2, 3, 4), q_num_heads=4, kv_num_heads=2),
    Case(
        planted(Q, 500, ABOVE_A_TIE),
        planted(K, ABOVE_A_TIE, -7e4),
        planted(V, ABOVE_A_TIE, 7e4),
        scale=0.001,
    ),
    # Enough probabilities for some to round differently to e4m3 by way of bf16.
    Case(normal(1, 1, 8, 2), normal(1, 1, 16, 2), normal(1, 1, 16, 2, seed=1)),
)
def attention(
    arithmetic,
    q,
    k,
    v,
    mask=None,
    past_k=None,
    past_v=None,
    lengths=None,
    *,
    is_causal=0,
    q_num_heads=0,
    kv_num_heads=0,
    scale=None,
    softcap=ZERO,
    softmax_precision=1,
    qk_matmul_output_mode=0,
    left_window_size=-1,
    right_window_size=-1,
):
    rank = q.ndim
    q, k, v = (
        split_heads(q, q_num_heads),
        split_heads(k, kv_num_heads),
        split_heads(v, kv_num_heads),
    )
    all_k = [k] if past_k is None else [past_k, k]
    all_v = [v] if past_v is None else [past_v, v]
    queries = arithmetic.operand(q)
    keys = np.concatenate([arithmetic.operand(x) for x in all_k], axis=2)
    values = np.concatenate([arithmetic.operand(x) for x in all_v], axis=2)
    batch, heads, query_count, features = q.shape
    key_count = keys.shape[2]
    scale = f32(1 / math.sqrt(features)) if scale is None else scale
    terms = mask_terms(arithmetic, mask, (batch, heads, query_count, key_count))

    def is_hidden(b, i, j):
        position = i + (key_count - k.shape[2] if lengths is None else lengths[b] - query_count)
        return (
            (lengths is not None and j >= lengths[b])
            or (is_causal and j > position)
            or 0 <= left_window_size < position - j
            or 0 <= right_window_size < j - position
        )

    y = np.empty((batch, heads, query_count, values.shape[3]), f32)
    exposed = np.empty(terms.shape, f32)
    for b, h, i in np.ndindex(batch, heads, query_count):
        shared = h // (heads // keys.shape[1])
        scores = [arithmetic.dot(queries[b, h, i], key) * scale for key in keys[b, shared]]
        capped = [softcap * tanh(s / softcap) for s in scores] if softcap else scores
        added = [-INFINITY if is_hidden(b, i, j) else terms[b, h, i, j] for j in range(key_count)]
        masked = [score + term for score, term in zip(capped, added, strict=True)]
        sees_nothing = all(term == -INFINITY for term in added)
        probabilities = [ZERO] * key_count if sees_nothing else softmax_row(arithmetic, masked)
        weights = arithmetic.operand(probabilities)
        y[b, h, i] = [arithmetic.dot(weights, column) for column in values[b, shared].T]
        exposed[b, h, i] = [scores, capped, masked, probabilities][qk_matmul_output_mode]
    return (
        arithmetic.write(join_heads(y, rank)),
        np.concatenate([arithmetic.move(x) for x in all_k], axis=2),
        np.concatenate([arithmetic.move(x) for x in all_v], axis=2),
        arithmetic.write(exposed),
    )


ANGLES = 3 * normal(2, 3, 4)
TABLES = np.cos(normal(7, 2)), np.sin(normal(7, 2))


@oracle(
    "RotaryEmbedding",
    Case(normal(2, 2, 3, 8), np.cos(ANGLES), np.sin(ANGLES)),
    Case(normal(2, 3, 16), np.cos(ANGLES), np.sin(ANGLES), num_heads=2, interleaved=1),
    Case(normal(2, 2, 3, 6), *TABLES, integers(0, 6, 2, 3), rotary_embedding_dim=4),
)
def rotary_embedding(
    arithmetic, x, cos, sin, positions=None, *, interleaved=0, num_heads=0, rotary_embedding_dim=0
):
    x, cos, sin = map(arithmetic.read, (x, cos, sin))
    y = split_heads(x, num_heads).copy()
    pairs = (rotary_embedding_dim or y.shape[3]) // 2
    for b, h, t, pair in np.ndindex(*y.shape[:3], pairs):
        angle = (b, t, pair) if positions is None else (positions[b, t], pair)
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        real, imaginary = y[b, h, t, first], y[b, h, t, second]
        y[b, h, t, first] = cos[angle] * real - sin[angle] * imaginary
        y[b, h, t, second] = sin[angle] * real + cos[angle] * imaginary
    return arithmetic.write(join_heads(y, x.ndim))
