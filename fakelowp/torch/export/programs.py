"""Exported programs as flat ONNX models."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import onnx
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fakelowp._messages import listing, warn_at_caller
from fakelowp.errors import FixedAxisWarning, Unsupported
from fakelowp.graph.builders import Recorder, Value
from fakelowp.graph.passes.sources import source_as_metadata
from fakelowp.graph.runtime.feeds import EXAMPLE_SIZE
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.torch._private import OpOverload, dispatch_keys, tree_leaves
from fakelowp.torch.aten.control_flow import IN_PYTHON, bodies_of, nodes_within
from fakelowp.torch.aten.decompositions import before_translation
from fakelowp.torch.aten.kernels import can_lower
from fakelowp.torch.aten.translation import constant_of, name_scopes, runs_as_declared, translate
from fakelowp.torch.aten.whole.recurrent import keeping_lengths_dynamic
from fakelowp.torch.aten.whole.replacements import REPLACEMENTS, replaced
from fakelowp.torch.export.control_flow import ControlFlow
from fakelowp.torch.export.dynamic.axes import Axes, Expression
from fakelowp.torch.export.dynamic.translation import DynamicTranslator, is_dynamic, sizes_in
from fakelowp.torch.export.origins import line_of, resolve_origins
from fakelowp.torch.tensors import spec_of


def tensors_in(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those inside a list, a tuple or a dict are numbered."""
    return {
        name if leaf is value else f"{name}_{i}": leaf
        for name, value in arguments.items()
        for i, leaf in enumerate(tree_leaves(value))
        if isinstance(leaf, torch.Tensor)
    }


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def program_to_onnx(
    program: ExportedProgram,
    names: Mapping[Any, str],
    input_names: Sequence[str] = (),
    examples: Sequence[Any] = (),
) -> onnx.ModelProto:
    """`names` gives the weights' names, by their `identity`.

    A program with dynamic axes needs `examples`, one for each input. An axis that an operator's
    nodes cannot follow gets its size there, with a warning.
    """
    program = _decomposed(program)
    resolve_origins(program)
    name_scopes(program.graph)
    inputs = [node for spec, node in _placeholders(program) if spec.kind == InputKind.USER_INPUT]
    axes = Axes(program, dict(zip(inputs, examples, strict=False)))
    while True:
        conversion = _Conversion(program, axes, names, input_names)
        try:
            return conversion.model()
        except _NoForm as error:
            node, reason = error.args
        what = f"{node.name!r} ({node.target})"
        if not (symbols := conversion.axes_against(node)):
            where = "" if node.target in IN_PYTHON else " on the host"
            raise Unsupported(f"{what} has no ONNX form: {reason}; torch.compile can run it{where}")
        sizes = [f"{conversion.axis_names[s]} = {axes.example.number(s)}" for s in symbols]
        warn_at_caller(FixedAxisWarning(f"the graph needs {listing(sizes)} for {what}: {reason}"))
        axes = axes.fixing(set().union(*(size.free_symbols for size in symbols)))


def _placeholders(program: ExportedProgram) -> Iterator[tuple[Any, Node]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return zip(program.graph_signature.input_specs, nodes, strict=True)


class _NoForm(Exception):
    """A node cannot be translated. The arguments are the node and the reason."""


class _Conversion:
    def __init__(
        self,
        program: ExportedProgram,
        axes: Axes,
        names: Mapping[Any, str],
        input_names: Sequence[str],
    ) -> None:
        self._program, self._axes = program, axes
        self._recorder = Recorder(typed=bool(axes.sizes))
        self._values: dict[Node, Value] = {}
        self._as_declared = runs_as_declared(nodes_within(program.graph))
        self.axis_names: dict[Expression, str] = {}  # By the axis's size.
        renamed, stored = iter(input_names), program.state_dict | program.constants
        for spec, node in _placeholders(program):
            if spec.kind == InputKind.USER_INPUT:
                self._values[node] = self._input(node, renamed)
            elif node.users:
                tensor = stored[str(spec.target)]
                own = None if names or spec.kind == InputKind.CONSTANT_TENSOR else spec.target
                name, array = names.get(identity(tensor)) or own, to_numpy(tensor, str(spec.target))
                self._values[node] = self._recorder.constant(array, name) if name else array

    def _input(self, node: Node, renamed: Iterator[str]) -> Value:
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            return example
        name = next(renamed, node.name)
        declared = [
            int(size) if size.is_number else self.axis_names.setdefault(size, f"{name}_{axis}")
            for axis, size in enumerate(map(self._axes.settled, example.shape))
        ]
        return self._recorder.input(name, spec_of(self._axes.example.example(example)), declared)

    def _record(self, graph: Graph) -> DynamicTranslator:
        """Each graph has its own translator, since a size that a body computes stays inside it."""
        recorder, values = self._recorder, self._values
        dynamic = DynamicTranslator(recorder, self._axes, values)
        for node in graph.nodes:
            if node.op == "get_attr":
                owner: Any = graph.owning_module
                if isinstance(held := constant_of(owner, node), torch.Tensor):
                    values[node] = to_numpy(held, node.name)
            elif node.op == "call_function":
                first = len(recorder.nodes)
                try:
                    values[node] = self._translated(node, dynamic)
                except Unsupported as error:
                    raise _NoForm(node, str(error)) from None
                # A loop's first test comes before it, and has lines of its own.
                for made in recorder.nodes[-1 if node.target in IN_PYTHON else first :]:
                    for key, text in source_as_metadata(line_of(node)).items():
                        made.metadata_props.add(key=key, value=text)
        return dynamic

    def _translated(self, node: Node, dynamic: DynamicTranslator) -> Value:
        recorder, values = self._recorder, self._values
        if node.target in IN_PYTHON:
            flow = ControlFlow(node, recorder, self._axes, dynamic.sizes, self._inline)
            return flow.translate(values)
        if not isinstance(node.target, OpOverload) and hasattr(node.target, "namespace"):
            raise Unsupported("fakelowp has no such higher-order operator")
        if self._axes.sizes and is_dynamic(node):
            return dynamic.translate(node)
        return translate(recorder, node, values, as_declared=self._as_declared)

    def _inline(self, body: GraphModule, inputs: Sequence[Value]) -> list[Value]:
        self._values.update(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._record(body.graph)
        returned = map_arg(body.graph.output_node().args[0], self._values.__getitem__)
        return tree_leaves(returned)

    def model(self) -> onnx.ModelProto:
        graph, recorder, values = self._program.graph, self._recorder, self._values
        dynamic = self._record(graph)
        specs, returned = self._program.graph_signature.output_specs, graph.output_node().args[0]
        outputs = [
            dynamic.sizes.scalar(y) if isinstance(y := values[node], torch.SymInt) else y
            for spec, node in zip(specs, returned, strict=True)
            if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node)
        ]
        named = {f"output_{i}" if outputs[1:] else "output": y for i, y in enumerate(outputs)}
        model = recorder.finish("torch", named)
        for size, name in self.axis_names.items():
            example = self._axes.example.number(size)
            model.graph.metadata_props.add(key=EXAMPLE_SIZE + name, value=str(example))
        return model

    def axes_against(self, node: Node) -> list[Expression]:
        """The sizes of the inputs' dynamic axes that keep the node from being translated."""
        used = set().union(*(size.free_symbols for size in sizes_in(node)))
        free = [s for s in self._axes.first if s in used and s not in self._axes.fixed]

        def fails_with(dynamic: Sequence[Expression]) -> bool:
            axes = self._axes.fixing(set(free).difference(dynamic))
            try:
                DynamicTranslator(Recorder(), axes, self._values).translate(node)
            except Unsupported:
                return True
            return False

        if not free or node.target in IN_PYTHON or fails_with([]):
            return []
        return [self._axes.first[s].size for s in [s for s in free if fails_with([s])] or free]


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """The program in operators that have a lowering, without assertions or dead code."""
    defaults: Any = torch.export.default_decompositions()
    table = {
        op: f for op, f in defaults.items() if not can_lower(op) or dispatch_keys.is_composite(op)
    }
    table |= before_translation() | {op: partial(replaced, op) for op in REPLACEMENTS}
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),
        keeping_lengths_dynamic(),
    ):
        program = program.run_decompositions(table)
    _prune(program.graph)
    return program


def _prune(graph: Graph) -> None:
    for node in list(graph.nodes):
        for body in bodies_of(node).values():
            _prune(body.graph)
        if "_assert" in str(node.target):
            graph.erase_node(node)
    graph.eliminate_dead_code()
