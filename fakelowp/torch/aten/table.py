"""The table of lowerings.

A lowering takes a Call and then ATen's arguments, with tensors as a builder's values. It raises
Unsupported for a form that it does not cover.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from fakelowp.graph.builders import Builder, Spec, Symbol, Value
from fakelowp.ops.core.implementations.operators import find_implementation
from fakelowp.torch._private import OpOverload, schema

_Function = TypeVar("_Function", bound=Callable[..., Any])

# When a lowering's nodes are the float32 steps of one kernel, and not each rounded like a node of
# their own: never; if its tensors' dtypes differ; then too if it has a number or a tensor without
# axes for an operand; or always.
InSteps = Literal["never", "mixed", "scalars", "always"]
# From the leaves of a call's arguments.
ChooseSteps = Callable[[Sequence[Any]], InSteps]

NAMESPACES = "aten", "fakelowp", "prims"


class Lowering(NamedTuple):
    function: Callable[..., Any]
    in_steps: InSteps | ChooseSteps


_LOWERINGS: dict[str, Lowering] = {}
MOVES: set[str] = set()


class Number(Symbol):
    """A Python number that is an input of the graph, so that the graph serves for any value."""


@dataclass
class Call:
    """One use of an operator, whose results PyTorch has already described."""

    builder: Builder
    target: OpOverload
    results: Sequence[Spec | None]

    @property
    def result(self) -> Spec:
        return next(spec for spec in self.results if spec)

    def op(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        return self.builder.op(op_type, *inputs, **attributes)

    def device_has(self, op_type: str) -> bool:
        """Whether the profile has an implementation of its own of an operator that ONNX lacks."""
        profile = self.builder.profile
        return bool(profile and find_implementation(profile.resolve(), op_type))

    def cast(self, x: Any, dtype: np.dtype[Any] | None = None) -> Value:
        """A tensor or a Python number in `dtype`, by default the result's. None stays None."""
        dtype = self.result.dtype if dtype is None else dtype
        if isinstance(x, Symbol | np.ndarray):
            if x.dtype == dtype:
                return x
            return self.op("CastLike", x, np.zeros((), dtype), **cast_attributes(dtype))
        return None if x is None else np.array(x).astype(dtype)

    def reshape(self, x: Value, shape: Sequence[int | None] | None = None) -> Value:
        shape = tuple(self.result.shape if shape is None else shape)
        return x if x.shape == shape else self.op("Reshape", x, ints(shape), allowzero=1)

    def expand(self, x: Value, shape: Sequence[int | None] | None = None) -> Value:
        shape = tuple(self.result.shape if shape is None else shape)
        return x if x.shape == shape else self.op("Expand", x, ints(shape))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis % x.ndim for axis in order]
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)


def cast_attributes(dtype: np.dtype[Any]) -> dict[str, Any]:
    """ONNX's casts saturate at every 8-bit float, and PyTorch's only at e4m3fn."""
    if dtype.name == "float8_e8m0fnu":
        return {"saturate": 0, "round_mode": "nearest"}
    overflows = dtype.name.startswith("float8") and dtype.name != "float8_e4m3fn"
    return {"saturate": 0} if overflows else {}


def ints(values: Any) -> Value:
    return np.array(values, np.int64)


def lowering(
    *names: str, moves: bool = False, in_steps: InSteps | ChooseSteps = "never"
) -> Callable[[_Function], _Function]:
    """A name without an overload stands for every overload that has no `out` argument."""

    def register(function: _Function) -> _Function:
        _LOWERINGS.update(dict.fromkeys(names, Lowering(function, in_steps)))
        if moves:
            MOVES.update(name.partition(".")[0] for name in names)
        return function

    return register


def base_name(op: OpOverload) -> str:
    """The name without overload or in-place mark: "add" for `aten.add_.Scalar`."""
    return op.__name__.partition(".")[0].removesuffix("_")


@cache
def lowering_of(target: Any) -> Lowering | None:
    if not isinstance(target, OpOverload) or target.namespace not in NAMESPACES:
        return None
    if any(argument.is_out for argument in schema(target).arguments):
        return None
    if target.namespace != "aten":
        return _LOWERINGS.get(str(target).rpartition(".")[0])
    return _LOWERINGS.get(target.__name__) or _LOWERINGS.get(target.__name__.partition(".")[0])
