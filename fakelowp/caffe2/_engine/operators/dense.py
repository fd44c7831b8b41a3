"""Stock operators on dense float tensors."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP16
from fakelowp.caffe2._engine.blobs import Wrapped
from fakelowp.caffe2._engine.operators.definitions import Float, FloatWeights, Tensor, definition
from fakelowp.graph.builders import Builder, Eager, Extents, Spec, Value

_IN_DOUBLE: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
}


def ints(*values: int) -> Value:
    return np.array(values, np.int64)


def differ(a: Extents, b: Extents) -> bool:
    """Whether two shapes are known to differ. An unknown extent agrees with any."""
    if len(a) != len(b):
        return True
    return any(m != n and None not in (m, n) for m, n in zip(a, b, strict=True))


def as_matrix(g: Builder, x: Value, axis: int) -> Value:
    axis = normalize_axis_index(axis, x.ndim)
    return x if (x.ndim, axis) == (2, 1) else g.op("Flatten", x, axis=axis)


def on_rows(g: Builder, x: Value, axis: int, layer: Callable[[Value], Value]) -> Value:
    """Applies `layer` to `x` split into a matrix at `axis`, and restores the leading axes."""
    y, axis = layer(as_matrix(g, x, axis)), normalize_axis_index(axis, x.ndim)
    if axis == 1:
        return y
    shape = g.op("Concat", g.op("Shape", x, end=axis), g.op("Shape", y, start=1), axis=0)
    spec = Spec(y.dtype, (*x.shape[:axis], y.shape[1]))
    return g.op("Reshape", y, shape, allowzero=1, specs=[spec])


@definition("FC")
@definition("FbFCPacked", always_lowered=True)
def fully_connected(
    g: Builder, x: Float, w: FloatWeights, b: Float, *, axis: int = 1, axis_w: int = 1
) -> Value:
    weights = w.data if isinstance(w, Wrapped) else as_matrix(g, w, axis_w)
    if differ(b.shape, weights.shape[:1]):
        raise ValueError(
            f"the bias must be a vector of {weights.shape[0]}, one per row of the weights"
        )
    return on_rows(g, x, axis, lambda rows: g.op("Gemm", rows, weights, b, transB=1))


@definition("FbGemmPack", eager=True)
def pack_in_half(g: Eager, w: Float, *, axis_w: int = 1) -> Wrapped:
    rounded = g.ctx.float32(as_matrix(g, w, axis_w)).convert(Conversion(FP16, saturate=True))
    return Wrapped("packed fp16 matrix", rounded)


def _transposed(g: Builder, x: Value, wanted: int) -> Value:
    if not wanted or x.ndim < 2:
        return x
    return g.op("Transpose", x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@definition("BatchMatMul")
def batch_matmul(
    g: Builder, a: Float, b: Float, *, trans_a: int = 0, trans_b: int = 0, broadcast: int = 0
) -> Value:
    rank = max(a.ndim, b.ndim)
    a_batch, b_batch = ((1,) * (rank - x.ndim) + tuple(x.shape[:-2]) for x in (a, b))
    if min(a.ndim, b.ndim) > 1 and not broadcast and differ(a_batch, b_batch):
        raise ValueError("the batch shapes differ; pass broadcast=1")
    y = g.op("MatMul", _transposed(g, a, trans_a), _transposed(g, b, trans_b))
    return g.op("Reshape", y, ints(1)) if rank == 1 else y


@definition("MatMul")
def matmul(
    g: Builder,
    a: Float,
    b: Float,
    *,
    axis_a: int = 1,
    axis_b: int = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    a, b = as_matrix(g, a, axis_a), as_matrix(g, b, axis_b)
    return batch_matmul(g, a, b, trans_a=trans_a, trans_b=trans_b)


def binary(
    op_type: str,
    g: Builder,
    a: Tensor,
    b: Tensor,
    *,
    broadcast: int = 0,
    axis: int = -1,
    axis_str: str = "",
    order: str = "NCHW",
) -> Value:
    if a.dtype != b.dtype:
        raise TypeError("the inputs must have the same dtype")
    if axis_str and (axis != -1 or len(axis_str) != 1 or axis_str not in order):
        raise ValueError(f"axis_str must be one letter of {order!r}, and cannot be given with axis")
    if broadcast:
        b = _legacy_broadcast(g, a, b, order.index(axis_str) if axis_str else axis)
    elif axis != -1 or axis_str:
        raise ValueError("axis and axis_str need broadcast=1")
    if isinstance(g, Eager) and a.dtype == np.float64:  # No profile has float64 arithmetic.
        return np.asarray(_IN_DOUBLE[op_type](a, b))
    return g.op(op_type, a, b)


def _legacy_broadcast(g: Builder, a: Value, b: Value, axis: int) -> Value:
    """Reshapes b, so that NumPy's broadcasting lines it up with a's axes from `axis` on."""
    wide = [i for i, extent in enumerate(b.shape) if extent != 1]
    if not wide:
        return g.op("Squeeze", b)
    axis = a.ndim - b.ndim if axis == -1 else axis
    first, end, trailing = wide[0], wide[-1] + 1, a.ndim - b.ndim - axis
    if min(axis, trailing) < 0 or differ(a.shape[axis + first : axis + end], b.shape[first:end]):
        raise ValueError(f"with broadcast=1, B's shape must match A's from axis {axis} on")
    return g.op("Unsqueeze", b, ints(*range(-trailing, 0))) if trailing else b


def unary(op_type: str, g: Builder, x: Float) -> Value:
    return g.op(op_type, x)


for _name in _IN_DOUBLE:
    definition(_name, in_place=True)(partial(binary, _name))
for _name in "Relu", "Sigmoid", "Tanh", "Swish":
    definition(_name, in_place=True)(partial(unary, _name))


@definition("Sqr", in_place=True)
def square(g: Builder, x: Float) -> Value:
    return g.op("Mul", x, x)


@definition("Sum", in_place=True)
def add_all(g: Builder, *terms: Float) -> Value:
    if any(differ(x.shape, terms[0].shape) for x in terms):
        raise ValueError("the inputs must have the same shape")
    return g.op("Sum", *terms)


@definition("Clip", in_place=True)
def clip(g: Builder, x: Float, *, min: float = -math.inf, max: float = math.inf) -> Value:
    return g.op("Clip", x, np.float32(min), np.float32(max))


@definition("Logit", in_place=True)
def logit(g: Builder, x: Float, *, eps: float = 1e-6) -> Value:
    return g.op("Logit", x, eps=eps, specs=[Spec(x.dtype, x.shape)])


@definition("Softmax", in_place=True)
def softmax(g: Builder, x: Float, *, axis: int = 1) -> Value:
    if normalize_axis_index(axis, x.ndim) == x.ndim - 1:
        return g.op("Softmax", x)
    rows = g.op("Softmax", as_matrix(g, x, axis))
    return g.op("Reshape", rows, g.op("Shape", x), allowzero=1, specs=[Spec(x.dtype, x.shape)])


@definition("LayerNorm", outputs=[3], drops_extras=True)
def layer_norm(
    g: Builder,
    x: Float,
    gamma: Float | None = None,
    beta: Float | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    if x.ndim < 2:
        raise ValueError("X must have at least two axes")
    statistics = Spec(x.dtype, (*x.shape[: normalize_axis_index(axis, x.ndim)], 1))
    specs = [Spec(x.dtype, x.shape), statistics, statistics]
    return g.op("LayerNorm", x, gamma, beta, axis=axis, epsilon=epsilon, outputs=3, specs=specs)


def check_order(order: str) -> None:
    if order != "NCHW":
        raise ValueError(f"order is {order!r}; only 'NCHW' is supported")


def check_inference(is_test: int, epsilon: float, order: str) -> None:
    check_order(order)
    if is_test != 1 or not epsilon > 0:
        raise ValueError("is_test must be 1, and epsilon above 0")


@definition("SpatialBN", in_place=True)
def spatial_bn(
    g: Builder,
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
    check_inference(is_test, epsilon, order)
    return g.op("BatchNormalization", x, scale, bias, mean, var, epsilon=epsilon)


@definition("Concat", outputs=[2], drops_extras=True)
def concat(g: Builder, *parts: Tensor, axis: int = 1, add_axis: int = 0) -> Value:
    parts = tuple(g.op("Unsqueeze", x, ints(axis)) for x in parts) if add_axis else parts
    axis = normalize_axis_index(axis, parts[0].ndim)
    extents = g.op("Concat", *(g.op("Shape", x, start=axis, end=axis + 1) for x in parts), axis=0)
    return g.op("Concat", *parts, axis=axis), g.op("CastLike", extents, np.int32(0))


@definition("Flatten")
def flatten(g: Builder, x: Tensor, *, axis: int = 1) -> Value:
    return g.op("Flatten", x, axis=axis)


@definition("Reshape", outputs=[2], drops_extras=True, in_place=True)
def reshape(g: Builder, x: Tensor, *, shape: Sequence[int]) -> Value:
    return g.op("Reshape", x, ints(*shape)), g.op("Shape", x)


@definition("BatchGather")
def batch_gather(g: Builder, data: Tensor, indices: Tensor) -> Value:
    if indices.dtype.kind != "i":
        raise TypeError("the indices must be int32 or int64")
    if isinstance(indices, np.ndarray) and indices.min(initial=0) < 0:
        raise ValueError(f"the index {indices.min()} is out of range")
    return g.op("Gather", data, indices, axis=1)
