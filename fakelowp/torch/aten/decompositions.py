"""How the ATen operators without a lowering break into those that have one."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fakelowp.torch._private import core_decompositions, decompositions_of
from fakelowp.torch.aten.table import lowering_of

aten = torch.ops.aten

# Beyond PyTorch's core set.
_ALSO = """
    _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional addmv max_pool2d_with_indices_backward native_batch_norm
    native_dropout upsample_bicubic2d upsample_bilinear2d upsample_nearest2d
    upsample_trilinear3d
"""


def _variance(
    x: torch.Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    mean = x.mean(dim, keepdim=True)
    centred = x - mean
    count = x.numel() // max(mean.numel(), 1)
    variance = (centred * centred).mean(dim, keepdim=keepdim)
    freedom = count - (1 if correction is None else correction)
    return variance if freedom == count else variance * (
        count / freedom if freedom > 0 else math.inf
    ), mean.view(variance.shape)


def _attention_backward(
    grad: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    groups, shared = k.shape[1], q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(shared, 1) if shared > 1 else x for x in (k, v))
    scores = q @ k.mT * scale
    if is_causal:
        scores = scores.masked_fill(
            ~torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(), -math.inf
        )
    weights = aten._safe_softmax(scores if attn_mask is None else scores + attn_mask, -1)
    to_scores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * scale
    to_k, to_v = (
        x.unflatten(1, (groups, shared)).sum(2) for x in (to_scores.mT @ q, weights.mT @ grad)
    )
    # PyTorch's results have the sequence outside the heads, and the views that follow rely on it.
    return tuple(
        x.transpose(1, 2).contiguous().transpose(1, 2) for x in (to_scores @ k, to_k, to_v)
    )


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = core_decompositions() | decompositions_of(getattr(aten, name) for name in _ALSO.split())
    table[aten.var_mean.correction] = _variance
    table[aten.var.correction] = lambda *args, **kwargs: _variance(*args, **kwargs)[0]
    table[aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _attention_backward
    return {op: function for op, function in table.items() if not lowering_of(op)}
