"""Cases for element-wise operators."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from fakelowp._types import Array, Shape
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

_ROUND_MODE_SINCE, _SIGNED_SHIFT_SINCE = 24, 28
_FLOAT32: np.dtype[Any] = np.dtype(np.float32)


@recipe("Ceil", "Floor", "IsInf", "IsNaN", "Round")
@recipe("Cos", "Erf", "Exp", "Reciprocal", "Sin")
@recipe("Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Softplus")
@recipe("Mish", "Selu", "Shrink", "Softsign", "Swish", "Tanh", "ThresholdedRelu")
@recipe("Asinh", "Atan", "Cosh", "Expm1", "Sinh", "Tan")
def unary(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape()), **draw.attributes())


@recipe("Celu")
def celu(draw: CaseDrawer) -> Case:
    """For a negative alpha, ONNX's formula and its function body disagree."""
    return draw.node(draw.floats(draw.shape()), alpha=draw.choice(1.0, 0.3, 1.7))


@recipe("Abs", "Neg", "Sign")
def signed(draw: CaseDrawer) -> Case:
    return draw.node(*draw.numbers(draw.shape()))


@recipe("Acos", "Acosh", "Asin", "Atanh")
def mostly_in_domain(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    inside = np.abs(x) + 1 if draw.op_type == "Acosh" else np.modf(x)[0]
    is_about_values = draw.theme.kinds in (("every_value",), ("landmarks",))
    return draw.node(x if is_about_values else draw.choice(inside, inside, x))


@recipe("Log", "Log1p", "Sqrt")
def mostly_positive(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape())
    return draw.node(draw.choice(x, np.abs(x), np.abs(x)))


@recipe("Add", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mul", "Sub")
def binary(draw: CaseDrawer) -> Case:
    return draw.node(*draw.numbers(*draw.shapes(2)))


@recipe("Max", "Mean", "Min", "Sum")
def variadic(draw: CaseDrawer) -> Case:
    return draw.node(*map(draw.floats, draw.shapes(draw.choice(2, 1, 3, 5))))


@recipe("And", "Not", "Or", "Xor")
def logic(draw: CaseDrawer) -> Case:
    return draw.node(*map(draw.booleans, draw.shapes(1 if draw.op_type == "Not" else 2)))


def _bit_patterns(draw: CaseDrawer, shape: Shape, dtype: type) -> Array:
    return np.asarray(draw.rng().integers(0, 2**64, shape, np.uint64)).astype(dtype)


@recipe("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
def bitwise(draw: CaseDrawer) -> Case:
    dtype = draw.choice(np.int32, np.uint8, np.int64, np.uint16)
    shapes = draw.shapes(1 if draw.op_type == "BitwiseNot" else 2)
    return draw.node(*(_bit_patterns(draw, shape, dtype) for shape in shapes))


@recipe("BitShift")
def bit_shift(draw: CaseDrawer) -> Case:
    """Before opset 28 there are no signed shifts, and ONNX leaves one beyond the width open."""
    is_new, (shape, other) = draw.rare(), draw.shapes(2)
    dtype = (
        draw.choice(np.int32, np.int8) if is_new else draw.choice(np.uint32, np.uint8, np.uint64)
    )
    width = 8 * np.dtype(dtype).itemsize
    places = draw.integers(other, *((-1, width + 1) if is_new else (0, width - 1)), dtype)
    direction, opset = (
        ("LEFT", "RIGHT")[draw.integer(0, 1)],
        _SIGNED_SHIFT_SINCE if is_new else None,
    )
    return draw.node(_bit_patterns(draw, shape, dtype), places, direction=direction, opset=opset)


@recipe("BitCast")
def bit_cast(draw: CaseDrawer) -> Case:
    shape = draw.shape()
    if draw.integer(0, 1):
        return draw.node(_bit_patterns(draw, shape, np.int32), to=TensorProto.FLOAT)
    return draw.node(_bit_patterns(draw, shape, np.uint8), to=TensorProto.INT8)


@recipe("Pow")
def power(draw: CaseDrawer) -> Case:
    base, exponent = map(draw.floats, draw.shapes(2))
    usual = np.array((2, 3, 0.5, -1, -0.5)[draw.integer(0, 4)], np.float32)
    return draw.node(draw.choice(base, np.abs(base)), draw.choice(exponent, usual))


@recipe("Mod")
def modulo(draw: CaseDrawer) -> Case:
    a, b = draw.numbers(*draw.shapes(2))
    return draw.node(a, b, fmod=1 if a.dtype == np.float32 else draw.choice(0, 0, 1))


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
    if integers := draw.form(np.int8, np.uint8, np.int16, np.int64):
        return _cast_of_integers(draw, np.dtype(integers))
    (x,) = draw.numbers(draw.shape())
    to = draw.choice(TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.INT32, TensorProto.BOOL)
    options = {}
    if draw.theme.kinds == ("every_value",) and not draw.theme.plain:
        # Whether a cast saturates shows only on the values beyond the range.
        to = draw.choice(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2)
        options = draw.attributes("saturate")
    elif to == TensorProto.INT32:  # ONNX leaves values beyond the range undefined.
        x = np.clip(np.nan_to_num(x), -200, 200)
    elif draw.rare():
        to = draw.choice(TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2)
        options = draw.attributes("saturate")
    elif draw.rare():  # This format has no sign.
        x, to = np.abs(x), TensorProto.FLOAT8E8M0
        options = {"opset": _ROUND_MODE_SINCE, **draw.attributes("saturate", "round_mode")}
    if draw.op_type == "Cast":
        return draw.node(x, to=to, **options)
    return draw.node(x, np.zeros(1, helper.tensor_dtype_to_np_dtype(to)), **options)


def _cast_of_integers(draw: CaseDrawer, dtype: np.dtype[Any]) -> Case:
    """From them as far as they go, or to them within the range where ONNX defines the result."""
    shape, limits = draw.shape(), np.iinfo(dtype)
    if draw.integer(0, 1):
        x, to = draw.integers(shape, limits.min >> 1, limits.max >> 1, dtype.type) * 2, _FLOAT32
    else:
        x, to = draw.rng().uniform(max(limits.min, -120), 120, shape).astype(_FLOAT32), dtype
    if draw.op_type == "Cast":
        return draw.node(x, to=helper.np_dtype_to_tensor_dtype(to))
    return draw.node(x, np.zeros(1, to))


@recipe("Dropout")
def dropout(draw: CaseDrawer) -> Case:
    """Only outside training: which values go is each device's own affair."""
    x = draw.floats(draw.shape())
    if draw.rare():
        return draw.node(x, ratio=draw.choice(0.3, 0.5), opset=11)
    return draw.node(x, draw.maybe(np.array(0.3, np.float32)), seed=draw.choice(0, 7))


@recipe("Logit")
def logit(draw: CaseDrawer) -> Case:
    shape = draw.shape()
    x = draw.choice(draw.floats(shape), draw.rng().random(shape, np.float32))
    return draw.node(x, eps=draw.choice(1e-6, 0.1))


@recipe("Function")
def function(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape()), of=draw.choice("exp2", "expm1", "log1p"))


@recipe("MultiplyAdd")
def multiply_add(draw: CaseDrawer) -> Case:
    return draw.node(*map(draw.floats, draw.shapes(3)))
