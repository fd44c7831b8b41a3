"""One parameter's step of each fused optimizer, as an operator of our own.

Each takes the gradient, the parameter with its state, and its numbers as tensors without axes. It
returns the new parameter and state.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fakelowp.torch.aten.whole.definition import define, wide

_Tensors = Sequence[Tensor]
_ARGUMENTS = "Tensor gradient, Tensor[] tensors, Tensor[] numbers, bool maximize, bool decays"


def _descent(gradient: Tensor, maximize: bool) -> Tensor:
    return -wide(gradient) if maximize else wide(gradient)


def _adam(
    gradient: Tensor,
    tensors: _Tensors,
    numbers: _Tensors,
    maximize: bool,
    decays: bool,
    decoupled: bool,
) -> list[Tensor]:
    parameter, mean, square, *largest = map(wide, tensors)
    decay, rest1, beta2, rest2, eps, step_size, correction = numbers
    g = _descent(gradient, maximize)
    if decays and decoupled:
        parameter = parameter * decay
    elif decays:
        g = g + parameter * decay
    mean = mean + rest1 * (g - mean)
    square = square * beta2 + rest2 * g * g
    largest = [torch.maximum(x, square) for x in largest]
    denominator = (largest[0] if largest else square).sqrt() / correction + eps
    parameter = parameter - step_size * mean / denominator
    return [x.to(gradient.dtype) for x in (parameter, mean, square, *largest)]


def _sgd(
    gradient: Tensor,
    tensors: _Tensors,
    numbers: _Tensors,
    maximize: bool,
    decays: bool,
    nesterov: bool,
    first: bool,
) -> list[Tensor]:
    parameter, *velocity = map(wide, tensors)
    decay, momentum, undamped, rate = numbers
    g = _descent(gradient, maximize)
    g = g + parameter * decay if decays else g
    if velocity:
        velocity = [g.clone() if first else velocity[0] * momentum + g * undamped]
        g = g + momentum * velocity[0] if nesterov else velocity[0]
    return [x.to(gradient.dtype) for x in (parameter - g * rate, *velocity)]


def _adagrad(
    gradient: Tensor, tensors: _Tensors, numbers: _Tensors, maximize: bool, decays: bool
) -> list[Tensor]:
    (parameter, total), (decay, eps, rate) = map(wide, tensors), numbers
    g = _descent(gradient, maximize)
    g = g + parameter * decay if decays else g
    total = total + g * g
    return [x.to(gradient.dtype) for x in (parameter - rate * g / (total.sqrt() + eps), total)]


ADAM = define(f"_fused_adam({_ARGUMENTS}, bool decoupled) -> Tensor[]", _adam)
SGD = define(f"_fused_sgd({_ARGUMENTS}, bool nesterov, bool first) -> Tensor[]", _sgd)
ADAGRAD = define(f"_fused_adagrad({_ARGUMENTS}) -> Tensor[]", _adagrad)
