"""Nodes that compute a size from the shapes of the inputs. No profile rounds them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import sympy
from torch.fx import Node

from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Recorder, Spec, Symbol, Value
from fakelowp.torch.export.dynamic.axes import Axes, Expression, solved

INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)

# By the names of SymPy's functions and of PyTorch's. Each takes any number of operands.
_FOLDS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Mod": "Mod", "PythonMod": "Mod"}
_OF_FLOATS = {
    "CeilToInt": "Ceil",
    "FloatTrueDiv": "Div",
    "FloorToInt": "Floor",
    "IntTrueDiv": "Div",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "ToFloat": "Identity",
    "TruncToInt": "Identity",
}


class Sizes:
    """Each is kept as a vector of one element, and is computed once."""

    def __init__(self, recorder: Recorder, axes: Axes, inputs: dict[Node, Value]) -> None:
        self._recorder, self._axes, self._inputs = recorder, axes, inputs
        self._made: dict[Any, Value] = {}

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """Records sizes in their own scope, so that no selector takes them for the operator."""
        recorder = self._recorder
        before, recorder.scope, recorder.metadata = (recorder.scope, recorder.metadata), "size", {}
        try:
            yield
        finally:
            recorder.scope, recorder.metadata = before

    def op(
        self, op_type: str, *inputs: Value, like: Spec | None = None, **attributes: Any
    ) -> Value:
        """The result is `like` the first input, unless that says otherwise."""
        like = like or Spec(inputs[0].dtype, inputs[0].shape)
        with self._apart():
            return self._recorder.op(op_type, *inputs, specs=[like], **attributes)

    def cast(self, x: Value, dtype: np.dtype[Any]) -> Value:
        if not isinstance(x, Symbol) or x.dtype == dtype:
            return x if isinstance(x, Symbol) else x.astype(dtype)
        return self.op("CastLike", x, np.zeros((), dtype), like=Spec(dtype, x.shape))

    def vector(self, sizes: Sequence[Any]) -> Value:
        key = tuple(map(self._axes.settled, sizes))
        if key not in self._made:
            parts = [self._of(size) for size in key]
            if not any(isinstance(part, Symbol) for part in parts):
                return np.array(key, INT64)
            like = Spec(INT64, (len(parts),))
            self._made[key] = self.op("Concat", *parts, axis=0, like=like) if key[1:] else parts[0]
        return self._made[key]

    def scalar(self, size: Any, dtype: np.dtype[Any] = INT64) -> Value:
        x = self.cast(self._of(self._axes.settled(size)), dtype)
        return self.op("Squeeze", x, like=Spec(dtype, ())) if isinstance(x, Symbol) else x[0, ...]

    def _of(self, size: Expression) -> Value:
        if size.is_number:
            return np.array([size], INT64 if size.is_Integer else _FLOAT64)
        if size not in self._made:
            self._made[size] = self._of_symbol(size) if size.is_Symbol else self._of_function(size)
        return self._made[size]

    def _of_symbol(self, symbol: Expression) -> Value:
        if symbol not in self._axes.first:
            raise Unsupported("a size depends on data")
        node, position, size = self._axes.first[symbol]
        like = Spec(INT64, (1,))
        found = self.op("Shape", self._inputs[node], start=position, end=position + 1, like=like)
        self._made[stand_in := sympy.Dummy(integer=True)] = found
        numerator, denominator = sympy.fraction(sympy.together(solved(size, symbol, stand_in)))
        whole = self._of(numerator)
        return whole if denominator == 1 else self.op("Div", whole, self._of(denominator))

    def _of_function(self, size: Expression) -> Value:
        name, arguments = type(size).__name__, size.args
        if name in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] > 0:
            name, arguments = "Mul", [arguments[0]] * int(arguments[1])
        if name == "FloatPow" and arguments[1].is_number and abs(float(arguments[1])) == 0.5:
            root = self.op("Sqrt", self.cast(self._of(arguments[0]), _FLOAT64))
            return root if arguments[1] > 0 else self.op("Div", np.ones(1), root)
        parts = [self._of(argument) for argument in arguments]
        if name in _OF_FLOATS or any(part.dtype == _FLOAT64 for part in parts):
            parts = [self.cast(part, _FLOAT64) for part in parts]
        if name in _FOLDS:
            result = reduce(lambda a, b: self.op(_FOLDS[name], a, b), parts)
        elif name in ("FloorDiv", "CleanDiv"):  # ONNX's Div truncates.
            result = self.op("Div", self.op("Sub", parts[0], self.op("Mod", *parts)), parts[1])
        elif name in _OF_FLOATS:
            result = self.op(_OF_FLOATS[name], *parts)
        else:
            raise Unsupported(f"the size {size} has no ONNX form")
        return self.cast(result, INT64) if size.is_integer else result
