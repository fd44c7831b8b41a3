"""Classification losses. Classes lie on axis 1."""

from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.activations import log_softmax_along

_Reduction = Literal["mean", "sum", "none"]


def _check_shapes(scores: Array, labels: Array, weights: Array | None) -> None:
    check_float(scores, weights)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"the labels must be integers, not {labels.dtype}")
    if scores.ndim < 2 or labels.shape != (scores.shape[0], *scores.shape[2:]):
        raise ValueError(
            f"scores must be [N, C, ...] and labels [N, ...], not {scores.shape} and {labels.shape}"
        )
    if weights is not None and weights.shape != scores.shape[1:2]:
        raise ValueError(
            f"weights have shape {weights.shape}, but there are {scores.shape[1]} classes"
        )


def _counted(labels: Array, classes: int, ignore_index: int | None) -> Array:
    """Marks the labels that are not the one to ignore. Each of those must be a class."""
    counted = np.full(labels.shape, True) if ignore_index is None else labels != ignore_index
    strays = labels[counted & ((labels < 0) | (labels >= classes))]
    if strays.size:
        raise ValueError(
            f"the label {strays[0]} is out of range: labels must be from 0 to {classes - 1},"
            " or equal ignore_index"
        )
    return np.asarray(counted)


def _loss(
    ctx: Context,
    log_probabilities: Array,
    labels: Array,
    weights: Array | None,
    ignore_index: int | None,
    reduction: _Reduction,
) -> Array:
    """`log_probabilities` are taken as they are."""
    counted = _counted(labels, log_probabilities.shape[1], ignore_index)
    classes, is_counted = np.where(counted, labels, 0), ctx.float32(counted)
    picked = ctx.float32(np.take_along_axis(log_probabilities, classes[:, None], 1)[:, 0])
    shares = is_counted if weights is None else ctx.read(weights[classes]).where(is_counted, 0)
    losses = (-picked * shares).where(is_counted, 0)
    if reduction == "none":
        return ctx.write(losses)
    total = losses.sum(range(labels.ndim))
    if reduction == "mean":
        count = int(counted.sum()) if weights is None else shares.sum(range(labels.ndim))
        total = total.divided_by(count)
    return ctx.write(total).reshape(())


@operator("NegativeLogLikelihoodLoss", control_inputs=[1], order="other")
def negative_log_likelihood(
    ctx: Context,
    x: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> Array:
    _check_shapes(x, labels, weights)
    return _loss(ctx, ctx.read(x).values, labels, weights, ignore_index, reduction)


@operator("SoftmaxCrossEntropyLoss", control_inputs=[1], order="other")
def softmax_cross_entropy(
    ctx: Context,
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
    outputs: int = 1,
) -> tuple[Array, ...]:
    _check_shapes(scores, labels, weights)
    log_probabilities = log_softmax_along(ctx.read(scores), [1]).values
    loss = _loss(ctx, log_probabilities, labels, weights, ignore_index, reduction)
    return (loss,) if outputs == 1 else (loss, ctx.store(log_probabilities))
