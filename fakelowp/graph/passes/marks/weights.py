"""Finds the products that have a weight, for rules that select by that."""

import onnx_ir as ir

from fakelowp.arithmetic.per_node.selectors import MATRIX_PRODUCTS, standard_type
from fakelowp.graph.nodes import graphs_in, is_random, reads, with_nested
from fakelowp.graph.passes.selection import ATEN_OPERATOR, WEIGHT


def mark_weights(graph: ir.Graph) -> None:
    """A weight is an operand that depends on no input. The mark travels with a part of the graph,
    in which the operand may be an input after all."""
    fixed = {value for inner in graphs_in(graph) for value in inner.initializers.values()}
    for node in with_nested(graph):
        are_fixed = [value is None or value in fixed for value in node.inputs]
        if fixed.issuperset(reads(node)) and not is_random(node):
            fixed.update(node.outputs)
        is_product = standard_type(node.op_type) in MATRIX_PRODUCTS
        if is_product and ATEN_OPERATOR not in node.metadata_props and any(are_fixed[:2]):
            node.metadata_props[WEIGHT] = "right" if are_fixed[1] else "left"
