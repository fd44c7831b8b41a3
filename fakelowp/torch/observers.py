"""Runs a module on batches, for the tools that measure it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.selectors import NodeLabels
from fakelowp.torch.eager.mode import emulate


def _labels(path: str, layer: Module) -> NodeLabels | None:
    """Those of the layer's product, if it has a weight of two axes or more."""
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim < 2:
        return None
    if weight.ndim > 2:
        return NodeLabels("Conv", module=path, aten="aten.convolution.default", weight=0)
    if getattr(layer, "bias", None) is None:
        return NodeLabels("MatMul", module=path, aten="aten.mm.default", weight=1)
    return NodeLabels("Gemm", module=path, aten="aten.addmm.default", weight=1)


def largest_inputs(module: Module, batches: Any) -> dict[str, tuple[NodeLabels, float]]:
    """For each layer with a weight that the batches reach, its input's largest magnitude."""
    found: dict[str, tuple[NodeLabels, float]] = {}

    def note(labels: NodeLabels, layer: Module, args: Sequence[Any]) -> None:
        if args and isinstance(x := args[0], Tensor) and x.is_floating_point() and x.numel():
            before = found.get(labels.module, (labels, 0.0))[1]
            found[labels.module] = labels, float(np.maximum(x.abs().max().item(), before))

    with ExitStack() as hooks, torch.no_grad():
        for path, layer in module.named_modules():
            if labels := _labels(path, layer):
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, labels)))
        for batch in _as_list(batches):
            _called(module, batch)
    return found


def emulated_outputs(module: Module, batches: Any, profile: Profile) -> list[Any]:
    with torch.no_grad(), emulate(profile):
        return [_called(module, batch) for batch in _as_list(batches)]


def _as_list(batches: Any) -> list[Any]:
    """A tuple is one batch of arguments."""
    if isinstance(batches, list) and not batches:
        raise ValueError("there are no batches")
    return batches if isinstance(batches, list) else [batches]


def _called(module: Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return module(**batch)
    return module(*batch) if isinstance(batch, tuple) else module(batch)
