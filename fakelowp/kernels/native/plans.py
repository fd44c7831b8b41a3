"""A tape, compiled into one call of the extension."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fakelowp import _native
from fakelowp._types import Array, Shape
from fakelowp.kernels.formulas import FormulaBuilder, constant_bits
from fakelowp.kernels.native import arena
from fakelowp.kernels.native.fusion import fused, rounding_of
from fakelowp.kernels.native.records import (
    ELEMENTS,
    native_conversion,
    native_quantizer,
    native_unit,
    product_steps,
)
from fakelowp.kernels.native.simplification import native_formula
from fakelowp.kernels.native.tape import (
    BlockExtrema,
    Call,
    Copy,
    Dot,
    Evaluate,
    Quantize,
    Reduce,
    Tape,
)
from fakelowp.kernels.native.traced import Traced
from fakelowp.kernels.protocol import Packed

# Filling a table takes as long as computing about four times this many elements.
_WORTH_A_TABLE = 1 << 14


class _Result(NamedTuple):
    """A view of one of the arrays that a run makes. `strides` is None if it is all of that."""

    array: int
    shape: Shape
    offset: int
    strides: Shape | None


class Plan:
    """It takes arrays that are laid out like `given`, and returns new ones for `results`.

    Its slots of memory are those arrays, the ones that it makes, its constants, and the arena.
    """

    def __init__(self, tape: Tape, given: Sequence[Traced], results: Sequence[Traced]) -> None:
        results = [
            y.copy() if y.buffer.is_given or y.buffer.constant is not None else y for y in results
        ]
        made = {y.buffer: y.shape if y.is_whole else (y.buffer.size,) for y in results}
        for call in tape.calls:
            if isinstance(call, Evaluate):
                _inline_numbers(call)
                _note_rounded_constants(call)
        calls = fused(tape.calls, made)
        tape.clear()

        buffers = dict.fromkeys(x.buffer for call in calls for x in (*call.inputs, *call.outputs))
        constants = [buffer for buffer in buffers if buffer.constant is not None]
        outside = [*(x.buffer for x in given), *made, *constants]
        self._slots = {buffer: slot for slot, buffer in enumerate(outside)}
        self._offsets, self._arena_bytes = arena.lay_out(calls, buffers.keys() - self._slots.keys())
        self._constants = [buffer.constant for buffer in constants]
        self._made = [(shape, buffer.dtype) for buffer, shape in made.items()]
        numbers = {buffer: number for number, buffer in enumerate(made)}
        self._results = [_result(numbers[y.buffer], y, made[y.buffer]) for y in results]
        self._are_as_made = self._results == [
            _Result(number, shape, 0, None) for number, shape in enumerate(made.values())
        ]
        self._native = _native.Plan()
        for call in calls:
            self._add(call)
        del self._slots, self._offsets

    def run(self, *arrays: Any) -> list[Array]:
        made = [np.empty(shape, dtype) for shape, dtype in self._made]
        if self._arena_bytes:
            memory = arena.borrow(self._arena_bytes)
            self._native.run([*arrays, *made, *self._constants, memory])
            arena.give_back(memory)
        else:
            self._native.run([*arrays, *made, *self._constants])
        if self._are_as_made:
            return made
        return [_viewed(made[result.array], result) for result in self._results]

    def _view(self, x: Traced) -> _native.View:
        slot, size = self._slots.get(x.buffer, len(self._slots)), x.dtype.itemsize
        offset = self._offsets.get(x.buffer, 0) + x.offset * size
        return _native.View(slot, offset, size, ELEMENTS.get(x.dtype), x.shape, x.steps)

    def _application(self, call: Evaluate) -> _native.Application:
        known = tuple(map(rounding_of, call.inputs))
        is_large = math.prod(call.shape) >= _WORTH_A_TABLE
        formula = native_formula(call.formula, known, is_large, _native.instruction_set())
        inputs, outputs = (list(map(self._view, arrays)) for arrays in (call.inputs, call.outputs))
        return _native.Application(formula, inputs, outputs)

    def _add(self, call: Call) -> None:
        match call:
            case Evaluate():
                self._native.evaluate(self._application(call))
            case Copy([source], [target]):
                self._native.copy(self._view(source), self._view(target))
            case Reduce(op, [x], [out], read, write):
                conversions = native_conversion(read), native_conversion(write)
                self._native.reduce(
                    _native.Reduction[op], self._view(x), self._view(out), *conversions
                )
            case BlockExtrema([x], outputs, read, wanted):
                views: dict[str, _native.View] = dict(
                    zip(wanted, map(self._view, outputs), strict=True)
                )
                self._native.block_extrema(self._view(x), native_conversion(read), **views)
            case Quantize(x, read, how, factor, zero, scale, [out]):
                self._native.quantize(
                    self._view(x),
                    native_conversion(read),
                    native_quantizer(how),
                    self._view(factor),
                    None if zero is None else self._view(zero),
                    None if scale is None else self._view(scale),
                    self._view(out),
                )
            case Dot():
                rows, columns = call.offsets or (None, None)
                scale_a, scale_b = map(self._view, call.scales) if call.scales else (None, None)
                self._native.dot(
                    a=self._view(call.a),
                    b=None if isinstance(call.b, Packed) else self._view(call.b),
                    packed=call.b.contents if isinstance(call.b, Packed) else None,
                    row_offsets=rows,
                    column_offsets=columns,
                    out=self._view(call.out),
                    accumulate=call.accumulate,
                    unit=native_unit(call.unit),
                    read_a=native_conversion(call.read[0]),
                    read_b=native_conversion(call.read[1]),
                    write=native_conversion(call.write),
                    epilogue=self._application(call.epilogue) if call.epilogue else None,
                    sum_steps=product_steps(
                        call.order, call.unit, call.a.shape[-1], call.accumulate
                    ),
                    scale_a=scale_a,
                    scale_b=scale_b,
                )


def _inline_numbers(call: Evaluate) -> None:
    """A constant of one element becomes an instruction, so that a table can take it in."""
    builder, arrays, values = FormulaBuilder(), list[Traced](), []
    for x in call.inputs:
        constant = x.buffer.constant
        if constant is not None and constant.size == 1 and x.size == 1:
            values.append(builder.add("constant", constant_bits(constant.item())))
        else:
            values.append(builder.add("load", len(arrays)))
            arrays.append(x)
    if len(arrays) < len(call.inputs):
        call.formula, call.inputs = builder.finish(builder.include(call.formula, values)), arrays


def _note_rounded_constants(call: Evaluate) -> None:
    """Weights are rounded when a model is compiled, and need not be so again for every row."""
    instructions = call.formula.instructions
    for opcode, to, operands in instructions:
        if opcode != "convert" or (source := instructions[operands[0]]).opcode != "load":
            continue
        buffer = call.inputs[source.detail].buffer
        if buffer.constant is not None and buffer.dtype == np.float32 and not buffer.rounded:
            values = np.ascontiguousarray(buffer.constant)
            rounded = np.empty_like(values)
            _native.round(values, rounded, native_conversion(to), 0)
            if np.array_equal(values.view(np.uint32), rounded.view(np.uint32)):
                buffer.rounded = to


def _result(array: int, y: Traced, made: Shape) -> _Result:
    if y.is_whole and y.shape == made:
        return _Result(array, y.shape, 0, None)
    size = y.dtype.itemsize
    return _Result(array, y.shape, y.offset * size, tuple(step * size for step in y.steps))


def _viewed(array: Array, result: _Result) -> Array:
    if result.strides is None:
        return array
    if 0 in result.shape:
        return np.empty(result.shape, array.dtype)
    memory = array.reshape(-1).view(np.uint8)
    return np.ndarray(result.shape, array.dtype, memory, result.offset, result.strides)
