"""A model that a front end has built in memory, over the tensors' own arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from fakelowp._messages import listing
from fakelowp.errors import Unsupported

HOST_DOMAIN = "ai.fakelowp.host"
_HOST_CALL = "fakelowp.host_call"


class HostCall(NamedTuple):
    """`run` goes from a node's inputs to its outputs. `reason` says why it has no ONNX form."""

    run: Callable[..., Sequence[Any]]
    reason: str


def host_call_of(node: ir.Node) -> HostCall | None:
    call: HostCall | None = node.meta.get(_HOST_CALL) if node.domain == HOST_DOMAIN else None
    return call


def set_host_call(node: ir.Node, call: HostCall) -> None:
    node.meta[_HOST_CALL] = call


class RecordedModel(ir.Model):
    """A flat, sorted, named and typed model, so loading it needs no checks and copies no tensor."""

    @classmethod
    def of(cls, loaded: ir.Model) -> "RecordedModel":
        """A model that has been loaded already, on the same graph."""
        return cls(loaded.graph, ir_version=loaded.ir_version, metadata_props=loaded.metadata_props)

    def copied(self) -> "RecordedModel":
        return _with_calls(self.graph.clone(), self.ir_version, self.host_calls)

    @property
    def host_calls(self) -> dict[str | None, HostCall]:
        return {node.name: call for node in self.graph if (call := host_call_of(node))}

    def as_proto(self) -> onnx.ModelProto:
        if calls := self.host_calls:
            nodes = listing([f"{name!r} ({call.reason})" for name, call in calls.items()])
            raise Unsupported(f"the module has no ONNX form, since only PyTorch runs {nodes}")
        return ir.to_proto(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (ir.to_proto(self), self.host_calls)


def needs_pytorch(model: object) -> bool:
    return isinstance(model, RecordedModel) and bool(model.host_calls)


def _unpickled(proto: onnx.ModelProto, calls: dict[str | None, HostCall]) -> RecordedModel:
    return _with_calls(ir.from_proto(proto).graph, proto.ir_version, calls)


def _with_calls(graph: ir.Graph, version: int, calls: dict[str | None, HostCall]) -> RecordedModel:
    for node in graph:
        if node.name in calls:
            set_host_call(node, calls[node.name])
    return RecordedModel(graph, ir_version=version)
