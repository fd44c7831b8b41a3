"""The table of lowerings.

A lowering takes a Call and then ATen's arguments, with tensors as a builder's values. It raises
NotImplementedError for a form that it does not cover.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from fakelowp.arithmetic.formats import is_float
from fakelowp.graph.builders import Builder, Eager, Spec, Symbol, Value
from fakelowp.torch._private import OpOverload, schema, tree_leaves
from fakelowp.torch.tensors import is_plain, spec_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

_LOWERINGS: dict[str, Callable[..., Any]] = {}
MOVES: set[str] = set()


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

    def cast(self, x: Any, dtype: np.dtype[Any] | None = None) -> Value:
        """A tensor or a Python number in `dtype`, by default the result's. None stays None."""
        dtype = self.result.dtype if dtype is None else dtype
        if isinstance(x, Symbol | np.ndarray):
            return x if x.dtype == dtype else self.op("CastLike", x, np.zeros((), dtype))
        if x is None:
            return None
        scalar = np.array(x).astype(dtype)
        saturates = isinstance(self.builder, Eager) and is_float(dtype)
        return self.builder.ctx.saturated(scalar) if saturates else scalar  # type: ignore[attr-defined]

    def reshape(self, x: Value, shape: Sequence[int | None] | None = None) -> Value:
        shape = tuple(self.result.shape if shape is None else shape)
        return x if x.shape == shape else self.op("Reshape", x, ints(shape), allowzero=1)

    def expand(self, x: Value, shape: Sequence[int | None] | None = None) -> Value:
        shape = tuple(self.result.shape if shape is None else shape)
        return x if x.shape == shape else self.op("Expand", x, ints(shape))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis % x.ndim for axis in order]
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)


def ints(values: Any) -> Value:
    return np.array(values, np.int64)


def lowering(names: str, moves: bool = False) -> Callable[[_Function], _Function]:
    """A name without an overload stands for every overload that has no `out` argument."""

    def register(function: _Function) -> _Function:
        _LOWERINGS.update(dict.fromkeys(names.split(), function))
        MOVES.update(name.partition(".")[0] for name in names.split() if moves)
        return function

    return register


def lowering_of(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return None
    if any(argument.is_out for argument in schema(target).arguments):
        return None
    return _LOWERINGS.get(target.__name__) or _LOWERINGS.get(target.__name__.partition(".")[0])


def lower(
    builder: Builder, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any
) -> Any:
    """`example` is what PyTorch returns, with real or fake tensors. Gives a value or a list."""
    function = lowering_of(target)
    tensors = [leaf for leaf in tree_leaves(example) if leaf is not None]
    if (
        function is None
        or not tensors
        or not all(isinstance(t, torch.Tensor) and is_plain(t) for t in tensors)
    ):
        raise NotImplementedError("fakelowp has no such operator")
    several = isinstance(example, list | tuple)
    specs = [None if t is None else spec_of(t) for t in (example if several else [example])]
    lowered = function(Call(builder, target, specs), *args, **kwargs)
    return list(lowered) if several else lowered
