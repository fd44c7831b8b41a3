"""Element-wise kernels. Many have vector code and scalar code that do not quite agree."""

from collections.abc import Callable
from functools import partial
from operator import add, mul, sub, truediv
from typing import Any, TypeAlias

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cpu import NAME
from fakelowp.arithmetic.formats import BF16, FP16, FP32
from fakelowp.arithmetic.formula_text import FunctionName
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.operators import implementation
from fakelowp.ops.devices.torch_cpu.coverage import (
    THROUGH_MKL,
    aten_name,
    factor,
    kernel,
    narrowed,
    not_described,
    register_width,
    result_format,
)
from fakelowp.ops.devices.torch_cpu.functions import (
    scalar_exp,
    scalar_gelu,
    scalar_gelu_tanh,
    sin_of_16_bits,
)
from fakelowp.ops.devices.torch_cpu.iteration import in_vector_code, strides_of

_Code: TypeAlias = Callable[[Term], Term]
_Operation: TypeAlias = Callable[[Term, Term], Term]

_ALPHA = 2  # Among the arguments of `add`.
_LARGEST_MKL_ANGLE = 10000


def _by_position(ctx: Context, x: Array, vector: _Code, scalar: _Code) -> Array:
    return ctx.write(_chosen(ctx.read(x), vector, scalar))


def _chosen(x: Term, vector: _Code, scalar: _Code) -> Term:
    width = register_width(result_format(x.ctx))
    mask = in_vector_code(x.shape, strides_of(x.ctx, x.shape), width)
    if isinstance(mask, bool):
        return vector(x) if mask else scalar(x)
    return vector(x).where(x.ctx.float32(mask), scalar(x))


def _is_plain(ctx: Context) -> bool:
    """Whether the general rule holds: the operands have the result's dtype, or are the float32
    steps that follow a product."""
    return ctx.numerics.storage.format == result_format(ctx) or aten_name(ctx) == "baddbmm"


def _add(operation: _Operation, ctx: Context, a: Array, b: Array) -> Any:
    """Numbers, and tensors of other dtypes, become the result's dtype first."""
    has_alpha = aten_name(ctx) != "baddbmm" and factor(ctx, _ALPHA) != 1
    if has_alpha and result_format(ctx) == FP32:
        return not_described(ctx, "with alpha in float32")
    if _is_plain(ctx):
        return NotImplemented
    left, right = narrowed(ctx.read(a)), ctx.read(b)
    if not has_alpha:
        return ctx.write(operation(left, narrowed(right)))
    if a.shape != b.shape or len(set(ctx.node.strides)) > 1:
        not_described(ctx, "with alpha, on operands that differ in shape or strides")
    # `b` is the exact product with alpha, which only the scalar code rounds.
    return ctx.write(operation(left, _chosen(right, lambda v: v, narrowed)))


def _multiply(operation: _Operation, ctx: Context, a: Array, b: Array) -> Any:
    """Operands get the result's dtype first, but for a factor or a divisor that is one number."""
    if _is_plain(ctx):
        return NotImplemented
    stays = b.size == 1 and aten_name(ctx) in ("mul", "div")
    right = ctx.read(b) if stays else narrowed(ctx.read(b))
    return ctx.write(operation(narrowed(ctx.read(a)), right))


kernel("Add", "add", "baddbmm")(partial(_add, add))
kernel("Sub", "sub", "rsub")(partial(_add, sub))
kernel("Mul", "mul", "add", "sub", "rsub", "baddbmm")(partial(_multiply, mul))
kernel("Div", "div")(partial(_multiply, truediv))


def _limited(extreme: _Operation, x: Term, limit: Array | None) -> Term:
    """A zero that equals its limit keeps its own sign."""
    if limit is None:
        return x
    return x.where(x.equals(x.ctx.read(limit)), extreme(x, x.ctx.read(limit)))


def _clamp(extreme: _Operation, ctx: Context, x: Array, *limits: Array) -> Any:
    if not aten_name(ctx).startswith("clamp") or x.dtype != np.float32:
        return NotImplemented
    return ctx.write(_limited(extreme, ctx.read(x), *limits))


implementation(NAME, "Max")(partial(_clamp, Term.maximum))
implementation(NAME, "Min")(partial(_clamp, Term.minimum))


@implementation(NAME, "Clip")
def clip(ctx: Context, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    if x.dtype != np.float32:
        return NotImplemented
    return ctx.write(_limited(Term.minimum, _limited(Term.maximum, ctx.read(x), low), high))


@kernel("Reciprocal", "reciprocal")
def reciprocal(ctx: Context, x: Array) -> Array:
    return ctx.write(1 / ctx.read(x))


def _library_function(name: FunctionName, ctx: Context, x: Array) -> Array:
    if result_format(ctx) != FP32:
        return ctx.write(ctx.read(x).apply(name))
    not_described(ctx, THROUGH_MKL)
    return ctx.write(ctx.read(x).accurate(name))


kernel("Erf", "erf")(partial(_library_function, "erf"))
kernel("Exp", "exp")(partial(_library_function, "exp"))
kernel("Log", "log")(partial(_library_function, "log"))
kernel("Tanh", "tanh")(partial(_library_function, "tanh"))


@kernel("Sqrt", "sqrt", "pow")
def square_root(ctx: Context, x: Array) -> Array:
    if aten_name(ctx) == "pow" and result_format(ctx) == FP16:
        return ctx.write(ctx.read(x).power(0.5))
    return _library_function("sqrt", ctx, x)


def _angles_for_mkl(ctx: Context, x: Array) -> Term:
    if (np.abs(x) > _LARGEST_MKL_ANGLE).any():
        not_described(ctx, f"of float32 angles beyond {_LARGEST_MKL_ANGLE:,}")
    return ctx.read(x)


@kernel("Sin", "sin")
def sine(ctx: Context, x: Array) -> Array:
    if result_format(ctx) == FP32:
        return ctx.write(_angles_for_mkl(ctx, x).primitive("mkl_sin"))
    return ctx.write(sin_of_16_bits(ctx.read(x)))


@kernel("Cos", "cos")
def cosine(ctx: Context, x: Array) -> Array:
    if result_format(ctx) == FP32:
        return ctx.write(_angles_for_mkl(ctx, x).primitive("mkl_cos"))
    return ctx.write(ctx.read(x).apply("cos"))


@kernel("Sigmoid", "sigmoid")
def sigmoid(ctx: Context, x: Array) -> Any:
    if result_format(ctx) != FP32:  # The two kinds of code agree on every 16-bit input.
        return NotImplemented
    return _by_position(ctx, x, lambda v: v.apply("sigmoid"), lambda v: 1 / (1 + scalar_exp(-v)))


@kernel("Swish", "silu")
def silu(ctx: Context, x: Array, *, alpha: float) -> Any:
    if alpha != 1:
        return not_described(ctx, "with alpha")
    if result_format(ctx) != FP32:
        return NotImplemented
    return _by_position(ctx, x, lambda v: v.apply("silu"), lambda v: v / (1 + scalar_exp(-v)))


@kernel("Gelu", "gelu")
def gelu(ctx: Context, x: Array, *, approximate: str) -> Any:
    name: FunctionName = "gelu_tanh" if approximate == "tanh" else "gelu"
    if (format := result_format(ctx)) == FP32:
        not_described(ctx, "in float32")
        return ctx.write(ctx.read(x).accurate(name))
    scalar = scalar_gelu_tanh if approximate == "tanh" else partial(scalar_gelu, format=format)
    return _by_position(ctx, x, lambda v: v.apply(name), scalar)


def _inverse_root(ctx: Context, x: Array) -> Array:
    if result_format(ctx) == FP32:
        return ctx.write(ctx.read(x).accurate("rsqrt"))
    return _by_position(
        ctx, x, lambda v: v.accurate("rsqrt"), lambda v: 1 / narrowed(v.accurate("sqrt"))
    )


# In float32 and bf16. Each multiplication rounds.
_POWERS: dict[float, _Code] = {
    -2: lambda v: 1 / narrowed(v * v),
    -1: lambda v: 1 / v,
    0: lambda v: v.power(0),
    1: lambda v: v,
    2: lambda v: v * v,
    3: lambda v: narrowed(v * v) * v,
}


@kernel("Pow", "pow", "rsqrt")
def power(ctx: Context, x: Array, y: Array) -> Any:
    is_number = not y.ndim and not ctx.node.aten.endswith(("Tensor_Tensor", "pow.Scalar"))
    exponent = y.item() if is_number else None
    has_shortcuts = result_format(ctx) in (FP32, BF16)
    if exponent == -0.5 and (has_shortcuts or aten_name(ctx) != "pow"):
        return _inverse_root(ctx, x)
    if exponent in _POWERS and (has_shortcuts or exponent == 2):
        return ctx.write(_POWERS[exponent](ctx.read(x)))
    if exponent not in (*_POWERS, -0.5):
        not_described(ctx, "but for the exponents -2, -1, -0.5, 0, 0.5, 1, 2 and 3")
    return ctx.write(narrowed(ctx.read(x)).power(narrowed(ctx.float32(y))))
