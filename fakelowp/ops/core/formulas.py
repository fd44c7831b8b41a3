"""Float32 formulas inside an operator, written with Python's infix operators.

A `Term` is a node of an expression graph. `evaluate` numbers the nodes, each shared one once, and
hands them to the kernels as one `Formula`.

A formula runs along rows of one length, and reduces only its last axis. A term that would break
that is evaluated early, and goes on as a load of its values. So is one that a broadcast would
compute again for many rows, and one that has grown too deep. Every instruction is a float32
operation and every rounding is explicit, so where a formula is cut changes no bit.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fakelowp._messages import unknown
from fakelowp._types import Array, Floats, Shape
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import BF16, FP16, FormatLike, get_format
from fakelowp.arithmetic.formula_text import FUNCTION_NAMES, FunctionName
from fakelowp.arithmetic.functions import CODES
from fakelowp.arithmetic.orders import Order, chain_length
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.kernels.formulas import (
    Binary,
    Comparison,
    Fold,
    Formula,
    FormulaBuilder,
    LookUp,
    Opcode,
    Reduction,
    Unary,
    constant_bits,
)
from fakelowp.ops.core.functions import applied
from fakelowp.ops.core.long_sums import sum_in_blocks

if TYPE_CHECKING:
    from fakelowp.ops.core.context import Context

Operand: TypeAlias = "Term | float"

# A longer chain, such as the sum of a large window, is evaluated in parts.
_DEEPEST = 128
_FORMULAS_KEPT = 256
_UNARY = get_args(Unary)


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

    Get one from `Context.read` or `Context.float32`. Besides the infix operators and `abs`, it has
    `maximum`, `minimum`, `power`, `equals`, `copysign`, and `scaled` for times a power of two.

    Attributes:
        ctx: The context that it came from.
        shape: That of its values.

    Example: `powers = ctx.read(x).apply("exp")`, and then `ctx.write(powers / powers.sum([-1]))`.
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
        """Computes the formula, and gives its float32 results with no further rounding."""
        self._evaluate_now()
        array: Floats = self._detail
        return array.astype(np.float32, copy=False)

    def rounded(self, to: Conversion) -> "Term":
        """A term for these values after a rounding."""
        if to.rounding == "stochastic":  # A formula has no random bits.
            return Term.of(self.ctx, self.ctx.round(evaluate([self])[0], to))
        return self if to == TO_FP32 else Term(self.ctx, "convert", to, self.shape, [self])

    def convert(self, to: Conversion) -> Floats:
        """Computes the formula into a new array, rounded by `to`."""
        return evaluate([self.rounded(to)])[0]

    __add__, __radd__ = _infix("binary", "add"), _infix("binary", "add", swap=True)
    __sub__, __rsub__ = _infix("binary", "sub"), _infix("binary", "sub", swap=True)
    __mul__, __rmul__ = _infix("binary", "mul"), _infix("binary", "mul", swap=True)
    __truediv__, __rtruediv__ = _infix("binary", "div"), _infix("binary", "div", swap=True)
    maximum, minimum, power = (_infix("binary", op) for op in ("max", "min", "pow"))
    __lt__, __gt__ = _infix("compare", "less"), _infix("compare", "less", swap=True)
    __le__, __ge__ = _infix("compare", "less_equal"), _infix("compare", "less_equal", swap=True)
    equals = _infix("compare", "equal")
    copysign = _infix("binary", "copysign")
    scaled = _infix("binary", "scale")  # Times 2 to the power of an integer.

    def __neg__(self) -> "Term":
        return self.primitive("neg")

    def __abs__(self) -> "Term":
        return self.primitive("abs")

    def __bool__(self) -> bool:
        raise TypeError("a term has no values yet; choose with a.where(condition, b)")

    def exponent(self) -> "Term":
        """floor(log2 |x|), which is -inf for zero."""
        return self.primitive("exponent")

    def fma(self, factor: Operand, addend: Operand, to: Conversion = TO_FP32) -> "Term":
        """self * factor + addend, rounded once."""
        return self._derived("fma", to, self, self._term(factor), self._term(addend))

    def divided_by(self, divisor: Operand) -> "Term":
        """The quotient as the profile divides; `/` is always exact."""
        if self.ctx.numerics.divide == "exact":
            return self / divisor
        return self * self._term(divisor).apply("reciprocal")

    def look_up(self, values: Any) -> "Term":
        """`values[x]`, with x truncated and clamped. NaN gives NaN."""
        if not (table := LookUp(_as_bytes(values))).values:
            raise ValueError("a table needs at least one value")
        return self._derived("look_up", table, self)

    def look_up_code(self, format: FormatLike, values: Any, raw_nan: bool = False) -> "Term":
        """`values` has one for each code of fp16 or bf16. Any NaN has the code of the plain one.

        With `raw_nan`, which is quicker, it has some NaN's code of its own sign. The sign of a NaN
        that arithmetic has made depends on the kernels and the processor.
        """
        table = LookUp(_as_bytes(values), get_format(format))
        if table.key not in (FP16, BF16) or len(table.array) != CODES:
            raise ValueError(f"a table by code needs fp16 or bf16, and {CODES} values")
        key = self if raw_nan else self.where(self.equals(self), math.nan)
        return self._derived("look_up", table, key)

    def apply(self, name: FunctionName | Unary) -> "Term":
        """The function as the profile defines it."""
        return applied(dict(self.ctx.numerics.functions), name, self)

    def accurate(self, name: FunctionName | Unary) -> "Term":
        """The function as it is where no profile defines it."""
        return applied({}, name, self)

    def primitive(self, op: Unary) -> "Term":
        """One instruction of the kernels."""
        if op not in _UNARY:
            raise unknown("function", op, dict.fromkeys([*FUNCTION_NAMES, *_UNARY]))
        return self._derived("unary", op, self)

    def where(self, condition: "Term", otherwise: Operand) -> "Term":
        """This term where `condition` holds, and else `otherwise`."""
        return self._derived("select", None, condition, self, self._term(otherwise))

    def reduce(self, op: Reduction, axes: Sequence[int]) -> "Term":
        """Folds the given axes in row-major order, and keeps them with extent 1."""
        return self.sum(axes) if op == "sum" else self._reduced(Fold(op), self._sorted(axes))

    def sum(self, axes: Sequence[int], order: Order | None = None) -> "Term":
        """The sum along `axes`, in the given order or else in the profile's."""
        fold = Fold("sum", order or self.numerics_of_sum(axes).sums)
        if chain_length(fold.order) is None:
            return self._along_rows(fold, self._sorted(axes))
        return self._reduced(fold, self._sorted(axes))

    def dot(self, other: Operand, axes: Sequence[int], order: Order | None = None) -> "Term":
        """The sum of `self * other`, by fused multiply-adds, each rounded once to the order's
        accumulator. `other` has the same shape, or is one number."""
        other = self._term(other)
        if other.shape not in (self.shape, ()):
            raise ValueError(f"dot needs one shape, not {self.shape} and {other.shape}")
        fold = Fold("dot", order or self.numerics_of_sum(axes).sums)
        return self._along_rows(fold, self._sorted(axes), other)

    def running_moments(self, axes: Sequence[int]) -> tuple["Term", "Term"]:
        """Welford's mean, and his sum of squared distances from it."""
        order, axes = self.numerics_of_sum(axes).sums, self._sorted(axes)
        return (
            self._along_rows(Fold("running_mean", order), axes),
            self._along_rows(Fold("running_squares", order), axes),
        )

    def mean(self, axes: Sequence[int]) -> "Term":
        """The sum in the profile's order, divided by the count as the profile divides."""
        return self.sum(axes).divided_by(self.length(axes))

    def length(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def numerics_of_sum(self, axes: Sequence[int]) -> Numerics:
        length = self.length(axes)
        return self.ctx.numerics.for_sum(length, math.prod(self.shape) // max(length, 1))

    def _sorted(self, axes: Sequence[int]) -> list[int]:
        return sorted(normalize_axis_tuple(tuple(axes), len(self.shape)))

    def _without(self, axes: Sequence[int]) -> Shape:
        return tuple(1 if axis in axes else extent for axis, extent in enumerate(self.shape))

    def _along_rows(self, fold: Fold, axes: list[int], *others: "Term") -> "Term":
        """A formula reduces only its last axis, so any others have to become that."""
        shape, operands = self._without(axes), [self, *others]
        if axes == [len(shape) - 1] and self.shape[-1] > 1:
            return Term(self.ctx, "reduce", fold, shape, operands)
        last, length = range(len(shape) - len(axes), len(shape)), self.length(axes)
        whole = (x.values if x.shape else np.broadcast_to(x.values, self.shape) for x in operands)
        moved = (np.moveaxis(x, axes, last) for x in whole)
        rows = [Term.of(self.ctx, x.reshape(math.prod(shape), length)) for x in moved]
        folded = Term(self.ctx, "reduce", fold, (math.prod(shape), 1), rows)
        return Term.of(self.ctx, folded.values.reshape(shape))

    def _reduced(self, fold: Any, axes: list[int]) -> "Term":
        """Plain chains can also run down another axis where it lies."""
        op, shape = fold.op, self._without(axes)
        if axes == [len(shape) - 1] and self.shape[-1] > 1:
            return self._along_rows(fold, axes)

        # A rounding of given values joins the pass that reads them.
        is_read = self._opcode == "convert" and self._operands[0]._opcode == "load"
        x, read = (self._operands[0].values, self._detail) if is_read else (self.values, TO_FP32)
        first, end = (axes[0], axes[0] + len(axes)) if axes else (0, 0)
        x = np.moveaxis(x, axes, range(first, end))
        outer, length, inner = map(math.prod, (x.shape[:first], x.shape[first:end], x.shape[end:]))
        if inner == 1 and length > 1:
            rows = Term.of(self.ctx, x.reshape(outer, length)).rounded(read)
            folded = rows._along_rows(fold, [1]).values
        elif op == "sum":
            lines = x.reshape(outer, length, inner)
            folded = sum_in_blocks(self.ctx.kernels, lines, read, chain_length(fold.order) or 0)
        else:
            folded = self.ctx.kernels.reduce(op, x.reshape(outer, length, inner), read, TO_FP32)
        return Term.of(self.ctx, folded.reshape(shape))


def _as_bytes(values: Any) -> bytes:
    return values if isinstance(values, bytes) else np.asarray(values, np.float32).tobytes()


def evaluate(terms: Sequence[Term]) -> list[Floats]:
    """New arrays for terms over the same rows, which then share their common steps."""
    if not _share_rows(terms):
        return [evaluate([term])[0] for term in terms]
    writer = _Writer()
    return terms[0].ctx.kernels.evaluate(writer.formula_of(terms), writer.inputs)


def _share_rows(terms: Sequence[Term]) -> bool:
    lengths, rows = {term._row for term in terms} - {1}, {term.shape[:-1] for term in terms}
    return len(lengths) <= 1 and len(rows) <= 1


# A formula, and the positions of its inputs among a function's arrays.
_written: dict[tuple[Any, ...], tuple[Formula, list[int]]] = {}


def evaluate_function(
    function: Callable[..., Sequence[Term]], ctx: "Context", *arrays: Array, **settings: Hashable
) -> list[Floats]:
    """`evaluate(function(*terms, **settings))`, with a term for each array, not yet rounded.

    Writing a long formula can take longer than running it, so it is kept for the next call. It must
    depend on nothing but the shapes, the settings and `ctx.numerics`.
    """
    key = function, ctx.kernels, ctx.numerics, *settings.items(), *(x.shape for x in arrays)
    if (found := _written.get(key)) is None:
        given = [Term.of(ctx, x) for x in arrays]
        terms, writer = function(*given, **settings), _Writer()
        formula = writer.formula_of(terms)
        if not _share_rows(terms) or not set(writer.loads) <= set(given):
            return evaluate(terms)  # It takes several formulas.
        if len(_written) >= _FORMULAS_KEPT:
            _written.clear()
        found = _written[key] = formula, list(map(given.index, writer.loads))
    return ctx.kernels.evaluate(found[0], [arrays[i] for i in found[1]])


class _Writer:
    """Writes terms as one formula.

    A recursive closure would be a cycle, and keep the inputs until a garbage collection.
    """

    def __init__(self) -> None:
        self.builder, self.loads = FormulaBuilder(), list[Term]()
        self._numbers: dict[int, int] = {}

    @property
    def inputs(self) -> list[Array]:
        return [term._detail for term in self.loads]

    def formula_of(self, terms: Sequence[Term]) -> Formula:
        return self.builder.finish([self.number_of(term) for term in terms])

    def number_of(self, term: Term) -> int:
        if id(term) not in self._numbers:
            detail = term._detail
            if term._opcode == "load":
                self.loads.append(term)
                detail = len(self.loads) - 1
            operands = map(self.number_of, term._operands)
            self._numbers[id(term)] = self.builder.add(term._opcode, detail, *operands)
        return self._numbers[id(term)]
