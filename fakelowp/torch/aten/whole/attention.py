"""`F.scaled_dot_product_attention` and its gradient, as one kernel each."""

import math
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch.aten.whole.definition import define, gradient_kernel, wide

aten = torch.ops.aten


def _with_shared_heads(q: Tensor, x: Tensor) -> Tensor:
    """In grouped-query attention, several heads of `q` share one of `x`."""
    shared = q.ndim > 2 and x.ndim > 2 and 1 < x.shape[-3] < q.shape[-3]
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if shared else x


def scores_of(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = wide(q) @ wide(_with_shared_heads(q, k)).mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = scores.masked_fill(~seen, -math.inf)
    return scores


def _probabilities(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    probabilities: Tensor = aten._safe_softmax(scores_of(q, k, mask, causal, scale), -1)
    return probabilities


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: Tensor | None,
    causal: bool,
    scale: float,
) -> Tensor:
    """`dropout` is 0 for each probability that is dropped, and 1 / (1 - p) for the others."""
    weights = _probabilities(q, k, mask, causal, scale)
    weights = weights if dropout is None else weights * dropout
    return (weights @ wide(_with_shared_heads(q, v))).to(q.dtype)


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    mask: Tensor | None,
    dropout: Tensor | None,
    causal: bool,
    scale: float,
    to_mask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad, weights = wide(grad), _probabilities(q, k, mask, causal, scale)
    all_k, all_v = (wide(_with_shared_heads(q, x)) for x in (k, v))
    to_weights, kept = grad @ all_v.mT, weights
    if dropout is not None:
        to_weights, kept = to_weights * dropout, weights * dropout
    to_scores = weights * (to_weights - (grad * out).sum(-1, keepdim=True))
    scaled = to_scores * scale

    def summed(gradient: Tensor, x: Tensor, spread: Tensor) -> Tensor:
        if spread.shape != x.shape:
            gradient = torch.unflatten(gradient, -3, (x.shape[-3], -1)).sum(-3)
        return gradient.sum_to_size(x.shape).to(x.dtype)

    return (
        summed(scaled @ all_k, q, q),
        summed(scaled.mT @ wide(q), k, all_k),
        summed(kept.mT @ grad, v, all_v),
        summed(to_scores, mask, mask) if to_mask and mask is not None else q.new_zeros(0),
    )


def _laid_out_attention(q: Tensor, *others: Any) -> Tensor:
    """Attention with the strides of PyTorch's fused kernel, on which later views may rely."""
    y = _attention(q, *others)
    return torch.empty_like(q).copy_(y) if y.ndim == 4 and y.shape == q.shape else y


_ATTENTION_OPTIONS = "Tensor? mask, Tensor? dropout, bool causal, float scale"
ATTENTION = define(
    f"scaled_dot_product_attention(Tensor q, Tensor k, Tensor v, {_ATTENTION_OPTIONS}) -> Tensor",
    _attention,
    _laid_out_attention,
)
ATTENTION_BACKWARD = define(
    "scaled_dot_product_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out,"
    f" {_ATTENTION_OPTIONS}, bool to_mask) -> (Tensor, Tensor, Tensor, Tensor)",
    attention_backward,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        q, k, v, mask, dropout, *ctx.options = arguments
        out = ATTENTION(*arguments)
        ctx.save_for_backward(q, k, v, out, mask, dropout)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        wanted = ctx.needs_input_grad[3]
        kernel = gradient_kernel(ATTENTION_BACKWARD)
        *to_qkv, to_mask = kernel(grad, *ctx.saved_tensors, *ctx.options, wanted)
        return *to_qkv, to_mask if wanted else None, None, None, None


def whole_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not _is_ordinary_attention(q, k, v, attn_mask, is_causal, enable_gqa) or dropout_p >= 1:
        return NotImplemented
    dropout = None
    if dropout_p > 0:  # The same draws as PyTorch's own on the CPU.
        batch = torch.broadcast_shapes(q.shape[:-2], () if enable_gqa else k.shape[:-2])  # type: ignore[no-untyped-call]
        blank = wide(q).new_empty((*batch, q.shape[-2], k.shape[-2]))
        dropout = torch.where(aten.bernoulli.p(blank, 1 - dropout_p) > 0, 1 / (1 - dropout_p), 0.0)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    return _Attention.apply(q, k, v, attn_mask, dropout, is_causal, scale)  # type: ignore[no-untyped-call]


def _is_ordinary_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool
) -> bool:
    """Anything else is left to PyTorch, which knows what to refuse."""
    if not q.dtype == k.dtype == v.dtype or min(q.ndim, k.ndim, v.ndim) < (3 if grouped else 2):
        return False
    if mask is not None and (causal or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return False
    heads = [x.shape[-3] for x in (k, v) if x.ndim > 2 and q.ndim > 2]
    unequal = any(1 < count < q.shape[-3] for count in heads)
    return all(x.numel() > 0 for x in (q, k, v)) and (grouped or not unequal)
