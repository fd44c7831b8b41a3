"""Element-wise arithmetic, comparisons and logic. Integers take NumPy's exact operations."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import numpy as np

from fakelowp.kernels.protocol import Array, Binary, Unary
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import operator
from fakelowp.ops.standard.checks import check_float, check_same_dtype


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


def _unary(name: str, on: Machine, x: Array) -> Array:
    kernel, on_integers = _UNARY[name]
    if on_integers and x.dtype.kind in "iu":
        return on_integers(x)
    check_float(x)
    return on.unary(kernel, x)


def _binary(name: str, on: Machine, *inputs: Array) -> Array:
    """Max and Min take any number of inputs; they only select, so folding rounds nothing twice."""
    kernel, on_integers = _BINARY[name]
    check_same_dtype(*inputs)
    if inputs[0].dtype != np.float32:
        return reduce(on_integers, inputs)
    return reduce(partial(on.binary, kernel), inputs) if inputs[1:] else on.rounded(inputs[0])


def as_stored(on: Machine, x: Array) -> Array:
    """What a comparison sees."""
    return on.rounded(x) if x.dtype == np.float32 else x


def _predicate(name: str, on: Machine, *inputs: Array) -> Array:
    check_same_dtype(*inputs)
    return np.asarray(_PREDICATES[name](*(as_stored(on, x) for x in inputs)))


for _table, _function in (_UNARY, _unary), (_BINARY, _binary), (_PREDICATES, _predicate):
    for _name in _table:
        operator(_name)(partial(_function, _name))


@operator("IsInf")
def is_inf(on: Machine, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = on.rounded(x)
    return np.asarray(np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative)))


@operator("Pow")
def power(on: Machine, x: Array, y: Array) -> Array:
    if x.dtype == np.float32:
        if y.dtype == np.float32:
            return on.binary("pow", x, y)
        return on.write(on.read(x).power(on.exact(y)))
    if y.dtype == np.float32:
        return on.exact(x).power(on.read(y)).values.astype(x.dtype)
    # A negative power of an integer truncates to 0, unless that integer is 1 or -1.
    whole = np.power(x, np.abs(y).astype(x.dtype))
    return np.where((y < 0) & (np.abs(x) != 1), 0, whole)


@operator("Reciprocal")
def reciprocal(on: Machine, x: Array) -> Array:
    check_float(x)
    return on.write(1 / on.read(x))


@operator("Sum")
def add_all(on: Machine, *inputs: Array) -> Array:
    check_float(*inputs)
    return on.write(sum(map(on.read, inputs[1:]), start=on.read(inputs[0])))


@operator("Mean")
def mean(on: Machine, *inputs: Array) -> Array:
    check_float(*inputs)
    return on.write(sum(map(on.read, inputs[1:]), start=on.read(inputs[0])) / len(inputs))


@operator("Mod")
def modulo(on: Machine, a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    check_same_dtype(a, b)
    remainder = np.fmod if fmod else np.mod
    if a.dtype != np.float32:
        _check_divisor(b)
        return np.asarray(remainder(a, b))
    # fmod is exact, and mod adds one IEEE addition to it: there is nothing for a kernel to define.
    return on.rounded(np.asarray(remainder(on.rounded(a), on.rounded(b))))


@operator("Clip")
def clip(on: Machine, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = _binary("Max", on, x) if low is None else _binary("Max", on, x, low)
    return x if high is None else _binary("Min", on, x, high)
