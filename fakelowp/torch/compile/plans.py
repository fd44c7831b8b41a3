"""A captured graph with fixed shapes, cut into Sessions and what PyTorch runs itself."""

import operator
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import onnx
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fakelowp._messages import listing
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.rules import Rule
from fakelowp.arithmetic.selectors import Phase, Select
from fakelowp.errors import HostFallbackWarning, UnmatchedRuleWarning, Unsupported
from fakelowp.graph.backends import Backend
from fakelowp.graph.builders import Recorder, Symbol, Value
from fakelowp.graph.offload import offload
from fakelowp.graph.passes.scheduling import waves
from fakelowp.graph.passes.selection import labels_from
from fakelowp.graph.runtime.program import Program, Step
from fakelowp.graph.session import Session
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.torch import _private
from fakelowp.torch.aten.overloads import only_compares, only_draws
from fakelowp.torch.aten.translation import constant_of, translate
from fakelowp.torch.eager.device.memory import moved
from fakelowp.torch.tensors import as_array, is_plain, laid_out_like, spec_of

_GRAPHS_KEPT = 256


class Settings(NamedTuple):
    profile: Profile
    backend: Backend
    keep_fp32: Sequence[Select]
    strict: bool


@dataclass
class CompiledGraph:
    """One graph that torch.compile captured, for one set of shapes.

    `models` are its offloaded parts, whose inputs include the parameters. `host` lists what is not
    emulated.
    """

    kind: str
    models: list[onnx.ModelProto] = field(default_factory=list, repr=False)
    host: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        count = sum(node.op_type == "Onnxifi" for model in self.models for node in model.graph.node)
        return f"{self.kind}: {count} Onnxifi; on the host: {listing(self.host)}"


_history: deque[CompiledGraph] = deque(maxlen=_GRAPHS_KEPT)


def compiled_graphs(*, clear: bool = False) -> list[CompiledGraph]:
    """The last 256 graphs that were compiled, oldest first."""
    graphs = list(_history)
    if clear:
        _history.clear()
    return graphs


def add_to_history(graph: CompiledGraph) -> None:
    _history.append(graph)


class Plan:
    """Runs of translatable nodes become Sessions; PyTorch runs the others.

    `matched` has the rules, those that `keep_fp32` stands for too, that select any of its nodes.
    """

    def __init__(self, phase: Phase, settings: Settings, module: GraphModule) -> None:
        self._phase, self._settings, self._report = phase, settings, CompiledGraph(phase)
        self.matched: set[Rule] = set()
        graph = module.graph
        graph.eliminate_dead_code()
        self._inputs = [node.name for node in graph.find_nodes(op="placeholder")]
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
                    recorder = Recorder()
                    translate(recorder, node, self._sources(recorder, node.all_input_nodes))
                    offloadable.add(node)
                except Unsupported as error:
                    self._report.host.append(f"{node.name!r} ({node.target}): {error}")
        return offloadable

    def _is_exact_in_torch(self, node: Node) -> bool:
        if not isinstance(op := node.target, _private.OpOverload):
            return False
        return only_draws(op) or (only_compares(op) and not self._settings.profile.rounds_float32)

    def _sources(self, recorder: Recorder, nodes: Sequence[Node]) -> dict[Node, Value]:
        examples = (node.meta.get("val", self._constants.get(node)) for node in nodes)
        if not all(isinstance(x, torch.Tensor) and is_plain(x) for x in examples):
            raise Unsupported("an input is not a dense, real tensor")
        return {
            node: to_numpy(moved(self._constants[node], "cpu"), node.name)
            if node in self._constants
            else recorder.input(node.name, spec_of(node.meta["val"]))
            for node in nodes
        }

    def _offloaded(self, group: Sequence[Node]) -> Step:
        recorder, members, settings = Recorder(), set(group), self._settings
        sources = {s: None for node in group for s in node.all_input_nodes if s not in members}
        values = self._sources(recorder, list(sources))
        feeds = {value.name: node for node, value in values.items() if isinstance(value, Symbol)}
        for node in group:
            values[node] = translate(recorder, node, values, self._phase)
        leaving = [node for node in group if not members.issuperset(node.users)]
        model = recorder.finish(self._phase, {node.name: values[node] for node in leaving})

        kept = self._kept(model)
        # A rule may well select nothing in this part; the caller sees all the parts.
        with warnings.catch_warnings(action="ignore", category=UnmatchedRuleWarning):
            offloaded = offload(
                model,
                profile=settings.profile,
                backend=settings.backend,
                keep_fp32=Select(name=kept) if kept else (),
                strict=settings.strict,
            )
            with warnings.catch_warnings(action="ignore", category=HostFallbackWarning):
                session = Session(offloaded, backend=settings.backend)
        self._report.models.append(offloaded)
        self._report.host += map(str, session.host_nodes)
        examples = [node.meta["val"] for node in leaving]

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            arrays = (as_array(moved(x.detach(), "cpu")) for x in tensors)
            results = session.run(None, dict(zip(feeds, arrays, strict=True)))
            return [
                moved(laid_out_like(y, example), example.device)
                for y, example in zip(results, examples, strict=True)
            ]

        return Step(run, [node.name for node in feeds.values()], [node.name for node in leaving])

    def _kept(self, model: onnx.ModelProto) -> list[str]:
        """The names of the nodes that `keep_fp32` selects."""
        profile, selects = self._settings.profile, self._settings.keep_fp32
        if not selects and not profile.rules:
            return []
        labels = [
            labels_from(node.op_type, node.name, {e.key: e.value for e in node.metadata_props})
            for node in model.graph.node
        ]
        rules = profile.keeping_fp32(selects).rules
        self.matched.update(rule for rule in rules if any(map(rule.where.matches, labels)))
        return [node.name for node in labels if any(select.matches(node) for select in selects)]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = {node.name: x for node, x in self._constants.items()}
        return self._program.views(values | dict(zip(self._inputs, inputs, strict=True)))


def _only_draws(node: Node) -> bool:
    return isinstance(node.target, _private.OpOverload) and only_draws(node.target)


def _in_torch(node: Any) -> Step:
    def run(*inputs: Any) -> list[Any]:
        values = dict(zip(node.all_input_nodes, inputs, strict=True))
        args: Any
        kwargs: Any
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return [node.target(*args, **kwargs)]

    return Step(run, [source.name for source in node.all_input_nodes], [node.name])
