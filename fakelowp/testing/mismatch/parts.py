"""Some of a model's nodes, run by themselves on any backend."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.backends import Backend, get_backend, is_built_in
from fakelowp.graph.nodes import (
    input_dtypes,
    live_nodes,
    name_of,
    operator_of,
    outside_reads,
    subgraphs,
    with_nested,
)
from fakelowp.graph.passes.marks.rounding_marks import unrounded_of
from fakelowp.graph.passes.partition import Region, partition
from fakelowp.graph.passes.placement import Placement, Target, Targets
from fakelowp.graph.passes.selection import profile_for
from fakelowp.graph.runtime.program import Program, Step
from fakelowp.graph.runtime.regions import kernel_step, region_step
from fakelowp.graph.runtime.widening import as_declared, declared
from fakelowp.ops.core.binding import node_numerics
from fakelowp.ops.core.training import running, session_run
from fakelowp.testing.compare.comparison import bits_differ

Values: TypeAlias = dict[str, Any]
Compiled: TypeAlias = Callable[[Mapping[str, Any]], Values]

NATIVE = get_backend("native")


@dataclass(frozen=True, eq=False)
class Part:
    """`nodes` are in the graph's order. With `open_edges`, a 16-bit value that is kept in float32
    enters and leaves so, as within a Session; without, it has its dtype, as a backend sees it."""

    model: ir.Model
    placement: Placement
    nodes: Sequence[ir.Node]
    outputs: Sequence[ir.Value]
    open_edges: bool = False

    @cached_property
    def region(self) -> Region:
        target = self.placement.targets[self.nodes[-1]]
        return Region(target, list(self.nodes), outside_reads(self.nodes), list(self.outputs))

    @property
    def reads(self) -> list[str]:
        return list(map(name_of, self.region.feeds))

    @property
    def results(self) -> list[str]:
        return list(map(name_of, self.outputs))

    def execute(self, values: Mapping[str, Any]) -> Values:
        return self.compile()(values)

    def to_model(self) -> onnx.ModelProto:
        return self.region.to_model(self.model.opset_imports)

    @cached_property
    def targets(self) -> Targets:
        """Each node's target, also inside control flow, but none for what the executor steers."""
        placement, found = self.placement, Targets()

        def visit(node: ir.Node, target: Target | None) -> None:
            if node not in placement.opened:
                found[node] = target
            for body in subgraphs(node):
                inside = placement.bodies.get(body) or dict.fromkeys(live_nodes(body), target)
                for inner, its_target in inside.items():
                    visit(inner, its_target)

        for node in self.nodes:
            visit(node, placement.targets[node])
        return found

    @property
    def offloaded(self) -> list[ir.Node]:
        return [node for node, target in self.targets.items() if target]

    def profile_of(self, node: ir.Node) -> Profile:
        target = self.targets.get(node) or self.placement.opened.get(node)
        return profile_for(node, target.profile) if target else self.placement.host_profile

    def numerics_of(self, node: ir.Node) -> Numerics:
        profile, dtypes = self.profile_of(node), input_dtypes(node)
        return node_numerics(operator_of(node), profile, dtypes, unrounded_of(node))

    def under(self, changed: Callable[[Profile], Profile]) -> "Part":
        """The same nodes, in another arithmetic."""
        new = cache(lambda target: replace(target, profile=changed(target.profile)))
        return self._retargeted(lambda node, target: new(target))

    def on(self, backend: Backend, nodes: Collection[ir.Node] | None = None) -> "Part":
        """`backend` takes these `nodes`, or all but the host's."""
        new = cache(lambda target: replace(target, backend=backend))
        return self._retargeted(lambda n, old: new(old) if nodes is None or n in nodes else old)

    def _retargeted(self, new: Callable[[ir.Node, Target], Target]) -> "Part":
        old = self.placement
        targets = {node: old.targets[node] for node in self.nodes}
        graphs = (body for node in with_nested(self.nodes) for body in subgraphs(node))
        bodies = {body: old.bodies[body] for body in graphs if body in old.bodies}
        return replace(self, placement=replace(old, targets=targets, bodies=bodies).retargeted(new))

    def compile(self) -> Compiled:
        """The function takes what it needs of the values that it is given."""
        regions = partition({n: self.placement.targets[n] for n in self.nodes}, self.outputs)
        program, reads = Program(list(map(self._step, regions)), self.results), self.reads

        def run(values: Mapping[str, Any]) -> Values:
            with running(session_run(None)):  # The random bits are those of a Session's run.
                results = program.views({name: values[name] for name in reads})
            return dict(zip(self.results, results, strict=True))

        return run

    def _step(self, region: Region) -> Step:
        if (target := region.target) and is_built_in(target.backend):
            kernels, open_edges = target.backend.name, self.open_edges
            step = kernel_step(region, kernels, target.profile, open_edges, planned=False)
            return step if open_edges else as_declared(step, region.feeds)
        return region_step(region, self.model, self.placement, "native", open_edges=True)

    def declared_feeds(self, values: Mapping[str, Any]) -> Values:
        return {name_of(v): declared(v, values[name_of(v)]) for v in self.region.feeds}


def as_numbers(x: Array) -> Array:
    """ml_dtypes' narrow integers and its scales, in dtypes that NumPy's functions take."""
    if x.dtype.type.__module__ == "numpy" or is_float(x.dtype):
        return x
    return x.astype(np.int8 if "int" in x.dtype.name else np.float32)


def differing(found: Array, wanted: Array) -> Array:
    """Marks the elements with other bits, in arrays of one shape. Any NaN equals any NaN."""
    found, wanted = as_numbers(found), as_numbers(wanted)
    if not is_float(wanted.dtype) or not is_float(found.dtype):
        return np.asarray(found != wanted)
    wide = np.float64 if np.float64 in (found.dtype, wanted.dtype) else np.float32
    return bits_differ(found.astype(wide, copy=False), wanted.astype(wide, copy=False))


def count_differing(found: Iterable[Array], wanted: Iterable[Array]) -> int:
    """Arrays of two shapes differ everywhere."""
    return sum(
        int(differing(x, y).sum()) if x.shape == y.shape else max(x.size, y.size, 1)
        for x, y in zip(found, wanted, strict=True)
    )
