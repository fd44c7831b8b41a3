"""The losses that PyTorch has no decomposition for, or none that refuses what its kernel does."""

from typing import Any

import torch
from torch import Tensor

from fakelowp.torch.aten.formulas.table import checked, formula, pytorch_formula, within

_NONE, _MEAN, _SUM = range(3)


@formula("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, *options: Any) -> Any:
    x, target = (
        checked(p, ~((p >= 0) & (p <= 1)), f"all elements of {name} must be between 0 and 1")
        for p, name in ((x, "the input"), (target, "the target"))
    )
    return pytorch_formula("binary_cross_entropy")(x, target, *options)


@formula("smooth_l1_loss_backward")
def _smooth_l1_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    """PyTorch's decomposition turns a NaN into 0, which would hide an overflow from GradScaler."""
    error = x - target
    slope = torch.where(error.abs() >= beta, error.sign(), error / beta)
    return (slope / max(error.numel(), 1) if reduction == _MEAN else slope) * grad


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(1, -1)


def _total(terms: Tensor, reduction: int, is_batched: bool) -> Tensor:
    """Reduces a margin loss, whose terms have an axis for the rows and then one for the classes."""
    losses = terms.flatten(1).sum(1) / terms.shape[1]
    if reduction == _NONE:
        return losses if is_batched else losses.reshape(())
    return losses.mean() if reduction == _MEAN else losses.sum()


def _shares(grad: Tensor, scores: Tensor, reduction: int) -> Tensor:
    """The gradient of one term of a margin loss, for each row."""
    rows, classes = scores.shape
    return grad.reshape(-1, 1) / (rows * classes if reduction == _MEAN else classes)


def _excesses(scores: Tensor, labels: Tensor, margin: float) -> Tensor:
    """How far each other class is within the margin of the label's. A NaN is not."""
    excess = margin - scores.gather(1, labels) + scores
    return excess.where((excess > 0) & (torch.arange(scores.shape[1]) != labels), 0)


@formula("multi_margin_loss")
def _margin(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    labels = target.reshape(-1, 1)
    excess = _excesses(_rows(x), labels, margin)
    terms = excess * excess if p == 2 else excess
    return _total(terms if weight is None else terms * weight[labels], reduction, target.ndim > 0)


@formula("multi_margin_loss_backward")
def _margin_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores, labels = _rows(x), target.reshape(-1, 1)
    excess = _excesses(scores, labels, margin)
    slopes = 2 * excess if p == 2 else excess.sign()
    slopes = slopes if weight is None else slopes * weight[labels]
    slopes = slopes.scatter(1, labels, -slopes.sum(1, keepdim=True))
    return (slopes * _shares(grad, scores, reduction)).view(x.shape)


def _excesses_by_label(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, class and label; and which classes are labels. Those end at the first -1."""
    counts, labels = (labels < 0).cumsum(1) == 0, labels.clamp(min=0)
    is_label = torch.zeros_like(labels).scatter_add(1, labels, counts.long()) > 0
    excess = 1 - scores.gather(1, labels)[:, None] + scores[:, :, None]
    return excess.where((excess > 0) & counts[:, None] & ~is_label[:, :, None], 0), is_label


@formula("multilabel_margin_loss_forward")
def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    scores = _rows(x)
    labels = within(_rows(target) + 1, scores.shape[1] + 1, "a label") - 1
    excess, is_label = _excesses_by_label(scores, labels)
    return _total(excess, reduction, x.ndim == 2), is_label.to(x.dtype).view(target.shape)


@formula("multilabel_margin_loss_backward")
def _multilabel_margin_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    scores, labels = _rows(x), _rows(target)
    pairs = (_excesses_by_label(scores, labels)[0] > 0).long()
    slopes = pairs.sum(2).scatter_add(1, labels.clamp(min=0), -pairs.sum(1))
    return (slopes * _shares(grad, scores, reduction)).view(x.shape)
