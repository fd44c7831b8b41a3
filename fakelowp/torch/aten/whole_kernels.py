"""Operators that are one kernel on a GPU, but that PyTorch takes apart on the CPU.

It does so above autograd, before any of our routes sees them. So each is defined here as an
operator of our own, with its gradient, and takes the place of PyTorch's while we emulate.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch import _private

aten = torch.ops.aten

# The formulas are in float32 as they stand: `KernelSteps` emulates them, and outside emulation
# they only have to be right.


def _rms_factor(x: Tensor, shape: Sequence[int], eps: float) -> Tensor:
    return 1 / ((x * x).mean(list(range(-len(shape), 0)), keepdim=True) + eps).sqrt()


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    y = _wide(x) * _rms_factor(_wide(x), shape, eps)
    return (y if weight is None else y * weight).to(x.dtype)


def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    factor, grad = _rms_factor(_wide(x), shape, eps), _wide(grad)
    normalized = _wide(x) * factor
    scaled = grad if weight is None else grad * weight
    along = (normalized * scaled).mean(list(range(-len(shape), 0)), keepdim=True)
    to_x = ((scaled - normalized * along) * factor).to(x.dtype)
    if weight is None:
        return to_x, x.new_zeros(0)
    return to_x, (grad * normalized).sum_to_size(weight.shape).to(weight.dtype)


def _with_shared_heads(q: Tensor, x: Tensor) -> Tensor:
    """In grouped-query attention, several heads of `q` share one of `x`."""
    shared = q.ndim > 2 and x.ndim > 2 and 1 < x.shape[-3] < q.shape[-3]
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if shared else x


def _probabilities(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = _wide(q) @ _wide(_with_shared_heads(q, k)).mT * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    probabilities: Tensor = aten._safe_softmax(scores, -1)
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
    return (weights @ _wide(_with_shared_heads(q, v))).to(q.dtype)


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
    grad, weights = _wide(grad), _probabilities(q, k, mask, causal, scale)
    all_k, all_v = (_wide(_with_shared_heads(q, x)) for x in (k, v))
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
        summed(scaled.mT @ _wide(q), k, all_k),
        summed(kept.mT @ grad, v, all_v),
        summed(to_scores, mask, mask) if to_mask and mask is not None else q.new_zeros(0),
    )


def _laid_out_attention(q: Tensor, *others: Any) -> Tensor:
    """With the strides of PyTorch's fused kernel, on which later views may rely."""
    y = _attention(q, *others)
    return torch.empty_like(q).copy_(y) if y.ndim == 4 and y.shape == q.shape else y


_ATTENTION_OPTIONS = "Tensor? mask, Tensor? dropout, bool causal, float scale"
_library: Any = torch.library.Library("fakelowp", "DEF")  # type: ignore[no-untyped-call]


def _define(signature: str, function: Callable[..., Any]) -> Any:
    name = _library.define(signature)
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.fakelowp, name).default


RMS_NORM = _define(
    "rms_norm(Tensor x, SymInt[] shape, Tensor? weight, float eps) -> Tensor", _rms_norm
)
RMS_NORM_BACKWARD = _define(
    "rms_norm_backward(Tensor grad, Tensor x, SymInt[] shape, Tensor? weight, float eps)"
    " -> (Tensor, Tensor)",
    _rms_norm_backward,
)
ATTENTION = _define(
    f"scaled_dot_product_attention(Tensor q, Tensor k, Tensor v, {_ATTENTION_OPTIONS}) -> Tensor",
    _laid_out_attention,
)
ATTENTION_BACKWARD = _define(
    "scaled_dot_product_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out,"
    f" {_ATTENTION_OPTIONS}, bool to_mask) -> (Tensor, Tensor, Tensor, Tensor)",
    attention_backward,
)

FORMULAS: dict[Any, Callable[..., Any]] = {
    RMS_NORM: _rms_norm,
    RMS_NORM_BACKWARD: _rms_norm_backward,
    ATTENTION: _attention,
    ATTENTION_BACKWARD: attention_backward,
}


def _gradient_kernel(op: Any) -> Callable[..., Any]:
    """A second derivative needs the formula, whose steps autograd can follow."""
    return FORMULAS[op] if torch.is_grad_enabled() else op


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int], weight: Any, eps: float) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.shape, ctx.eps = shape, eps
        return RMS_NORM(x, shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        to_x, to_weight = _gradient_kernel(RMS_NORM_BACKWARD)(grad, x, ctx.shape, weight, ctx.eps)
        return to_x, None, None if weight is None else to_weight, None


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
        kernel = _gradient_kernel(ATTENTION_BACKWARD)
        *to_qkv, to_mask = kernel(grad, *ctx.saved_tensors, *ctx.options, wanted)
        return *to_qkv, to_mask if wanted else None, None, None, None


def _whole_rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    fits = tuple(x.shape[-len(shape) :]) == tuple(shape)
    if (
        not x.is_floating_point()
        or not fits
        or (weight is not None and weight.shape != x.shape[-len(shape) :])
    ):
        return NotImplemented
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return _RmsNorm.apply(x, list(shape), weight, eps)  # type: ignore[no-untyped-call]


def _whole_attention(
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
        blank = _wide(q).new_empty((*batch, q.shape[-2], k.shape[-2]))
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


def _whole_dropout(x: Tensor, p: float, train: bool) -> Any:
    """The CPU's own rounds 1 / (1 - p) to the dtype of `x` before it multiplies."""
    applies = train and 0 < p < 1 and x.numel() > 0
    return aten.native_dropout(x, p, train)[0] if applies else NotImplemented


def _lstm_in_parts(*arguments: Any) -> Any:
    """oneDNN would run a whole layer as one operator."""
    mkldnn: Any = torch.backends.mkldnn
    with mkldnn.flags(False, None, None, None):
        return _private.decompose(aten.lstm.input, *arguments)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    aten.rms_norm.default: _whole_rms_norm,
    aten.scaled_dot_product_attention.default: _whole_attention,
    aten.dropout.default: _whole_dropout,
    aten.lstm.input: _lstm_in_parts,
}


def replaced(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A composite operator, as it runs under emulation."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    plain = all(x.layout == torch.strided and not x.is_nested for x in tensors)
    if op in REPLACEMENTS and plain and not _private.in_forward_ad_or_functorch():
        result = REPLACEMENTS[op](*args, **kwargs)
        if result is not NotImplemented:
            return result
    return _private.decompose(op, *args, **kwargs)


class _Installation:
    """PyTorch's dispatcher is global, so the replacements stay while any thread needs them."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self, is_emulating: Callable[[], bool]) -> Iterator[None]:
        """`is_emulating` tells the threads that want them from the others."""
        with self._lock:
            if not self._users:
                self._install(is_emulating)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _install(self, is_emulating: Callable[[], bool]) -> None:
        def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
            return (replaced if is_emulating() else _private.decompose)(op, *args, **kwargs)

        kernels = {op: partial(kernel, op) for op in REPLACEMENTS}
        self._undo.enter_context(_private.overriding(kernels, "AutogradCPU"))
        # Transformer layers would otherwise run as one opaque operator, on nested tensors.
        self._undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)


whole_kernels = _Installation()
