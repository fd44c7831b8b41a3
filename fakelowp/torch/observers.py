"""Runs a module on batches, for the tools that measure it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fakelowp.arithmetic.per_node.selectors import WEIGHT_SIDES, NodeLabels
from fakelowp.arithmetic.profiles import Profile
from fakelowp.torch._private import mode_stack
from fakelowp.torch.eager.mode import emulate
from fakelowp.torch.modules import path_of, running_modules

aten = torch.ops.aten


class _Product(NamedTuple):
    op_type: str
    activations: int  # Their position among the arguments. The weight follows them.


_PRODUCTS: dict[Any, _Product] = {
    aten.mm.default: _Product("MatMul", 0),
    aten.bmm.default: _Product("MatMul", 0),
    aten.addmm.default: _Product("Gemm", 1),
    aten.baddbmm.default: _Product("Gemm", 1),
    aten.convolution.default: _Product("Conv", 0),
}


class _Activations(mode_stack.DispatchMode):
    """Notes, for each module, the largest activation of its products that have a weight."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, tuple[NodeLabels, float]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if product := _PRODUCTS.get(op):
            x, right = args[product.activations : product.activations + 2]
            has_weight = product.op_type == "Conv" or right.ndim == 2 or right.stride(0) == 0
            if has_weight and x.is_floating_point() and x.numel():
                path, side = path_of(running_modules()), WEIGHT_SIDES[product.op_type]
                labels = NodeLabels(product.op_type, module=path, aten=str(op), weight=side)
                labels, before = self.found.get(path, (labels, 0.0))
                self.found[path] = labels, float(np.maximum(x.abs().max().item(), before))
        return op(*args, **kwargs or {})


def largest_activations(
    module: Module, batches: Any, profile: Profile
) -> dict[str, tuple[NodeLabels, float | None]]:
    """Each layer's largest input by path, parents first. One that the batches miss has None."""
    activations = _Activations()
    with _evaluating(module), emulate(profile), activations:
        for batch in listed_batches(batches):
            called(module, batch)
    missed = {
        path: (NodeLabels("MatMul", module=path, weight=1), None)
        for path, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear)
    }
    return dict(sorted({**missed, **activations.found}.items(), key=lambda item: len(item[0])))


def emulated_outputs(module: Module, batches: Any, profile: Profile) -> list[Any]:
    with _evaluating(module), emulate(profile):
        return [called(module, batch) for batch in listed_batches(batches)]


def listed_batches(batches: Any) -> list[Any]:
    """A tuple is one batch of arguments. A DataLoader gives those as a list."""
    if isinstance(batches, Tensor | np.ndarray | Mapping | tuple) or not isinstance(
        batches, Iterable
    ):
        return [batches]
    if isinstance(batches, torch.utils.data.DataLoader):
        batches = (tuple(batch) if isinstance(batch, list) else batch for batch in batches)
    if not (listed := list(batches)):
        raise ValueError("there are no batches")
    return listed


@contextmanager
def _evaluating(module: Module) -> Iterator[None]:
    """Dropout would count as an error, and batch norm would learn from the batches."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def called(module: Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return module(**batch)
    return module(*batch) if isinstance(batch, tuple) else module(batch)
