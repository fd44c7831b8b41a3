"""The operators of optimizers and of GradScaler, which take lists of tensors and write into them.

A fused optimizer is one kernel for each parameter: it works in float32, and rounds the parameter
and its state once. Its numbers change with every step, so they are passed as tensors without axes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch.aten.whole.optimizers import ADAGRAD, ADAM, SGD
from fakelowp.torch.modules import frames

aten = torch.ops.aten

_Tensors = Sequence[Tensor]


def is_bookkeeping(tensors: _Tensors) -> bool:
    """Whether these are an optimizer's count of steps, or GradScaler's scale. Casting a model
    leaves those in float32: in bf16, the count would stall at 256."""
    if any(x.ndim or x.requires_grad for x in tensors):
        return False
    modules = (frame.f_globals.get("__name__", "") for frame in frames())
    return any(name.startswith(("torch.optim.", "torch.amp.grad_scaler")) for name in modules)


def _unscale(gradients: _Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        if not gradient.isfinite().all():
            found_inf.fill_(1)
        gradient.mul_(inverse_scale.reshape(()))


def _to_update(
    parameters: _Tensors,
    gradients: _Tensors,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The parameters to update, none after an overflow. GradScaler leaves unscaling to this."""
    if found_inf is not None and found_inf.item():
        return
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        if grad_scale is not None:
            gradient.div_(grad_scale.reshape(()))
        yield index, parameter, gradient


def _update(
    op: Any, gradient: Tensor, targets: _Tensors, numbers: Sequence[float], *flags: bool
) -> None:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    scalars = torch.tensor(numbers, dtype=dtype, device="cpu").unbind()
    # With an axis, so that a parameter is not taken for one of the numbers.
    gradient, *tensors = (x if x.ndim else x[None] for x in (gradient, *targets))
    for target, values in zip(tensors, op(gradient, tensors, scalars, *flags), strict=True):
        target.copy_(values)


def _adam(
    decoupled: bool,
    parameters: _Tensors,
    gradients: _Tensors,
    means: _Tensors,
    squares: _Tensors,
    largest_squares: _Tensors,
    steps: _Tensors,
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Any,
) -> None:
    rate = float(lr)
    decay = 1 - rate * weight_decay if decoupled else weight_decay
    for i, parameter, gradient in _to_update(parameters, gradients, **scaling):
        step = float(steps[i])
        corrections = rate / (1 - beta1**step), math.sqrt(1 - beta2**step)
        numbers = decay, 1 - beta1, beta2, 1 - beta2, eps, *corrections
        targets = parameter, means[i], squares[i], *([largest_squares[i]] if amsgrad else [])
        _update(ADAM, gradient, targets, numbers, maximize, weight_decay != 0, decoupled)


def _sgd(
    parameters: _Tensors,
    gradients: _Tensors,
    velocities: _Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    **scaling: Any,
) -> None:
    numbers = weight_decay, momentum, 1 - dampening, float(lr)
    flags = maximize, weight_decay != 0, nesterov, is_first_step
    for i, parameter, gradient in _to_update(parameters, gradients, **scaling):
        targets = [parameter, velocities[i]] if momentum else [parameter]
        _update(SGD, gradient, targets, numbers, *flags)


def _adagrad(
    parameters: _Tensors,
    gradients: _Tensors,
    sums: _Tensors,
    steps: _Tensors,
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    **scaling: Any,
) -> None:
    for i, parameter, gradient in _to_update(parameters, gradients, **scaling):
        numbers = weight_decay, eps, float(lr) / (1 + (float(steps[i]) - 1) * lr_decay)
        _update(ADAGRAD, gradient, [parameter, sums[i]], numbers, maximize, weight_decay != 0)


_FUSED: dict[Any, Callable[..., Any]] = {
    aten._fused_adam_: partial(_adam, False),
    aten._fused_adamw_: partial(_adam, True),
    aten._fused_sgd_: _sgd,
    aten._fused_adagrad_: _adagrad,
}
TRAINING_SPLITS: dict[Any, Callable[..., Any]] = {
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    **{op: split for packet, split in _FUSED.items() for op in (packet.default, packet.tensor_lr)},
}
