"""Stock int8 operators, row-wise quantisers and embedding look-ups."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fakelowp.caffe2._engine.blobs import Wrapped, int8_tensor, tensor_of
from fakelowp.caffe2._engine.operators.definitions import (
    Float,
    Int8,
    Int8Bias,
    Int8Weights,
    Tensor,
    definition,
)
from fakelowp.caffe2._engine.operators.dense import as_matrix, on_rows
from fakelowp.graph.builders import Builder, Eager, Spec, Value
from fakelowp.ops.custom.embedding import Mode, quantize_rows
from fakelowp.ops.custom.operators import UINT8

_SMALLEST_WEIGHT_SCALE = np.float32(6.1e-5)

# The parts of a look-up's name.
TABLE_BITS = {"": 0, "Fused8BitRowwise": 8, "Fused4BitRowwise": 4}
REDUCERS = "Sum", "WeightedSum", "Mean"


@definition("Int8Quantize", always_lowered=True)
def quantize(g: Builder, x: Float, *, Y_scale: float = 1.0, Y_zero_point: int = 0) -> Wrapped:
    y = int8_tensor(None, Y_scale, Y_zero_point)
    codes = g.op("Int8Quantize", x, y.scale, y.zero_point, specs=[Spec(UINT8, x.shape)])
    return int8_tensor(codes, Y_scale, Y_zero_point)


@definition("Int8Dequantize", always_lowered=True)
def dequantize(g: Builder, q: Int8) -> Value:
    codes, zero_point = q.data, q.zero_point.astype(q.data.dtype)
    if zero_point != q.zero_point:  # ONNX wants it in the dtype of the codes.
        codes, zero_point = g.op("CastLike", codes, q.zero_point), q.zero_point
    return g.op("DequantizeLinear", codes, q.scale, zero_point)


@definition("Int8Relu", always_lowered=True, in_place=True)
def relu(g: Builder, q: Int8, *, Y_scale: float = 1.0, Y_zero_point: int = 0) -> Wrapped:
    if q.scale != np.float32(Y_scale) or q.zero_point != Y_zero_point:
        raise ValueError(
            f"Y_scale and Y_zero_point must be the input's, {q.scale} and {q.zero_point}"
        )
    floor = np.clip(Y_zero_point, 0, 255).astype(q.data.dtype)
    return int8_tensor(g.op("Max", q.data, floor), Y_scale, Y_zero_point)


@definition("Int8FC", always_lowered=True)
def fully_connected(
    g: Builder,
    q: Int8,
    w: Int8Weights,
    b: Int8Bias,
    *,
    axis: int = 1,
    axis_w: int = 1,
    Y_scale: float = 1.0,
    Y_zero_point: int = 0,
) -> Wrapped:
    weights = as_matrix(g, w.data, axis_w if w.kind == "int8 tensor" else 1)
    y = int8_tensor(None, Y_scale, Y_zero_point)

    def layer(rows: Value) -> Value:
        inputs = rows, q.scale, q.zero_point, weights, w.scale, w.zero_point, tensor_of(b)
        spec = Spec(UINT8, (rows.shape[0], weights.shape[0]))
        return g.op("Int8Gemm", *inputs, y.scale, y.zero_point, specs=[spec])

    return int8_tensor(on_rows(g, q.data, axis, layer), Y_scale, Y_zero_point)


@definition("Int8FCPackWeight", eager=True, outputs=[1, 2])
def pack_weights(
    g: Eager,
    w: Float,
    b: Float | None = None,
    *,
    axis_w: int = 1,
    in_scale: float | None = None,
    quantize_channelwise: int = 0,
) -> list[Wrapped]:
    w = as_matrix(g, w, axis_w)
    if not np.isfinite(w).all():
        raise ValueError("the weights must be finite")
    axis = 1 if quantize_channelwise else None
    low, high = (np.asarray(extreme(axis, initial=0), np.float64) for extreme in (w.min, w.max))
    scale = ((high - low) / 255).astype(np.float32)
    scale = np.where(np.isinf(1 / scale), np.float32(0.1), scale)
    low = low * np.maximum(_SMALLEST_WEIGHT_SCALE / scale, 1)
    scale = np.asarray(np.maximum(scale, _SMALLEST_WEIGHT_SCALE))
    zero_point = np.asarray(np.rint(-low / scale).clip(0, 255) - 128, np.int32)

    inverse_scale = 1 / g.ctx.float32(scale[..., None])
    steps = g.ctx.float32(w) * inverse_scale + g.ctx.float32(zero_point[..., None])
    codes = steps.apply("rint").values.clip(-128, 127).astype(np.int8)
    packed = Wrapped("packed int8 matrix", codes, scale, zero_point)
    if b is None:
        return [packed]
    if in_scale is None:
        raise ValueError("quantising the bias needs the argument in_scale")
    unit = in_scale * g.ctx.float32(scale)
    bias_codes = g.op("CastLike", (g.ctx.float32(b) / unit).apply("rint").values, zero_point)
    return [packed, int8_tensor(bias_codes, unit.values, 0)]


def _quantize_rows(bits: int, g: Eager, x: Float) -> Value:
    return quantize_rows(g.ctx, x, bits)


for _bits in 8, 4:
    _name = f"FloatToFused{_bits}BitRowwiseQuantized"
    definition(_name, eager=True, kernels="reference")(partial(_quantize_rows, _bits))


def look_up(reducer: str, bits: int, pool: Callable[..., Value]) -> Callable[..., Value]:
    """A definition with the inputs that `reducer` implies."""
    mode = "mean" if reducer == "Mean" else "sum"

    def weighted(
        g: Builder, data: Tensor, weights: Float, indices: Tensor, lengths: Tensor
    ) -> Value:
        return pool(g, data, indices, lengths, weights, bits, mode)

    def unweighted(g: Builder, data: Tensor, indices: Tensor, lengths: Tensor) -> Value:
        return weighted(g, data, None, indices, lengths)

    return weighted if reducer == "WeightedSum" else unweighted


def _pool(
    g: Builder, data: Value, indices: Value, lengths: Value, weights: Value, bits: int, mode: Mode
) -> Value:
    row = (data.shape[-1] * 8 // bits - 8,) if bits else data.shape[1:]
    spec = Spec(np.dtype(np.float32), (*lengths.shape[:1], *row))
    return g.op("EmbeddingBag", data, indices, lengths, weights, bits=bits, mode=mode, specs=[spec])


for _reducer in REDUCERS:
    for _table, _bits in TABLE_BITS.items():
        _name = f"SparseLengths{_reducer}{_table}"
        definition(_name, always_lowered=_bits == 4)(look_up(_reducer, _bits, _pool))
