"""Cases for element-wise operators, reductions and normalisations."""

import numpy as np
from onnx import TensorProto, helper

from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.drawer import CaseDrawer, recipe
from fakelowp.testing.generate.samples import Shape


def _broadcasting(draw: CaseDrawer, count: int = 2) -> list[Shape]:
    shape = draw.shape()
    return [draw.choice(shape, draw.broadcastable(shape)) for _ in range(count)]


@recipe("Ceil", "Floor", "IsNaN", "Round")
@recipe("Cos", "Erf", "Exp", "Reciprocal", "Sin")
@recipe("HardSwish", "Relu", "Sigmoid", "Softplus", "Tanh")
def unary(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape()))


@recipe("Abs", "Neg", "Sign")
def signed(draw: CaseDrawer) -> Case:
    return draw.node(*draw.numbers(draw.shape()))


@recipe("Log", "Sqrt")
def mostly_positive(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    return draw.node(draw.choice(np.abs(x), np.abs(x), x))


@recipe("Elu", "HardSigmoid", "LeakyRelu", "Swish")
def with_alpha(draw: CaseDrawer) -> Case:
    opset = 24 if draw.op_type == "Swish" else 21
    return draw.node(draw.floats(draw.shape()), alpha=draw.choice(None, 0.3, 1.7), opset=opset)


@recipe("Gelu")
def gelu(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape()), approximate=draw.choice("none", "tanh"))


@recipe("IsInf")
def is_inf(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    return draw.node(x, detect_negative=draw.flag(), detect_positive=draw.flag())


@recipe("Add", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mul", "Sub")
def binary(draw: CaseDrawer) -> Case:
    return draw.node(*draw.numbers(*_broadcasting(draw)))


@recipe("Max", "Mean", "Min", "Sum")
def variadic(draw: CaseDrawer) -> Case:
    return draw.node(*map(draw.floats, _broadcasting(draw, draw.integer(1, 3))))


@recipe("And", "Not", "Or", "Xor")
def logic(draw: CaseDrawer) -> Case:
    return draw.node(*map(draw.booleans, _broadcasting(draw, 1 if draw.op_type == "Not" else 2)))


@recipe("Pow")
def power(draw: CaseDrawer) -> Case:
    base, exponent = map(draw.floats, _broadcasting(draw))
    usual = np.array(draw.choice(2, 3, 0.5, -1), np.float32)
    return draw.node(draw.choice(base, np.abs(base)), draw.choice(usual, exponent))


@recipe("Mod")
def modulo(draw: CaseDrawer) -> Case:
    a, b = draw.numbers(*_broadcasting(draw))
    return draw.node(a, b, fmod=1 if a.dtype == np.float32 else draw.flag())


@recipe("PRelu")
def prelu(draw: CaseDrawer) -> Case:
    shape = draw.shape(1)
    return draw.node(draw.floats(shape), draw.floats(draw.broadcastable(shape)))


@recipe("Clip")
def clip(draw: CaseDrawer) -> Case:
    x, low, high = draw.numbers(draw.shape(), (), ())
    return draw.node(x, draw.maybe(low), draw.maybe(high))


@recipe("Cast", "CastLike")
def cast(draw: CaseDrawer) -> Case:
    x = draw.choice(draw.floats(draw.shape()), draw.integers(draw.shape(), -5000, 5000))
    to = draw.choice(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.BOOL)
    if to == TensorProto.INT32:  # ONNX leaves values beyond the range undefined.
        x = np.clip(np.nan_to_num(x), -200, 200)
    if draw.op_type == "Cast":
        return draw.node(x, to=to)
    return draw.node(x, np.zeros(1, helper.tensor_dtype_to_np_dtype(to)))


@recipe("LogSoftmax", "Softmax")
def softmax(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    return draw.node(x, axis=draw.axis(x.ndim), opset=draw.choice(21, 11))


@recipe("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def reduction(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    input_since = 13 if draw.op_type == "ReduceSum" else 18
    return draw.node_with_list(x, "axes", draw.axes(x.ndim), input_since, keepdims=draw.flag())


@recipe("ArgMax", "ArgMin")
def position_of_extreme(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    return draw.node(x, axis=draw.axis(x.ndim), keepdims=draw.flag(), select_last_index=draw.flag())


@recipe("LayerNormalization", "RMSNormalization")
def layer_normalization(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(2))
    axis, epsilon = draw.choice(-1, 1), draw.choice(1e-5, 1e-2)
    scale, bias = draw.floats(x.shape[axis:]), draw.floats(x.shape[axis:])
    if draw.op_type == "RMSNormalization":
        return draw.node(x, scale, axis=axis, epsilon=epsilon, opset=23)
    inputs = x, scale, draw.maybe(bias)
    return draw.node(*inputs, axis=axis, epsilon=epsilon, outputs=draw.choice(1, 3))


@recipe("GlobalAveragePool", "GlobalMaxPool")
def global_pooling(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape(3)))


@recipe("BatchNormalization", "GroupNormalization", "InstanceNormalization")
def channel_normalization(draw: CaseDrawer) -> Case:
    groups, (batch, per_group, *extents) = draw.integer(1, 3), draw.shape(3)
    x = draw.floats((batch, groups * per_group, *extents))
    scale, bias, mean, variance = (draw.floats(x.shape[1:2]) for _ in range(4))
    if draw.op_type == "BatchNormalization":
        return draw.node(x, scale, bias, mean, np.abs(variance), epsilon=1e-2)
    num_groups = groups if draw.op_type == "GroupNormalization" else None
    return draw.node(x, scale, bias, epsilon=1e-2, num_groups=num_groups)


@recipe("LayerNorm")
def layer_norm(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(2, 3))
    affine = [draw.floats(x.shape[1:]) for _ in range(2)] if draw.flag() else []
    return draw.node(x, *affine, outputs=3)


@recipe("Logit")
def logit(draw: CaseDrawer) -> Case:
    shape = draw.shape()
    x = draw.choice(draw.rng().random(shape, np.float32), draw.floats(shape))
    return draw.node(x, eps=draw.choice(1e-6, 0.1))


@recipe("Function")
def function(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape()), of=draw.choice("exp2", "expm1", "log1p"))


@recipe("MultiplyAdd")
def multiply_add(draw: CaseDrawer) -> Case:
    return draw.node(*map(draw.floats, _broadcasting(draw, 3)))
