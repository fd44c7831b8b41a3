"""Float32 formulas inside an operator, written with Python's infix operators."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.kernels.formulas import (
    Binary,
    Comparison,
    Fold,
    FormulaBuilder,
    Opcode,
    Reduction,
    Shape,
    Unary,
    constant_bits,
)
from fakelowp.ops.core.long_sums import sum_in_blocks

if TYPE_CHECKING:
    from fakelowp.ops.core.context import Context

Operand: TypeAlias = "Term | float"

# A longer chain, such as the sum of a large window, is evaluated in parts.
_DEEPEST = 32


def _infix(
    opcode: Opcode, op: Binary | Comparison, swap: bool = False
) -> Callable[["Term", Operand], "Term"]:
    def method(self: "Term", other: Operand) -> "Term":
        operands = self, self._term(other)
        return self._derived(opcode, op, *(operands[::-1] if swap else operands))

    return method


class Term:
    """Every operation on a term is one float32 operation of the kernels.

    Nothing is computed until `values` or `convert` asks for it. Then the whole formula is one call
    of `Kernels.evaluate`. A comparison gives a term that is 1 or 0, for `where`.
    """

    __slots__ = ("_depth", "_detail", "_opcode", "_operands", "_row", "ctx", "shape")

    def __init__(
        self,
        ctx: "Context",
        opcode: Opcode,
        detail: Any,
        shape: Shape,
        operands: Sequence["Term"] = (),
    ) -> None:
        """The `detail` of a load is the array itself."""
        self.ctx, self.shape = ctx, shape
        self._opcode, self._detail, self._operands = opcode, detail, operands
        self._depth: int = 1 + max((x._depth for x in operands), default=0)
        # The length of the rows that its formula runs along. After a reduction it has one column.
        self._row: int = max((*shape[-1:], *(x._row for x in operands)), default=1)

    @classmethod
    def of(cls, ctx: "Context", x: Array) -> "Term":
        return cls(ctx, "load", x, x.shape)

    def _term(self, x: Operand) -> "Term":
        return x if isinstance(x, Term) else Term(self.ctx, "constant", constant_bits(x), ())

    def _derived(self, opcode: Opcode, detail: Any, *operands: "Term") -> "Term":
        shapes = {x.shape for x in operands} - {()}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        rows = {x._row for x in operands} | set(shape[-1:])
        for x in operands:
            other_rows = x.shape[-1:] == (1,) and x._row > 1 and not rows <= {1, x._row}
            repeated = (
                x._row > 1 and x._depth > 2 and math.prod(x.shape[:-1]) < math.prod(shape[:-1])
            )
            if other_rows or repeated or x._depth >= _DEEPEST:
                x._evaluate_now()
        return Term(self.ctx, opcode, detail, shape, operands)

    def _evaluate_now(self) -> None:
        if self._opcode != "load":
            (array,) = evaluate([self])
            self.__init__(self.ctx, "load", array, self.shape)  # type: ignore[misc]

    @property
    def values(self) -> Floats:
        self._evaluate_now()
        array: Floats = self._detail
        return array.astype(np.float32, copy=False)

    def rounded(self, to: Conversion) -> "Term":
        return self if to == TO_FP32 else Term(self.ctx, "convert", to, self.shape, [self])

    def convert(self, to: Conversion) -> Floats:
        """A new array."""
        return evaluate([self.rounded(to)])[0]

    __add__, __radd__ = _infix("binary", "add"), _infix("binary", "add", swap=True)
    __sub__, __rsub__ = _infix("binary", "sub"), _infix("binary", "sub", swap=True)
    __mul__, __rmul__ = _infix("binary", "mul"), _infix("binary", "mul", swap=True)
    __truediv__, __rtruediv__ = _infix("binary", "div"), _infix("binary", "div", swap=True)
    maximum, minimum, power = (_infix("binary", op) for op in ("max", "min", "pow"))
    __lt__, __gt__ = _infix("compare", "less"), _infix("compare", "less", swap=True)
    __le__, __ge__ = _infix("compare", "less_equal"), _infix("compare", "less_equal", swap=True)
    equals = _infix("compare", "equal")

    def apply(self, op: Unary) -> "Term":
        return self._derived("unary", op, self)

    def where(self, condition: "Term", otherwise: Operand) -> "Term":
        return self._derived("select", None, condition, self, self._term(otherwise))

    def reduce(self, op: Reduction, axes: Sequence[int]) -> "Term":
        """Folds the given non-negative axes in row-major order, and keeps them with extent 1."""
        axes, fold = sorted(axes), Fold(op, self.ctx.numerics.sum_block if op == "sum" else 0)
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(self.shape))
        if axes == [len(shape) - 1] and self.shape[-1] > 1:
            return Term(self.ctx, "reduce", fold, shape, [self])

        # A rounding of given values joins the pass that reads them.
        is_read = self._opcode == "convert" and self._operands[0]._opcode == "load"
        x, read = (self._operands[0].values, self._detail) if is_read else (self.values, TO_FP32)
        first, end = (axes[0], axes[0] + len(axes)) if axes else (0, 0)
        x = np.moveaxis(x, axes, range(first, end))
        outer, length, inner = map(math.prod, (x.shape[:first], x.shape[first:end], x.shape[end:]))
        if inner == 1 and length > 1:
            folded = (
                Term.of(self.ctx, x.reshape(outer, length)).rounded(read).reduce(op, [1]).values
            )
        elif op == "sum":
            lines = x.reshape(outer, length, inner)
            folded = sum_in_blocks(self.ctx.kernels, lines, read, fold.sum_block)
        else:
            folded = self.ctx.kernels.reduce(op, x.reshape(outer, length, inner), read, TO_FP32)
        return Term.of(self.ctx, folded.reshape(shape))

    def mean(self, axes: Sequence[int]) -> "Term":
        return self.reduce("sum", axes) / math.prod(self.shape[axis] for axis in axes)


def evaluate(terms: Sequence[Term]) -> list[Floats]:
    """New arrays for terms over the same rows, which then share their common steps."""
    if len({term._row for term in terms} - {1}) > 1 or len({term.shape[:-1] for term in terms}) > 1:
        return [evaluate([term])[0] for term in terms]
    writer = _Writer()
    formula = writer.builder.finish([writer.number_of(term) for term in terms])
    return terms[0].ctx.kernels.evaluate(formula, writer.inputs)


class _Writer:
    """A recursive closure would be a cycle, and keep the inputs until a garbage collection."""

    def __init__(self) -> None:
        self.builder, self.inputs = FormulaBuilder(), list[Array]()
        self._numbers: dict[int, int] = {}

    def number_of(self, term: Term) -> int:
        if id(term) not in self._numbers:
            detail = term._detail
            if term._opcode == "load":
                self.inputs.append(detail)
                detail = len(self.inputs) - 1
            operands = map(self.number_of, term._operands)
            self._numbers[id(term)] = self.builder.add(term._opcode, detail, *operands)
        return self._numbers[id(term)]
