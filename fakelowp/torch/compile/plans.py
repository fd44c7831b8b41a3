"""A captured graph with fixed shapes, cut into Sessions and what PyTorch runs itself."""

import operator
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fakelowp._messages import listing
from fakelowp.errors import HostFallbackWarning
from fakelowp.graph.builders import Recorder, Symbol, Value
from fakelowp.graph.offload import offload
from fakelowp.graph.passes.scheduling import waves
from fakelowp.graph.passes.selection import MODULE_PATH
from fakelowp.graph.session import Session
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.torch.aten.translation import ATEN_OPERATOR, constant_of, translate
from fakelowp.torch.eager.memory import moved
from fakelowp.torch.tensors import is_plain, laid_out_like, spec_of

_GRAPHS_KEPT = 256

_Values = dict[Node, Any]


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


class Plan:
    """Runs of translatable nodes become Sessions; PyTorch runs the others."""

    def __init__(self, kind: str, settings: Mapping[str, Any], module: GraphModule) -> None:
        self._settings, self._report = settings, CompiledGraph(kind)
        graph = module.graph
        graph.eliminate_dead_code()
        self._inputs = graph.find_nodes(op="placeholder")
        self._outputs = graph.output_node().args[0]
        self._constants = {
            node: constant_of(module, node) for node in graph.nodes if node.op == "get_attr"
        }
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        offloadable = self._survey(nodes)
        if self._report.host and settings["strict"]:
            raise ValueError(
                f"strict=True, but these would run on the host: {listing(self._report.host)}"
            )
        if self._report.host:
            warnings.warn(
                HostFallbackWarning(f"running in PyTorch: {listing(self._report.host)}"),
                stacklevel=2,
            )

        numbers = {node: index for index, node in enumerate(nodes)}
        needs = [
            {numbers[source] for source in node.all_input_nodes if source in numbers}
            for node in nodes
        ]
        self._steps: list[Callable[[_Values], _Values]] = []
        for place, members in waves([node in offloadable or None for node in nodes], needs):
            group = [nodes[index] for index in members]
            self._steps += (
                [self._offloaded(group)] if place else [partial(_in_torch, node) for node in group]
            )
        _history.append(self._report)

    def _survey(self, nodes: Sequence[Node]) -> set[Node]:
        """Tries each node by itself."""
        offloadable: set[Node] = set()
        for node in nodes:
            if node.target is operator.getitem:
                offloadable.update([node] if node.args[0] in offloadable else [])
                continue
            try:
                recorder = Recorder()
                translate(recorder, node, self._sources(recorder, node.all_input_nodes))
                offloadable.add(node)
            except NotImplementedError as error:
                self._report.host.append(f"{node.name!r} ({node.target}): {error}")
        return offloadable

    def _sources(self, recorder: Recorder, nodes: Sequence[Node]) -> dict[Node, Value]:
        if not all(
            isinstance(x := node.meta.get("val", self._constants.get(node)), torch.Tensor)
            and is_plain(x)
            for node in nodes
        ):
            raise NotImplementedError("an input is not a dense, real tensor")
        return {
            node: to_numpy(moved(self._constants[node], "cpu"), node.name)
            if node in self._constants
            else recorder.input(node.name, spec_of(node.meta["val"]))
            for node in nodes
        }

    def _offloaded(self, group: Sequence[Node]) -> Callable[[_Values], _Values]:
        recorder, members = Recorder(), set(group)
        sources = list(
            {
                source: None
                for node in group
                for source in node.all_input_nodes
                if source not in members
            }
        )
        values = self._sources(recorder, sources)
        feeds = {value.name: node for node, value in values.items() if isinstance(value, Symbol)}
        for node in group:
            values[node] = translate(recorder, node, values)
        leaving = [node for node in group if not members.issuperset(node.users)]
        model = recorder.finish(self._report.kind, {node.name: values[node] for node in leaving})

        options = {
            **self._settings,
            "keep_fp32": _kept(model, self._settings["keep_fp32"], self._report.kind),
        }
        self._report.models.append(offloaded := offload(model, **options))
        with warnings.catch_warnings(action="ignore", category=HostFallbackWarning):
            session = Session(offloaded, backend=options["backend"])
        self._report.host += map(str, session.host_nodes)

        def run(known: _Values) -> _Values:
            results = session.run(
                None, {name: moved(known[node].detach(), "cpu") for name, node in feeds.items()}
            )
            return {
                node: moved(laid_out_like(y, node.meta["val"]), node.meta["val"].device)
                for node, y in zip(leaving, results, strict=True)
            }

        return run

    def __call__(self, inputs: Sequence[Any]) -> Any:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            values |= step(values)
        outputs: Any = map_arg(self._outputs, values.__getitem__)
        return list(outputs)


def _in_torch(node: Any, values: _Values) -> _Values:
    return {
        node: node.target(
            *map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__)
        )
    }


def _kept(model: onnx.ModelProto, names: Sequence[str], kind: str) -> list[str]:
    """Names are of ONNX nodes or operators, ATen operators, or modules with their children."""
    wanted, kept, matched = {names} if isinstance(names, str) else set(names), [], set[str]()
    for node in model.graph.node if wanted else ():
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        aten = metadata.get(ATEN_OPERATOR, "").split(".")
        path = metadata.get(MODULE_PATH, "").split(".")
        labels = {
            node.name,
            node.op_type,
            *aten[1:2],
            *(".".join(parts[:n]) for parts in (aten, path) for n in range(1, len(parts) + 1)),
        }
        kept += [node.name] * bool(labels & wanted)
        matched |= labels & wanted
    if unmatched := sorted(
        name for name in wanted - matched if kind == "forward" and not onnx.defs.has(name)
    ):
        warnings.warn(f"keep_fp32 names nothing in this graph: {listing(unmatched)}", stacklevel=2)
    return kept
