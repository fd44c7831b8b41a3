"""Two readings of a front end's translation: run each operator now, or record it in a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fakelowp._types import Array
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.names import UniqueNames
from fakelowp.graph.nodes import IR_VERSION
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.catalog import call, domain_of
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import DOMAIN

OPSET = 24
_SMALL = 64  # Shape inference sees the values of constants up to this size.

Extents: TypeAlias = tuple[int | None, ...]


class Spec(NamedTuple):
    dtype: np.dtype[Any]
    shape: Extents


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value of the model being recorded."""

    name: str
    dtype: np.dtype[Any]
    shape: Extents

    @property
    def ndim(self) -> int:
        return len(self.shape)


# An array, or while recording perhaps a Symbol.
Value: TypeAlias = Any


@cache
def opset_for(op_type: str, usual: int = OPSET) -> int:
    """The usual opset, unless the operator is newer: then the first that has it."""
    opsets = range(usual, onnx.defs.onnx_opset_version() + 1)
    return next((opset for opset in opsets if onnx.defs.has(op_type, opset)), usual)


class Builder(Protocol):
    @property
    def profile(self) -> Profile | None:
        """The one that will run the nodes, if that is known."""

    def op(
        self,
        op_type: str,
        *inputs: Value,
        outputs: int = 1,
        specs: Sequence[Spec] = (),
        metadata: Mapping[str, str] | None = None,
        **attributes: Any,
    ) -> Value:
        """One value, or a list of several. `specs` describes them where ONNX cannot infer that.
        `metadata` is for a recorded node."""


class Eager(NamedTuple):
    kernels: Kernels
    profile: Profile

    @property
    def ctx(self) -> Context:
        return Context(self.kernels, self.profile.resolve())

    def op(
        self,
        op_type: str,
        *inputs: Value,
        outputs: int = 1,
        specs: Sequence[Spec] = (),
        metadata: Mapping[str, str] | None = None,
        **attributes: Any,
    ) -> Value:
        results = call(self.kernels, self.profile, NodeLabels(op_type), inputs, attributes, outputs)
        return results[0] if outputs == 1 else results[:outputs]


class Recorder:
    """Arrays among a node's inputs become initializers. Nodes are named after `scope`.

    A model that is `typed` has every value's dtype, and so needs no shape inference.
    """

    def __init__(self, typed: bool = False, profile: Profile | None = None) -> None:
        self._typed, self.profile = typed, profile
        self._producers: dict[str, onnx.NodeProto] = {}
        self.scope = ""
        self.metadata: Mapping[str, str] = {}
        self._model = onnx.ModelProto(
            ir_version=IR_VERSION,
            opset_import=[helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)],
        )
        self._graph = self._model.graph
        self._names = UniqueNames()
        self._small_constants: dict[str, onnx.TensorProto] = {}

    @contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Yields a list that afterwards holds the names of the nodes recorded meanwhile."""
        names: list[str] = []
        first = len(self._graph.node)
        yield names
        names += [node.name for node in self._graph.node[first:]]

    @property
    def nodes(self) -> Sequence[onnx.NodeProto]:
        return self._graph.node

    def input(
        self, name: str, spec: Spec, declared: Sequence[int | str | None] | None = None
    ) -> Symbol:
        symbol = Symbol(self._names.reserve(name), *spec)
        self._graph.input.append(
            _value_info(symbol.name, spec.dtype, spec.shape if declared is None else declared)
        )
        return symbol

    def constant(self, array: Array, name: str = "") -> Symbol:
        symbol = Symbol(
            self._names.reserve(name or f"{self.scope}/constant"), array.dtype, array.shape
        )
        self._graph.initializer.append(tensor := numpy_helper.from_array(array, symbol.name))
        if array.size <= _SMALL:
            self._small_constants[symbol.name] = tensor
        return symbol

    def _symbol(self, value: Value) -> Symbol:
        if isinstance(value, Symbol):
            return value
        x = np.asarray(value)
        if x.size <= _SMALL or all(x.strides):
            return self.constant(x)
        # What was stretched by broadcasting is stored once.
        once = x[tuple(slice(None if stride else 1) for stride in x.strides)]
        symbol: Symbol = self.op("Expand", once.copy(), np.array(x.shape))
        return symbol

    def op(
        self,
        op_type: str,
        *inputs: Value,
        outputs: int = 1,
        specs: Sequence[Spec] = (),
        metadata: Mapping[str, str] | None = None,
        **attributes: Any,
    ) -> Value:
        symbols = [None if value is None else self._symbol(value) for value in inputs]
        while symbols and symbols[-1] is None:
            symbols.pop()
        name = self._names.reserve(f"{self.scope}/{op_type}")
        results = [self._names.reserve(f"{name}:{i}") for i in range(outputs)]
        stored: dict[str, Any] = {
            k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v
            for k, v in attributes.items()
            if not _is_empty(v)
        }
        node = helper.make_node(
            op_type,
            [s.name if s else "" for s in symbols],
            results,
            name,
            domain=domain_of(op_type),
            **stored,
        )
        helper.set_metadata_props(node, {**self.metadata, **(metadata or {})})
        standard = self._model.opset_import[0]
        standard.version = max(standard.version, opset_for(op_type))
        specs = specs or self._inferred(node, [symbol for symbol in symbols if symbol])
        self._graph.node.append(node)
        self._producers[results[0]] = self._graph.node[-1]
        made = [Symbol(result, *spec) for result, spec in zip(results, specs, strict=False)]
        if node.domain or self._typed:  # So that ONNX's inference can go on from here.
            self._graph.value_info.extend(
                _value_info(s.name, s.dtype, [None] * s.ndim) for s in made
            )
        return made[0] if outputs == 1 else made

    def subgraph(
        self, name: str, inputs: Sequence[Spec], record: Callable[..., Sequence[Value]]
    ) -> onnx.GraphProto:
        """The nodes that `record` makes, from symbols for the `inputs` to the values that it
        returns. They may read what has been recorded so far."""
        outer, name = self._graph, self._names.reserve(name)
        self._graph = inner = onnx.GraphProto()
        try:
            symbols = [self.input(f"{name}/input", x, [None] * len(x.shape)) for x in inputs]
            self.finish(name, {f"{name}/output_{i}": y for i, y in enumerate(record(*symbols))})
        finally:
            self._graph = outer
        return inner

    def drop_metadata(self, value: Symbol, key: str) -> None:
        """Removes the key from the node whose first result is `value`."""
        node = self._producers[value.name]
        helper.set_metadata_props(
            node, {e.key: e.value for e in node.metadata_props if e.key != key}
        )

    def _inferred(self, node: onnx.NodeProto, inputs: Sequence[Symbol]) -> list[Spec]:
        types = {s.name: _value_info(s.name, s.dtype, s.shape).type for s in inputs}
        known = {
            name: self._small_constants[name] for name in types if name in self._small_constants
        }
        try:
            schema = onnx.defs.get_schema(node.op_type, opset_for(node.op_type))
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, known)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ValueError(str(error)) from None
        return [
            Spec(
                helper.tensor_dtype_to_np_dtype(tensor.elem_type),
                tuple(d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim),
            )
            for tensor in (inferred[name].tensor_type for name in node.output)
        ]

    def finish(self, name: str, outputs: Mapping[str, Value]) -> onnx.ModelProto:
        """Output names that are taken get a number. Their extents are left open."""
        self._graph.name, self.scope = name or "main", "output"
        for output, value in outputs.items():
            symbol, output = self._symbol(value), self._names.reserve(output)
            self._graph.node.append(
                helper.make_node(
                    "Identity", [symbol.name], [output], self._names.reserve(f"{output}/Identity")
                )
            )
            self._graph.output.append(_value_info(output, symbol.dtype, [None] * symbol.ndim))
        return self._model


def _is_empty(attribute: Any) -> bool:
    return isinstance(attribute, list | tuple) and not attribute


def _value_info(
    name: str, dtype: np.dtype[Any], shape: Sequence[int | str | None]
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
