"""Reductions over axes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fakelowp.kernels.protocol import Array
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import operator
from fakelowp.ops.standard.checks import integers
from fakelowp.ops.standard.elementwise import as_stored
from fakelowp.ops.terms import Term

_Axes = tuple[int, ...]


def _limits(x: Array) -> tuple[int, int]:
    return (0, 1) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


# ONNX's name: the formula for floats, and the one for integers.
_REDUCTIONS: dict[str, tuple[Callable[[Term, _Axes], Term], Callable[[Array, _Axes], Array]]] = {
    "ReduceL2": (
        lambda x, axes: (x * x).reduce("sum", axes).apply("sqrt"),
        lambda x, axes: np.sqrt(np.square(x, dtype=np.int64).sum(axes, keepdims=True)),
    ),
    "ReduceMax": (
        lambda x, axes: x.reduce("max", axes),
        lambda x, axes: x.max(axes, keepdims=True, initial=_limits(x)[0]),
    ),
    "ReduceMean": (Term.mean, lambda x, axes: x.mean(axes, keepdims=True)),
    "ReduceMin": (
        lambda x, axes: x.reduce("min", axes),
        lambda x, axes: x.min(axes, keepdims=True, initial=_limits(x)[1]),
    ),
    "ReduceProd": (
        lambda x, axes: x.reduce("prod", axes),
        lambda x, axes: x.prod(axes, keepdims=True),
    ),
    "ReduceSum": (
        lambda x, axes: x.reduce("sum", axes),
        lambda x, axes: x.sum(axes, keepdims=True),
    ),
}


def _reduce(
    name: str,
    on: Machine,
    x: Array,
    axes_input: Array | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    every_axis = range(0 if noop_with_empty_axes else x.ndim)
    folded = normalize_axis_tuple(axes or integers(axes_input) or tuple(every_axis), x.ndim)
    on_floats, on_integers = _REDUCTIONS[name]
    if x.dtype == np.float32:
        result = on.write(on_floats(on.read(x), folded))
    else:
        result = np.asarray(on_integers(x, folded), x.dtype)
    return result if keepdims else result.squeeze(folded)


def _position_of(
    extreme: Callable[..., Array],
    on: Machine,
    x: Array,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Array:
    x = as_stored(on, x)
    if select_last_index:
        return np.asarray(
            x.shape[axis] - 1 - extreme(np.flip(x, axis), axis, keepdims=bool(keepdims))
        )
    return extreme(x, axis, keepdims=bool(keepdims))


for _name in _REDUCTIONS:
    operator(_name, parameters=[1])(partial(_reduce, _name))
operator("ArgMax")(partial(_position_of, np.argmax))
operator("ArgMin")(partial(_position_of, np.argmin))
