"""Operators of our own, each of which stands for one kernel of a GPU.

Their formulas are in float32 as they stand: `KernelSteps` emulates them, and outside emulation they
only have to be right.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FORMULAS: dict[Any, Callable[..., Any]] = {}

_library: Any = torch.library.Library("fakelowp", "DEF")  # type: ignore[no-untyped-call]


def define(
    signature: str, formula: Callable[..., Any], kernel: Callable[..., Any] | None = None
) -> Any:
    """`kernel` runs outside emulation, if the formula does not give the strides wanted."""
    name = _library.define(signature)
    _library.impl(name, kernel or formula, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    op = getattr(torch.ops.fakelowp, name).default
    FORMULAS[op] = formula
    return op


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def gradient_kernel(op: Any) -> Callable[..., Any]:
    """A second derivative needs the formula, whose steps autograd can follow."""
    return FORMULAS[op] if torch.is_grad_enabled() else op
