"""Writes the graph of a recording, node by node."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.graph.builders import OPSET, Spec, opset_for
from fakelowp.graph.io.recorded import HOST_DOMAIN, HostCall, RecordedModel, set_host_call
from fakelowp.graph.names import UniqueNames
from fakelowp.graph.nodes import HELD_TENSOR, IR_VERSION, name_of
from fakelowp.graph.passes.selection import COPY_OF
from fakelowp.ops.core.registry import DOMAIN


class GraphWriter:
    """New nodes are named after `scope`, and get `metadata`.

    A `prefix` sets one call's inputs, nodes and outputs apart. Selectors see a node without it.
    """

    def __init__(self) -> None:
        self.prefix = self.scope = ""
        self.metadata: Mapping[str, str] = {}
        opsets = {"": OPSET, DOMAIN: 1, HOST_DOMAIN: 1}
        self._graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name="torch")
        self._names = UniqueNames()
        self._feeds: dict[ir.Value, Array] = {}
        self._outputs: dict[str, ir.Value] = {}
        self._rounded: set[ir.Value] = set()

    def _value(self, name: str, spec: Spec | None) -> ir.Value:
        """A new value. Without a `spec` it is an object that only host nodes understand."""
        if spec is None:
            return ir.Value(name=self._names.reserve(name))
        kind = ir.TensorType(ir.DataType.from_numpy(spec.dtype))
        return ir.Value(name=self._names.reserve(name), type=kind, shape=ir.Shape(spec.shape))

    def input(self, name: str, feed: Array) -> ir.Value:
        value = self._value(self.prefix + name, Spec(feed.dtype, feed.shape))
        self._graph.inputs.append(value)
        self._feeds[value] = feed
        return value

    def constant(self, array: Array, name: str = "", is_tensor: bool = True) -> ir.Value:
        """One that `is_tensor` is read like any computed value. A literal may saturate."""
        value = self._value(name or f"{self.scope}/constant", Spec(array.dtype, array.shape))
        value.const_value = ir.Tensor(array, name=value.name)
        if is_tensor:
            value.metadata_props[HELD_TENSOR] = "1"
        self._graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        specs: Sequence[Spec | None],
        attributes: Iterable[ir.Attr] = (),
        domain: str = "",
        metadata: Mapping[str, str] | None = None,
        rounds: bool = False,
    ) -> Sequence[ir.Value]:
        name = self._names.reserve(f"{self.prefix}{self.scope}/{op_type}")
        outputs = [self._value(f"{name}:{i}", spec) for i, spec in enumerate(specs)]
        node = ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=name)
        node.metadata_props.update({**(metadata or {}), **self.metadata})
        if self.prefix:
            node.metadata_props[COPY_OF] = name.removeprefix(self.prefix)
        self._graph.append(node)
        self._graph.opset_imports[""] = max(self._graph.opset_imports[""], opset_for(op_type))
        if rounds or not self._rounded.isdisjoint(inputs):
            self._rounded.update(outputs)
        return outputs

    def move(
        self, op_type: str, x: ir.Value, *others: Any, shape: Sequence[int], **attributes: Any
    ) -> ir.Value:
        """A node whose result has the dtype of `x`. Lists and arrays among `others` are indices."""
        inputs = [
            y if isinstance(y, ir.Value) else self.constant(np.asarray(y, np.int64)) for y in others
        ]
        spec = Spec(spec_of_value(x).dtype, tuple(shape))
        stored = ir.convenience.convert_attributes(attributes)
        return self.node(op_type, [x, *inputs], [spec], stored)[0]

    def host(
        self, op_type: str, call: HostCall, inputs: Sequence[ir.Value], specs: Sequence[Spec | None]
    ) -> Sequence[ir.Value]:
        outputs = self.node(op_type, inputs, specs, domain=HOST_DOMAIN)
        set_host_call(self._graph[-1], call)
        return outputs

    def is_rounded(self, value: ir.Value) -> bool:
        """Whether another arithmetic could change it."""
        return value in self._rounded

    def output(self, name: str, value: ir.Value) -> str:
        """Returns its name, which is numbered if another output has it."""
        self.scope, name = name, self.prefix + name
        if name in self._outputs:
            name = self._names.reserve(name)
        elif name in self._names:  # As when a cache comes in and goes out.
            self._rename(name)
        else:
            self._names.reserve(name)
        spec = None if value.type is None else spec_of_value(value)
        if spec and spec.dtype.kind == "c":
            made = self.host("Identity", HostCall(_unchanged, "it is complex"), [value], [spec])
        else:
            made = self.node("Identity", [value], [spec])
        (self._outputs[name],) = made
        self._outputs[name].name = name
        return name

    def _rename(self, name: str) -> None:
        for value in *self._graph.inputs, *self._graph.initializers.values():
            if value.name == name:
                value.name = self._names.reserve(f"{name}:in")

    def finish(self) -> tuple[RecordedModel, dict[str, Array]]:
        """The model without what no output needs, and its feeds."""
        graph = self._graph
        graph.outputs.extend(self._outputs.values())
        for node in reversed(graph):
            if not any(y.uses() or y.is_graph_output() for y in node.outputs):
                graph.remove(node, safe=True)
        for name in [name for name, value in graph.initializers.items() if not value.uses()]:
            del graph.initializers[name]
        if not any(node.domain == HOST_DOMAIN for node in graph):
            del graph.opset_imports[HOST_DOMAIN]
        feeds = {name_of(value): feed for value, feed in self._feeds.items()}
        return RecordedModel(graph, ir_version=IR_VERSION), feeds


def _unchanged(x: Array) -> list[Array]:
    return [x]


def spec_of_value(value: ir.Value) -> Spec:
    assert value.dtype is not None
    shape = (n if isinstance(n, int) else None for n in value.shape or ())
    return Spec(value.dtype.numpy(), tuple(shape))
