"""Exported programs as flat ONNX models."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Recorder, Value
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.torch import _private
from fakelowp.torch.aten.decompositions import before_translation
from fakelowp.torch.aten.kernels import can_lower
from fakelowp.torch.aten.translation import runs_as_declared, translate
from fakelowp.torch.aten.whole.replacements import REPLACEMENTS, replaced
from fakelowp.torch.tensors import spec_of


def tensors_in(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those inside a list, a tuple or a dict are numbered."""
    return {
        name if leaf is value else f"{name}_{i}": leaf
        for name, value in arguments.items()
        for i, leaf in enumerate(_private.tree_leaves(value))
        if isinstance(leaf, torch.Tensor)
    }


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def program_to_onnx(
    program: ExportedProgram, names: Mapping[Any, str], input_names: Sequence[str] = ()
) -> onnx.ModelProto:
    """`names` gives the weights' names, by their `identity`."""
    program = _decomposed(program)
    graph, stored, renamed = (
        program.graph,
        program.state_dict | program.constants,
        iter(input_names),
    )
    recorder = Recorder()
    values: dict[Node, Value] = {}
    for spec, node in zip(
        program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
    ):
        example = node.meta.get("val")
        if spec.kind == InputKind.USER_INPUT:
            is_tensor = isinstance(example, torch.Tensor)
            values[node] = (
                recorder.input(next(renamed, node.name), spec_of(example)) if is_tensor else example
            )
        elif node.users:
            tensor = stored[str(spec.target)]
            name = names.get(identity(tensor)) or (
                None if names else spec.target if spec.kind != InputKind.CONSTANT_TENSOR else None
            )
            array = to_numpy(tensor, str(spec.target))
            values[node] = recorder.constant(array, name) if name else array
    as_declared = runs_as_declared(graph.nodes)
    for node in graph.nodes:
        if node.op == "call_function":
            try:
                values[node] = translate(recorder, node, values, as_declared=as_declared)
            except Unsupported as error:
                raise Unsupported(
                    f"{node.name!r} ({node.target}) has no ONNX form: {error};"
                    " torch.compile can run it on the host"
                ) from None
    returned = zip(program.graph_signature.output_specs, graph.output_node().args[0], strict=True)
    outputs = [
        values[node]
        for spec, node in returned
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node)
    ]
    return recorder.finish(
        "torch", {f"output_{i}" if outputs[1:] else "output": y for i, y in enumerate(outputs)}
    )


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """Into operators that have a lowering, without assertions or dead code."""
    defaults: Any = torch.export.default_decompositions()
    table = {op: f for op, f in defaults.items() if not can_lower(op) or _private.is_composite(op)}
    table |= before_translation() | {op: partial(replaced, op) for op in REPLACEMENTS}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = program.run_decompositions(table)
    for node in list(program.graph.nodes):
        if "_assert" in str(node.target):
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    return program
