"""Draws the shapes, tensors and attributes of a case, and registers each operator's recipe.

A seed fixes a sequence of draws, so a recipe that reorders its draws changes every seed's cases.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from hypothesis import strategies as st
from onnx import helper

from fakelowp._types import Array
from fakelowp.arithmetic.profiles import Profile
from fakelowp.ops.core.catalog import domain_of, find_operator
from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.samples import Kind, Shape, sample

_Option = TypeVar("_Option")
_LONGEST_ROW = 40  # More than two of the widest vectors, so that loops and tails both run.


@dataclass
class CaseDrawer:
    """Hypothesis draws a kind and a seed per tensor, so that large tensors cost no more to draw."""

    from_strategy: st.DrawFn
    op_type: str
    profile: Profile
    kinds: Sequence[Kind]

    def integer(self, low: int, high: int) -> int:
        return self.from_strategy(st.integers(low, high))

    def choice(self, *options: _Option) -> _Option:
        return options[self.integer(0, len(options) - 1)]

    def flag(self) -> int:
        return self.integer(0, 1)

    def maybe(self, value: _Option) -> _Option | None:
        return self.choice(None, value)

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.integer(0, 2**32 - 1))

    def shape(self, min_rank: int = 0, max_rank: int = 4) -> Shape:
        rank = self.integer(min_rank, max_rank)
        limits = [_LONGEST_ROW if axis == rank - 1 else 5 for axis in range(rank)]
        return tuple(self.integer(1, limit) for limit in limits)

    def broadcastable(self, shape: Shape) -> Shape:
        """Draws a shape that broadcasts to `shape`."""
        return tuple(self.choice(n, n, 1) for n in shape[self.integer(0, len(shape)) :])

    def axis(self, rank: int) -> int:
        return self.integer(-rank, rank - 1)

    def axes(self, rank: int) -> list[int]:
        chosen = self.from_strategy(st.permutations(range(rank)))[: self.integer(1, rank)]
        return [axis - rank if self.flag() else axis for axis in chosen]

    def floats(self, shape: Shape) -> Array:
        format = self.choice(self.profile.storage, *self.profile.unit.inputs)
        return sample(self.rng(), self.choice(*self.kinds), shape, format)

    def integers(self, shape: Shape, low: int, high: int, dtype: type = np.int64) -> Array:
        return np.asarray(self.rng().integers(low, high + 1, shape), dtype)

    def booleans(self, shape: Shape) -> Array:
        return self.integers(shape, 0, 1, bool)

    def numbers(self, *shapes: Shape) -> list[Array]:
        """Draws one tensor per shape: usually all floats, sometimes all non-zero integers."""
        if self.integer(0, 4) < 4:
            return [self.floats(shape) for shape in shapes]
        return [self.integers(shape, -9, 9) | 1 for shape in shapes]

    def node(
        self,
        *inputs: Array | Sequence[int] | None,
        opset: int = 21,
        outputs: int = 1,
        labels: Sequence[Sequence[str]] = (),
        **attributes: Any,
    ) -> Case:
        """Makes a case of one node.

        Control inputs are always constants, and other inputs after the first sometimes are.
        """
        domain = domain_of(self.op_type)
        operator = find_operator(domain, self.op_type, opset)
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        tensors = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
        controls = {f"x{i}" for i in (operator.control_inputs if operator else ())}
        constants = {name for name in list(tensors)[1:] if name in controls or self.flag()}
        by_extent = {
            name: [str(n) for n in x.shape] for name, x in tensors.items() if name not in controls
        }
        axes = dict(zip(names, labels, strict=False)) or by_extent
        while names and not names[-1]:
            names.pop()
        results = [f"y{i}" for i in range(outputs)]
        node = helper.make_node(self.op_type, names, results, domain=domain, **attributes)
        return Case([node], tensors, results, opset, constants, axes)

    def node_with_list(
        self, x: Array, name: str, values: list[int], input_since: int, **rest: Any
    ) -> Case:
        """Passes `values` as the second input, or as the attribute `name` of an older opset."""
        if self.flag():
            rest[name] = values
            return self.node(x, opset=input_since - 1, **rest)
        return self.node(x, values, **rest)


Recipe: TypeAlias = Callable[[CaseDrawer], Case]
RECIPES: dict[str, Recipe] = {}


def recipe(*op_types: str) -> Callable[[Recipe], Recipe]:
    """Registers the function that draws the cases of these operators."""

    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(op_types, function))
        return function

    return register
