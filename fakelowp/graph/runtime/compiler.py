"""Compiles nodes for a set of kernels: constants are folded, rounded and packed once.

It takes one pass over the nodes, in order:

1. A node gets its own profile, from the rules. The nodes of a fusion, or of a quantised product
   with its dequantisers, become one step in the place of the last.
2. Any other node is bound to its arithmetic by its inputs' dtypes. Where shape inference cannot
   tell one, that waits for the first run.
3. Constant inputs are prepared as the binding wants them. Readers that want the same form share it.
4. A step that then reads nothing, and is not random, runs now. Its results are constants too.

A 16-bit result of a node that is kept in float32 passes on *widened*, as float32. The pass tracks
those values, and narrows each for a reader that needs the declared dtype, or where it leaves.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import Unsupported
from fakelowp.graph.control_flow.sequences import SEQUENCE_OPERATORS
from fakelowp.graph.control_flow.steps import CompileBody, control_step
from fakelowp.graph.nodes import (
    REFUSAL,
    attributes_of,
    captured_by,
    constant_of,
    describe,
    dtype_of,
    is_16_bits,
    is_control_flow,
    is_on_sequences,
    is_random,
    is_written_down,
    live_nodes,
    moves_data,
    name_of,
    operator_objection,
    operator_of,
    outside_reads,
    reads,
)
from fakelowp.graph.passes.fusions import find_fusions
from fakelowp.graph.passes.marks.rounding_marks import unrounded_of
from fakelowp.graph.passes.selection import labels_of, profile_for
from fakelowp.graph.runtime.fused_steps import fused_step
from fakelowp.graph.runtime.program import Program, Step, frozen
from fakelowp.graph.runtime.quantized_pairs import find_pairs, pair_step, unread_dequantizers
from fakelowp.graph.runtime.widening import as_declared, as_widened, narrowing, widens
from fakelowp.kernels import is_native
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.binding import Binding
from fakelowp.ops.core.catalog import newest_operator
from fakelowp.ops.core.training import running


@ieee_defaults
def compile_nodes(
    nodes: Iterable[ir.Node],
    outputs: Sequence[ir.Value],
    kernels: Kernels,
    profile: Profile,
    open_edges: bool = False,
    planned: bool = True,
    constants: "Constants | None" = None,
) -> Program[Step]:
    """A program for these nodes. With `open_edges`, 16-bit values may come and leave widened.

    A program that is `planned` fuses its steps, if it has the native kernels. A plan would repeat
    its random bits and delayed scales, so there is none if a node has those. A subgraph gets the
    `constants` of the graph around it.
    """
    profiles = {node: profile_for(node, profile) for node in nodes}
    fusions = find_fusions(profiles)
    absorbed = {node for fused in fusions.values() for node in fused.replaced[:-1]}
    pairs = find_pairs(
        {n: own for n, own in profiles.items() if n not in absorbed and n not in fusions}
    )
    absorbed |= unread_dequantizers(pairs, outputs)
    constants, steps = constants or Constants(), []
    widened = set[ir.Value]()
    if open_edges:
        widened.update(v for v in outside_reads(profiles) if is_16_bits(v) and v not in constants)
    for node, its_profile in profiles.items():
        if node in absorbed:
            continue
        is_structural = is_control_flow(node) or is_on_sequences(node)
        takes_widened = not is_structural and widens(node, its_profile, widened)
        if its_profile.widens and not takes_widened and not moves_data(node):
            its_profile = replace(its_profile, dtypes="auto")
        inputs = fusions[node].inputs if node in fusions else pairs.get(node, node.inputs)
        if is_control_flow(node):
            inputs = reads(node)
            inner = constants.for_subgraphs(node)
            compile_body = partial(_compile_body, kernels, profile, planned, inner)
            step = control_flow_step(node, kernels, its_profile, constants, compile_body)
        elif node in fusions:
            step = fused_step(fusions[node], kernels, its_profile, constants.find)
        elif node in pairs:
            step = pair_step(node, pairs[node], kernels, its_profile, constants.find)
        else:
            step = node_step(node, kernels, its_profile, constants)
        if takes_widened:
            step = as_widened(step, node) if moves_data(node) and node not in fusions else step
            widened.update(filter(is_16_bits, node.outputs))
        elif widened:
            step = as_declared(step, widened.intersection(inputs))
        # A widened result is not folded, so that each reader can take it in its own way.
        if step.reads or is_random(node) or not widened.isdisjoint(node.outputs):
            steps.append(step)
        else:
            constants.fold(step)

    if leaving := [value for value in outputs if value in widened and not open_edges]:
        steps.append(narrowing(leaving))
    results = [constants.get(v) if v in constants else name_of(v) for v in outputs]
    has_state = profile.has_state and any(its.has_state for its in profiles.values())
    if planned and is_native(kernels) and not has_state and not any(map(is_random, profiles)):
        from fakelowp.graph.runtime.planning import PlannedProgram  # It needs the extension.

        return PlannedProgram(steps, results)
    return Program(steps, results)


def _compile_body(
    kernels: Kernels, profile: Profile, planned: bool, outer: "Constants", graph: ir.Graph
) -> Program[Step]:
    nodes, constants = live_nodes(graph), outer.copy()
    return compile_nodes(nodes, graph.outputs, kernels, profile, False, planned, constants)


class Constants:
    """Initializers and folded values, each in the forms that its readers want."""

    def __init__(
        self,
        folded: Mapping[str, Array] | None = None,
        prepared: dict[tuple[Any, ...], Any] | None = None,
    ) -> None:
        self._folded = dict(folded or {})
        self._prepared = {} if prepared is None else prepared

    def for_subgraphs(self, node: ir.Node) -> "Constants":
        """Those that the node's subgraphs read. Branches share the weights that they pack."""
        names = self._folded.keys() & map(name_of, captured_by(node))
        return Constants({name: self._folded[name] for name in names}, self._prepared)

    def copy(self) -> "Constants":
        return Constants(self._folded, self._prepared)

    def __contains__(self, value: ir.Value) -> bool:
        return value.const_value is not None or value.name in self._folded

    def get(self, value: ir.Value) -> Array:
        array = constant_of(value)
        return self._folded[name_of(value)] if array is None else array

    def find(self, value: ir.Value) -> Array | None:
        return self.get(value) if value in self else None

    def fold(self, step: Step) -> None:
        with running(None):  # Whether this happens during a run must not change that run.
            self._folded.update({name: frozen(x) for name, x in step.execute({}).items()})

    def dtype(self, value: ir.Value) -> np.dtype[Any] | None:
        folded = self._folded.get(name_of(value))
        return folded.dtype if isinstance(folded, np.ndarray) else dtype_of(value)

    def prepared(self, value: ir.Value, position: int, binding: Binding) -> Any:
        key = value, binding.treatment(position)
        if key not in self._prepared:
            written_down = is_written_down(value)
            with running(None):
                constant = binding.constant(position, self.get(value), written_down)
            self._prepared[key] = frozen(constant)
        return self._prepared[key]


def _moved_arguments(
    node: ir.Node, kernels: Kernels, profile: Profile, constants: Constants
) -> list[Any]:
    """The arguments of a node that only passes them on. Constants saturate as an Identity's do."""

    def argument(value: ir.Value) -> Any:
        if value.const_value is None:
            return constants.get(value) if value in constants else value.name
        identity = Binding(newest_operator("Identity"), {}, 1, kernels, profile, [dtype_of(value)])
        return constants.prepared(value, 0, identity)

    return [None if value is None else argument(value) for value in node.inputs]


def control_flow_step(
    node: ir.Node,
    kernels: Kernels,
    profile: Profile,
    constants: Constants,
    compile_body: CompileBody,
) -> Step:
    inputs = _moved_arguments(node, kernels, profile, constants)
    captured = [name_of(value) for value in captured_by(node) if value not in constants]
    return control_step(node, compile_body, inputs, captured)


def _sequence_step(node: ir.Node, kernels: Kernels, profile: Profile, constants: Constants) -> Step:
    operator = partial(SEQUENCE_OPERATORS[node.op_type], **attributes_of(node))
    arguments = _moved_arguments(node, kernels, profile, constants)
    results = list(map(name_of, node.outputs))
    return Step(lambda *x: [operator(*x)], arguments, results, describe(node), traceable=False)


def node_step(
    node: ir.Node,
    kernels: Kernels,
    profile: Profile,
    constants: Constants,
) -> Step:
    """One node as a step. `profile` is the node's own, with its rules applied."""
    if is_on_sequences(node):
        return _sequence_step(node, kernels, profile, constants)
    operator, objection = operator_of(node), operator_objection(node, profile)
    if operator is None or objection:
        raise Unsupported(f"{describe(node)} cannot be compiled: {objection}")
    attributes, unrounded, outputs = attributes_of(node), unrounded_of(node), len(node.outputs)
    labels = labels_of(node)

    def bind(*dtypes: np.dtype[Any] | None) -> Binding:
        return Binding(operator, attributes, outputs, kernels, profile, dtypes, unrounded, labels)

    inputs = dict(enumerate(node.inputs))
    dtypes = [None if value is None else constants.dtype(value) for value in node.inputs]
    arguments: list[Any] = [None if value is None else value.name for value in node.inputs]
    fixed = {i: value for i, value in inputs.items() if value is not None and value in constants}
    run: Callable[..., Sequence[Array]]
    unknown = any(dtypes[i] is None for i, value in inputs.items() if value is not None)
    if unknown and profile.dtypes == "declared":
        # Shape inference has given up, so only the values can tell which arithmetic this is.
        bind_once = cache(bind)

        def run(*values: Any) -> Sequence[Array]:
            return bind_once(*(None if x is None else x.dtype for x in values))(*values)

        for position, value in fixed.items():
            arguments[position] = constants.get(value)
    else:
        run = binding = bind(*dtypes)
        for position, value in fixed.items():
            arguments[position] = constants.prepared(value, position, binding)
        controls = (i for i in operator.control_inputs if inputs.get(i) is not None)
        if operator.unpack_weights and all(i in fixed for i in controls):
            with suppress(ValueError, TypeError):  # A run reports them.
                arguments = binding.with_weights(arguments)
    if reason := node.metadata_props.get(REFUSAL):
        run = partial(_refusing, reason, run)
    return Step(run, arguments, [name_of(value) for value in node.outputs], describe(node))


def _refusing(reason: str, run: Callable[..., Sequence[Array]], *values: Any) -> Sequence[Array]:
    try:
        return run(*values)
    except IndexError:
        raise IndexError(reason) from None
