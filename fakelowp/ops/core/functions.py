"""Elementary functions as a profile defines them, written out as terms."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formula_text import CONSTANTS, rounding_in
from fakelowp.arithmetic.functions import Function, Steps, Table
from fakelowp.ops.core.implementations.functions import registered_function

if TYPE_CHECKING:
    from fakelowp.ops.core.context import Context
    from fakelowp.ops.core.formulas import Term

_Functions: TypeAlias = Mapping[Any, Function]
_Call: TypeAlias = Callable[[str, "Term"], "Term"]

_SQRT_2_OVER_PI, _SQRT_HALF = np.sqrt([2 / np.pi, 0.5]).tolist()
_GELU_CUBIC = 0.044715
_TABLES_KEPT = 64
_FLOAT32 = PROFILES["fp32"].resolve()


def _composed(name: str, x: "Term", call: _Call) -> "Term":
    """Unless a profile defines these itself, they are made of its other functions."""
    match name:
        case "exp2":
            return x.ctx.float32(2).power(x)
        case "reciprocal":
            return 1 / x
        case "rsqrt":
            return call("reciprocal", call("sqrt", x))
        case "silu":
            return x * call("sigmoid", x)
        case "gelu":
            return 0.5 * x * (1 + call("erf", x * _SQRT_HALF))
        case "gelu_tanh":
            return 0.5 * x * (1 + call("tanh", _SQRT_2_OVER_PI * (x + _GELU_CUBIC * x.power(3))))
    return x.primitive(name)  # type: ignore[arg-type]


def applied(functions: _Functions, name: str, x: "Term") -> "Term":
    """Within its own definition a function's name means the accurate one, so none can recur."""
    call = partial(applied, {other: f for other, f in functions.items() if other != name})
    match definition := functions.get(name):
        case Table():
            return _looked_up(definition, name, x)
        case Steps():
            return _by_steps(definition, name, x, call)
        case str():
            return registered_function(definition)(x)
    return _composed(name, x, call)


def _looked_up(table: Table, name: str, x: "Term") -> "Term":
    plain: Any = type(x.ctx)(x.ctx.kernels, _FLOAT32)
    values = _values(table, table.of or name, plain)
    if table.key or table.low is None or table.high is None:
        return x.look_up_code(table.key, values)

    last = table.size - 1
    position = ((x - table.low) * (last / (table.high - table.low))).maximum(0).minimum(last)
    if table.interpolation == "linear":
        index = position.primitive("floor").minimum(last - 1)
        left, right = index.look_up(values), (index + 1).look_up(values)
        y = left + (position - index) * (right - left)
    else:
        y = position.primitive("floor" if table.interpolation == "floor" else "rint")
        y = y.look_up(values)
    if table.below is not None:
        y = x.ctx.float32(table.below).where(x < table.low, y)
    return y if table.above is None else x.ctx.float32(table.above).where(x > table.high, y)


@lru_cache(maxsize=_TABLES_KEPT)
def _values(table: Table, name: str, ctx: "Context") -> bytes:
    to = Conversion(table.format)
    if table.values or table.low is None or table.high is None:
        return ctx.kernels.round(np.array(table.values), to).tobytes()
    spacing = (table.high - table.low) / (table.size - 1)
    points = ctx.float32(table.low + spacing * np.arange(table.size))
    samples = points.accurate(name).convert(to)  # type: ignore[arg-type]
    if table.interpolation == "linear" and not np.isfinite(samples).all():
        raise ValueError(
            f"functions: {name} is not finite in {table.format} at each of its table's points, so"
            f" it cannot be interpolated; move low or high, now {table.low} and {table.high}"
        )
    return samples.tobytes()


_OPERATORS: dict[type[ast.AST], Callable[..., "Term"]] = {
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: lambda a, b: a.equals(b),
}
_OF_SEVERAL: dict[str, Callable[..., "Term"]] = {
    "min": lambda a, b: a.minimum(b),
    "max": lambda a, b: a.maximum(b),
    "copysign": lambda a, b: a.copysign(b),
    "ldexp": lambda a, n: a.scaled(n),
    "fma": lambda a, b, c: a.fma(b, c),
    "where": lambda condition, a, b: a.where(condition, b),
}


def _by_steps(steps: Steps, name: str, x: "Term", call: _Call) -> "Term":
    own = {"table": partial(_looked_up, steps.table, name)} if steps.table else {}
    result = written_steps(steps.parsed, {"x": x}, own, call)[steps.parsed[-1][0]]
    # A result that does not depend on x still needs its shape.
    return result if result.shape == x.shape else result.where(x, result)


def written_steps(
    parsed: Sequence[tuple[str, ast.expr]],
    given: Mapping[str, "Term"],
    own: Mapping[str, Callable[["Term"], "Term"]],
    call: _Call | None = None,
) -> dict[str, "Term"]:
    """What the steps name. They call their `own` functions, and any others by `call`, or else the
    accurate ones."""
    writer = _StepWriter(given, own, call or partial(applied, {}))
    for name, expression in parsed:
        writer.names[name] = writer.term(expression)
    return {name: writer.names[name] for name, _ in parsed}


class _StepWriter:
    """`parse_steps` has checked the expressions."""

    def __init__(
        self, given: Mapping[str, "Term"], own: Mapping[str, Callable[..., "Term"]], call: _Call
    ) -> None:
        self._ctx, self._call = next(iter(given.values())).ctx, call
        self._functions = {**_OF_SEVERAL, **own}
        self.names = {name: self._ctx.float32(value) for name, value in CONSTANTS.items()}
        self.names |= given

    def term(self, node: Any) -> "Term":
        match node:
            case ast.Constant():
                return self._ctx.float32(float(node.value))  # type: ignore[arg-type]
            case ast.Name():
                return self.names[node.id]
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](self.term(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](self.term(left), self.term(right))
            case ast.Call(ast.Name("round"), [operand, *options]):
                format, mode = rounding_in(options)
                return self.term(operand).rounded(Conversion(format, rounding=mode))
        name, operands = node.func.id, [self.term(x) for x in node.args]
        if name in self._functions:
            return self._functions[name](*operands)
        return self._call(name, *operands)
