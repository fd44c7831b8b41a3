"""Cases for element-wise operators, reductions and normalisations."""

import numpy as np
from onnx import TensorProto, helper

from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.dice import Dice, recipe
from fakelowp.testing.generate.samples import Shape


def _broadcasting(d: Dice, count: int = 2) -> list[Shape]:
    shape = d.shape()
    return [d.choice(shape, d.stretchable(shape)) for _ in range(count)]


@recipe("Ceil Cos Erf Exp Floor HardSwish IsNaN Reciprocal Relu Round Sigmoid Sin Softplus Tanh")
def unary(d: Dice) -> Case:
    return d.node(d.floats(d.shape()))


@recipe("Abs Neg Sign")
def signed(d: Dice) -> Case:
    return d.node(*d.numbers(d.shape()))


@recipe("Log Sqrt")
def mostly_positive(d: Dice) -> Case:
    x = d.floats(d.shape())
    return d.node(d.choice(np.abs(x), np.abs(x), x))


@recipe("Elu HardSigmoid LeakyRelu Swish")
def with_alpha(d: Dice) -> Case:
    opset = 24 if d.op_type == "Swish" else 21
    return d.node(d.floats(d.shape()), alpha=d.choice(None, 0.3, 1.7), opset=opset)


@recipe("Gelu")
def gelu(d: Dice) -> Case:
    return d.node(d.floats(d.shape()), approximate=d.choice("none", "tanh"))


@recipe("IsInf")
def is_inf(d: Dice) -> Case:
    return d.node(d.floats(d.shape()), detect_negative=d.flag(), detect_positive=d.flag())


@recipe("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Sub")
def binary(d: Dice) -> Case:
    return d.node(*d.numbers(*_broadcasting(d)))


@recipe("Max Mean Min Sum")
def variadic(d: Dice) -> Case:
    return d.node(*map(d.floats, _broadcasting(d, d.integer(1, 3))))


@recipe("And Not Or Xor")
def logic(d: Dice) -> Case:
    return d.node(*map(d.booleans, _broadcasting(d, 1 if d.op_type == "Not" else 2)))


@recipe("Pow")
def power(d: Dice) -> Case:
    base, exponent = map(d.floats, _broadcasting(d))
    usual = np.array(d.choice(2, 3, 0.5, -1), np.float32)
    return d.node(d.choice(base, np.abs(base)), d.choice(usual, exponent))


@recipe("Mod")
def modulo(d: Dice) -> Case:
    a, b = d.numbers(*_broadcasting(d))
    return d.node(a, b, fmod=1 if a.dtype == np.float32 else d.flag())


@recipe("PRelu")
def prelu(d: Dice) -> Case:
    shape = d.shape(1)
    return d.node(d.floats(shape), d.floats(d.stretchable(shape)))


@recipe("Clip")
def clip(d: Dice) -> Case:
    x, low, high = d.numbers(d.shape(), (), ())
    return d.node(x, d.maybe(low), d.maybe(high))


@recipe("Cast CastLike")
def cast(d: Dice) -> Case:
    x = d.choice(d.floats(d.shape()), d.integers(d.shape(), -5000, 5000))
    to = d.choice(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.BOOL)
    if to == TensorProto.INT32:  # ONNX leaves values beyond the range undefined.
        x = np.clip(np.nan_to_num(x), -200, 200)
    if d.op_type == "Cast":
        return d.node(x, to=to)
    return d.node(x, np.zeros(1, helper.tensor_dtype_to_np_dtype(to)))


@recipe("LogSoftmax Softmax")
def softmax(d: Dice) -> Case:
    x = d.floats(d.shape(1))
    return d.node(x, axis=d.axis(x.ndim), opset=d.choice(21, 11))


@recipe("ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
def reduction(d: Dice) -> Case:
    x = d.floats(d.shape(1))
    input_since = 13 if d.op_type == "ReduceSum" else 18
    return d.node_with_list(x, "axes", d.axes(x.ndim), input_since, keepdims=d.flag())


@recipe("ArgMax ArgMin")
def position_of_extreme(d: Dice) -> Case:
    x = d.floats(d.shape(1))
    return d.node(x, axis=d.axis(x.ndim), keepdims=d.flag(), select_last_index=d.flag())


@recipe("LayerNormalization RMSNormalization")
def layer_normalization(d: Dice) -> Case:
    x = d.floats(d.shape(2))
    axis, epsilon = d.choice(-1, 1), d.choice(1e-5, 1e-2)
    scale, bias = d.floats(x.shape[axis:]), d.floats(x.shape[axis:])
    if d.op_type == "RMSNormalization":
        return d.node(x, scale, axis=axis, epsilon=epsilon, opset=23)
    return d.node(x, scale, d.maybe(bias), axis=axis, epsilon=epsilon, outputs=d.choice(1, 3))


@recipe("GlobalAveragePool GlobalMaxPool")
def global_pooling(d: Dice) -> Case:
    return d.node(d.floats(d.shape(3)))


@recipe("BatchNormalization GroupNormalization InstanceNormalization")
def channel_normalization(d: Dice) -> Case:
    groups, (batch, per_group, *extents) = d.integer(1, 3), d.shape(3)
    x = d.floats((batch, groups * per_group, *extents))
    scale, bias, mean, variance = (d.floats(x.shape[1:2]) for _ in range(4))
    if d.op_type == "BatchNormalization":
        return d.node(x, scale, bias, mean, np.abs(variance), epsilon=1e-2)
    return d.node(
        x,
        scale,
        bias,
        epsilon=1e-2,
        num_groups=groups if d.op_type == "GroupNormalization" else None,
    )


@recipe("LayerNorm")
def layer_norm(d: Dice) -> Case:
    x = d.floats(d.shape(2, 3))
    affine = [d.floats(x.shape[1:]) for _ in range(2 * d.flag())]
    return d.node(x, *affine, outputs=3)


@recipe("Logit")
def logit(d: Dice) -> Case:
    shape = d.shape()
    return d.node(
        d.choice(d.rng().random(shape, np.float32), d.floats(shape)), eps=d.choice(1e-6, 0.1)
    )
