"""Cases for running products, norms, losses and the determinant."""

from typing import Any

import numpy as np

from fakelowp.testing.generate.cases.reductions import factors_from
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

_MVN_EPSILON_SINCE = 29
_LARGEST_MATRIX = 5
_PADDING_LABEL = -100


@recipe("CumProd")
def cumulative_product(draw: CaseDrawer) -> Case:
    x, axis = draw.along(draw.floats(draw.shape(1)))
    return draw.node(factors_from(draw, x), np.array(axis), **draw.attributes())


@recipe("LogCumSumExp")
def log_cumulative_sum_exp(draw: CaseDrawer) -> Case:
    x, axis = draw.along(draw.floats(draw.shape(1)))
    return draw.node(x, axis=axis)


@recipe("LpNormalization")
def lp_normalization(draw: CaseDrawer) -> Case:
    x, axis = draw.along(draw.floats(draw.shape(1)))
    return draw.node(x, axis=axis, **draw.attributes("p"))


@recipe("GlobalLpPool")
def global_lp_pool(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape(3)), p=draw.choice(2, 1, 3))


@recipe("LRN")
def local_response_normalization(draw: CaseDrawer) -> Case:
    x = draw.floats((draw.integer(1, 2), draw.length(9), draw.size(3), draw.integer(1, 2)))
    size = draw.choice(5, 3, 1) + draw.rare()  # Few devices have a region without a centre.
    alpha, beta = draw.choice(1e-4, 0.5, 0.5), draw.choice(0.75, 0.5, 1.3)
    return draw.node(x, size=size, alpha=alpha, beta=beta, bias=draw.choice(1.0, 2.0, 0.3))


@recipe("MeanVarianceNormalization")
def mean_variance_normalization(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(4))
    options: dict[str, Any] = {"axes": draw.choice([0, 2, 3], [i % 4 for i in draw.axes(4, -1)])}
    if draw.rare():  # Before that opset, ONNX's own inference fails without `axes`.
        options = {"axes": draw.maybe(options["axes"]), "opset": _MVN_EPSILON_SINCE}
        options["epsilon"] = draw.choice(1e-2, 1e-5)
    return draw.node(x, **options)


@recipe("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(draw: CaseDrawer) -> Case:
    """The long axis is the one that each sums first: its samples, or its classes."""
    has_softmax, (*outer, length) = draw.op_type == "SoftmaxCrossEntropyLoss", draw.shape(2)
    x = np.moveaxis(draw.floats((*outer, length)), -1, int(has_softmax)).copy()
    classes = x.shape[1]
    labels = draw.integers((len(x), *x.shape[2:]), 0, classes - 1)
    ignored = draw.choice(None, _PADDING_LABEL, 0)
    if ignored is not None:
        labels = np.where(draw.integers(labels.shape, 0, 3), labels, ignored)
    weights = np.abs(draw.floats((classes,)))
    return draw.node(
        x,
        labels,
        weights if draw.theme.focus or draw.flag() else None,
        may_feed=[1],
        outputs=draw.choice(1, 2) if has_softmax else 1,
        ignore_index=ignored,
        **draw.attributes("reduction"),
    )


@recipe("Det")
def determinant(draw: CaseDrawer) -> Case:
    size = draw.choice(3, draw.integer(1, _LARGEST_MATRIX))
    batch = [draw.length(6)]
    return draw.node(draw.floats((*(batch if draw.is_long or draw.flag() else []), size, size)))
