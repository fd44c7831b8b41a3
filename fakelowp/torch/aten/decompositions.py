"""How the ATen operators without a lowering break into those that have one."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch._private.fx import core_decompositions, decompositions_of
from fakelowp.torch.aten.calls.overloads import moves_data, only_draws, written_arguments
from fakelowp.torch.aten.formulas.table import ATEN_FORMULAS
from fakelowp.torch.aten.table import lowering_of
from fakelowp.torch.aten.whole.definition import FORMULAS

aten = torch.ops.aten

_BEYOND_THE_CORE_SET = [
    aten._addmm_activation,
    aten._batch_norm_no_update,
    aten._batch_norm_with_update_functional,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
    aten.addmv,
    aten.batch_norm_backward,
    aten.dist,
    aten.narrow_copy,
    aten.native_batch_norm,
    aten.rrelu_with_noise_backward,
    aten.unbind_copy,
    aten.upsample_bicubic2d,
    aten.upsample_bilinear2d,
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten.upsample_nearest3d,
    aten.upsample_trilinear3d,
]


def _variance_and_mean(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    centred = x - mean
    count = x.numel() // max(mean.numel(), 1)
    variance = (centred * centred).mean(dim, keepdim=keepdim)
    freedom = count - (1 if correction is None else correction)
    if freedom != count:
        variance = variance * (count / freedom if freedom > 0 else math.inf)
    return variance, mean.view(variance.shape)


def _batch_norm(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Eager PyTorch and torch.compile call different operators for inference."""

    def in_either_mode(*arguments: Any) -> Any:
        *tensors, training, momentum, eps = arguments
        if training:
            return decomposition(*arguments)
        return aten._native_batch_norm_legit_no_training(*tensors, momentum, eps)

    return in_either_mode


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Each gives the steps of one kernel."""
    table = core_decompositions() | decompositions_of(_BEYOND_THE_CORE_SET)
    table[aten.var_mean.correction] = _variance_and_mean
    table[aten.var.correction] = lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0]
    table[aten.native_batch_norm.default] = _batch_norm(table[aten.native_batch_norm.default])
    theirs = {
        op: function
        for op, function in table.items()
        if not lowering_of(op) and not only_draws(op) and op not in SPLITS
    }
    return theirs | ATEN_FORMULAS | FORMULAS


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = aten.bernoulli.p(x, 1 - p).to(torch.bool)
    return aten.native_dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


# These become several operators, each of which is emulated by itself.
SPLITS: dict[Any, Callable[..., Any]] = {aten.native_dropout.default: _dropout}


@cache
def before_translation() -> dict[Any, Callable[..., Any]]:
    """What PyTorch may take apart as it traces. Arithmetic stays whole, to be rounded once."""
    moves = {op: f for op, f in decompositions().items() if moves_data(op)}
    return SPLITS | {op: f for op, f in moves.items() if not written_arguments(op)}
