"""A run of translatable nodes as one offloaded model.

A 16-bit value that a kept node has made passes on in float32. To leave the region so, for the
backward graph or across a graph break, it is an output twice: rounded, and as that tensor's shadow.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch.fx import Node

from fakelowp.arithmetic.formats import HALF_DTYPES
from fakelowp.arithmetic.per_node.selectors import NodeLabels, Phase, Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import HostFallbackWarning, UnmatchedRuleWarning, Unsupported
from fakelowp.graph.backends import Backend
from fakelowp.graph.builders import Recorder, Spec, Value
from fakelowp.graph.offload import offload
from fakelowp.graph.passes.selection import labels_from
from fakelowp.graph.session import Session
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.ops.core.training import TrainingState
from fakelowp.torch._private import OpOverload
from fakelowp.torch.aten.calls.overloads import moves_data
from fakelowp.torch.aten.steps import FLOAT32
from fakelowp.torch.aten.translation import runs_as_declared, translate
from fakelowp.torch.eager.device.memory import moved
from fakelowp.torch.eager.tracking.shadows import Shadows
from fakelowp.torch.tensors import as_array, is_plain, laid_out_like, spec_of


class Settings(NamedTuple):
    profile: Profile
    backend: Backend
    keep_fp32: Sequence[Select]
    strict: bool
    state: TrainingState | None = None


def source_of(recorder: Recorder, node: Node, constants: Mapping[Node, Any]) -> Value:
    """An input of the model, or a constant."""
    example = node.meta.get("val", constants.get(node))
    if not isinstance(example, torch.Tensor) or not is_plain(example):
        raise Unsupported("an input is not a dense, real tensor")
    if node in constants:
        return to_numpy(moved(constants[node], "cpu"), node.name)
    return recorder.input(node.name, spec_of(example))


class Region:
    """`widened` has the nodes whose tensors may have shadows; the region adds its own.

    Attributes:
        sources, leaving: The nodes whose tensors a call takes, and those that it returns.
        matched: The rules, those that `keep_fp32` stands for too, that select any of its nodes.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        constants: Mapping[Node, Any],
        phase: Phase,
        settings: Settings,
        shadows: Shadows | None,
        widened: set[Node],
    ) -> None:
        self._recorder = Recorder(profile=settings.profile)
        self._shadows, self._widened = shadows, widened
        self._profile = settings.profile.keeping_fp32(settings.keep_fp32)
        self._as_declared = runs_as_declared(nodes, self._profile.dtypes == "declared")
        self._labels: list[NodeLabels] = []
        self._edge_casts: list[str] = []
        members = set(nodes)
        outside = {s: None for node in nodes for s in node.all_input_nodes if s not in members}
        values = {node: self._entering(node, constants) for node in outside}
        self.sources = [node for node in outside if node not in constants]
        for node in nodes:
            values[node] = self._translated(node, values, phase)

        self.leaving = [node for node in nodes if not members.issuperset(node.users)]
        self._twice = [n for n in self.leaving if n in widened and values[n].dtype in HALF_DTYPES]
        outputs = {node.name: values[node] for node in self.leaving}
        outputs |= {f"{n.name}/shadow": self._edge_cast(values[n], FLOAT32) for n in self._twice}
        model = self._recorder.finish(phase, outputs)
        self._feed_names = [value.name for value in model.graph.input]
        self.matched = {r for r in self._profile.rules if any(map(r.where.matches, self._labels))}
        self.model, self.session = self._offloaded(model, settings)
        del self._recorder

    def _entering(self, node: Node, constants: Mapping[Node, Any]) -> Value:
        if (
            node not in self._widened
            or (spec := spec_of(node.meta["val"])).dtype not in HALF_DTYPES
        ):
            self._widened.discard(node)
            return source_of(self._recorder, node, constants)
        wide = self._recorder.input(node.name, Spec(FLOAT32, spec.shape))
        return self._edge_cast(wide, spec.dtype)

    def _edge_cast(self, x: Value, dtype: np.dtype[Any]) -> Value:
        """A cast that is kept in float32, so that it changes only the declared dtype."""
        self._recorder.scope, self._recorder.metadata = "shadow", {}
        y = self._recorder.op("CastLike", x, np.zeros((), dtype))
        self._edge_casts.append(self._recorder.nodes[-1].name)
        return y

    def _translated(self, node: Node, values: dict[Node, Value], phase: Phase) -> Value:
        first = len(self._recorder.nodes)
        value = translate(self._recorder, node, values, phase, self._as_declared)
        if self._profile.rules:
            labels = [
                labels_from(made.op_type, made.name, {e.key: e.value for e in made.metadata_props})
                for made in self._recorder.nodes[first:]
            ]
            self._labels += labels
            moves = not isinstance(node.target, OpOverload) or moves_data(node.target)
            passes_on = moves and not self._widened.isdisjoint(node.all_input_nodes)
            widens = any(self._profile.for_node(label).widens for label in labels)
            if self._shadows is not None and (passes_on or widens):
                self._widened.add(node)
        return value

    def _offloaded(
        self, model: onnx.ModelProto, settings: Settings
    ) -> tuple[onnx.ModelProto, Session]:
        kept = [n.name for n in self._labels if any(s.matches(n) for s in settings.keep_fp32)]
        kept += self._edge_casts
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
                return offloaded, Session(offloaded, backend=settings.backend)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        feeds, shadows = {}, self._shadows
        for name, node, tensor in zip(self._feed_names, self.sources, tensors, strict=True):
            x = moved(tensor.detach(), "cpu")
            if shadows is not None and node in self._widened:
                x = shadows.widest(x).float()
            feeds[name] = as_array(x)
        arrays, count = self.session.run(None, feeds), len(self.leaving)
        pairs = zip(self.leaving, arrays[:count], strict=True)
        results = {node: laid_out_like(y, node.meta["val"]) for node, y in pairs}
        for node, y in zip(self._twice, arrays[count:], strict=True):
            assert shadows is not None
            shadows.adopt(results[node], laid_out_like(y, node.meta["val"]))
        return [moved(y, node.meta["val"].device) for node, y in results.items()]
