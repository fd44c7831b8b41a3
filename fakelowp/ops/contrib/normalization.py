"""onnxruntime's layer norms, alone and with the sums before them."""

from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.contrib.steps import check_indices, check_vector, run_step, stored_sum
from fakelowp.ops.core.checks import trailing_axes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import evaluate
from fakelowp.ops.core.registry import MICROSOFT, operator
from fakelowp.ops.standard.normalization import inverse_root

FUSED_EPSILON = 1e-12


@operator(
    "LayerNormalization",
    typed_like={0: 1},
    float32_outputs=[1, 2],
    order="other",
    result_types=[1, np.float32, np.float32],
    steps=["LayerNormalization"],
)
def early_layer_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
    outputs: int = 1,
) -> tuple[Array, ...]:
    """onnxruntime's layer norm from before ONNX had one. The result has the scale's dtype."""
    return run_step(
        ctx, "LayerNormalization", x, scale, bias, axis=axis, epsilon=epsilon, outputs=outputs
    )


@operator(
    "SimplifiedLayerNormalization",
    typed_like={0: 1},
    float32_outputs=[1],
    order="other",
    result_types=[1, np.float32],
    steps=["RMSNormalization"],
)
def simplified_layer_normalization(
    ctx: Context,
    x: Array,
    scale: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
    outputs: int = 1,
) -> tuple[Array, ...]:
    y = run_step(ctx, "RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    if outputs == 1:
        return y
    v = ctx.read(x)
    inverse = inverse_root((v * v).mean(trailing_axes(x, axis)), epsilon)
    return *y, *evaluate([ctx.stored_statistic(inverse)])


def _residual(ctx: Context, x: Array, skip: Array, gamma: Array, bias: Array | None) -> Array:
    if x.ndim not in (2, 3) or skip.shape[-2:] != x.shape[-2:]:
        raise ValueError("the input needs two or three axes, and the skip the same last two")
    check_vector("gamma", gamma, x.shape[-1])
    check_vector("the bias", bias, x.shape[-1])
    return stored_sum(ctx, x, skip, bias)


@operator(
    "SkipLayerNormalization",
    domain=MICROSOFT,
    float32_outputs=[1, 2],
    order="other",
    result_types=[0, np.float32, np.float32, 0],
    steps=["LayerNormalization"],
)
def skip_layer_normalization(
    ctx: Context,
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
    outputs: int = 1,
) -> tuple[Array, ...]:
    total = _residual(ctx, x, skip, gamma, bias)
    check_vector("beta", beta, x.shape[-1])
    results = run_step(
        ctx, "LayerNormalization", total, gamma, beta, epsilon=epsilon, outputs=min(outputs, 3)
    )
    return (*results, total)[:outputs]


@operator(
    "SkipSimplifiedLayerNormalization",
    domain=MICROSOFT,
    float32_outputs=[1, 2],
    order="other",
    result_types=[0, np.float32, np.float32, 0],
    steps=["RMSNormalization"],
)
def skip_simplified_layer_normalization(
    ctx: Context,
    x: Array,
    skip: Array,
    gamma: Array,
    bias: Array | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
    outputs: int = 1,
) -> tuple[Array, ...]:
    """No mean is taken off, so that output is 0."""
    total = _residual(ctx, x, skip, gamma, bias)
    y, *inverse = simplified_layer_normalization(
        ctx, total, gamma, epsilon=epsilon, outputs=min(outputs, 2)
    )
    return (y, np.zeros((*x.shape[:-1], 1), np.float32), *inverse, total)[:outputs]


def embedding_rows(
    ids: Array,
    segment_ids: Array | None,
    position_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
) -> list[Array]:
    """The rows of the word, the position and any segment, in the order in which they are added."""
    if ids.ndim != 2:
        raise ValueError("input_ids must be [batch, sequence]")
    if (segment_ids is None) != (segments is None):
        raise ValueError("give both segment_ids and their embedding, or neither")
    position_ids = np.arange(ids.shape[1]) if position_ids is None else position_ids
    given = {
        "input_ids": (ids, words),
        "positions": (position_ids, positions),
        "segment_ids": (segment_ids, segments),
    }
    rows = []
    for name, (indices, table) in given.items():
        if indices is not None and table is not None:
            if table.ndim != 2 or table.shape[1] != words.shape[-1]:
                raise ValueError("the embeddings must be matrices of the same width")
            check_indices(name, indices, len(table))
            rows.append(table[indices])
    return rows


def mask_lengths(mask: Array | None, ids: Array) -> Array:
    """For Attention, the number of ones in each row. As in onnxruntime, 0 without a mask."""
    if mask is None:
        return np.zeros(len(ids), np.int32)
    if mask.shape != ids.shape:
        raise ValueError(f"the mask must have the shape of input_ids, {ids.shape}")
    return np.asarray((mask == 1).sum(1, np.int32))


@operator(
    "EmbedLayerNormalization",
    domain=MICROSOFT,
    control_inputs=[0, 1, 7, 8],
    order="other",
    result_types=[2, np.int32, 2],
    steps=["LayerNormalization"],
)
def embed_layer_normalization(
    ctx: Context,
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Array, ...]:
    """`mask_index_type` only tells onnxruntime's shape inference whether the lengths are read."""
    rows = embedding_rows(ids, segment_ids, position_ids, words, positions, segments)
    check_vector("gamma", gamma, words.shape[1])
    check_vector("beta", beta, words.shape[1])
    total = stored_sum(ctx, *rows)
    y = run_step(ctx, "LayerNormalization", total, gamma, beta, epsilon=epsilon)[0]
    return y, mask_lengths(mask, ids), total
