"""`F.rms_norm` and its gradient, as one kernel each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch.aten.whole.definition import define, gradient_kernel, wide


def _rms_factor(x: Tensor, shape: Sequence[int], eps: float) -> Tensor:
    return 1 / ((x * x).mean(list(range(-len(shape), 0)), keepdim=True) + eps).sqrt()


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    y = wide(x) * _rms_factor(wide(x), shape, eps)
    return (y if weight is None else y * weight).to(x.dtype)


def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    factor, grad = _rms_factor(wide(x), shape, eps), wide(grad)
    normalized = wide(x) * factor
    scaled = grad if weight is None else grad * weight
    along = (normalized * scaled).mean(list(range(-len(shape), 0)), keepdim=True)
    to_x = ((scaled - normalized * along) * factor).to(x.dtype)
    if weight is None:
        return to_x, x.new_zeros(0)
    return to_x, (grad * normalized).sum_to_size(weight.shape).to(weight.dtype)


RMS_NORM = define(
    "rms_norm(Tensor x, SymInt[] shape, Tensor? weight, float eps) -> Tensor", _rms_norm
)
RMS_NORM_BACKWARD = define(
    "rms_norm_backward(Tensor grad, Tensor x, SymInt[] shape, Tensor? weight, float eps)"
    " -> (Tensor, Tensor)",
    _rms_norm_backward,
)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int], weight: Any, eps: float) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.shape, ctx.eps = shape, eps
        return RMS_NORM(x, shape, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        to_x, to_weight = gradient_kernel(RMS_NORM_BACKWARD)(grad, x, ctx.shape, weight, ctx.eps)
        return to_x, None, None if weight is None else to_weight, None


def whole_rms_norm(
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
