"""Finds the products that have a weight, for rules that select by that."""

import onnx_ir as ir

from fakelowp.graph.passes.selection import ATEN_OPERATOR, WEIGHT


def mark_weights(graph: ir.Graph) -> None:
    """A weight is an operand that depends on no input. The mark travels with a part of the graph,
    in which the operand may be an input after all."""
    fixed: set[ir.Value] = set(graph.initializers.values())
    for node in graph:
        are_fixed = [value is None or value in fixed for value in node.inputs]
        if all(are_fixed):
            fixed.update(node.outputs)
        is_product = node.op_type in ("MatMul", "Gemm") and ATEN_OPERATOR not in node.metadata_props
        if is_product and any(are_fixed[:2]):
            node.metadata_props[WEIGHT] = "right" if are_fixed[1] else "left"
