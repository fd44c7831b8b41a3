"""onnxruntime's forms of an attention mask, as the terms that ONNX's Attention adds to scores.

A masked key is not hidden: its score gets `mask_filter_value` added. So a query whose keys are all
masked still attends to them, as it does in the graph that was fused.
"""

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.contrib.steps import stored_sum
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context

DEFAULT_FILTER = -10000.0

Scores = tuple[int, int, int, int]  # Batch, heads, queries and keys.


def _is_kept(mask: Array, scores: Scores, seen: int) -> Array:
    """Marks the scores that the mask keeps, with four axes that broadcast to theirs."""
    batch, _, queries, keys = scores
    if mask.dtype.kind not in "iu":
        raise TypeError(f"the mask must be integers, not {mask.dtype}")
    if mask.shape in ((batch,), (2 * batch,), (3 * batch + 2,)):
        # The ends of the keys, then their starts. The longest form goes on with the offsets of the
        # sequences in a padded batch, which say nothing new.
        key, ends = np.arange(keys), mask[:batch, None]
        starts = mask[batch:, None] if len(mask) == 2 * batch else 0
        return np.asarray((starts <= key) & (key < ends))[:, None, None]
    if mask.shape == (batch, keys):
        return mask[:, None, None] > 0
    if mask.shape in ((batch, 1), (1, 1)):  # The same term for every key changes no softmax.
        return np.ones((1, 1, 1, keys), bool)
    if mask.shape == (batch, queries, keys):
        return mask[:, None] > 0
    longest = mask.shape[-1] if mask.ndim else 0
    if mask.shape == (batch, 1, longest, longest) and longest >= max(keys, seen + queries):
        return mask[:, :, seen : seen + queries, :keys] > 0
    raise ValueError(
        f"a mask of shape {mask.shape} has none of the forms for a batch of {batch},"
        f" {queries} queries and {keys} keys"
    )


def check_bias(bias: Array, scores: Scores) -> None:
    check_float(bias)
    batch, heads, *last_two = scores
    if (
        list(bias.shape[2:]) != last_two
        or len(bias) not in (1, batch)
        or bias.shape[1] not in (1, heads)
    ):
        raise ValueError(
            f"attention_bias must have the shape {scores}, or 1 for either of the first two,"
            f" not {bias.shape}"
        )


def score_terms(
    ctx: Context,
    mask: Array | None,
    bias: Array | None,
    filter_value: float,
    scores: Scores,
    seen: int,
) -> Array | None:
    """The mask's terms plus the bias. `seen` keys come before the first query's own."""
    if bias is not None:
        check_bias(bias, scores)
    if mask is None:
        return bias
    # A kernel holds this value in float32, so it must not become infinite in a narrow format.
    limit = ctx.numerics.load.format.max
    penalty = np.clip(filter_value, -limit, limit) if np.isfinite(filter_value) else filter_value
    terms = np.where(_is_kept(mask, scores, seen), np.float32(0), np.float32(penalty))
    if bias is None:
        return terms
    return stored_sum(
        ctx, np.broadcast_to(terms, np.broadcast_shapes(terms.shape, bias.shape)), bias
    )
