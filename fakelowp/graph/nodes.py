"""Questions about single nodes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from fakelowp._messages import one_line
from fakelowp._types import Array
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import ModelError
from fakelowp.graph.control_flow.sequences import SEQUENCE_OPERATORS
from fakelowp.graph.io.recorded import host_call_of
from fakelowp.ops.core.binding import FLOAT64_OBJECTION, lacks_float64
from fakelowp.ops.core.catalog import find_operator
from fakelowp.ops.core.registry import Operator

IR_VERSION = 10  # The first in which nodes have metadata.

# Metadata of a node: the PyTorch operator that it came from.
ATEN_OPERATOR = "fakelowp.aten"
# Metadata of an initializer: PyTorch holds it as a tensor, and reads it like a computed one.
HELD_TENSOR = "fakelowp.held_tensor"
# Metadata of a node that is there to fail on bad values: what is wrong with them.
REFUSAL = "fakelowp.refusal"
CONTROL_FLOW = frozenset(["If", "Loop", "Scan", "SequenceMap"])

SHAPE_READERS = "Shape", "Size"  # They look at no value of their input.
_16_BIT_DTYPES = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_UNSUPPORTED_DTYPES = {ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128}


def describe(node: ir.Node) -> str:
    return f"node {node.name!r} ({node.op_type})"


def name_of(value: ir.Value) -> str:
    return value.name or ""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graphs.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            graphs.extend(attribute.as_graphs())
    return graphs


def with_nested(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Each node, followed by those in its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from with_nested(graph)


def graphs_in(graph: ir.Graph) -> list[ir.Graph]:
    """The graph, and its subgraphs at any depth, each after the one that holds it."""
    return [graph, *(inner for node in with_nested(graph) for inner in subgraphs(node))]


def live_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that the outputs depend on, in order."""
    needed, live = set(graph.outputs), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(reads(node))
    return live[::-1]


def live_inside(node: ir.Node) -> list[ir.Node]:
    """The live nodes of its subgraphs, at any depth."""
    children = [child for graph in subgraphs(node) for child in live_nodes(graph)]
    return [inner for child in children for inner in (child, *live_inside(child))]


def captured_by(node: ir.Node) -> list[ir.Value]:
    """What its subgraphs read from outside, each once."""
    return list(
        {
            value: None
            for graph in subgraphs(node)
            for child in graph
            for value in reads(child)
            if value.graph is not graph
        }
    )


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs capture, each once."""
    inputs = [value for value in node.inputs if value is not None]
    return list(dict.fromkeys([*inputs, *captured_by(node)]))


def is_control_flow(node: ir.Node) -> bool:
    return node.op_type in CONTROL_FLOW and not node.domain


def is_on_sequences(node: ir.Node) -> bool:
    """Whether it makes or reads a sequence or an optional value."""
    if node.domain or node.op_type not in SEQUENCE_OPERATORS:
        return False
    return node.op_type != "Identity" or any(
        value is not None and isinstance(value.type, ir.SequenceType | ir.OptionalType)
        for value in (*node.inputs, *node.outputs)
    )


def outside_reads(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    members = dict.fromkeys(nodes)
    return list({v: None for node in members for v in reads(node) if v.producer() not in members})


def tensor_array(tensor: ir.TensorProtocol, name: str) -> Array:
    try:
        array = np.require(tensor.numpy(), requirements="A").view()
    except (ValueError, TypeError, OSError) as error:
        raise ModelError(f"the constant {name!r} cannot be read: {one_line(error)}") from error
    array.flags.writeable = False
    return array


def constant_of(value: ir.Value) -> Array | None:
    return None if value.const_value is None else tensor_array(value.const_value, name_of(value))


def is_written_down(value: ir.Value) -> bool:
    """Whether it is a constant that a profile may saturate."""
    return value.const_value is not None and HELD_TENSOR not in value.metadata_props


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        name: tensor_array(a.value, name) if a.type == ir.AttributeType.TENSOR else a.value
        for name, a in node.attributes.items()
    }


def operator_of(node: ir.Node) -> Operator | None:
    opsets = {} if node.graph is None else node.graph.opset_imports
    return find_operator(node.domain, node.op_type, opsets.get(node.domain))


def moves_data(node: ir.Node) -> bool:
    operator = None if is_on_sequences(node) else operator_of(node)
    return operator is not None and operator.moves and not operator.computes(attributes_of(node))


def is_random(node: ir.Node) -> bool:
    """Whether it draws random numbers, or a node in its subgraphs does."""
    return any((own := operator_of(inner)) and own.random for inner in with_nested([node]))


def leaves_draws_open(node: ir.Node) -> bool:
    """Whether two right devices may give other results. Beside what `is_random`, that is a Dropout
    which may be training, although ours draws the same numbers in every run."""
    dropouts = (inner for inner in with_nested([node]) if inner.op_type == "Dropout")
    modes = (constant_of(mode) for inner in dropouts for mode in inner.inputs[2:] if mode)
    return is_random(node) or any(mode is None or mode.any() for mode in modes)


def dtype_of(value: ir.Value) -> np.dtype[Any] | None:
    """The value's dtype; None if that is unknown, or the value is no tensor."""
    if value.const_value is not None:
        return value.const_value.dtype.numpy()
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED
    return value.dtype.numpy() if is_tensor and value.dtype else None


def input_dtypes(node: ir.Node) -> list[np.dtype[Any] | None]:
    return [None if value is None else dtype_of(value) for value in node.inputs]


def is_16_bits(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in _16_BIT_DTYPES


def declares_16_bits(nodes: Iterable[ir.Node]) -> bool:
    """Whether these nodes, or their subgraphs, read or make any float16 or bfloat16 tensor."""
    for node in nodes:
        cast_to = node.attributes.get_int("to") if node.op_type == "Cast" else None
        if cast_to in _16_BIT_DTYPES or any(map(declares_16_bits, subgraphs(node))):
            return True
        if any(value is not None and is_16_bits(value) for value in (*node.inputs, *node.outputs)):
            return True
    return False


def operator_objection(node: ir.Node, profile: Profile | None = None) -> str | None:
    """Why fakelowp's own operators cannot run the node, if they cannot. Of control flow, this
    says nothing about the nodes inside."""
    if is_control_flow(node) or is_on_sequences(node):
        return None
    operator = operator_of(node)
    if operator is None:
        call = host_call_of(node)
        return call.reason if call else "the operator is not implemented"
    for value in (*node.inputs, *node.outputs):
        if value is None or value.type is None:
            continue
        if not isinstance(value.type, ir.TensorType) or value.dtype in _UNSUPPORTED_DTYPES:
            return f"the type of {value.name!r}, {value.type}, is not implemented"
    for position, name in operator.refused_inputs.items():
        if position < len(node.inputs) and node.inputs[position] is not None:
            return f"the input {name} is not implemented"
    attributes = attributes_of(node)
    as_declared = profile is not None and profile.dtypes == "declared"
    if as_declared and lacks_float64(operator, attributes, input_dtypes(node)):
        return FLOAT64_OBJECTION
    return operator.objection(attributes)
