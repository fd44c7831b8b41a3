"""The table of formulas, and what they have in common."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fakelowp.torch._private import autograd_engine, fx
from fakelowp.torch.aten.calls.overloads import overload_named
from fakelowp.torch.aten.whole.definition import define

_Function = TypeVar("_Function", bound=Callable[..., Any])

ATEN_FORMULAS: dict[Any, Callable[..., Any]] = {}


def formula(*names: str) -> Callable[[_Function], _Function]:
    """A name without an overload stands for the default one. If the operator has a lowering too,
    the formula serves for the forms that the lowering does not cover."""

    def register(function: _Function) -> _Function:
        ATEN_FORMULAS.update(dict.fromkeys(map(overload_named, names), function))
        return function

    return register


def pytorch_formula(name: str) -> Callable[..., Any]:
    """PyTorch's own decomposition."""
    op = overload_named(name)
    return fx.decompositions_of([op])[op]


def gradients_of(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    """The steps that autograd takes through a formula. Those of the formula itself are dropped,
    unless the gradients need them."""
    with autograd_engine.autograd_in_kernel():
        leaves = [x.clone().requires_grad_() for x in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, grad, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, inputs, strict=True)]


# It gives `x`. Once lowered, it raises an error with that `reason` if any of `bad` is true.
checked = define("checked(Tensor x, Tensor bad, str reason) -> Tensor", lambda x, *_: x.clone())


def within(index: Tensor, size: int, what: str = "an index") -> Tensor:
    """The index, checked as the CPU's kernel does: it must be from 0 to `size - 1`."""
    valid: Tensor = checked(index, (index < 0) | (index >= size), f"{what} is out of range")
    return valid


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Shaped to broadcast against the axis `dim`."""
    return vector.reshape([vector.numel() if axis == dim % rank else 1 for axis in range(rank)])


def as_vector(x: Tensor) -> Tensor:
    """PyTorch lets a scalar stand for a vector of one element."""
    return x if x.ndim else x[None]
