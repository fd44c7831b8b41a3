"""Which ONNX nodes a `legacy` profile emulates, and how the host runs the others.

Files of format version 1 were made with the others in ONNX's evaluator, and have to replay. So the
evaluator still runs them, except where it is known to give a wrong answer.
"""

import onnx_ir as ir

from fakelowp.graph.nodes import is_on_sequences, moves_data
from fakelowp.ops.core.registry import DOMAIN

LEGACY_OBJECTION = "a legacy profile does not emulate it"

_OPERATORS = frozenset(
    """
    Abs Add AffineGrid And ArgMax ArgMin Attention AveragePool BatchNormalization Cast CastLike
    Ceil Clip Concat ConstantOfShape Conv ConvTranspose Cos CumSum DepthToSpace DequantizeLinear
    Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand Flatten Floor Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
    GridSample GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul MatMulInteger Max MaxPool
    Mean Min Mod Mul Neg Not Or PRelu Pad Pow QuantizeLinear RMSNormalization Range Reciprocal
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize
    RotaryEmbedding Round ScatterElements ScatterND Shape Sigmoid Sign Sin Size Slice Softmax
    Softplus Split Sqrt Squeeze Sub Sum Swish Tanh Tile TopK Transpose Trilu Unsqueeze Where Xor
    """.split()  # noqa: SIM905
)
# Of these attributes, only these values. Both hold a TensorProto.DataType.
_VALUES = {
    ("Cast", "to"): {*range(1, 8), *range(9, 14), *range(16, 21), 23},
    ("QuantizeLinear", "precision"): {0, 1},
}

# The evaluator gives these their present meaning also before the opset that changed it.
_MISREAD_BEFORE = {"Hardmax": 13, "LogSoftmax": 13, "Softmax": 13, "RoiAlign": 16}

# Of a recurrent layer it ignores the lengths, and whatever departs from these values.
_SEQUENCE_LENS = 4
_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}


def legacy_emulates(node: ir.Node) -> bool:
    if node.domain:
        return node.domain == DOMAIN
    return node.op_type in _OPERATORS and all(
        attribute.value in _VALUES[node.op_type, name]
        for name, attribute in node.attributes.items()
        if (node.op_type, name) in _VALUES
    )


def legacy_evaluates(node: ir.Node, model: ir.Model) -> bool:
    """Whether a host node gets the evaluator's bits. Moving data has none to keep."""
    if moves_data(node) or is_on_sequences(node):
        return False
    was_evaluated = node.graph is not model.graph or not legacy_emulates(node)
    return was_evaluated and not _is_misread(node, model.opset_imports.get("", 0))


def _is_misread(node: ir.Node, opset: int) -> bool:
    if usual := _ACTIVATIONS.get(node.op_type):
        activations = tuple(node.attributes.get_strings("activations", usual))
        return (
            activations not in (usual, usual * 2)
            or "clip" in node.attributes
            or node.attributes.get_int("input_forget", 0) != 0
            or any(node.inputs[_SEQUENCE_LENS : _SEQUENCE_LENS + 1])
        )
    if node.op_type == "QLinearConv":  # It lays the channels' scales out for two spatial axes.
        weight = node.inputs[3]
        return weight is None or weight.shape is None or len(weight.shape) != 4
    return opset < _MISREAD_BEFORE.get(node.op_type, 0)
