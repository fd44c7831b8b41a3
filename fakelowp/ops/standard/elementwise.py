"""Element-wise arithmetic, comparisons and logic. Integers take NumPy's exact operations."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.kernels.protocol import Binary, Unary
from fakelowp.ops.core.checks import check_float, check_same_dtype
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator


def _check_divisor(b: Array) -> None:
    if not b.all():
        raise ValueError("an integer is divided by zero")


def _divide_toward_zero(a: Array, b: Array) -> Array:
    _check_divisor(b)
    return np.asarray((a - np.fmod(a, b)) // b)


# ONNX's name: the kernel for floats, and the function for integers if they are allowed.
_UNARY: dict[str, tuple[Unary, Callable[[Array], Array] | None]] = {
    "Abs": ("abs", np.abs),
    "Ceil": ("ceil", None),
    "Cos": ("cos", None),
    "Erf": ("erf", None),
    "Exp": ("exp", None),
    "Floor": ("floor", None),
    "Log": ("log", None),
    "Neg": ("neg", np.negative),
    "Relu": ("relu", lambda x: np.maximum(x, 0)),
    "Round": ("rint", None),
    "Sigmoid": ("sigmoid", None),
    "Sign": ("sign", np.sign),
    "Sin": ("sin", None),
    "Softplus": ("softplus", None),
    "Sqrt": ("sqrt", None),
    "Tanh": ("tanh", None),
}

_BINARY: dict[str, tuple[Binary, Callable[[Array, Array], Array]]] = {
    "Add": ("add", np.add),
    "Div": ("div", _divide_toward_zero),
    "Max": ("max", np.maximum),
    "Min": ("min", np.minimum),
    "Mul": ("mul", np.multiply),
    "Sub": ("sub", np.subtract),
}

_PREDICATES: dict[str, np.ufunc] = {
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}


def _unary(name: str, ctx: Context, x: Array) -> Array:
    kernel, on_integers = _UNARY[name]
    if on_integers and x.dtype.kind in "iu":
        return on_integers(x)
    check_float(x)
    return ctx.unary(kernel, x)


def _binary(name: str, ctx: Context, *inputs: Array) -> Array:
    """Max and Min take any number of inputs; they only select, so folding rounds nothing twice."""
    kernel, on_integers = _BINARY[name]
    check_same_dtype(*inputs)
    if inputs[0].dtype != np.float32:
        return reduce(on_integers, inputs)
    return reduce(partial(ctx.binary, kernel), inputs) if inputs[1:] else ctx.store(inputs[0])


def _predicate(name: str, ctx: Context, *inputs: Array) -> Array:
    check_same_dtype(*inputs)
    return np.asarray(_PREDICATES[name](*(ctx.store_if_float(x) for x in inputs)))


for _table, _function in (_UNARY, _unary), (_BINARY, _binary), (_PREDICATES, _predicate):
    for _name in _table:
        operator(_name)(partial(_function, _name))


@operator("IsInf")
def is_inf(ctx: Context, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = ctx.store(x)
    return np.asarray(np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative)))


@operator("Pow")
def power(ctx: Context, x: Array, y: Array) -> Array:
    if x.dtype == np.float32:
        if y.dtype == np.float32:
            return ctx.binary("pow", x, y)
        return ctx.write(ctx.read(x).power(ctx.float32(y)))
    if y.dtype == np.float32:
        return ctx.float32(x).power(ctx.read(y)).values.astype(x.dtype)
    # A negative power of an integer truncates to 0, unless that integer is 1 or -1.
    whole = np.power(x, np.abs(y).astype(x.dtype))
    return np.where((y < 0) & (np.abs(x) != 1), 0, whole)


@operator("Reciprocal")
def reciprocal(ctx: Context, x: Array) -> Array:
    check_float(x)
    return ctx.write(1 / ctx.read(x))


@operator("Sum")
def add_all(ctx: Context, *inputs: Array) -> Array:
    check_float(*inputs)
    return ctx.write(sum(map(ctx.read, inputs[1:]), start=ctx.read(inputs[0])))


@operator("Mean")
def mean(ctx: Context, *inputs: Array) -> Array:
    check_float(*inputs)
    return ctx.write(sum(map(ctx.read, inputs[1:]), start=ctx.read(inputs[0])) / len(inputs))


@operator("Mod")
def modulo(ctx: Context, a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    check_same_dtype(a, b)
    remainder = np.fmod if fmod else np.mod
    if a.dtype != np.float32:
        _check_divisor(b)
        return np.asarray(remainder(a, b))
    # fmod is exact, and mod adds one IEEE addition to it: there is nothing for a kernel to define.
    return ctx.store(np.asarray(remainder(ctx.store(a), ctx.store(b))))


@operator("Clip")
def clip(ctx: Context, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = _binary("Max", ctx, x) if low is None else _binary("Max", ctx, x, low)
    return x if high is None else _binary("Min", ctx, x, high)
