"""Writes a keep_fp32 set as an ordinary ONNX model with casts."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fakelowp.arithmetic.formats import BF16, FP16
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import constant_of, name_of, operator_objection, operator_of
from fakelowp.graph.passes.shape_arithmetic import is_shape_arithmetic, mark_shape_arithmetic
from fakelowp.kernels import reference
from fakelowp.ops.core.context import Context

_FLOAT = ir.DataType.FLOAT
_NARROW_TYPES = {FP16: ir.DataType.FLOAT16, BF16: ir.DataType.BFLOAT16}


def to_mixed_precision(
    model: ModelLike, profile: Profile, keep_fp32: Collection[str]
) -> onnx.ModelProto:
    """Inputs and outputs keep their types. What only moves data follows its inputs."""
    if profile.storage not in _NARROW_TYPES:
        raise ValueError(
            f"{profile} stores {profile.storage}; a model with casts needs fp16 or bf16"
        )
    loaded, kept = load_model(model), set(keep_fp32)
    mark_shape_arithmetic(loaded.graph)
    inserter = _CastInserter(loaded.graph, profile)
    for node in list(loaded.graph):
        if node.name not in kept:
            inserter.convert(node)
    passes.RemoveUnusedNodesPass()(loaded)
    return ir.to_proto(loaded)


class _CastInserter:
    """Converts nodes in order. Every value stays available in float32; unread casts go later."""

    def __init__(self, graph: ir.Graph, profile: Profile) -> None:
        self._graph, self._ctx = graph, Context(reference, profile)
        self._dtype, self._suffix = _NARROW_TYPES[profile.storage], f"/{profile.storage}"
        self._twins: dict[ir.Value, ir.Value] = {}  # The narrow form of a float32 value.
        self._born_narrow: set[ir.Value] = set()

    def convert(self, node: ir.Node) -> None:
        operator = operator_of(node)
        if node.domain or not operator or operator_objection(node) or is_shape_arithmetic(node):
            return
        floats = {i: v for i, v in enumerate(node.inputs) if v is not None and v.dtype == _FLOAT}
        steered = any(i in operator.control_inputs for i in floats)
        moves_float32 = operator.moves and not self._born_narrow.issuperset(floats.values())
        if not floats or steered or operator.types_outputs or moves_float32:
            return
        for position, value in floats.items():
            if value not in self._twins:
                self._twins[value] = self._narrowed(value, node)
            node.replace_input_with(position, self._twins[value])
        for position, result in enumerate(node.outputs):
            stays = position in operator.float32_outputs or node.op_type == "DynamicQuantizeLinear"
            if result.dtype == _FLOAT and not stays:
                self._cast_back(result, node)

    def _narrowed(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        name = name_of(value) + self._suffix
        if (constant := constant_of(value)) is None:
            twin = ir.val(name, self._dtype, value.shape)
            self._graph.insert_before(reader, _cast(value, twin, self._dtype))
            return twin
        rounded = np.asarray(self._ctx.store(self._ctx.saturated(constant)), self._dtype.numpy())
        twin = ir.val(name, const_value=ir.tensor(rounded, name=name))
        self._graph.register_initializer(twin)
        return twin

    def _cast_back(self, result: ir.Value, producer: ir.Node) -> None:
        wide = ir.val(name_of(result), _FLOAT, result.shape)
        result.replace_all_uses_with(wide, replace_graph_outputs=True)
        result.name, result.dtype = name_of(wide) + self._suffix, self._dtype
        self._graph.insert_after(producer, _cast(result, wide, _FLOAT))
        self._twins[wide] = result
        self._born_narrow.add(wide)


def _cast(source: ir.Value, target: ir.Value, dtype: ir.DataType) -> ir.Node:
    return ir.node("Cast", [source], {"to": int(dtype)}, outputs=[target])
