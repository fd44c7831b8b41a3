"""Finds the nodes that compute only from shapes. They are bookkeeping, and are not rounded."""

import onnx_ir as ir

from fakelowp.graph.nodes import ATEN_OPERATOR, SHAPE_READERS, is_random, operator_of, subgraphs

# Node metadata, so that the mark travels with a region whose Shape nodes lie outside it.
_MARK = "fakelowp.shape_arithmetic"


def is_shape_arithmetic(node: ir.Node) -> bool:
    return _MARK in node.metadata_props


def mark_shape_arithmetic(graph: ir.Graph, enters_bodies: bool) -> None:
    """Unless it `enters_bodies`, control flow is judged by its own inputs, like any other node."""
    _mark(graph, set(), set(), enters_bodies)


def _mark(
    graph: ir.Graph, from_shapes: set[ir.Value], fixed: set[ir.Value], enters_bodies: bool = True
) -> None:
    fixed.update(graph.initializers.values())
    for node in graph:
        inputs = {i: value for i, value in enumerate(node.inputs) if value is not None}
        if enters_bodies and (bodies := subgraphs(node)):
            for body in bodies:
                _mark(body, from_shapes, fixed)
            if node.op_type == "If":
                for output, *sources in zip(
                    node.outputs, *(b.outputs for b in bodies), strict=False
                ):
                    others = set(sources) - fixed
                    if others and others <= from_shapes:
                        from_shapes.add(output)
        elif node.op_type in SHAPE_READERS and not node.domain:
            from_shapes.update(node.outputs)
        elif ATEN_OPERATOR in node.metadata_props:
            continue  # PyTorch computes it as a tensor, whatever that was made from.
        elif is_random(node):
            continue  # Noise is data, also where only its shape is given.
        elif all(value in fixed or value in from_shapes for value in inputs.values()):
            # A weight that is merely sliced or expanded by a shape remains data.
            operator = operator_of(node)
            steering = operator.control_inputs if operator and operator.moves else ()
            data = [value for i, value in inputs.items() if i not in steering]
            if any(value in from_shapes for value in data):
                from_shapes.update(node.outputs)
                node.metadata_props[_MARK] = "1"
            elif not any(value in from_shapes for value in inputs.values()):
                fixed.update(node.outputs)
