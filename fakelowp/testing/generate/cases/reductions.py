"""Cases for the operators that work along an axis: reductions, normalisations, scans and sorts."""

from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

_LARGEST_FACTOR_EXPONENT = 12


def epsilon(draw: CaseDrawer) -> float:
    return draw.choice(1e-5, 1e-2, 1e-6)


def factors_from(draw: CaseDrawer, x: Array) -> Array:
    """Factors cancel with their reciprocals. The order decides whether the product overflows."""
    if not draw.cancels and not draw.theme.length:
        return x
    steps = np.clip(x, -_LARGEST_FACTOR_EXPONENT, _LARGEST_FACTOR_EXPONENT)
    return np.asarray(np.ldexp(1 + np.abs(steps) / 4096, np.rint(steps).astype(int)))


@recipe("Hardmax", "LogSoftmax", "Softmax")
def softmax(draw: CaseDrawer) -> Case:
    x, axis = draw.along(draw.floats(draw.shape(1)))
    if draw.choice(False, False, True):  # Before opset 13, it takes all axes from `axis` on.
        return draw.node(x, axis=draw.choice(1, axis, axis) if x.ndim > 1 else axis, opset=11)
    return draw.node(x, axis=axis)


@recipe("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
@recipe("ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
def reduction(draw: CaseDrawer) -> Case:
    x, axis = draw.along(draw.floats(draw.shape(1)))
    if draw.op_type == "ReduceProd":
        x = factors_from(draw, x)
    elif draw.op_type == "ReduceLogSum":
        x = draw.choice(np.abs(x), np.abs(x), x)
    options, axes = draw.attributes("keepdims"), draw.axes(x.ndim, including=axis)
    input_since = 13 if draw.op_type == "ReduceSum" else 18
    if draw.is_long or draw.choice(True, True, False):
        return draw.node_with_list(x, "axes", axes, input_since, **options)
    return draw.node(x, **options, **draw.attributes("noop_with_empty_axes"))


@recipe("ArgMax", "ArgMin")
def position_of_extreme(draw: CaseDrawer) -> Case:
    x, axis = draw.along(draw.floats(draw.shape(1)))
    return draw.node(x, axis=axis, **draw.attributes("keepdims", "select_last_index"))


@recipe("TopK")
def top_k(draw: CaseDrawer) -> Case:
    x, axis = draw.along(*draw.numbers(draw.shape(1)))
    k = draw.integer(1, x.shape[axis])
    in_order = draw.flag() if k == 1 else 1  # Otherwise ONNX leaves the order open.
    return draw.node(x, [k], axis=axis, sorted=in_order, outputs=2, **draw.attributes("largest"))


@recipe("CumSum")
def cumulative_sum(draw: CaseDrawer) -> Case:
    x, axis = draw.along(*draw.numbers(draw.shape(1)))
    return draw.node(x, np.array(axis), **draw.attributes())


@recipe("LayerNorm", "LayerNormalization", "RMSNormalization")
def layer_normalization(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(2))
    axis = draw.axis(x.ndim)
    axis = -1 if draw.theme.size else axis
    scale, bias = draw.floats(x.shape[axis:]), draw.floats(x.shape[axis:])
    if draw.op_type == "LayerNorm":
        affine = [scale, bias] if draw.flag() else []
        return draw.node(x, *affine, axis=axis, epsilon=epsilon(draw), outputs=3)
    options = {"axis": axis, "epsilon": epsilon(draw), **draw.attributes("stash_type")}
    if draw.op_type == "RMSNormalization":
        return draw.node(x, scale, **options)
    return draw.node(x, scale, draw.maybe(bias), outputs=draw.choice(1, 3), **options)


@recipe("GroupNormalization", "InstanceNormalization")
def group_normalization(draw: CaseDrawer) -> Case:
    groups, (batch, per_group, *extents) = draw.integer(1, 3), draw.shape(3)
    x = draw.floats((batch, groups * per_group, *extents))
    scale, bias = (draw.floats(x.shape[1:2]) for _ in range(2))
    options: dict[str, Any] = {"epsilon": epsilon(draw)}
    if draw.op_type == "GroupNormalization":
        options |= {"num_groups": groups, **draw.attributes("stash_type")}
    return draw.node(x, scale, bias, **options)


@recipe("BatchNormalization")
def batch_normalization(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(2))
    scale, bias, mean, variance = (draw.floats(x.shape[1:2]) for _ in range(4))
    options: dict[str, Any] = {"epsilon": epsilon(draw), "momentum": draw.choice(0.9, 0.7)}
    if draw.rare():
        options |= {"training_mode": 1, "outputs": 3}
    return draw.node(x, scale, bias, mean, np.abs(variance), **options)
