"""The element-wise kernels that CUDA's functions alone do not give.

A kernel loads its tensors in the dtype of its result, even one without axes: every tensor is taken
to lie on the GPU. Python numbers lie on the host, and each kernel has its own way with them.
"""

from functools import partial
from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import DTYPE_FORMATS, FP32, HALF_DTYPES
from fakelowp.arithmetic.formula_text import FunctionName
from fakelowp.kernels.formulas import Binary
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.devices.torch_cuda.coverage import aten_name, cuda_kernel, note_unknown_kernel
from fakelowp.ops.devices.torch_cuda.functions.logarithms import power

_SIXTH = np.float32(1 / 6).item()
_CLAMPS = "clamp", "clamp_max", "clamp_min", "hardtanh"
_POWERS_WITH_KERNELS: dict[float, FunctionName] = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def _kernel_dtype(ctx: Context) -> Conversion:
    """The rounding to the dtype of the kernel that this node is, or is a float32 step of."""
    result = ctx.node.call.result
    return Conversion(result) if result and result != FP32 else ctx.numerics.storage


def _narrowed(ctx: Context, x: Array) -> Term:
    return ctx.read(x).rounded(_kernel_dtype(ctx))


def _are_float32(*inputs: Array) -> bool:
    return all(x.dtype == np.float32 for x in inputs)


def _has_tensors_to_narrow(ctx: Context) -> bool:
    first, second = ctx.node.call.argument(0), ctx.node.call.argument(1)
    are_tensors = all(isinstance(x, str) and x != "number" for x in (first, second))
    return are_tensors and first != second and _kernel_dtype(ctx) != ctx.numerics.storage


def _arithmetic(op: Binary, ctx: Context, a: Array, b: Array) -> Any:
    if aten_name(ctx) != op or not _has_tensors_to_narrow(ctx):
        return NotImplemented
    return ctx.binary(op, _narrowed(ctx, a).values, _narrowed(ctx, b).values)


cuda_kernel("Add")(partial(_arithmetic, "add"))
cuda_kernel("Sub")(partial(_arithmetic, "sub"))
cuda_kernel("Mul")(partial(_arithmetic, "mul"))


@cuda_kernel("MultiplyAdd")
def multiply_add(ctx: Context, b: Array, alpha: Array, a: Array) -> Any:
    if aten_name(ctx) == "addcmul" or not _has_tensors_to_narrow(ctx):
        return NotImplemented
    return ctx.write(_narrowed(ctx, b).fma(ctx.read(alpha), _narrowed(ctx, a)))


@cuda_kernel("Function")
def function(ctx: Context, x: Array, *, of: FunctionName) -> Array:
    """With this, PyTorch's exp2, expm1 and log1p are emulated, and do not run on the host."""
    return ctx.write(ctx.read(x).apply(of))


@cuda_kernel("Div")
def divide(ctx: Context, a: Array, b: Array) -> Any:
    """The host inverts a Python number, in float64, and the kernel multiplies."""
    if not _are_float32(a, b) or aten_name(ctx) not in ("", "div"):
        return NotImplemented
    divisor = ctx.node.call.argument(1)
    if isinstance(divisor, float):
        with np.errstate(divide="ignore", over="ignore"):
            return ctx.write(ctx.read(a) * np.float32(1 / np.float64(divisor)).item())
    if not ctx.node.aten and b.ndim == 0:
        return ctx.write(ctx.read(a) * (1 / ctx.read(b)))
    return ctx.write(_narrowed(ctx, a) / _narrowed(ctx, b))


@cuda_kernel("Mod")
def modulo(ctx: Context, a: Array, b: Array, *, fmod: int) -> Any:
    if not _are_float32(a, b):
        return NotImplemented
    divisor = _narrowed(ctx, b)
    rest = ctx.float32(np.fmod(_narrowed(ctx, a).values, divisor.values))  # It is exact.
    has_other_sign = (rest < 0) * (divisor >= 0) + (rest > 0) * (divisor < 0)
    return ctx.write(rest if fmod else (rest + divisor).where(has_other_sign, rest))


@cuda_kernel("Pow")
def raised(ctx: Context, x: Array, y: Array) -> Any:
    if x.dtype != np.float32:
        note_unknown_kernel(ctx, " of integers")
        return NotImplemented
    # ONNX lets the exponent have another dtype, and the result has that of the base.
    to = _kernel_dtype(ctx)
    if to.format == FP32 and ctx.dtypes[0] in HALF_DTYPES:
        to = Conversion(DTYPE_FORMATS[ctx.dtypes[0]])
    base = ctx.read(x).rounded(to)
    if ctx.node.aten:
        has_number = aten_name(ctx) == "rsqrt" or ctx.node.aten.endswith(".Tensor_Scalar")
    else:
        has_number = y.size == 1 and y.ndim <= x.ndim
    if has_number:
        return ctx.write(_raised_to_number(base, float(y.item()), to))
    return ctx.write(power(base, ctx.float32(y).rounded(to)))


def _raised_to_number(base: Term, number: float, to: Conversion) -> Term:
    if number in _POWERS_WITH_KERNELS:
        return base.apply(_POWERS_WITH_KERNELS[number])
    if number == 1:
        return base
    ctx = base.ctx
    # From here on, the exponent and each product have the tensor's own dtype.
    exponent = ctx.kernels.round(np.array([number], np.float32), to).item()
    square = (base * base).rounded(to)
    products: dict[float, Term] = {2: square, 3: square * base, -2: 1 / square}
    return products[exponent] if exponent in products else power(base, ctx.float32(exponent))


def _clamped(ctx: Context, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    """A value that equals a limit stays as it is, so -0 passes a limit of +0."""
    if aten_name(ctx) not in _CLAMPS or ctx.node.aten.endswith("Tensor") or not _are_float32(x):
        return NotImplemented
    y = ctx.read(x)
    if low is not None:
        y = y.where(y.equals(limit := ctx.read(low)), y.maximum(limit))
    if high is not None:
        y = y.where(y.equals(limit := ctx.read(high)), y.minimum(limit))
    return ctx.write(y)


cuda_kernel("Clip")(_clamped)


@cuda_kernel("Max")
def at_least(ctx: Context, x: Array, *limits: Array) -> Any:
    return _clamped(ctx, x, low=limits[0]) if len(limits) == 1 else NotImplemented


@cuda_kernel("Min")
def at_most(ctx: Context, x: Array, *limits: Array) -> Any:
    return _clamped(ctx, x, high=limits[0]) if len(limits) == 1 else NotImplemented


@cuda_kernel("Swish")
def swish(ctx: Context, x: Array, *, alpha: float) -> Any:
    if alpha != 1:
        note_unknown_kernel(ctx, " with an alpha")
    return NotImplemented


@cuda_kernel("Softplus")
def softplus(ctx: Context, x: Array) -> Any:
    """The ATen operator has a threshold of its own, which another node applies."""
    if aten_name(ctx) != "softplus":
        return NotImplemented
    return ctx.write(ctx.read(x).apply("exp").apply("log1p"))


def _ramp(x: Term) -> Term:
    return (x + 3).maximum(0).minimum(6)


@cuda_kernel("HardSwish")
def hard_swish(ctx: Context, x: Array) -> Array:
    v = ctx.read(x)
    return ctx.write(v * _ramp(v) * _SIXTH)


@cuda_kernel("HardSigmoid")
def hard_sigmoid(ctx: Context, x: Array, *, alpha: float, beta: float) -> Any:
    if (float(np.float32(alpha)), beta) != (_SIXTH, 0.5):
        note_unknown_kernel(ctx, " with another slope than 1/6")
        return NotImplemented
    return ctx.write(_ramp(ctx.read(x)) * _SIXTH)
