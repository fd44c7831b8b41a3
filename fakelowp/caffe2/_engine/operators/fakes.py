"""The fake low-precision operators. Most are a stock operator under an NNPI profile."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Literal

import numpy as np

from fakelowp.arithmetic.conversions import TO_FP16, TO_FP32
from fakelowp.caffe2._engine.blobs import Wrapped, int8_tensor, tensor_of
from fakelowp.caffe2._engine.flags import FLAGS
from fakelowp.caffe2._engine.operators import dense, quantized
from fakelowp.caffe2._engine.operators.definitions import (
    DEFINITIONS,
    Float,
    FloatWeights,
    Int8,
    Tensor,
)
from fakelowp.graph.builders import Eager, Value
from fakelowp.kernels.protocol import Pooling
from fakelowp.ops.custom.embedding import pool
from fakelowp.ops.devices.nnpi import int8
from fakelowp.ops.devices.nnpi.dense import blocked_gemm
from fakelowp.ops.devices.nnpi.normalization import lowered_batch_normalization


def _fully_connected(
    product: Callable[..., Value], g: Eager, x: Float, w: FloatWeights, b: Float, *, axis: int = 1
) -> Value:
    def layer(rows: Value) -> Value:
        shape = b.size, rows.shape[1]
        if b.ndim != 1 or tensor_of(w).size != math.prod(shape):
            raise ValueError(
                "the bias must be a vector,"
                f" and the weights must have {shape[0]} x {shape[1]} elements"
            )
        return product(g, rows, tensor_of(w).reshape(shape).T, b)

    return dense.on_rows(g, x, axis, layer)


def _gemm(g: Eager, *inputs: Value) -> Value:
    return g.op("Gemm", *inputs)


def _blocked_gemm(g: Eager, a: Value, b: Value, c: Value, *, in_half: bool = False) -> Value:
    return blocked_gemm(g.ctx, a, b, c, in_half)


def _binary(op_type: str, *also: type) -> Callable[..., Value]:
    """`also` are the dtypes that it takes besides float32, without rounding them."""

    @wraps(partial(dense.binary, op_type))
    def fake(g: Eager, a: Tensor, b: Tensor, **arguments: Any) -> Value:
        if a.dtype not in (np.float32, *also):
            raise TypeError(f"it does not take {a.dtype}")
        return dense.binary(op_type, g, a, b, **arguments)

    return fake


def _true_sigmoid(g: Eager, x: Float) -> Value:
    return g.ctx.write(g.ctx.float32(x).rounded(TO_FP16).apply("sigmoid"))


def _true_tanh(g: Eager, x: Float) -> Value:
    return g.ctx.unary("tanh", x)


def _lowered_bn(
    g: Eager,
    x: Float,
    scale: Float,
    bias: Float,
    mean: Float,
    var: Float,
    *,
    is_test: int,
    epsilon: float = 1e-5,
    order: str = "NCHW",
) -> Value:
    dense.check_inference(is_test, epsilon, order)
    return lowered_batch_normalization(g.ctx, x, scale, bias, mean, var, epsilon=epsilon)


def _to_int8(
    function: Callable[..., Value],
    g: Eager,
    x: Value,
    scale: float,
    zero_point: int,
    **options: Any,
) -> Wrapped:
    y = int8_tensor(None, scale, zero_point)
    return replace(y, data=function(g.ctx, x, y.scale, y.zero_point, **options))


def _swish_int8(g: Eager, q: Int8, *, Y_scale: float = 1.0, Y_zero_point: int = 0) -> Wrapped:
    return _to_int8(int8.swish_and_quantize, g, quantized.dequantize(g, q), Y_scale, Y_zero_point)


def _tanh_int8(g: Eager, x: Float, *, Y_scale: float = 1.0, Y_zero_point: int = 0) -> Wrapped:
    return _to_int8(int8.tanh_and_quantize, g, x, Y_scale, Y_zero_point)


def _layer_norm_int8(
    g: Eager,
    x: Float,
    gamma: Float | None = None,
    beta: Float | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
    Y_scale: float = 1.0,
    Y_zero_point: int = 0,
) -> Value:
    y, mean, deviation = dense.layer_norm(g, x, gamma, beta, axis=axis, epsilon=epsilon)
    return _to_int8(int8.quantize, g, y, Y_scale, Y_zero_point, read=TO_FP32), mean, deviation


def _pool(pooling: Pooling, g: Eager, *inputs: Any) -> Value:
    if inputs[0].dtype == np.float64:
        raise TypeError("a plain table must be float32 or float16")
    flush = bool(FLAGS["caffe2_fbgemm_fake_fp16_clamp_denorms"])
    return pool(g.ctx, *inputs, pooling=pooling, flush_subnormals=flush)  # type: ignore[misc]


# The stock operator whose inputs and outputs each fake operator has.
STOCK_TYPES: dict[str, str] = {}


def _fake(
    name: str,
    stock: str,
    function: Callable[..., Value] | None = None,
    profile: Literal["fp32", "nnpi", "nnpi-acc16"] = "nnpi",
) -> None:
    STOCK_TYPES[name] = stock
    like = DEFINITIONS[stock]
    DEFINITIONS[name] = replace(
        like, function=function or like.function, profile=profile, kernels="reference", eager=True
    )


_fake("Fp16FCAcc32NNPI", "FC", partial(_fully_connected, _gemm))
_fake("Fp16FCAcc16NNPI", "FC", partial(_fully_connected, _gemm), "nnpi-acc16")
_fake("Fp16FCAcc32", "FC", partial(_fully_connected, _blocked_gemm))
_fake(
    "Fp16FCAcc16",
    "FC",
    partial(_fully_connected, partial(_blocked_gemm, in_half=True)),
    "nnpi-acc16",
)
_fake("BatchMatMulFP16Fake", "BatchMatMul")
_fake("BatchMatMulFP16Acc32Fake", "BatchMatMul")
_fake("BatchMatMulFP16Acc16Fake", "BatchMatMul", profile="nnpi-acc16")
_fake("AddFakeFp16", "Add", _binary("Add", np.int32, np.int64))
_fake("SubFakeFp16", "Sub", _binary("Sub"))
_fake("MulFakeFp16", "Mul", _binary("Mul"))
_fake("DivFakeFp16", "Div", _binary("Div", np.float64))
_fake("SumFakeFp16", "Sum")
_fake("ReluFakeFp16", "Relu")
_fake("SqrFakeFp16", "Sqr")
_fake("SigmoidFakeFp16", "Sigmoid", _true_sigmoid)
_fake("TanhFakeFp16", "Tanh", _true_tanh)
_fake("SigmoidFakeFp16NNPI", "Sigmoid")
_fake("TanhFakeFp16NNPI", "Tanh")
_fake("SwishFakeFp16NNPI", "Swish")
_fake("LogitFakeFp16NNPI", "Logit")
_fake("Int8QuantizeNNPI", "Int8Quantize")
_fake("Int8DequantizeNNPI", "Int8Dequantize")
_fake("Int8FCFakeAcc32NNPI", "Int8FC")
_fake("SwishFakeInt8NNPI", "Int8Relu", _swish_int8)
_fake("TanhQuantFakeFp16NNPI", "Int8Quantize", _tanh_int8)
_fake("LayerNormFakeFP16NNPI", "LayerNorm")
_fake("LayerNormInt8QuantizeFakeNNPI", "LayerNorm", _layer_norm_int8)
_fake("SpatialBNFakeFp16NNPI", "SpatialBN")
_fake("SpatialBNFakeLoweredFp16NNPI", "SpatialBN", _lowered_bn)

_SUMS = quantized.REDUCERS[:2]
# The kind of table, the suffix of the name, the arithmetic, and the reducers that it exists for.
_LOOK_UPS: list[tuple[str, str, Pooling, tuple[str, ...]]] = [
    ("", "FakeFP16", "fp32_sum", quantized.REDUCERS),
    ("", "FakeFP16AccFP16", "fp16_sum", quantized.REDUCERS),
    ("", "FakeFP16EmbeddingOnly", "table_only", quantized.REDUCERS),
    ("Fused8BitRowwise", "FakeFP16", "fp32_sum", quantized.REDUCERS),
    ("Fused8BitRowwise", "FakeFP16AccFP16", "fp16_sum", quantized.REDUCERS),
    ("Fused8BitRowwise", "FakeFP16AccInvScaleFP16", "fp16_sum_inverse_scale", _SUMS),
    ("Fused8BitRowwise", "FakeFP16NNPI", "fused", _SUMS),
    ("Fused8BitRowwise", "FakeFP32NNPI", "float32", _SUMS),
    ("Fused8BitRowwise", "FakeFP16EmbeddingOnly", "table_only", _SUMS),
    ("Fused4BitRowwise", "FakeFP16NNPI", "fused", _SUMS),
    ("Fused4BitRowwise", "FakeFP16EmbeddingOnly", "table_only", _SUMS),
]
for _table, _suffix, _pooling, _reducers in _LOOK_UPS:
    for _reducer in _reducers:
        _stock = f"SparseLengths{_reducer}{_table}"
        _bits = quantized.TABLE_BITS[_table]
        _function = quantized.look_up(_reducer, _bits, partial(_pool, _pooling))
        _fake(_stock + _suffix, _stock, _function, "fp32" if _pooling == "float32" else "nnpi")
