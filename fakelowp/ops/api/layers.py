"""The operator families on plain arrays. Each runs the graph operator of the same meaning."""

from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.fields import one_of
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.selectors import AtenCall, NodeLabels
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Pooling
from fakelowp.ops.api.arrays import like, to_declared, to_floats, to_numpy
from fakelowp.ops.core.checks import checked_affine
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.implementations.operators import implements
from fakelowp.ops.custom import embedding

_NO_CALL = AtenCall()


@ieee_defaults
def run_operator(
    op_type: str,
    profile: ProfileLike,
    backend: str,
    *inputs: Array | None,
    aten_call: AtenCall = _NO_CALL,
    **attributes: Any,
) -> Array:
    from fakelowp.ops.core.catalog import call

    labels = NodeLabels(op_type, call=aten_call)
    y = call(get_kernels(backend), get_profile(profile), labels, inputs, attributes)[0]
    return y.astype(np.float32, copy=False) if is_float(y.dtype) else y


def as_operands(profile: ProfileLike, **named: ArrayLike | None) -> list[Array | None]:
    profile = get_profile(profile)
    return [None if x is None else to_declared(x, name, profile) for name, x in named.items()]


def _unary(name: str, doc: str) -> Any:
    def function(
        x: ArrayLike, *, profile: ProfileLike = DEFAULT_PROFILE, backend: str = "native"
    ) -> ArrayLike:
        return like(run_operator(name, profile, backend, *as_operands(profile, x=x)), x)

    function.__name__ = function.__qualname__ = name.lower()
    function.__doc__ = doc
    return function


def _binary(name: str, doc: str) -> Any:
    def function(
        a: ArrayLike,
        b: ArrayLike,
        *,
        profile: ProfileLike = DEFAULT_PROFILE,
        backend: str = "native",
    ) -> ArrayLike:
        chosen = get_profile(profile)
        left, right = to_declared(a, "a", chosen), to_declared(b, "b", chosen)
        # A device may divide by a Python number in a way that needs all of its digits.
        called = AtenCall((None, float(b))) if type(b) in (int, float) else _NO_CALL
        run = partial(run_operator, name, chosen, backend, aten_call=called)
        if left.dtype == right.dtype or chosen.dtypes != "declared":
            return like(run(left, right), a, b)
        y = run(left.astype(np.float32), right.astype(np.float32))
        if bool(left.ndim) != bool(right.ndim):  # A scalar is not narrowed, and widens nothing.
            dtype = (left if left.ndim else right).dtype
            y = run_operator("CastLike", chosen, backend, y, np.zeros((), dtype))
        return like(y, a, b)

    function.__name__ = function.__qualname__ = name.lower()
    function.__doc__ = doc
    return function


relu = _unary("Relu", "max(x, 0); NaN and -0 pass through.")
sigmoid = _unary("Sigmoid", "1 / (1 + exp(-x)); under `nnpi`, from its table.")
tanh = _unary("Tanh", "tanh(x); under `nnpi`, from its table.")
swish = _unary("Swish", "x * sigmoid(x); under `nnpi`, from its table.")
add = _binary("Add", "a + b, with broadcasting.")
sub = _binary("Sub", "a - b, with broadcasting.")
mul = _binary("Mul", "a * b, with broadcasting.")
div = _binary("Div", "a / b, with broadcasting.")


def logit(
    x: ArrayLike,
    *,
    eps: float = 1e-6,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """log(p / (1 - p)), with p limited to [eps, 1 - eps]."""
    return like(run_operator("Logit", profile, backend, *as_operands(profile, x=x), eps=eps), x)


def softmax(
    x: ArrayLike, axis: int = -1, *, profile: ProfileLike = DEFAULT_PROFILE, backend: str = "native"
) -> ArrayLike:
    return like(run_operator("Softmax", profile, backend, *as_operands(profile, x=x), axis=axis), x)


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """x @ weight.T + bias, with `weight` shaped [outputs, inputs]."""
    return like(
        run_operator(
            "Gemm", profile, backend, *as_operands(profile, x=x, weight=weight, bias=bias), transB=1
        ),
        x,
    )


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """Normalises over the axes from `axis` on."""
    values, gamma, beta = as_operands(profile, x=x, weight=weight, bias=bias)
    assert values is not None
    if beta is not None and gamma is None:
        gamma = np.ones_like(beta)
    if implements(get_profile(profile), "LayerNorm"):  # Its affine step is optional too.
        name = "LayerNorm"
        beta = np.zeros_like(gamma) if gamma is not None and beta is None else beta
    else:
        name = "LayerNormalization"
        affine = checked_affine(values, axis, gamma, gamma if beta is None else beta)
        gamma = affine[0] if affine else np.ones((), values.dtype)
        beta = affine[1] if affine and beta is not None else None
    y = run_operator(name, profile, backend, values, gamma, beta, axis=axis, epsilon=eps)
    return like(y, x)


def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    *,
    eps: float = 1e-5,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """Inference, with channels on axis 1."""
    inputs = as_operands(profile, x=x, weight=weight, bias=bias, mean=mean, variance=variance)
    return like(run_operator("BatchNormalization", profile, backend, *inputs, epsilon=eps), x)


@ieee_defaults
def embedding_bag(
    table: ArrayLike,
    indices: ArrayLike,
    lengths: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    mode: embedding.Mode = "sum",
    bits: Literal[4, 8] | None = None,
    arithmetic: Pooling | Literal["nnpi"] | None = None,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """Row m of the result pools the rows of `table` named by the next `lengths[m]` indices.

    Give `bits` for a table from `quantize_rowwise`. `arithmetic` replaces the profile's own way
    of summing by one of those in docs/nnpi.md; "nnpi" is another name for "fused".
    """
    one_of("mode", mode, get_args(embedding.Mode))
    ctx = Context(get_kernels(backend), get_profile(profile).resolve())
    inputs = (
        to_numpy(table, "table"),
        to_numpy(indices, "indices"),
        to_numpy(lengths, "lengths"),
        None if weights is None else ctx.widen(to_floats(weights, "weights")),
    )
    width = 0 if bits is None else _checked_bits(bits)
    if arithmetic:
        pooling: Pooling = "fused" if arithmetic == "nnpi" else arithmetic
        return like(embedding.pool(ctx, *inputs, width, mode, pooling), table)
    return like(
        run_operator("EmbeddingBag", profile, backend, *inputs, bits=width, mode=mode), table
    )


def _checked_bits(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 8 or 4, not {bits!r}")
    return bits


@ieee_defaults
def quantize_rowwise(
    x: ArrayLike, bits: Literal[4, 8] = 8, *, backend: str = "native"
) -> ArrayLike:
    """A uint8 table in Caffe2's and PyTorch's fused layout: each row's codes, scale and bias."""
    ctx = Context(get_kernels(backend), get_profile("fp32").resolve())
    return like(embedding.quantize_rows(ctx, ctx.widen(to_floats(x, "x")), _checked_bits(bits)), x)


def _scale_and_zero(scale: float, zero_point: int) -> tuple[Array, Array]:
    return np.array(scale, np.float32), np.array(zero_point, np.int32)


def quantize(
    x: ArrayLike,
    scale: float,
    zero_point: int = 0,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """To uint8 codes."""
    return like(
        run_operator(
            "Int8Quantize",
            profile,
            backend,
            *as_operands(profile, x=x),
            *_scale_and_zero(scale, zero_point),
        ),
        x,
    )


def dequantize(
    codes: ArrayLike,
    scale: float,
    zero_point: int = 0,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    inputs = to_numpy(codes, "codes"), *_scale_and_zero(scale, zero_point)
    return like(run_operator("DequantizeLinear", profile, backend, *inputs), codes)


def quantized_linear(
    x: tuple[ArrayLike, float, int],
    weight: tuple[ArrayLike, float, int],
    bias: ArrayLike,
    scale: float,
    zero_point: int = 0,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """`linear` from 8-bit codes to uint8 codes. `x` and `weight` are (codes, scale, zero point);
    `bias` is float, or int32 in units of the product of their scales."""
    inputs = (
        *(to_numpy(x[0], "x"), *_scale_and_zero(*x[1:])),
        *(to_numpy(weight[0], "weight"), *_scale_and_zero(*weight[1:])),
        *(to_numpy(bias, "bias"), *_scale_and_zero(scale, zero_point)),
    )
    return like(run_operator("Int8Gemm", profile, backend, *inputs), x[0])
