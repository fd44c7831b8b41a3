"""Finds the cast and the scales after an integer product.

A graph spells them as nodes of their own, but a device runs them as the product's epilogue, in
float32. Rounded to fp16, the sum would overflow, and the product of two scales would vanish.
"""

from collections.abc import Sequence

import onnx_ir as ir

from fakelowp.graph.nodes import operator_of, with_nested
from fakelowp.graph.passes.marks.rounding_marks import mark, unrounded_of
from fakelowp.ops.core.binding import Unrounded

_PRODUCTS = {"ConvInteger", "Einsum", "Gemm", "MatMul", "MatMulInteger"}
_CASTS = {"Cast", "CastLike"}
_SCALINGS = {"Mul", "Div"}


def mark_integer_epilogues(graph: ir.Graph) -> None:
    sums: set[ir.Value] = set()  # An integer product, perhaps with integer offsets.
    cast: set[ir.Value] = set()  # That as float32, before any scale.
    scaled: set[ir.Value] = set()
    for node in with_nested(graph):
        inputs = [value for value in node.inputs if value is not None]
        if not inputs or not node.outputs:
            continue
        result = node.outputs[0]
        if _is_integer(result):
            if node.op_type in _PRODUCTS or (not sums.isdisjoint(inputs) and _offsets(node)):
                sums.add(result)
        elif node.op_type in _CASTS:
            if inputs[0] in sums and result.dtype == ir.DataType.FLOAT:
                cast.add(result)
        elif _moves(node):
            for stage in cast, scaled:
                if inputs[0] in stage:
                    stage.update(node.outputs)
        elif node.op_type in _SCALINGS and len(inputs) == 2:
            orders = [inputs] if node.op_type == "Div" else [inputs, inputs[::-1]]
            for data, scale in orders:
                if data in cast or (data in scaled and _is_scale(scale, data)):
                    _join(node, data, scale)
                    scaled.add(result)
                    break


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def _moves(node: ir.Node) -> bool:
    operator = operator_of(node)
    return bool(operator and operator.moves)


def _offsets(node: ir.Node) -> bool:
    return node.op_type in ("Add", "Sub") or _moves(node)


def _source(value: ir.Value) -> ir.Value:
    """The value before whatever only moved it."""
    while (node := value.producer()) and _moves(node) and node.inputs and node.inputs[0]:
        value = node.inputs[0]
    return value


def _is_scale(factor: ir.Value, data: ir.Value) -> bool:
    """A second factor may as well be a gate, which has a value for each element of `data`."""
    if factor.shape is None or data.shape is None:
        return _source(factor).const_value is not None
    return has_shape_of_scale(list(factor.shape), list(data.shape))


def has_shape_of_scale(factor: Sequence[object], data: Sequence[object]) -> bool:
    """Whether a factor of this shape serves several elements of the data."""
    extents = zip(factor[::-1], data[::-1], strict=False)
    return len(factor) < min(2, len(data)) or any(mine == 1 != theirs for mine, theirs in extents)


def _join(scaling: ir.Node, data: ir.Value, scale: ir.Value) -> None:
    mark(scaling, Unrounded(inputs=(0, 1)))
    if before := _source(data).producer():
        mark(before, Unrounded(outputs=True))
    pending = [scale]
    while pending:  # What is computed only to be a scale, such as the product of two.
        value = _source(pending.pop())
        node = value.producer()
        if node and node.op_type in (*_SCALINGS, "Reciprocal") and _is_never_rounded(value):
            mark(node, Unrounded(tuple(range(len(node.inputs))), outputs=True))
            pending += filter(None, node.inputs)


def _is_never_rounded(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        all(map(_is_never_rounded, node.outputs))
        if _moves(node)
        else position in unrounded_of(node).inputs
        for node, position in value.uses()
    )
