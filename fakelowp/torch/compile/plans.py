"""A captured graph with fixed shapes, cut into Sessions and what PyTorch runs itself."""

import operator
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, pairwise
from typing import Any

import onnx
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fakelowp._messages import listing
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Phase
from fakelowp.errors import HostFallbackWarning, Unsupported
from fakelowp.graph.builders import Recorder
from fakelowp.graph.passes.scheduling import waves
from fakelowp.graph.runtime.program import Program, Step
from fakelowp.torch._private import OpOverload
from fakelowp.torch.aten.calls.overloads import only_compares, only_draws
from fakelowp.torch.aten.translation import constant_of, name_scopes, translate
from fakelowp.torch.compile.regions import Region, Settings, source_of
from fakelowp.torch.eager.tracking.shadows import Shadows

_GRAPHS_KEPT = 256


@dataclass
class CompiledGraph:
    """One graph that torch.compile captured, for one set of shapes.

    Attributes:
        kind: The pass, such as "forward" or "backward"; or "between graphs".
        models: Its offloaded parts, whose inputs include the parameters.
        host: What is not emulated.

    Example: `assert not compiled_graphs()[-1].host`.
    """

    kind: str
    models: list[onnx.ModelProto] = field(default_factory=list, repr=False)
    host: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        count = sum(node.op_type == "Onnxifi" for model in self.models for node in model.graph.node)
        return f"{self.kind}: {count} Onnxifi; on the host: {listing(self.host)}"


_history: deque[CompiledGraph] = deque(maxlen=_GRAPHS_KEPT)


def compiled_graphs(*, clear: bool = False) -> list[CompiledGraph]:
    """What `torch.compile(..., backend="fakelowp")` has compiled.

    Args:
        clear: Whether to forget them afterwards.

    Returns:
        The last 256 graphs, oldest first.

    Example: `print(*compiled_graphs(clear=True))`.
    """
    graphs = list(_history)
    if clear:
        _history.clear()
    return graphs


def add_to_history(graph: CompiledGraph) -> None:
    _history.append(graph)


class Plan:
    """Runs of translatable nodes become Sessions; PyTorch runs the others.

    `shadowed` says for each input whether it has a shadow.
    `matched` has the rules, those that `keep_fp32` stands for too, that select any of its nodes.
    """

    def __init__(
        self,
        phase: Phase,
        settings: Settings,
        module: GraphModule,
        shadows: Shadows | None,
        shadowed: Sequence[bool],
    ) -> None:
        self._phase, self._settings, self._report = phase, settings, CompiledGraph(phase)
        self.matched: set[Rule] = set()
        graph = module.graph
        graph.eliminate_dead_code()
        name_scopes(graph, phase)
        self._inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        self._shadows = shadows
        self._widened = set(compress(graph.find_nodes(op="placeholder"), shadowed))
        self._constants = {
            node: constant_of(module, node) for node in graph.nodes if node.op == "get_attr"
        }
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        offloadable = self._survey(nodes)
        if self._report.host and settings.strict:
            raise Unsupported(
                f"strict=True, but these would run on the host: {listing(self._report.host)}"
            )
        if self._report.host:
            message = f"running in PyTorch: {listing(self._report.host)}"
            warnings.warn(HostFallbackWarning(message), stacklevel=2)

        numbers = {node: index for index, node in enumerate(nodes)}
        needs = [
            {numbers[source] for source in node.all_input_nodes if source in numbers}
            for node in nodes
        ]
        # Random numbers are drawn in the program's order.
        draws = [numbers[node] for node in nodes if _only_draws(node)]
        for earlier, later in pairwise(draws):
            needs[later].add(earlier)
        steps: list[Step] = []
        for place, members in waves([node in offloadable or None for node in nodes], needs):
            group = [nodes[index] for index in members]
            steps += [self._offloaded(group)] if place else map(_in_torch, group)
        outputs: Any = graph.output_node().args[0]
        self._program = Program(steps, [y.name if isinstance(y, Node) else y for y in outputs])
        add_to_history(self._report)

    def _survey(self, nodes: Sequence[Node]) -> set[Node]:
        """Tries each node by itself."""
        offloadable: set[Node] = set()
        for node in nodes:
            if node.target is operator.getitem:
                offloadable.update([node] if node.args[0] in offloadable else [])
            elif not self._is_exact_in_torch(node):
                try:
                    recorder = Recorder(profile=self._settings.profile)
                    sources = node.all_input_nodes
                    values = {s: source_of(recorder, s, self._constants) for s in sources}
                    translate(recorder, node, values)
                    offloadable.add(node)
                except Unsupported as error:
                    self._report.host.append(f"{node.name!r} ({node.target}): {error}")
        return offloadable

    def _is_exact_in_torch(self, node: Node) -> bool:
        if not isinstance(op := node.target, OpOverload):
            return False
        return only_draws(op) or (only_compares(op) and not self._settings.profile.rounds_float32)

    def _offloaded(self, group: Sequence[Node]) -> Step:
        region = Region(
            group, self._constants, self._phase, self._settings, self._shadows, self._widened
        )
        self.matched |= region.matched
        self._report.models.append(region.model)
        self._report.host += map(str, region.session.host_nodes)
        sources, leaving = ([node.name for node in n] for n in (region.sources, region.leaving))
        return Step(region, sources, leaving)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = {node.name: x for node, x in self._constants.items()}
        return self._program.views(values | dict(zip(self._inputs, inputs, strict=True)))


def _only_draws(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and only_draws(node.target)


def _in_torch(node: Any) -> Step:
    def run(*inputs: Any) -> list[Any]:
        values = dict(zip(node.all_input_nodes, inputs, strict=True))
        args: Any
        kwargs: Any
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return [node.target(*args, **kwargs)]

    return Step(run, [source.name for source in node.all_input_nodes], [node.name])
