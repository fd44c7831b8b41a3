"""Element-wise operators, reductions and softmax, in float32."""

from collections.abc import Callable

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.kernels.protocol import Binary, Reduction, Unary
from fakelowp.kernels.reference import elementary
from fakelowp.kernels.reference.rounding import convert


def _in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *xs: np.asarray(function(*(x.astype(np.float64) for x in xs)), np.float32)


def _maximum(a: Array, b: Array) -> Array:
    """NaN wins, and +0 is above -0."""
    return np.where(np.isnan(a) | (a > b) | ((a == b) & np.signbit(b)), a, b)


_UNARY: dict[Unary, Callable[[Array], Array]] = {
    "identity": np.copy,
    "abs": np.abs,
    "neg": np.negative,
    "relu": lambda x: np.where(x < 0, np.float32(0), x),
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "round_away": lambda x: np.trunc(x) + np.copysign(np.abs(np.modf(x)[0]) >= 0.5, x),
    "sign": lambda x: np.sign(x) + np.float32(0),
    "sqrt": np.sqrt,
    "exp": _in_double(elementary.exp),
    "expm1": _in_double(elementary.expm1),
    "log": _in_double(elementary.log),
    "log1p": _in_double(elementary.log1p),
    "tanh": _in_double(elementary.tanh),
    "sigmoid": _in_double(elementary.sigmoid),
    "softplus": _in_double(elementary.softplus),
    "erf": _in_double(elementary.erf),
    "sin": _in_double(elementary.sin),
    "cos": _in_double(elementary.cos),
}

_BINARY: dict[Binary, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": _maximum,
    "min": lambda a, b: -_maximum(-a, -b),
    "pow": _in_double(elementary.pow),
}


def unary(op: Unary, x: Floats, read: Conversion, write: Conversion) -> Floats:
    return convert(_UNARY[op](convert(x, read)), write)


def binary(op: Binary, a: Floats, b: Floats, read: Conversion, write: Conversion) -> Floats:
    return convert(_BINARY[op](convert(a, read), convert(b, read)), write)


def _fold(ufunc: np.ufunc, x: Array) -> Array:
    # Unlike reduce, which adds pairwise, accumulate has to go in order.
    start = np.full((x.shape[0], 1, x.shape[2]), ufunc.identity, np.float32)
    return np.array(ufunc.accumulate(np.concatenate([start, x], axis=1), axis=1)[:, -1])


def _largest(x: Array) -> Array:
    largest: Array = x.max(axis=1, initial=-np.inf)
    has_positive_zero: Array = ((x == 0) & ~np.signbit(x)).any(axis=1)
    return np.where(has_positive_zero, np.abs(largest), largest)


_REDUCTIONS: dict[Reduction, Callable[[Array], Array]] = {
    "sum": lambda x: _fold(np.add, x),
    "prod": lambda x: _fold(np.multiply, x),
    "max": _largest,
    "min": lambda x: -_largest(-x),
}


def reduce(op: Reduction, x: Floats, read: Conversion, write: Conversion) -> Floats:
    return convert(_REDUCTIONS[op](convert(x, read)), write)


def softmax(x: Floats, read: Conversion, write: Conversion) -> Floats:
    x = convert(x, read)
    powers = unary("exp", x - _largest(x[..., None]), TO_FP32, TO_FP32)
    return convert(powers / _fold(np.add, powers[..., None]), write)
