"""Formulas and reductions, in float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fakelowp._types import Array, Floats, Shape
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import HALF_DTYPE_OF
from fakelowp.kernels.formulas import (
    Binary,
    Comparison,
    Fold,
    Formula,
    LookUp,
    Opcode,
    Reduction,
    Unary,
)
from fakelowp.kernels.reference.formulas import cpu_libraries, elementary, row_sums
from fakelowp.kernels.reference.formulas.mufu import mufu
from fakelowp.kernels.reference.rounding import convert, fma


def _in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *xs: np.asarray(function(*(x.astype(np.float64) for x in xs)), np.float32)


def _maximum(a: Array, b: Array) -> Array:
    """NaN wins, and +0 is above -0."""
    return np.where(np.isnan(a) | (a > b) | ((a == b) & np.signbit(b)), a, b)


def _exponent(x: Array) -> Array:
    """floor(log2 |x|)."""
    return np.select([x == 0, np.isfinite(x)], [-np.inf, np.frexp(x)[1] - 1], np.abs(x))


def _scaled(x: Array, n: Array) -> Array:
    """x * 2^n, with n rounded to an integer. No shift beyond 300 can change a float32."""
    shift = np.rint(np.clip(np.nan_to_num(n), -300, 300)).astype(np.int32)
    return np.where(np.isnan(n), n, np.ldexp(x, shift))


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
    "tan": _in_double(elementary.tan),
    "asin": _in_double(elementary.asin),
    "acos": _in_double(elementary.acos),
    "atan": _in_double(elementary.atan),
    "sinh": _in_double(elementary.sinh),
    "cosh": _in_double(elementary.cosh),
    "asinh": _in_double(elementary.asinh),
    "acosh": _in_double(elementary.acosh),
    "atanh": _in_double(elementary.atanh),
    "exponent": _exponent,
    "glibc_exp": _in_double(cpu_libraries.glibc_exp),
    "mkl_sin": _in_double(cpu_libraries.mkl_sin),
    "mkl_cos": _in_double(cpu_libraries.mkl_cos),
}

_BINARY: dict[Binary, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": _maximum,
    "min": lambda a, b: -_maximum(-a, -b),
    "pow": _in_double(elementary.pow),
    "copysign": lambda a, b: np.copysign(a, np.where(np.isnan(b), 1, b)),
    "scale": _in_double(_scaled),
}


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


def _reduce_rows(fold: Fold, x: Array, *other: Array) -> Array:
    match fold.op:
        case "sum":
            return row_sums.sum_rows(fold.order, x)
        case "dot":
            return row_sums.dot_rows(fold.order, x, *other)
        case "running_mean":
            return row_sums.running_moments(fold.order, x).mean
        case "running_squares":
            return row_sums.running_moments(fold.order, x).squares
    lines = x.reshape(math.prod(x.shape[:-1]), x.shape[-1], 1)
    return _REDUCTIONS[fold.op](lines).reshape(*x.shape[:-1], 1)


def _look_up(table: LookUp, x: Array) -> Array:
    values = table.array
    if table.key:
        return np.asarray(values[x.astype(HALF_DTYPE_OF[table.key]).view(np.uint16)])
    index = np.clip(np.nan_to_num(x), 0, len(values) - 1).astype(np.intp)
    return np.where(np.isnan(x), x, values[index])


_COMPARISONS: dict[Comparison, np.ufunc] = {
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
}


def _value_of(opcode: Opcode, detail: Any, operands: Sequence[Array], shape: Shape) -> Array:
    match opcode:
        case "constant":
            return np.array(detail, np.uint32).view(np.float32)
        case "unary":
            return _UNARY[detail](*operands)
        case "binary":
            return _BINARY[detail](*operands)
        case "mufu":
            return mufu(detail, operands[0])
        case "fma":
            return fma(operands[0], operands[1], operands[2], detail)
        case "compare":
            return np.asarray(_COMPARISONS[detail](*operands))
        case "select":
            return np.where(operands[0] != 0, operands[1], operands[2])
        case "convert":
            return convert(operands[0], detail)
        case "look_up":
            return _look_up(detail, *operands)
    return _reduce_rows(detail, *(np.broadcast_to(x, shape) for x in operands))


def evaluate(
    formula: Formula, inputs: Sequence[Array], dtypes: Sequence[np.dtype[Any]] = ()
) -> list[Array]:
    """One instruction after another, each on whole arrays."""
    shapes = [x.shape for x in inputs]
    shape = np.broadcast_shapes(*shapes)
    last_reader = {i: n for n, x in enumerate(formula.instructions) for i in x.operands}
    values: dict[int, Array] = {}
    for number, (opcode, detail, operands) in enumerate(formula.instructions):
        arguments = [values[i] for i in operands]
        value = inputs[detail] if opcode == "load" else _value_of(opcode, detail, arguments, shape)
        values[number] = np.asarray(value, np.float32)
        for done in {i for i in operands if last_reader[i] == number} - set(formula.outputs):
            del values[done]
    dtypes = dtypes or [np.dtype(np.float32)] * len(formula.outputs)
    results = zip(formula.outputs, formula.output_shapes(shapes), dtypes, strict=True)
    return [np.broadcast_to(values[i], its).astype(dtype, order="C") for i, its, dtype in results]
