"""Writes a keep_fp32 set as an ordinary ONNX model with casts.

A float32 model has all its other nodes narrowed. A 16-bit model has the kept nodes widened.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fakelowp._types import Array
from fakelowp.arithmetic.formats import BF16, FP16, FP32
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import Unsupported
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import (
    attributes_of,
    constant_of,
    declares_16_bits,
    describe,
    is_16_bits,
    moves_data,
    name_of,
    operator_objection,
    operator_of,
    subgraphs,
    with_nested,
)
from fakelowp.graph.passes.marks.exactness import mark_exact_nodes
from fakelowp.graph.passes.marks.rounding_marks import forget_operand_dtype, mark, unrounded_of
from fakelowp.graph.passes.marks.shape_arithmetic import is_shape_arithmetic
from fakelowp.graph.passes.marks.weights import mark_weights
from fakelowp.graph.passes.selection import mark_enclosing, original_name, profile_for
from fakelowp.kernels import reference
from fakelowp.ops.core.binding import ROUNDS_EVERYWHERE, Unrounded
from fakelowp.ops.core.context import Context

_FLOAT = ir.DataType.FLOAT
_NARROW_TYPES = {FP16: ir.DataType.FLOAT16, BF16: ir.DataType.BFLOAT16}
_DTYPE_ATTRIBUTES = "to", "output_dtype"


def to_mixed_precision(
    model: ModelLike, profile: Profile, keep_fp32: Collection[str]
) -> onnx.ModelProto:
    """Inputs and outputs keep their types. What only moves data follows its inputs."""
    loaded, kept = load_model(model), set(keep_fp32)
    graph = loaded.graph
    mark_enclosing(graph)
    profile = profile.for_graph(declares_16_bits(graph))
    _refuse_recipes(graph, profile, kept)
    narrows = profile.dtypes != "declared"
    if narrows and profile.storage not in _NARROW_TYPES:
        raise Unsupported(
            f"{profile} stores {profile.storage}; a model with casts needs fp16 or bf16"
        )
    mark_exact_nodes(graph, [profile])
    converter = _Narrower(graph, profile) if narrows else _Widener(graph)
    for node in converter.in_order(graph):
        own = profile_for(node, profile)
        by_rule = own.dtypes == "storage" and own.storage == FP32
        as_usual = own.dtypes == "declared" or (narrows and own.storage == profile.storage)
        if not (original_name(node) in kept or by_rule or as_usual or is_shape_arithmetic(node)):
            raise Unsupported(
                f"{describe(node)} stores {own.storage} by a rule; a model with casts can follow"
                " only rules that keep float32"
            )
        converter.convert(node, in_float32=original_name(node) in kept or by_rule)
    passes.RemoveUnusedNodesPass()(loaded)
    passes.NameFixPass()(loaded)  # A body and the graph around it may each have cast a value.
    return ir.to_proto(loaded)


def _refuse_recipes(graph: ir.Graph, profile: Profile, kept: Collection[str]) -> None:
    if profile.selects_weights:
        mark_weights(graph)
    for node in with_nested(graph):
        operator = operator_of(node)
        is_product = operator and operator.operands and original_name(node) not in kept
        if is_product and (recipe := profile_for(node, profile).recipe):
            raise Unsupported(
                f"{describe(node)} is still quantised by the recipe {recipe}, and standard ONNX"
                " cannot say how a device scales and adds such products. Save the profile as a"
                " .toml file, or store it in the model with fl.offload(model, profile=...)"
            )


class _CastInserter:
    """Converts nodes in order. Every value stays available as declared; unread casts go later."""

    def __init__(self, graph: ir.Graph, suffix: str) -> None:
        self._graph, self._suffix = graph, suffix
        self._twins: dict[ir.Value, ir.Value] = {}  # Each value in the other dtype.
        self._rounded: dict[ir.Value, ir.Value] = {}  # Narrowed, and float32 again.
        self._born_converted: set[ir.Value] = set()

    def in_order(self, graph: ir.Graph) -> Iterator[ir.Node]:
        """The nodes to convert. Control flow takes and gives its values as they are declared."""
        for node in list(graph):
            for body in subgraphs(node):
                outer = self._twins, self._rounded
                self._twins, self._rounded = map(dict, outer)
                yield from self.in_order(body)
                self._twins, self._rounded = outer
            if not subgraphs(node):
                yield node

    def _cast_before(self, reader: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = ir.val(name_of(value) + self._suffix, dtype, value.shape)
        reader.prepend(_cast(value, result))
        return result

    def _retype(self, result: ir.Value, dtype: ir.DataType) -> None:
        """The result gets `dtype`, and its readers a cast back to what it was."""
        declared = ir.val(name_of(result), result.dtype, result.shape)
        result.replace_all_uses_with(declared, replace_graph_outputs=True)
        result.name, result.type = name_of(declared) + self._suffix, ir.TensorType(dtype)
        result.producer().append(_cast(result, declared))  # type: ignore[union-attr]
        self._twins[declared] = result
        self._born_converted.add(declared)


class _Narrower(_CastInserter):
    def __init__(self, graph: ir.Graph, profile: Profile) -> None:
        super().__init__(graph, f"/{profile.storage}")
        self._ctx = Context(reference, replace(profile, rules=()).resolve())
        self._dtype = _NARROW_TYPES[profile.storage]

    def convert(self, node: ir.Node, in_float32: bool) -> None:
        operator = operator_of(node)
        if in_float32 or is_shape_arithmetic(node):
            return
        if not operator or operator_objection(node):
            return
        floats = {i: v for i, v in enumerate(node.inputs) if v is not None and v.dtype == _FLOAT}
        data = {i: v for i, v in floats.items() if i not in operator.control_inputs}
        stays_float32 = (
            unrounded_of(node) != ROUNDS_EVERYWHERE
            or operator.types_outputs
            or data != floats  # ONNX may want a control input in the dtype of the data.
            or not self._takes_narrow_dtype(node)
        )
        if moves_data(node):
            if stays_float32 or not data or not self._born_converted.issuperset(data.values()):
                self._saturate_constants(node, data)
                return
        elif stays_float32:
            self._round_around(node, data)
            return
        for position, value in data.items():
            node.replace_input_with(position, self._narrowed(value, node))
        for position, result in enumerate(node.outputs if data else ()):
            if result.dtype == _FLOAT and position not in operator.float32_outputs:
                self._retype(result, self._dtype)

    def _takes_narrow_dtype(self, node: ir.Node) -> bool:
        """Whether ONNX allows that. Before opset 22, Conv lacks bfloat16, for example."""
        if node.domain or not onnx.defs.has(node.op_type, self._graph.opset_imports[""]):
            return False
        schema = onnx.defs.get_schema(node.op_type, self._graph.opset_imports[""])
        return any(f"tensor({self._dtype.numpy()})" in given.types for given in schema.inputs)

    def _saturate_constants(self, node: ir.Node, data: dict[int, ir.Value]) -> None:
        """For a node that moves float32. A later cast would make a mask's -3.4e38 infinite."""
        for position, value in data.items():
            constant = constant_of(value)
            if constant is not None and (limited := self._ctx.saturated(constant)) is not constant:
                node.replace_input_with(position, self._constant_for(value, "/saturated", limited))
        fill = attributes_of(node).get("value") if node.op_type == "ConstantOfShape" else None
        if fill is not None and fill.dtype == np.float32:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(self._ctx.saturated(fill)))

    def _constant_for(self, original: ir.Value, suffix: str, x: Array) -> ir.Value:
        """A constant's variant, stored once beside it however many branches read it."""
        name, graph = name_of(original) + suffix, original.graph
        assert graph is not None
        if name not in graph.initializers:
            tensor = ir.tensor(np.asarray(x), name=name)
            graph.register_initializer(ir.val(name, const_value=tensor))
        return graph.initializers[name]

    def _round_around(self, node: ir.Node, data: dict[int, ir.Value]) -> None:
        """The node stays in float32, and what it would round passes through the narrow dtype."""
        unrounded = unrounded_of(node)
        for position, value in data.items():
            if position not in unrounded.inputs and value not in self._born_converted:
                if value not in self._rounded:
                    narrow = self._narrowed(value, node)
                    self._rounded[value] = self._cast_before(node, narrow, _FLOAT)
                node.replace_input_with(position, self._rounded[value])
        if unrounded.operand_dtype is not None:
            mark(node, Unrounded(operand_dtype=self._dtype.numpy()))
        exact = unrounded.outputs or node.op_type == "DynamicQuantizeLinear"  # That is a scale.
        for result in () if exact else node.outputs:
            if result.dtype == _FLOAT:
                wide = ir.val(name_of(result), _FLOAT, result.shape)
                result.replace_all_uses_with(wide, replace_graph_outputs=True)
                result.name = f"{wide.name}/unrounded"
                node.append(_cast(result, wide, self._dtype))
                self._retype(wide, self._dtype)

    def _narrowed(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value in self._twins:
            return self._twins[value]
        if (constant := constant_of(value)) is None:
            twin = self._cast_before(reader, value, self._dtype)
        else:
            rounded = self._ctx.store(self._ctx.saturated(constant)).astype(self._dtype.numpy())
            twin = self._constant_for(value, self._suffix, rounded)
        self._twins[value] = twin
        return twin


class _Widener(_CastInserter):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph, f"/{FP32}")

    def convert(self, node: ir.Node, in_float32: bool) -> None:
        follows = moves_data(node) and not self._born_converted.isdisjoint(node.inputs)
        if not follows and (not in_float32 or moves_data(node)):
            return
        for position, value in enumerate(node.inputs):
            if value is not None and is_16_bits(value):
                if value not in self._twins:
                    self._twins[value] = self._cast_before(node, value, _FLOAT)
                node.replace_input_with(position, self._twins[value])
        forget_operand_dtype(node)
        for result in filter(is_16_bits, node.outputs):
            for name in _DTYPE_ATTRIBUTES:
                if node.attributes.get_int(name) == result.dtype:
                    node.attributes[name] = ir.AttrInt64(name, int(_FLOAT))
            self._retype(result, _FLOAT)


def _cast(source: ir.Value, target: ir.Value, dtype: ir.DataType | None = None) -> ir.Node:
    return ir.node("Cast", [source], {"to": int(dtype or target.dtype or 0)}, outputs=[target])
