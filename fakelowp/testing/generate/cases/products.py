"""Cases for the operators that go through the dot-product unit."""

from dataclasses import replace
from typing import Any

from onnx import helper

from fakelowp._types import Array
from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.drawer import CaseDrawer, recipe
from fakelowp.testing.generate.samples import Shape, cancelling_operands


def operands(draw: CaseDrawer, a_shape: Shape, b_shape: Shape) -> tuple[Array, Array]:
    # Small integers sum exactly in any order, and even random values seldom show the order.
    if "ties" in draw.kinds and not draw.integer(0, 2):
        return cancelling_operands(draw.rng(), a_shape, b_shape, draw.profile.unit.inputs[0])
    return draw.floats(a_shape), draw.floats(b_shape)


@recipe("MatMul")
def batched_matmul(draw: CaseDrawer) -> Case:
    batch, m, k, n = (draw.integer(1, limit) for limit in (10, 50, 512, 50))
    shared = draw.integer(0, 3) == 3
    a, b = operands(draw, (batch, m, k), (k, n) if shared else (batch, k, n))
    labels = [["batch", "M", "K"], ["K", "N"] if shared else ["batch", "K", "N"]]
    case = draw.node(a, b, labels=labels)
    for position in range(2):
        case = _transposing(case, position) if draw.flag() else case
    return case


def _transposing(case: Case, position: int) -> Case:
    """The same product, with one operand given transposed."""
    name = f"x{position}"
    x, (*outer, rows, columns) = case.tensors[name], case.axes[name]
    order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    case.nodes[-1].input[position] = f"{name}_t"
    return replace(
        case,
        nodes=[helper.make_node("Transpose", [name], [f"{name}_t"], perm=order), *case.nodes],
        tensors={**case.tensors, name: x.mT.copy()},
        axes={**case.axes, name: [*outer, columns, rows]},
    )


@recipe("Gemm")
def gemm(draw: CaseDrawer) -> Case:
    m, k, n = draw.integer(1, 20), draw.integer(1, 100), draw.integer(1, 70)
    a, b = operands(draw, (m, k), (k, n))
    trans_a, trans_b, bias_axes = draw.flag(), draw.flag(), draw.choice("N", "MN", "")
    bias = draw.maybe(draw.floats(tuple({"M": m, "N": n}[axis] for axis in bias_axes)))
    return draw.node(
        a.T.copy() if trans_a else a,
        b.T.copy() if trans_b else b,
        bias,
        labels=["KM" if trans_a else "MK", "NK" if trans_b else "KN", bias_axes],
        transA=trans_a,
        transB=trans_b,
        alpha=draw.choice(1.0, 0.3),
        beta=draw.choice(1.0, -1.7),
    )


def window(draw: CaseDrawer, pooling: bool = False) -> tuple[Shape, Shape, dict[str, Any]]:
    """The input's spatial extents, the kernel's, and the attributes that place the windows."""
    kernel = tuple(draw.integer(1, 3) for _ in range(draw.choice(2, 1, 3)))
    attributes: dict[str, Any] = {"strides": [draw.integer(1, k) for k in kernel]}
    if draw.integer(0, 3) == 3:
        attributes["auto_pad"] = draw.choice("VALID", "SAME_UPPER", "SAME_LOWER")
    else:
        attributes["pads"] = [draw.integer(0, k - 1) for k in kernel * 2]
        attributes["dilations"] = [draw.integer(1, 2) for _ in kernel]
        if pooling:
            attributes["ceil_mode"] = draw.flag()
    return tuple(draw.integer(2 * k - 1, 9) for k in kernel), kernel, attributes


@recipe("Conv", "ConvTranspose")
def convolution(draw: CaseDrawer) -> Case:
    extents, kernel, attributes = window(draw)
    group, inputs, outputs = draw.integer(1, 2), draw.integer(1, 4), draw.integer(1, 7)
    channels = (group * outputs, inputs) if draw.op_type == "Conv" else (group * inputs, outputs)
    x = draw.floats((draw.integer(1, 2), group * inputs, *extents))
    w = draw.floats((*channels, *kernel))
    return draw.node(x, w, draw.maybe(draw.floats((group * outputs,))), group=group, **attributes)


@recipe("AveragePool", "MaxPool")
def pooling(draw: CaseDrawer) -> Case:
    extents, kernel, attributes = window(draw, pooling=True)
    if draw.op_type == "MaxPool":
        attributes["outputs"] = draw.integer(1, 2)
    else:
        attributes["count_include_pad"] = draw.flag()
    x = draw.floats((draw.integer(1, 2), draw.integer(1, 3), *extents))
    return draw.node(x, kernel_shape=kernel, **attributes)
