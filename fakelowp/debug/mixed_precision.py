"""Writes a keep_fp32 set as an ordinary ONNX model with casts."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fakelowp.arithmetic.formats import BF16, FP16
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.loading import load_model
from fakelowp.graph.model_files import ModelLike
from fakelowp.graph.nodes import constant_of, name_of, operator_objection, operator_of
from fakelowp.graph.shape_arithmetic import is_shape_arithmetic, mark_shape_arithmetic
from fakelowp.kernels import reference
from fakelowp.ops.machine import Machine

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
    loaded = load_model(model)
    narrow = _NARROW_TYPES[profile.storage]
    on = Machine(reference, profile)
    graph, kept = loaded.graph, set(keep_fp32)
    mark_shape_arithmetic(graph)
    twins: dict[ir.Value, ir.Value] = {}  # The narrow form of a float32 value.
    born_narrow: set[ir.Value] = set()

    def twin_of(value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in twins:
            name = f"{value.name}/{profile.storage}"
            if (constant := constant_of(value)) is not None:
                twins[value] = ir.val(
                    name,
                    const_value=ir.tensor(
                        np.asarray(on.rounded(on.saturated(constant)), narrow.numpy()), name=name
                    ),
                )
                graph.register_initializer(twins[value])
            else:
                twins[value] = ir.val(name, narrow, value.shape)
                graph.insert_before(
                    reader, ir.node("Cast", [value], {"to": int(narrow)}, outputs=[twins[value]])
                )
        return twins[value]

    for node in list(graph):
        operator = operator_of(node)
        floats = {i: v for i, v in enumerate(node.inputs) if v is not None and v.dtype == _FLOAT}
        if (
            node.name in kept
            or node.domain
            or not operator
            or operator_objection(node)
            or is_shape_arithmetic(node)
        ):
            continue
        steered = any(i in operator.parameters for i in floats)
        if (
            not floats
            or steered
            or operator.types_outputs
            or (operator.moves and not born_narrow.issuperset(floats.values()))
        ):
            continue
        for position, value in floats.items():
            node.replace_input_with(position, twin_of(value, node))
        for position, result in enumerate(node.outputs):
            if (
                result.dtype == _FLOAT
                and position not in operator.float32_outputs
                and node.op_type != "DynamicQuantizeLinear"
            ):
                wide = ir.val(name_of(result), _FLOAT, result.shape)
                result.replace_all_uses_with(wide, replace_graph_outputs=True)
                result.name, result.dtype = f"{wide.name}/{profile.storage}", narrow
                graph.insert_after(
                    node, ir.node("Cast", [result], {"to": int(_FLOAT)}, outputs=[wide])
                )
                twins[wide] = result
                born_narrow.add(wide)

    passes.RemoveUnusedNodesPass()(loaded)
    return ir.to_proto(loaded)
