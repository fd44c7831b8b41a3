"""A program's dynamic axes, and sizes that they could have."""

import random
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from fakelowp.errors import InputError, Unsupported

Expression: TypeAlias = Any  # SymPy's, which has no types.
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool

_NEAR_POINTS = 6
_SPREAD = 32  # Near points lie between the example and twice that, plus this.
_FAR_FACTORS = 0, 2, 3, 4, 8, 64  # Of the example. 0 ends up as the least size allowed.
_UNBOUNDED = 2**31


def expression_of(size: Any) -> Expression:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


class Point:
    """A size for each symbol."""

    def __init__(self, sizes: Mapping[Expression, int]) -> None:
        self._sizes = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        self._known: dict[Expression, Any] = {}

    def number(self, size: Any) -> Any:
        if isinstance(size, int | float):
            return size
        expression = expression_of(size)
        if expression not in self._known:
            found = expression.xreplace(self._sizes)
            if found.free_symbols:
                raise Unsupported("a size depends on data")
            kind = int if found.is_Integer else float if found.is_number else bool
            self._known[expression] = kind(found)
        return self._known[expression]

    def example(self, value: Any) -> Any:
        """A node's `val` with these sizes. A tensor has no contents."""
        if isinstance(value, list | tuple):
            return [self.example(part) for part in value]
        if not isinstance(value, torch.Tensor):
            return self.number(value) if isinstance(value, SYMBOLIC) else value
        shape, strides = (list(map(self.number, x)) for x in (value.shape, value.stride()))
        if min(shape + strides, default=0) < 0:
            raise Unsupported("the sizes are too small for it")
        blank = torch.empty(_UNBOUNDED**2 // 16, dtype=value.dtype, device="meta")
        return blank.as_strided(shape, strides, max(self.number(value.storage_offset()), 0))


class Axis(NamedTuple):
    """Where a symbol first occurs. The size there may be derived from it, as `2 * n` is."""

    input: Node
    position: int
    size: Expression


class Axes:
    """`examples` has a tensor for each input. Symbols that are `fixed` keep its sizes."""

    def __init__(
        self,
        program: ExportedProgram,
        examples: Mapping[Node, Any],
        fixed: Iterable[Expression] = (),
    ) -> None:
        self.program, self._examples, self.fixed = program, examples, frozenset(fixed)
        self.first: dict[Expression, Axis] = {}
        self.sizes: dict[Expression, int] = {}
        for node, x in examples.items():
            self._solve(node, x)

    def _solve(self, node: Node, x: Any) -> None:
        declared = node.meta["val"]
        if isinstance(declared, torch.SymInt):  # ONNX has no input for it.
            self.sizes[expression_of(declared)] = x
            self.fixed |= {expression_of(declared)}
        if not isinstance(declared, torch.Tensor):
            return
        sizes = list(map(expression_of, declared.shape))
        fits = isinstance(x, torch.Tensor) and (x.dtype, x.ndim) == (declared.dtype, len(sizes))
        for position, size in enumerate(sizes if fits else ()):
            if unknown := size.free_symbols - self.sizes.keys():
                symbol = unknown.pop()
                self.first[symbol] = Axis(node, position, size)
                self.sizes[symbol] = int(solved(size, symbol, x.shape[position]))
            fits &= size.xreplace(self.sizes) == x.shape[position]
        if not fits:
            found = f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x)
            raise InputError(
                f"input {node.name!r} is {found:.80}, but the program takes {declared.dtype}{sizes}"
            )

    def fixing(self, symbols: Iterable[Expression]) -> "Axes":
        return Axes(self.program, self._examples, self.fixed.union(symbols))

    def settled(self, size: Any) -> Expression:
        """The size, with numbers for the symbols that are fixed."""
        return expression_of(size).xreplace({s: sympy.Integer(self.sizes[s]) for s in self.fixed})

    @cached_property
    def example(self) -> Point:
        return Point(self.sizes)

    @cached_property
    def near(self) -> Sequence[Point]:
        """Sizes at random, so that they are seldom equal to each other or to a static one."""
        rng = random.Random(0)

        def drawn(symbol: Expression, size: int) -> int:
            least, most = self._range(symbol)
            start = max(least, min(size, most - _SPREAD))
            return rng.randint(start, max(start, min(most, 2 * size + _SPREAD)))

        return [self._point(drawn) for _ in range(_NEAR_POINTS)]

    @cached_property
    def far(self) -> Sequence[Point]:
        """Multiples of the example, which share its divisors."""

        def scaled(factor: int) -> Point:
            return self._point(
                lambda symbol, size: sorted([*self._range(symbol), size * factor])[1]
            )

        return list(map(scaled, _FAR_FACTORS))

    def _point(self, choose: Any) -> Point:
        return Point({s: n if s in self.fixed else choose(s, n) for s, n in self.sizes.items()})

    def _range(self, symbol: Expression) -> tuple[int, int]:
        """PyTorch traces as if no dynamic size were 0 or 1."""
        bounds = self.program.range_constraints.get(symbol)
        most = int(min(bounds.upper, _UNBOUNDED)) if bounds else _UNBOUNDED
        return min(most, int(max(bounds.lower, 2)) if bounds else 2), most


def solved(size: Expression, symbol: Expression, found: Expression) -> Expression:
    """The symbol, where `size` is `found`. A derived size is linear in it."""
    offset = size.xreplace({symbol: sympy.Integer(0)})
    return (found - offset) / (size.xreplace({symbol: sympy.Integer(1)}) - offset)
