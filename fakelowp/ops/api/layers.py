"""The operator families on plain arrays. Each runs the graph operator of the same meaning."""

from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.fields import one_of
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.per_node.selectors import AtenCall, NodeLabels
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


_X = "x: An array or a tensor of floats."
_A_AND_B = "a: An array, a tensor or a number.\n    b: Likewise."
_DOCSTRING = """{summary}

Args:
    {operands}
    profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
    backend: "native" or "reference".

Returns:
    The exact results as float32, in the kind of array that came in.

Examples:
    >>> fl.ops.{name}({arguments}, profile="h100-bf16").tolist()
    {result}
"""


def _documented(
    function: Any, name: str, summary: str, operands: str, example: tuple[str, str]
) -> Any:
    arguments, result = example
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING.format(
        summary=summary, operands=operands, name=name, arguments=arguments, result=result
    )
    return function


def _unary(name: str, doc: str, *, example: tuple[str, str]) -> Any:
    def function(
        x: ArrayLike, *, profile: ProfileLike = DEFAULT_PROFILE, backend: str = "native"
    ) -> ArrayLike:
        return like(run_operator(name, profile, backend, *as_operands(profile, x=x)), x)

    return _documented(function, name.lower(), doc, _X, example)


def _binary(name: str, doc: str, *, example: tuple[str, str]) -> Any:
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

    return _documented(function, name.lower(), doc, _A_AND_B, example)


relu = _unary(
    "Relu", "max(x, 0); NaN and -0 pass through.", example=("[-1.0, 0.1]", "[0.0, 0.10009765625]")
)
sigmoid = _unary(
    "Sigmoid",
    "1 / (1 + exp(-x)); under `nnpi`, from its table.",
    example=("[0.0, 7.0]", "[0.5, 1.0]"),
)
tanh = _unary(
    "Tanh", "tanh(x); under `nnpi`, from its table.", example=("[0.5, 4.0]", "[0.462890625, 1.0]")
)
swish = _unary(
    "Swish",
    "x * sigmoid(x); under `nnpi`, from its table.",
    example=("[1.0, 7.0]", "[0.73046875, 7.0]"),
)
add = _binary("Add", "a + b, with broadcasting.", example=("256.0, [1.0, 2.0]", "[256.0, 258.0]"))
sub = _binary("Sub", "a - b, with broadcasting.", example=("256.0, [0.25, 1.0]", "[256.0, 255.0]"))
mul = _binary("Mul", "a * b, with broadcasting.", example=("17.0, [15.0, 17.0]", "[255.0, 288.0]"))
div = _binary("Div", "a / b, with broadcasting.", example=("1.0, [2.0, 3.0]", "[0.5, 0.333984375]"))


def logit(
    x: ArrayLike,
    *,
    eps: float = 1e-6,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """log(p / (1 - p)), with p limited to [eps, 1 - eps].

    Args:
        x: An array or a tensor of floats.
        eps: How near p may come to 0 and 1.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.ops.logit([0.5, 0.75]).tolist()
        [0.0, 1.0986328125]
    """
    return like(run_operator("Logit", profile, backend, *as_operands(profile, x=x), eps=eps), x)


def softmax(
    x: ArrayLike, axis: int = -1, *, profile: ProfileLike = DEFAULT_PROFILE, backend: str = "native"
) -> ArrayLike:
    """exp(x - max), divided by its sum along an axis.

    Args:
        x: An array or a tensor of floats.
        axis: The axis along which the results add up to 1.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.ops.softmax([0.0, -20.0], profile="fp16-acc32").tolist()
        [1.0, 0.0]
    """
    return like(run_operator("Softmax", profile, backend, *as_operands(profile, x=x), axis=axis), x)


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """x @ weight.T + bias.

    Args:
        x: [rows, inputs].
        weight: [outputs, inputs].
        bias: [outputs], or None.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.ops.linear([[1.0, 2.0]], [[3.0, 4.0]], [0.1], profile="h100-bf16").tolist()
        [[11.125]]
    """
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
    """(x - mean) / sqrt(variance + eps) * weight + bias.

    Args:
        x: An array or a tensor of floats.
        weight: It has the shape of the normalised axes; None is ones.
        bias: Likewise; None is zeros.
        axis: The first of the normalised axes, which run to the last.
        eps: What is added to the variance.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.ops.layer_norm([[1.0, 3.0]]).tolist()
        [[-1.0, 1.0]]
    """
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
    """(x - mean) / sqrt(variance + eps) * weight + bias, as in inference.

    Args:
        x: Its channels lie on axis 1.
        mean: One value for each channel.
        variance: Likewise.
        weight: Likewise.
        bias: Likewise.
        eps: What is added to the variance.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.ops.batch_norm([[5.0]], [1.0], [4.0], [1.0], [0.5]).tolist()
        [[2.5]]
    """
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

    Args:
        table: A matrix of floats, or a table from `quantize_rowwise`.
        indices: Of its rows, for one bag after another.
        lengths: The number of indices in each bag.
        weights: A factor for each index, or None.
        mode: "sum" or "mean".
        bits: Those of a table from `quantize_rowwise`.
        arithmetic: Replaces the profile's own way of summing by one of those in docs/nnpi.md;
            "nnpi" is another name for "fused".
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.ops.embedding_bag(np.float32([[1], [2], [4]]), [0, 2, 1], [2, 1]).tolist()
        [[5.0], [2.0]]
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
    """Quantises each row of a table by its own range, for `embedding_bag`.

    Args:
        x: A matrix of floats.
        bits: Of each code: 8 or 4.
        backend: "native" or "reference".

    Returns:
        A uint8 table in Caffe2's and PyTorch's fused layout: each row's codes, scale and bias.

    Examples:
        >>> fl.ops.quantize_rowwise([[0.0, 0.2, 1.0]])[0, :3].tolist()
        [0, 51, 255]
    """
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
    """x / scale + zero_point, rounded to an integer and saturated.

    Args:
        x: An array or a tensor of floats.
        scale: The distance between neighbouring codes.
        zero_point: The code of 0.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        uint8 codes.

    Examples:
        >>> fl.ops.quantize([-1.0, 100.0], 0.5, 128).tolist()
        [126, 255]
    """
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
    """(codes - zero_point) * scale.

    Args:
        codes: Integers, as from `quantize`.
        scale: The distance between neighbouring codes.
        zero_point: The code of 0.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.ops.dequantize(np.uint8([126, 255]), 0.5, 128).tolist()
        [-1.0, 63.5]
    """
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
    """`linear` on 8-bit codes.

    Args:
        x: Its codes, scale and zero point.
        weight: Likewise.
        bias: Floats, or int32 in units of the product of those two scales.
        scale: That of the result.
        zero_point: That of the result.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        backend: "native" or "reference".

    Returns:
        uint8 codes.

    Examples:
        >>> x, weight = (np.uint8([[2, 4]]), 0.5, 0), (np.uint8([[3, 5]]), 1.0, 0)
        >>> fl.ops.quantized_linear(x, weight, np.float32([1]), 2.0).tolist()
        [[7]]
    """
    inputs = (
        *(to_numpy(x[0], "x"), *_scale_and_zero(*x[1:])),
        *(to_numpy(weight[0], "weight"), *_scale_and_zero(*weight[1:])),
        *(to_numpy(bias, "bias"), *_scale_and_zero(scale, zero_point)),
    )
    return like(run_operator("Int8Gemm", profile, backend, *inputs), x[0])
