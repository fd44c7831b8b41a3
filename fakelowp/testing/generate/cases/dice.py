"""The vocabulary in which each operator's cases are drawn."""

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
class Dice:
    """Hypothesis draws a kind and a seed per tensor, so that large tensors cost no more to draw."""

    draw: st.DrawFn
    op_type: str
    profile: Profile
    kinds: Sequence[Kind]

    def integer(self, low: int, high: int) -> int:
        return self.draw(st.integers(low, high))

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
        return tuple(
            self.integer(1, _LONGEST_ROW if axis == rank - 1 else 5) for axis in range(rank)
        )

    def stretchable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        return tuple(self.choice(n, n, 1) for n in shape[self.integer(0, len(shape)) :])

    def axis(self, rank: int) -> int:
        return self.integer(-rank, rank - 1)

    def axes(self, rank: int) -> list[int]:
        chosen = self.draw(st.permutations(range(rank)))[: self.integer(1, rank)]
        return [axis - rank * self.flag() for axis in chosen]

    def floats(self, shape: Shape) -> Array:
        format = self.choice(self.profile.storage, *self.profile.unit.inputs)
        return sample(self.rng(), self.choice(*self.kinds), shape, format)

    def integers(self, shape: Shape, low: int, high: int, dtype: type = np.int64) -> Array:
        return np.asarray(self.rng().integers(low, high + 1, shape), dtype)

    def booleans(self, shape: Shape) -> Array:
        return self.integers(shape, 0, 1, bool)

    def numbers(self, *shapes: Shape) -> list[Array]:
        """Mostly floats, sometimes non-zero integers."""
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
        """One node. Parameters are constants; other inputs after the first are so at times."""
        domain = domain_of(self.op_type)
        operator = find_operator(domain, self.op_type, opset)
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        tensors = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
        parameters = {f"x{i}" for i in (operator.control_inputs if operator else ())}
        constants = {name for name in list(tensors)[1:] if name in parameters or self.flag()}
        axes = dict(zip(names, labels, strict=False)) or {
            name: [str(n) for n in x.shape] for name, x in tensors.items() if name not in parameters
        }
        while names and not names[-1]:
            names.pop()
        results = [f"y{i}" for i in range(outputs)]
        node = helper.make_node(self.op_type, names, results, domain=domain, **attributes)
        return Case([node], tensors, results, opset, constants, axes)

    def node_with_list(
        self, x: Array, name: str, values: list[int], input_since: int, **rest: Any
    ) -> Case:
        """For a list that was the attribute `name` before it became the second input."""
        if self.flag():
            rest[name] = values
            return self.node(x, opset=input_since - 1, **rest)
        return self.node(x, values, **rest)


Recipe: TypeAlias = Callable[[Dice], Case]
RECIPES: dict[str, Recipe] = {}


def recipe(op_types: str) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register
