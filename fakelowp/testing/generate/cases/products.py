"""Cases for the operators that go through the dot-product unit."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from fakelowp._types import Array, Shape
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe
from fakelowp.testing.generate.samples import mirrored

# In each, j is summed over.
_EQUATIONS = (
    "ij,jk->ik",
    "ij,jk",
    "bij,bkj->bki",
    "ijl,lj->i",
    "ij,jk,kl->li",
    "ij->i",
    "ij,k->i",
)
_SPECIAL_EQUATIONS = "j,j->", "ij,ij->", "ij,j->i", "ji,jk->ik", "blij,blkj->blik", "bij,jk->bik"
# Vectors, batches of 1 and two axes of batches.
_SPECIAL_PRODUCTS = (
    *(("K", "KN"), ("MK", "K"), ("K", "K"), ("K", "BKN"), ("BMK", "K")),
    *(("1MK", "BKN"), ("BMK", "1KN"), ("BHMK", "BHKN"), ("B1MK", "HKN"), ("BHMK", "KN")),
)
# The rank, side, stride and padding of the windows in well-known networks.
_SPECIAL_WINDOWS: tuple[tuple[int, int, int, int | str], ...] = (
    *((2, 2, 2, 0), (2, 3, 1, 1), (2, 3, 2, 1), (2, 1, 1, 0), (2, 1, 2, 0), (2, 4, 2, 1)),
    *((1, 3, 1, 1), (3, 2, 1, "SAME_LOWER"), (3, 2, 2, "SAME_UPPER")),
)


@recipe("MatMul")
def batched_matmul(draw: CaseDrawer) -> Case:
    batch, m, k, n = draw.size(10), draw.size(50), draw.length(512), draw.size(50)
    a_axes, b_axes = draw.choice(("BMK", "BKN"), ("BMK", "KN"), ("MK", "KN"), ("MK", "BKN"))
    a_axes, b_axes = (special := draw.form(*_SPECIAL_PRODUCTS)) or (a_axes, b_axes)
    extents = {"B": batch, "H": 3, "1": 1, "M": m, "K": k, "N": n}
    a_shape, b_shape = (tuple(extents[axis] for axis in axes) for axes in (a_axes, b_axes))
    a, b = draw.operands(a_shape, b_shape, (-1, b_axes.index("K") - len(b_axes)))
    case = draw.node(a, b, labels=[a_axes, b_axes])
    for position in range(0 if special else 2):
        case = _transposing(case, position) if draw.choice(0, 0, 1) else case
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
        axes={**case.axes, name: [*outer, columns, rows], f"{name}_t": case.axes[name]},
    )


@recipe("Gemm")
def gemm(draw: CaseDrawer) -> Case:
    m, k, n = draw.size(20), draw.length(100), draw.size(70)
    a, b = draw.operands((m, k), (k, n))
    options, bias_axes = draw.attributes("transA", "transB"), draw.choice("N", "MN", "")
    options |= {name: draw.choice(1.0, 0.3, 1.7, -1.0, 0.0) for name in ("alpha", "beta")}
    bias_axes = (special := draw.form("M1", "1N", "1", "11")) or bias_axes
    given = draw.floats(tuple({"M": m, "N": n, "1": 1}[axis] for axis in bias_axes))
    bias = given if special else draw.maybe(given)
    a_axes, b_axes = "KM" if options["transA"] else "MK", "NK" if options["transB"] else "KN"
    a, b = a.T.copy() if options["transA"] else a, b.T.copy() if options["transB"] else b
    return draw.node(a, b, bias, labels=[a_axes, b_axes, bias_axes], **options)


@recipe("Einsum")
def einsum(draw: CaseDrawer) -> Case:
    extents = {"j": draw.length(20), "i": draw.size(7), "k": draw.size(7)}
    extents |= {label: draw.integer(1, 3) for label in "bl"}
    without_sums = () if draw.is_long or draw.cancels else ("ii->i", "i,j")
    equation = draw.form(*_SPECIAL_EQUATIONS) or draw.choice(*_EQUATIONS, *without_sums)
    terms = equation.partition("->")[0].split(",")
    shapes = [tuple(extents[label] for label in term) for term in terms]
    operands: list[Array] = []
    if len(terms) > 1 and "j" in terms[0] and "j" in terms[1]:
        operands += draw.operands(shapes[0], shapes[1], (terms[0].index("j"), terms[1].index("j")))
    operands += map(draw.floats, shapes[len(operands) :])
    return draw.node(*operands, labels=terms, equation=equation)


def window(draw: CaseDrawer, pooling: bool = False) -> tuple[Shape, Shape, dict[str, Any]]:
    """The input's spatial extents, the kernel's, and the attributes that place the windows."""
    if special := draw.form(*_SPECIAL_WINDOWS):
        return _special_window(*special)
    rank = draw.choice(2, 1) if draw.is_long else draw.choice(2, 1, 2, 2, 3)
    kernel = tuple(draw.integer(1, 3 if rank < 3 else 2) for _ in range(rank))
    side = draw.choice(3, 1, 0, 2, 5, 0, 7)  # Square filters have kernels of their own.
    side = min(side, 3) if draw.op_type == "ConvTranspose" else side  # Each tap is slow there.
    kernel = (side,) * rank if side and rank < 3 else kernel
    strides = [draw.integer(1, min(k, 3) if pooling else 2) for k in kernel]
    attributes: dict[str, Any] = {"strides": draw.maybe(strides)}
    dilations = None
    if draw.choice(False, False, True):
        attributes["auto_pad"] = draw.choice("VALID", "SAME_UPPER", "SAME_LOWER")
    else:
        dilations = draw.maybe([draw.integer(1, 2) for _ in kernel])
        attributes["pads"] = draw.maybe([draw.integer(0, k - 1) for k in kernel * 2])
        attributes |= {"dilations": dilations, "auto_pad": "NOTSET"}
        attributes |= draw.attributes("ceil_mode") if pooling else {}
    spans = [(k - 1) * step + 1 for k, step in zip(kernel, dilations or [1] * rank, strict=True)]
    margins = [draw.integer(0, 1 if draw.is_long else 4) for _ in kernel[1:]]
    margins.append(draw.size() - 1)
    return tuple(map(sum, zip(spans, margins, strict=True))), kernel, attributes


def _special_window(
    rank: int, side: int, stride: int, padding: int | str
) -> tuple[Shape, Shape, dict[str, Any]]:
    attributes: dict[str, Any] = {"strides": [stride] * rank, "auto_pad": padding}
    if isinstance(padding, int):
        attributes |= {"pads": [padding] * 2 * rank, "auto_pad": "NOTSET"}
    return (3, 6, 9)[-rank:], (side,) * rank, attributes


def channels(draw: CaseDrawer, kernel: Shape) -> tuple[int, int, int]:
    """A convolution's groups, and the inputs and outputs of each. Its length counts the taps."""
    is_slow = draw.op_type == "ConvTranspose"
    group, outputs, length = draw.choice(1, 1, 2, 3), draw.size(7), draw.length(4, is_slow)
    if draw.theme.length:
        return group, -(-length // math.prod(kernel)), outputs
    is_depthwise = not draw.theme.size and draw.choice(False, False, True)
    return (group + 1, 1, 1) if is_depthwise else (group, length, outputs)


@recipe("Conv", "ConvTranspose")
def convolution(draw: CaseDrawer) -> Case:
    extents, kernel, attributes = window(draw)
    group, inputs, outputs = channels(draw, kernel)
    batch = draw.batch(1 if draw.is_long else draw.integer(1, 2))
    x, w = draw.operands(
        (batch, group, inputs, *extents), (group, inputs, outputs, *kernel), (2, 1)
    )
    if (
        draw.cancels and inputs == outputs == 1
    ):  # Only the taps can cancel, and they do on a flat image.
        taps = w.reshape(group, -1)
        w = mirrored(draw.rng(), taps, taps, (1, 1))[1].reshape(w.shape)
        x = np.broadcast_to(x.max(tuple(range(3, x.ndim)), keepdims=True), x.shape).copy()
    if draw.op_type == "Conv":
        w = w.swapaxes(1, 2)
    else:
        attributes |= _output_placement(draw, extents, kernel, attributes)
    x, w = x.reshape(batch, -1, *extents), w.reshape(-1, *w.shape[2:]).copy()
    bias = draw.maybe(draw.floats((group * outputs,)))
    return draw.node(x, w, bias, group=group, kernel_shape=draw.maybe(kernel), **attributes)


def _output_placement(
    draw: CaseDrawer, extents: Shape, kernel: Shape, attributes: dict[str, Any]
) -> dict[str, Any]:
    """What only a transposed convolution has."""
    strides, dilations = (attributes.get(x) or [1] * len(kernel) for x in ("strides", "dilations"))
    if attributes["auto_pad"] != "NOTSET":  # A stride beyond the kernel would need negative pads.
        return {"strides": list(map(min, strides, kernel))}
    if draw.rare():
        sizes = zip(extents, kernel, strides, dilations, strict=True)
        whole = [(n - 1) * stride + (k - 1) * dilation + 1 for n, k, stride, dilation in sizes]
        return {"pads": None, "output_shape": [max(n - draw.integer(0, 2), 1) for n in whole]}
    return {"output_padding": draw.maybe([stride - 1 for stride in strides])}
