"""Formulas as text: Python's syntax for float32 operations, which is parsed but never run."""

import ast
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, get_args

from fakelowp._messages import unknown
from fakelowp.arithmetic.conversions import Mode
from fakelowp.arithmetic.fields import one_of, real_number
from fakelowp.arithmetic.formats import Format, get_format

FunctionName = Literal[
    "exp", "exp2", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf", "sin", "cos",
    "sqrt", "rsqrt", "reciprocal", "silu", "gelu", "gelu_tanh",
    "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
]  # fmt: skip
FUNCTION_NAMES: tuple[FunctionName, ...] = get_args(FunctionName)

# The exact operations that steps may call, with the number of their arguments.
PRIMITIVES = {
    "abs": 1, "floor": 1, "ceil": 1, "rint": 1, "exponent": 1, "min": 2, "max": 2, "copysign": 2,
    "ldexp": 2, "fma": 3, "where": 3,
}  # fmt: skip
_ARITHMETIC = ast.Add, ast.Sub, ast.Mult, ast.Div
_COMPARISONS = ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq
CONSTANTS = {"inf": math.inf, "nan": math.nan}

_MOST_CHARACTERS = 8192
_DEEPEST_STEP = 64


def checked_steps(given: object) -> tuple[str, ...]:
    """A formula's lines, from a list of them or from one text."""
    lines = given.splitlines() if isinstance(given, str) else given
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise TypeError(f"steps must be a list of texts, not {given!r}")
    steps = tuple(line.strip() for line in lines if line.strip())
    if not 0 < sum(map(len, steps)) <= _MOST_CHARACTERS:
        raise ValueError(f"steps must have from 1 to {_MOST_CHARACTERS} characters")
    return steps


def parse_steps(
    steps: Sequence[str], given: Collection[str], functions: Collection[str]
) -> list[tuple[str, ast.expr]]:
    """Each step's name and expression. They may use the `given` names, and call `functions` of one
    argument besides the usual ones."""
    names, parsed = {*given, *CONSTANTS}, []
    arities = PRIMITIVES | dict.fromkeys([*FUNCTION_NAMES, *functions], 1)
    for number, step in enumerate(steps, 1):
        try:
            name, expression = _assignment(step, is_last=number == len(steps))
            _check(expression, names, arities, _DEEPEST_STEP)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else error
            raise ValueError(f"steps: in {step!r}: {reason}") from None
        names.add(name)
        parsed.append((name, expression))
    return parsed


def _check(node: ast.expr, names: set[str], arities: Mapping[str, int], depth: int) -> None:
    operands: Sequence[ast.expr] = ()
    match node:
        case _ if not depth:
            raise ValueError("it nests too deeply; give its parts names")
        case ast.Constant(value) if type(value) in (int, float):
            real_number("a constant", value)
        case ast.Name(name):
            if name not in names:
                raise unknown("name", name, sorted(names))
        case ast.UnaryOp(ast.USub(), operand):
            operands = [operand]
        case ast.BinOp(left, op, right) if isinstance(op, _ARITHMETIC):
            operands = [left, right]
        case ast.Compare(left, [op], [right]) if isinstance(op, _COMPARISONS):
            operands = [left, right]
        case ast.Call(ast.Name("round"), [operand, *options], []):
            rounding_in(options)
            operands = [operand]
        case ast.Call(ast.Name(name), operands, []):
            if name not in arities:
                raise unknown("function", name, ["round", *arities])
            if len(operands) != arities[name]:
                raise ValueError(f"{name} takes {arities[name]}, not {len(operands)} arguments")
        case _:
            raise ValueError(f"{ast.unparse(node)} is not among the operations of a step")
    for operand in operands:
        _check(operand, names, arities, depth - 1)


def _assignment(step: str, is_last: bool) -> tuple[str, ast.expr]:
    match ast.parse(step).body:
        case [ast.Assign([ast.Name(name)], expression)]:
            return name, expression
        case [ast.Expr(expression)] if is_last:
            return "", expression
    raise ValueError("a step is `name = expression`, and the last may be an expression alone")


def rounding_in(options: Sequence[ast.expr]) -> tuple[Format, Any]:
    """The format and the mode of `round(x, 'fp16', 'toward_zero')`."""
    texts = [x.value for x in options if isinstance(x, ast.Constant) and isinstance(x.value, str)]
    if len(texts) != len(options) or len(texts) not in (1, 2):
        raise ValueError("round takes a value, a format's name in quotes, and perhaps a mode")
    format, mode = [*texts, "nearest_even"][:2]
    return get_format(format), one_of("mode", mode, get_args(Mode))
