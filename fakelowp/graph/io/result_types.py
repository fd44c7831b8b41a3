"""Type inference through the operators that ONNX does not know.

ONNX would leave all that follows such an operator untyped. Its results have the dtypes of its
inputs, which may themselves have to be inferred. So while ONNX infers, each untyped result is
replaced by that of a standard node, which takes the dtype from the same input. One pass then types
a model of any depth.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from fakelowp.graph.nodes import operator_of, with_nested


def infer_types(model: ir.Model) -> None:
    """Infers dtypes, and shapes as far as ONNX can. What the model declares stays."""
    stand_ins: dict[ir.Value, ir.Node] = {}
    for node in list(with_nested(model.graph)):
        operator = operator_of(node)
        for result, like in zip(
            node.outputs, operator.result_types if operator else (), strict=False
        ):
            if not result.name or result.type is not None:
                continue
            if not isinstance(like, int):
                result.dtype = ir.DataType.from_numpy(np.dtype(like))
            elif like < len(node.inputs) and (source := node.inputs[like]) is not None:
                stand_ins[result] = _stand_in(node, result, source)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for result, stand_in in stand_ins.items():
        result.type = stand_in.outputs[0].type
        stand_in.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        assert stand_in.graph is not None
        stand_in.graph.remove(stand_in, safe=True)


def _stand_in(node: ir.Node, result: ir.Value, source: ir.Value) -> ir.Node:
    """A Reshape by an untyped value passes on a dtype, and claims no shape."""
    typed = ir.Value(name=f"{result.name}/fakelowp.typed")
    result.replace_all_uses_with(typed, replace_graph_outputs=True)
    stand_in = ir.Node("", "Reshape", [source, result], outputs=[typed], name=typed.name)
    node.append(stand_in)
    return stand_in
