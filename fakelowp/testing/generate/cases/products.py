"""Cases for the operators that go through the dot-product unit."""

from dataclasses import replace
from typing import Any

from onnx import helper

from fakelowp._types import Array
from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.dice import Dice, recipe
from fakelowp.testing.generate.samples import Shape, cancelling_operands


def operands(d: Dice, a_shape: Shape, b_shape: Shape) -> tuple[Array, Array]:
    # Small integers sum exactly in any order, and even random values seldom show the order.
    if "ties" in d.kinds and not d.integer(0, 2):
        return cancelling_operands(d.rng(), a_shape, b_shape, d.profile.unit.inputs[0])
    return d.floats(a_shape), d.floats(b_shape)


@recipe("MatMul")
def batched_matmul(d: Dice) -> Case:
    batch, m, k, n = d.integer(1, 10), d.integer(1, 50), d.integer(1, 512), d.integer(1, 50)
    shared = d.integer(0, 3) == 3
    a, b = operands(d, (batch, m, k), (k, n) if shared else (batch, k, n))
    labels = [["batch", "M", "K"], ["batch", "K", "N"][shared:]]
    case = d.node(a, b, labels=labels)
    for position in range(2):
        case = _transposing(case, position) if d.flag() else case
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
def gemm(d: Dice) -> Case:
    m, k, n = d.integer(1, 20), d.integer(1, 100), d.integer(1, 70)
    a, b = operands(d, (m, k), (k, n))
    trans_a, trans_b, bias_axes = d.flag(), d.flag(), d.choice("N", "MN", "")
    bias = d.maybe(d.floats(tuple({"M": m, "N": n}[axis] for axis in bias_axes)))
    return d.node(
        a.T.copy() if trans_a else a,
        b.T.copy() if trans_b else b,
        bias,
        labels=["KM" if trans_a else "MK", "NK" if trans_b else "KN", bias_axes],
        transA=trans_a,
        transB=trans_b,
        alpha=d.choice(1.0, 0.3),
        beta=d.choice(1.0, -1.7),
    )


def _window(d: Dice, pooling: bool = False) -> tuple[Shape, Shape, dict[str, Any]]:
    """The input's spatial extents, the kernel's, and the attributes that place the windows."""
    kernel = tuple(d.integer(1, 3) for _ in range(d.choice(2, 1, 3)))
    attributes: dict[str, Any] = {"strides": [d.integer(1, k) for k in kernel]}
    if d.integer(0, 3) == 3:
        attributes["auto_pad"] = d.choice("VALID", "SAME_UPPER", "SAME_LOWER")
    else:
        attributes["pads"] = [d.integer(0, k - 1) for k in kernel * 2]
        attributes["dilations"] = [d.integer(1, 2) for _ in kernel]
        attributes |= {"ceil_mode": d.flag()} if pooling else {}
    return tuple(d.integer(2 * k - 1, 9) for k in kernel), kernel, attributes


@recipe("Conv ConvTranspose")
def convolution(d: Dice) -> Case:
    extents, kernel, attributes = _window(d)
    group, inputs, outputs = d.integer(1, 2), d.integer(1, 4), d.integer(1, 7)
    channels = (group * outputs, inputs) if d.op_type == "Conv" else (group * inputs, outputs)
    x, w = d.floats((d.integer(1, 2), group * inputs, *extents)), d.floats((*channels, *kernel))
    return d.node(x, w, d.maybe(d.floats((group * outputs,))), group=group, **attributes)


@recipe("AveragePool MaxPool")
def pooling(d: Dice) -> Case:
    extents, kernel, attributes = _window(d, pooling=True)
    attributes |= (
        {"outputs": d.integer(1, 2)} if d.op_type == "MaxPool" else {"count_include_pad": d.flag()}
    )
    return d.node(
        d.floats((d.integer(1, 2), d.integer(1, 3), *extents)), kernel_shape=kernel, **attributes
    )
