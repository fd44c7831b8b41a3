"""The backward pass of a recorded call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module

from fakelowp.torch._private import mode_stack
from fakelowp.torch.recording.structures import tensors_of

# A function goes from what the module returns to the loss.
Backward: TypeAlias = bool | Callable[[Any], Any]


@contextmanager
def needing_gradients(backward: Backward) -> Iterator[None]:
    """Turns gradients on for a backward pass. For a forward pass alone, the caller's mode holds."""
    if not backward:
        yield
        return
    with torch.inference_mode(False), torch.enable_grad():
        yield


def gradients_of(
    module: Module, inputs: Mapping[str, Tensor], result: Any, backward: Backward
) -> dict[str, Tensor]:
    """The gradients as `name.grad`, after any `loss` that a function gives. No `.grad` changes."""
    found: dict[str, Tensor] = {}
    if callable(backward):
        roots = [found.setdefault("loss", _checked_loss(backward(result)))]
    else:
        roots = _differentiable(result)
    if not any(y.requires_grad for y in roots):
        raise ValueError(
            "there is no backward pass: nothing that the module returns has a gradient"
        )
    with mode_stack.no_modes():
        generator = torch.Generator().manual_seed(0)
        # Ones would give no gradient at all behind a softmax or a normalisation.
        seeds = [
            torch.randn(y.shape, generator=generator).to(y.dtype)
            if len(roots) > 1 or y.numel() > 1
            else torch.ones_like(y)
            for y in roots
        ]
    named: dict[str, Tensor] = {
        name.replace("_orig_mod.", ""): x for name, x in module.named_parameters()
    }
    named |= inputs
    # `autograd.grad` would leave `.grad` alone, but cannot pass a reentrant checkpoint.
    before = {x: x.grad for x in (*named.values(), *_leaves(roots))}
    try:
        for x in before:
            x.grad = None
        torch.autograd.backward(roots, seeds)
        gradients = {name: x.grad for name, x in named.items() if x.grad is not None}
        return found | {f"{name}.grad": y.to_dense() for name, y in gradients.items()}
    finally:
        for x, gradient in before.items():
            x.grad = gradient


def _checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"the function given as backward must return one loss, not {found}")
    return loss


def _differentiable(result: Any) -> list[Tensor]:
    """The output that is called `loss`, or else all that have a gradient."""
    outputs = {path: y for path, y in tensors_of(result) if y.requires_grad}
    return [outputs["loss",]] if ("loss",) in outputs else list(dict.fromkeys(outputs.values()))


def _leaves(roots: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors whose `.grad` a backward pass would add to."""
    pending: list[Any] = [y.grad_fn for y in roots]
    seen = {None, *pending}
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            yield node.variable
        following = {child for child, _ in getattr(node, "next_functions", ())} - seen
        seen |= following
        pending += following
