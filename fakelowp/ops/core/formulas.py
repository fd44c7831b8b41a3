"""Float32 formulas inside an operator, written with Python's infix operators."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.kernels.protocol import Binary, Reduction, Unary
from fakelowp.ops.core.long_sums import sum_in_blocks

if TYPE_CHECKING:
    from fakelowp.ops.core.context import Context

Operand: TypeAlias = "Term | float"


def _infix(op: Binary, swap: bool = False) -> Callable[["Term", Operand], "Term"]:
    def method(self: "Term", other: Operand) -> "Term":
        a, b = self.values, other.values if isinstance(other, Term) else np.asarray(other, "f4")
        a, b = (b, a) if swap else (a, b)
        return Term(self.ctx, partial(self.kernels.binary, op, a, b, TO_FP32))

    return method


class Term:
    """Every operation on a term is one float32 operation of the kernels.

    To spare passes over memory, the operation that defines a term runs only once it is known how
    its result is rounded, and a `pending` rounding of given values joins their first use.
    """

    __slots__ = ("_pending", "_source", "ctx", "kernels")

    def __init__(
        self,
        ctx: "Context",
        source: Floats | Callable[[Conversion], Floats],
        pending: Conversion = TO_FP32,
    ) -> None:
        self.ctx, self.kernels, self._source, self._pending = ctx, ctx.kernels, source, pending

    @property
    def _unrounded(self) -> Floats:
        if callable(self._source):
            self._source = self._source(TO_FP32)
        return self._source

    @property
    def values(self) -> Floats:
        if self._pending != TO_FP32:
            self._source, self._pending = self.convert(TO_FP32), TO_FP32
        return self._unrounded

    def convert(self, to: Conversion) -> Floats:
        if callable(self._source):
            return self._source(to)
        return self.kernels.unary("identity", self._source, self._pending, to)

    __add__, __radd__ = _infix("add"), _infix("add", swap=True)
    __sub__, __rsub__ = _infix("sub"), _infix("sub", swap=True)
    __mul__, __rmul__ = _infix("mul"), _infix("mul", swap=True)
    __truediv__, __rtruediv__ = _infix("div"), _infix("div", swap=True)
    maximum, minimum, power = _infix("max"), _infix("min"), _infix("pow")

    def apply(self, op: Unary) -> "Term":
        return Term(self.ctx, partial(self.kernels.unary, op, self._unrounded, self._pending))

    def where(self, condition: Array, otherwise: "Term") -> "Term":
        return Term(self.ctx, np.where(condition, self.values, otherwise.values))

    def reduce(self, op: Reduction, axes: Sequence[int]) -> "Term":
        """Folds the given non-negative axes in row-major order, and keeps them with extent 1."""
        x, axes = self._unrounded, sorted(axes)
        shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
        first = axes[0] if axes else 0
        x = np.moveaxis(x, axes, range(first, first + len(axes)))
        parts = x.shape[:first], x.shape[first : first + len(axes)], x.shape[first + len(axes) :]
        lines = x.reshape([math.prod(part) for part in parts])
        if op == "sum":
            folded = sum_in_blocks(self.kernels, lines, self._pending, self.ctx.numerics.sum_block)
        else:
            folded = self.kernels.reduce(op, lines, self._pending, TO_FP32)
        return Term(self.ctx, folded.reshape(shape))

    def mean(self, axes: Sequence[int]) -> "Term":
        return self.reduce("sum", axes) / math.prod(self._unrounded.shape[axis] for axis in axes)
