"""Compiles a placed model: each region for its backend, the rest for the host."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.backends import BackendLike, Runner, get_backend, is_built_in
from fakelowp.graph.foreign import compile_foreign
from fakelowp.graph.nodes import constant_of, is_16_bits, is_control_flow, name_of
from fakelowp.graph.passes.first_release import legacy_evaluates
from fakelowp.graph.passes.fusions import Fused, find_fusions
from fakelowp.graph.passes.partition import Region, partition
from fakelowp.graph.passes.placement import Placement
from fakelowp.graph.passes.selection import profile_for
from fakelowp.graph.runtime.compiler import Constants, compile_nodes, control_flow_step
from fakelowp.graph.runtime.host import host_step, refuse_missing_operators
from fakelowp.graph.runtime.program import Program, Step
from fakelowp.graph.runtime.widening import as_declared, narrowing
from fakelowp.kernels import get_kernels


def build_program(
    model: ir.Model,
    placement: Placement,
    backend: BackendLike | None = None,
    intermediates: Sequence[ir.Value] = (),
) -> Program[Step]:
    """The whole model's program. It gives the graph's outputs, and then the `intermediates`."""
    targets = placement.all_targets
    on_host = [node for node, target in targets.items() if target is None]
    evaluated = {node for node in on_host if placement.legacy and legacy_evaluates(node, model)}
    refuse_missing_operators(on_host, model.opset_imports, placement.host_profile, evaluated)
    backends = {target.backend.name for target in set(targets.values()) if target}
    backends |= set() if backend is None else {get_backend(backend).name}
    # The reference has to run without the extension, host nodes included.
    host_kernels = "reference" if backends == {"reference"} else "native"
    return _graph_program(model, placement, host_kernels, model.graph, intermediates)


def _graph_program(
    model: ir.Model,
    placement: Placement,
    host_kernels: str,
    graph: ir.Graph,
    intermediates: Sequence[ir.Value] = (),
) -> Program[Step]:
    regions = partition(placement.bodies.get(graph, placement.targets), intermediates)
    open_edges = placement.may_widen and (len(regions) > 1 or bool(intermediates))
    steps = [region_step(region, model, placement, host_kernels, open_edges) for region in regions]
    if open_edges:
        steps.append(narrowing([v for v in graph.outputs if is_16_bits(v) and v.producer()]))
    outputs = [name_of(v) if v.const_value is None else constant_of(v) for v in graph.outputs]
    return Program(steps, [*outputs, *map(name_of, intermediates)])


def observable_values(placement: Placement) -> list[ir.Value]:
    """The tensors that nodes make, in order, without those that a profile's fusions skip."""
    skipped = {node for fused in fusions_in(placement) for node in fused.replaced[:-1]}
    return [
        value
        for node in placement.targets
        for value in node.outputs
        if value.name and node not in skipped
        if not isinstance(value.type, ir.SequenceType | ir.OptionalType)
    ]


def fusions_in(placement: Placement) -> list[Fused]:
    targets = placement.targets.items()
    profiles = {node: profile_for(node, target.profile) for node, target in targets if target}
    return list(find_fusions(profiles).values())


def region_step(
    region: Region,
    model: ir.Model,
    placement: Placement,
    host_kernels: str,
    open_edges: bool = False,
) -> Step:
    """With `open_edges`, a 16-bit value may come in widened, and may leave so."""
    target, host_profile = region.target, placement.host_profile
    node, kernels = region.nodes[0], get_kernels(host_kernels)
    if target is None and is_control_flow(node):
        opened = placement.opened.get(node)
        profile = profile_for(node, opened.profile) if opened else host_profile
        compile_body = partial(_graph_program, model, placement, host_kernels)
        step = control_flow_step(node, kernels, profile, Constants(), compile_body)
    elif target is None and placement.widens_on_host(node):
        return kernel_step(region, host_kernels, host_profile.keeping_fp32(Select()), open_edges)
    elif target is None:
        prefers_evaluator = placement.legacy and legacy_evaluates(node, model)
        step = host_step(region, model.opset_imports, kernels, host_profile, prefers_evaluator)
    elif is_built_in(target.backend):
        return kernel_step(region, target.backend.name, target.profile, open_edges)
    else:
        alone = region.to_model(model.opset_imports)
        runner = compile_foreign(
            target.backend, alone, target.profile, region.nodes, region.outputs
        )
        step = runner_step(runner, region)
    return as_declared(step, region.feeds) if open_edges else step


def kernel_step(
    region: Region, kernels: str, profile: Profile, open_edges: bool, planned: bool = True
) -> Step:
    """What a built-in backend compiles, without copying every weight into a ModelProto and back."""
    program = compile_nodes(
        region.nodes, region.outputs, get_kernels(kernels), profile, open_edges, planned
    )
    return runner_step(program.views, region)


def runner_step(runner: Runner, region: Region) -> Step:
    inputs, outputs = list(map(name_of, region.feeds)), list(map(name_of, region.outputs))
    return Step(lambda *values: runner(dict(zip(inputs, values, strict=True))), inputs, outputs)
