"""Makes a formula cheaper without changing a bit, and hands it to the extension.

A rounding goes if its operand has been through the same one. And a costly function of one value
that has only 16 bits becomes a table of all its 65,536 results, which the same instructions fill.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias, get_args

import numpy as np

from fakelowp import _native
from fakelowp._types import Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import HALF_DTYPE_OF
from fakelowp.arithmetic.orders import chain_length
from fakelowp.kernels.formulas import Formula, FormulaBuilder, Instruction, Reduction
from fakelowp.kernels.native.records import ELEMENTS, native_conversion, native_order

_Known: TypeAlias = Conversion | None

_CONSTANT = -1  # The root of a value that depends on no input.
_TABLE_SIZE = 1 << 16
_TABLES_KEPT = 128
_FORMULAS_KEPT = 1024
# Costs count passes of a plain operation.
_LOOK_UP_COST = 7
_TRANSCENDENTALS = (
    "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf", "sin", "cos", "tan",
    "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
    "glibc_exp", "mkl_sin", "mkl_cos",
)  # fmt: skip
_COSTS = {"mufu": 16, "div": 3, "sqrt": 4, "pow": 4, "look_up": _LOOK_UP_COST}
_COSTS |= dict.fromkeys(_TRANSCENDENTALS, 20)
# Their result is one of their operands, its negative, or zero.
_KEEP_THE_FORMAT = {"identity", "abs", "relu", "max", "min"}


def roundings_of(formula: Formula, inputs: Sequence[_Known]) -> list[_Known]:
    """For each value, a rounding that is known to leave it as it is."""
    known: list[_Known] = []
    for opcode, detail, operands in formula.instructions:
        sources = {known[i] for i in (operands[1:] if opcode == "select" else operands)}
        keeps = opcode == "select" or (opcode in ("unary", "binary") and detail in _KEEP_THE_FORMAT)
        if opcode == "load":
            known.append(inputs[detail])
        elif opcode == "convert":
            known.append(known[operands[0]] if detail == TO_FP32 else detail)
        elif opcode == "fma":
            known.append(None if detail == TO_FP32 else detail)
        else:
            known.append(sources.pop() if keeps and len(sources) == 1 else None)
    return known


def without_dead_code(formula: Formula) -> Formula:
    needed = set(formula.outputs)
    for number in reversed(range(len(formula.instructions))):
        if number in needed:
            needed.update(formula.instructions[number].operands)
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    kept = (formula.instructions[old] for old in numbers)
    return Formula(
        tuple(x._replace(operands=tuple(numbers[i] for i in x.operands)) for x in kept),
        tuple(numbers[output] for output in formula.outputs),
    )


def _without_idle_roundings(formula: Formula, inputs: Sequence[_Known]) -> Formula:
    known, builder, values = roundings_of(formula, inputs), FormulaBuilder(), list[int]()
    for opcode, detail, operands in formula.instructions:
        if opcode == "convert" and _is_idle(detail, known[operands[0]]):
            values.append(values[operands[0]])
        else:
            values.append(builder.add(opcode, detail, *(values[i] for i in operands)))
    return builder.finish([values[output] for output in formula.outputs])


def _is_idle(to: Conversion, known: _Known) -> bool:
    """What has saturated is within range, but an infinity that has not still would."""
    if to == TO_FP32:
        return True
    if known is None or to.flush not in ("none", known.flush):
        return False
    return known.format == to.format and known.saturate >= to.saturate


def _roots(formula: Formula, known: Sequence[_Known]) -> list[int | None]:
    """For each value, the earliest 16-bit value that it depends on alone, if there is one."""
    roots: list[int | None] = []
    for number, (opcode, _, operands) in enumerate(formula.instructions):
        sources = {roots[i] for i in operands} - {_CONSTANT}
        if opcode not in ("load", "reduce") and len(sources) <= 1 and None not in sources:
            roots.append(sources.pop() if sources else _CONSTANT)
        else:
            rounded = known[number]
            roots.append(number if rounded and rounded.format in HALF_DTYPE_OF else None)
    return roots


def _function_of(formula: Formula, root: int, result: int) -> Formula:
    instructions = list(formula.instructions)
    instructions[root] = Instruction("load", 0)
    return without_dead_code(Formula(tuple(instructions), (result,)))


def _cost(formula: Formula) -> int:
    steps = (x for x in formula.instructions if x.operands)
    return sum(
        _COSTS.get(x.detail if x.opcode in ("unary", "binary") else x.opcode, 1) for x in steps
    )


@lru_cache(maxsize=_TABLES_KEPT)
def _table(function: Formula, key: np.dtype[Any], instruction_set: str) -> Floats:
    keys = np.arange(_TABLE_SIZE, dtype=np.uint16).view(key)
    table = np.empty(_TABLE_SIZE, np.float32)
    views = [
        [_native.View(slot, 0, x.itemsize, ELEMENTS[x.dtype], x.shape, [1])]
        for slot, x in enumerate((keys, table))
    ]
    plan = _native.Plan()
    plan.evaluate(_native.Application(_translated(function), *views))
    plan.run([keys, table])
    return table


def _with_tables(formula: Formula, inputs: Sequence[_Known]) -> Formula:
    known = roundings_of(formula, inputs)
    roots, instructions = _roots(formula, known), list(formula.instructions)
    leaving = set(formula.outputs)
    for number, instruction in enumerate(instructions):
        leaving.update(i for i in instruction.operands if roots[i] != roots[number])
    for number in leaving:
        root = roots[number]
        if root is None or root in (_CONSTANT, number) or (rounded := known[root]) is None:
            continue
        function = _function_of(formula, root, number)
        if _cost(function) > _LOOK_UP_COST:
            detail = function, HALF_DTYPE_OF[rounded.format]
            instructions[number] = Instruction("tabulated", detail, (root,))  # type: ignore[arg-type]
    return formula._replace(instructions=tuple(instructions))


def _translated(formula: Formula) -> _native.Formula:
    native = _native.Formula()
    instruction: Any
    for instruction in formula.instructions:
        match instruction:
            case "load", number, _:
                native.load(number)
            case "constant", bits, _:
                native.constant(bits)
            case "unary", op, operands:
                native.unary(_native.Unary[op], operands)
            case "binary", op, operands:
                native.binary(_native.Binary[op], operands)
            case "compare", op, operands:
                native.compare(_native.Comparison[op], operands)
            case "fma", to, operands:
                native.fma(native_conversion(to), operands)
            case "select", _, operands:
                native.select(operands)
            case "convert", to, operands:
                native.convert(native_conversion(to), operands)
            case "reduce", (op, order), operands:
                # Plain chains need no whole rows, and so have a pass of their own.
                if op in get_args(Reduction) and (block := chain_length(order)) is not None:
                    native.reduce(_native.Reduction[op], block, operands)
                else:
                    native.sum_in_order(_native.Reduction[op], native_order(order), operands)
            case "look_up", table, operands:
                key = HALF_DTYPE_OF[table.key] if table.key else np.dtype(np.float32)
                native.look_up(ELEMENTS[key], table.array, operands)
            case "mufu", function, operands:
                native.mufu(_native.Mufu[function.op], function.rows, operands)
            case "tabulated", (function, key), operands:
                table = _table(function, key, _native.instruction_set())
                native.look_up(ELEMENTS[key], table, operands)
    for output in formula.outputs:
        native.output(output)
    return native


@lru_cache(maxsize=_FORMULAS_KEPT)
def native_formula(
    formula: Formula, inputs: tuple[_Known, ...], with_tables: bool, instruction_set: str
) -> _native.Formula:
    """`inputs` has a rounding that each has been through, if one is known."""
    formula = _without_idle_roundings(formula, inputs)
    return _translated(without_dead_code(_with_tables(formula, inputs) if with_tables else formula))
