"""Calls a user's kernel: a Python function, or a C function that ctypes has loaded."""

import ctypes
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fakelowp._types import Array, Shape
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.ops.core.registry import Operator
from fakelowp.testing.lone_kernels.forms import FORMS

_C_FLOATS = ctypes.c_float, ctypes.c_double
# What array libraries call the attributes that a kernel is most likely to take.
_SYNONYMS = {"eps": "epsilon", "causal": "is_causal"}


def _positional(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def fewest_inputs(operator: Operator) -> int:
    if operator.name in ("Add", "Sub", "Mul", "Div", "Max", "Min"):  # These take `*inputs`.
        return 2
    return max(sum(p.default is p.empty for p in _positional(operator.function)[1:]), 1)


class PythonKernel:
    """`counts` are the numbers of inputs that it takes, and `keywords` gives its parameter for each
    attribute that it takes."""

    def __init__(self, function: Callable[..., Any], operator: Operator) -> None:
        self._function, self.keywords = function, dict[str, str]()
        fewest = getattr(function, "nin", None) or fewest_inputs(operator)
        self.counts = range(fewest, fewest + 1)
        if isinstance(function, np.ufunc) or inspect.isbuiltin(function):
            return
        parameters = inspect.signature(function).parameters.values()
        for name in (p.name for p in parameters):
            if (attribute := _SYNONYMS.get(name, name)) in operator.keywords:
                self.keywords[attribute] = name
        inputs = [p for p in _positional(function) if p.name not in self.keywords.values()]
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            self.counts = range(sum(p.default is p.empty for p in inputs), len(inputs) + 1)

    def __call__(
        self,
        attributes: Mapping[str, Any],
        inputs: Sequence[Array | None],
        shape: Shape | None = None,
        extents: Shape = (),
    ) -> Array:
        keywords = {
            name: attributes[key] for key, name in self.keywords.items() if key in attributes
        }
        copies = [None if x is None else np.array(x, order="C") for x in inputs]
        with np.errstate(all="ignore"):  # Overflow and NaN are what many cases are about.
            returned = self._function(*copies, **keywords)
        if returned is None:
            raise TypeError("the function returned None; it must return its result")
        y = to_numpy(returned, "the function's result").copy()
        if shape is not None and y.shape != shape:
            raise ValueError(f"the function's result has shape {y.shape} instead of {shape}")
        return y


class CKernel:
    """Either takes and returns floats, or takes pointers to its inputs and to its result, then the
    extents, and last any of the operator's float attributes."""

    def __init__(self, function: Any, operator: Operator, dtype: np.dtype[Any]) -> None:
        self._function, self._types = function, list(function.argtypes or ())
        if (form := FORMS.get(operator.name)) is None:
            raise ValueError(
                f"{operator.name} has no convention for C; wrap the function in Python"
            )
        self.keywords: dict[str, str] = {}
        pointers = [kind for kind in self._types if _is_pointer(kind)]
        self._on_scalars = form.extents == ("count",) and function.restype in _C_FLOATS
        if self._on_scalars and self._types and all(kind in _C_FLOATS for kind in self._types):
            self.counts = range(len(self._types), len(self._types) + 1)
            return

        self._on_scalars, self.counts = False, range(len(pointers) - 1, len(pointers))
        floats = [name for name, value in operator.defaults.items() if isinstance(value, float)]
        extents = self._types[len(pointers) :][: len(form.extents)]
        last = self._types[len(pointers) + len(extents) :]
        if (
            len(pointers) < 2
            or pointers != self._types[: len(pointers)]
            or len(extents) < len(form.extents)
            or any(kind in _C_FLOATS for kind in extents)
            or len(last) > len(floats)
            or any(kind not in _C_FLOATS for kind in last)
        ):
            raise TypeError(
                f"set the function's argtypes: for {operator.name}, a pointer to each input, one to"
                f" the result, and the integers {', '.join(form.extents)}"
                + (f"; then optionally the floats {', '.join(floats)}" if floats else "")
            )
        if wrong := {_item_size(kind) for kind in pointers} - {None, dtype.itemsize}:
            raise TypeError(
                f"the function takes elements of {wrong.pop()} bytes, but its arrays are {dtype};"
                " give their dtype="
            )
        self.keywords = {name: name for name in floats[: len(last)]}

    def __call__(
        self,
        attributes: Mapping[str, Any],
        inputs: Sequence[Any],
        shape: Shape | None = None,
        extents: Shape = (),
    ) -> Array:
        if self._on_scalars:
            return np.array(list(map(self._function, *(x.astype(float).tolist() for x in inputs))))
        y = np.full(shape or (), np.nan, inputs[0].dtype)  # What it does not write then shows.
        arrays = [*(np.array(x, order="C") for x in inputs), y]
        floats = (attributes[name] for name in self.keywords)
        self._function(*map(_argument, self._types, arrays), *extents, *floats)
        return y


def _is_pointer(kind: type) -> bool:
    return issubclass(kind, ctypes._Pointer | ctypes.c_void_p)  # NumPy's ndpointer is the second.


def _item_size(kind: Any) -> int | None:
    if issubclass(kind, ctypes._Pointer):
        return ctypes.sizeof(kind._type_)
    dtype = getattr(kind, "_dtype_", None)
    return None if dtype is None else int(dtype.itemsize)


def _argument(kind: Any, x: Array) -> Any:
    if hasattr(kind, "_dtype_"):
        return x.view(kind._dtype_ or x.dtype)
    return x.ctypes.data_as(kind)
