"""From a file or a ModelProto to a flat, sorted, named graph. The original is never changed."""

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError
from onnx_ir.passes import common as passes

from fakelowp._messages import one_line
from fakelowp.errors import ModelError
from fakelowp.graph.io import onnxifi
from fakelowp.graph.io.external_data import DataFile, ExternalData
from fakelowp.graph.io.limits import with_subgraphs
from fakelowp.graph.io.model_files import ModelLike, advice_for, read_model, source_of
from fakelowp.graph.io.recorded import RecordedModel
from fakelowp.graph.io.result_types import infer_types
from fakelowp.graph.io.rewrites import opsets_of, rewritten
from fakelowp.graph.nodes import (
    CONTROL_FLOW,
    IR_VERSION,
    attributes_of,
    describe,
    graphs_in,
    reads,
    with_nested,
)
from fakelowp.graph.passes.selection import CONSTANT_NODE
from fakelowp.ops.core.registry import ONNXRUNTIME_NORMS

_DATA_FILES = "fakelowp.data_files"
_LARGEST_OPSET = 2**31 - 1  # ONNX holds a version in an int.
_SCAN_WITH_LENGTHS = 8  # The opset.
_CONSTANT_DTYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def load_model(model: ModelLike) -> ir.Model:
    """Large external initializers are mapped, not copied."""
    if isinstance(model, RecordedModel):
        return model.copied()
    return _prepare(*read_model(model), source_of(model))


def data_files_of(model: ir.Model) -> list[DataFile]:
    """The files from which a loaded model maps its weights."""
    return list(model.meta.get(_DATA_FILES, ()))


def _prepare(proto: onnx.ModelProto, external: dict[str, ExternalData], source: str) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise ModelError(
            f"{source} has no {missing}: it is truncated or is not an ONNX model;"
            f" {advice_for(source)}"
        )
    for domain, version in opsets_of(proto).items():
        if not isinstance(domain, str) or not 0 <= version <= _LARGEST_OPSET:
            raise ModelError(f"{source} is damaged: it imports the opset {version} of {domain!r}")
    _check_nodes(proto)
    try:
        model = ir.from_proto(rewritten(proto, source))
        _map_initializers(model, external)
        if "ai.onnx" in model.opset_imports:
            model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
        if model.functions:
            passes.InlinePass()(model)
    except (ir.serde.SerdeError, ir.passes.PassError, ir.passes.InvariantError) as error:
        raise ModelError(f"{source} is not a valid model: {_root_cause(error)}") from error
    model.ir_version = max(model.ir_version, IR_VERSION)
    onnxifi.unwrap(model)
    _name_nodes(model.graph)
    graphs = graphs_in(model.graph)
    for graph in graphs:
        if graph is not model.graph:
            graph.opset_imports.update(model.opset_imports)
        _lift_constants(graph)
        _check_constants(graph)
        _drop_absent_statistics(graph)
    if [graph for graph in graphs if not _is_sorted(graph)]:
        _sort(model.graph)
    try:
        infer_types(model)
    except ir.serde.SerdeError as error:  # An Onnxifi node has hidden it until now.
        raise ModelError(f"{source} is not a valid model: {_root_cause(error)}") from error
    return model


def _drop_absent_statistics(graph: ir.Graph) -> None:
    """Before opset 14, it is the number of a batch norm's outputs that says whether it trains."""
    for node in graph:
        if node.op_type == "BatchNormalization" and not any(v.name for v in node.outputs[1:]):
            node.resize_outputs(1)


def _map_initializers(model: ir.Model, external: dict[str, ExternalData]) -> None:
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = external[str(tensor.location)].mapped(like=tensor)
    model.meta[_DATA_FILES] = {data.file for data in external.values()}


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return one_line(error)[:300]


def _check_nodes(proto: onnx.ModelProto) -> None:
    """Node by node, since the whole-model check also refuses harmless things like unknown ranks."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = opsets = opsets_of(proto)
    for graph in with_subgraphs(proto.graph):
        for node in graph.node:
            if any(a.HasField("g") or a.graphs for a in node.attribute):
                # ONNX's check would not find the outer values.
                _check_control_flow(node, opsets.get("", 1))
                continue
            if node.op_type == "GroupNormalization":  # Its opset-18 form is refused as deprecated.
                continue
            if node.op_type in ONNXRUNTIME_NORMS and not onnx.defs.has(
                node.op_type, opsets.get("", 1)
            ):
                continue
            try:
                onnx.checker.check_node(node, context)
            except (onnx.checker.ValidationError, UnicodeDecodeError, EncodeError) as error:
                raise ModelError(
                    f"node {node.name!r} ({node.op_type}) is not valid ONNX: {one_line(error)}"
                ) from None


def _check_control_flow(node: onnx.NodeProto, opset: int) -> None:
    if node.domain or node.op_type not in CONTROL_FLOW:
        return
    # A Loop's limit and condition are optional, and so are the lengths of the first Scan.
    optional_inputs = {"Loop": 2, "Scan": int(opset == _SCAN_WITH_LENGTHS)}.get(node.op_type, 0)
    if "" in node.input[optional_inputs:]:
        raise ModelError(
            f"node {node.name!r} ({node.op_type}) is not valid ONNX: it lacks an input"
        )
    given = {attribute.name: int(attribute.type) for attribute in node.attribute}
    for name, wanted in onnx.defs.get_schema(node.op_type).attributes.items():
        if (wanted.required or name in given) and given.get(name) != int(wanted.type):  # type: ignore[call-overload]
            raise ModelError(
                f"node {node.name!r} ({node.op_type}) is not valid ONNX:"
                f" its attribute {name} is missing or has the wrong type"
            )


def _name_nodes(graph: ir.Graph) -> None:
    """Names are unique across subgraphs. A nested node that needs one is named by its path."""
    reserved = {node.name for node in with_nested(graph)}
    seen = set()
    pending = [(graph, "")]
    for current, path in pending:
        for index, node in enumerate(current):
            if not node.name or node.name in seen:
                name = f"{path}{node.name or node.op_type}_{index}"
                while name in reserved:
                    name += "_"
                node.name = name
                reserved.add(name)
            seen.add(node.name)
            for key, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.GRAPH:
                    pending.append((attribute.as_graph(), f"{node.name}/{key}/"))


def _lift_constants(graph: ir.Graph) -> None:
    """Leaves one kind of constant, the initializer, so that any region can have its own copy."""
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    for node in [node for node in graph if (node.domain, node.op_type) == ("", "Constant")]:
        attributes = attributes_of(node)
        if len(attributes) != 1 or (kind := next(iter(attributes))) not in _CONSTANT_DTYPES:
            continue
        old = node.outputs[0]
        name = f"{old.name}/value" if old.is_graph_output() else old.name
        new = ir.val(
            name,
            const_value=ir.Tensor(np.asarray(attributes[kind], _CONSTANT_DTYPES[kind]), name=name),
        )
        new.metadata_props[CONSTANT_NODE] = node.name or ""
        if old.is_graph_output():
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, new)
        else:
            old.replace_all_uses_with(new)
            graph.remove(node, safe=True)
        graph.register_initializer(new)


def _check_constants(graph: ir.Graph) -> None:
    for name, value in graph.initializers.items():
        if value.const_value is not None and value.const_value.dtype == ir.DataType.UNDEFINED:
            raise ModelError(f"the constant {name!r} cannot be read: it has no data type")


def _is_sorted(graph: ir.Graph) -> bool:
    """Refuses a graph in which something is not defined."""
    ready, in_order = {*graph.inputs, *graph.initializers.values()}, True
    for node in graph:
        for value in reads(node):
            if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ModelError(f"{describe(node)} reads {value.name!r}, which nothing defines")
            in_order &= value in ready or value.graph is not graph
        ready.update(node.outputs)
    for value in graph.outputs:
        if value not in ready:
            raise ModelError(f"nothing defines the graph's output {value.name!r}")
    return in_order


def _sort(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError:
        raise ModelError("the graph has a cycle: some node depends on its own result") from None
