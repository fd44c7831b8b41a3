"""Joins a tape's calls, so that values stay in cache between them. No bit changes.

Each step here keeps every operation and every rounding that can change a value:

1. A formula takes in the formulas whose results it reads element for element, or row for row. What
   passed between them in memory now passes from one instruction to the next.
2. A formula without reductions, that is the only reader of a product, becomes its epilogue.
3. A result that is known to be an fp16 or a bf16 value is stored in 16 bits.

Every buffer is written before it is read and never afterwards, so a call may move to any later
place that is still before its first reader.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fakelowp._types import Shape
from fakelowp.arithmetic.formats import HALF_DTYPE_OF
from fakelowp.kernels.formulas import FormulaBuilder
from fakelowp.kernels.native.records import HALF_CONVERSIONS
from fakelowp.kernels.native.simplification import roundings_of, without_dead_code
from fakelowp.kernels.native.tape import FLOAT32, THIN_ROWS, Call, Dot, Evaluate
from fakelowp.kernels.native.traced import Buffer, Traced

# A longer formula gains nothing more, and takes longer to join.
_MOST_INSTRUCTIONS = 96
# Smaller buffers stay in the second-level cache anyway.
_WORTH_16_BITS = 1 << 16


def fused(calls: Sequence[Call], results: Collection[Buffer]) -> list[Call]:
    """`results` are read after the last call."""
    calls = _without_unread(calls, results)
    calls = _without_unread(_with_joined_formulas(calls, results), results)
    calls = _with_epilogues(calls, results)
    _store_in_16_bits(calls, results)
    return calls


def _without_unread(calls: Sequence[Call], results: Collection[Buffer]) -> list[Call]:
    needed, kept = set(results), []
    for call in reversed(calls):
        wanted = [i for i, y in enumerate(call.outputs) if y.buffer in needed and y.size]
        if not wanted:
            continue
        if isinstance(call, Evaluate) and len(wanted) < len(call.outputs):
            call = _with_outputs(call, wanted)
        needed.update(x.buffer for x in call.inputs)
        kept.append(call)
    return kept[::-1]


def _with_outputs(call: Evaluate, wanted: Sequence[int]) -> Evaluate:
    """The inputs all stay, as they decide the shape."""
    formula = call.formula._replace(outputs=tuple(call.formula.outputs[i] for i in wanted))
    return Evaluate(without_dead_code(formula), call.inputs, [call.outputs[i] for i in wanted])


def _with_joined_formulas(calls: Sequence[Call], results: Collection[Buffer]) -> list[Call]:
    unread = Counter(x.buffer for call in calls for x in call.inputs)
    placed: dict[Call, None] = {}
    # The formulas that may still move: no call has read them yet.
    movable: dict[Buffer, Evaluate] = {}
    for call in calls:
        unread.subtract(x.buffer for x in call.inputs)
        producers = dict.fromkeys(movable[x.buffer] for x in call.inputs if x.buffer in movable)
        for producer in producers:
            for y in producer.outputs:
                del movable[y.buffer]
            if isinstance(call, Evaluate):
                kept = [y for y in producer.outputs if unread[y.buffer] or y.buffer in results]
                if joined := _joined(producer, call, kept):
                    del placed[producer]
                    call = joined
        placed[call] = None
        if isinstance(call, Evaluate):
            movable.update({y.buffer: call for y in call.outputs})
    return list(placed)


def _joined(first: Evaluate, second: Evaluate, kept: Sequence[Traced]) -> Evaluate | None:
    """One call for both, which also gives the outputs of `first` that are `kept`."""
    if len(first.formula.instructions) + len(second.formula.instructions) > _MOST_INSTRUCTIONS:
        return None
    moved = _moved_to(first, second.shape)
    if moved is None or not _rows_agree(moved, second):
        return None
    shape = np.broadcast_shapes(moved.shape, second.shape)
    builder, inputs = FormulaBuilder(), _Inputs()
    made = builder.include(first.formula, [inputs.load(builder, x) for x in moved.inputs])
    by_buffer = {y.buffer: (y, value) for y, value in zip(moved.outputs, made, strict=True)}

    values = []
    for x in second.inputs:
        if x.buffer not in by_buffer:
            values.append(inputs.load(builder, x))
            continue
        y, value = by_buffer[x.buffer]
        if _walk(x, shape) != _walk(y, shape) or y.dtype == np.bool:
            return None
        if y.dtype != FLOAT32:  # Storing it would have rounded it.
            value = builder.add("convert", HALF_CONVERSIONS[y.dtype], value)
        values.append(value)
    final = builder.include(second.formula, values)
    also = [by_buffer[y.buffer] for y in kept]
    formula = builder.finish([*final, *(value for _, value in also)])
    joined = Evaluate(formula, inputs.arrays, [*second.outputs, *(y for y, _ in also)])
    # If only a broadcast view of the first's result had the rows' length, no array has it now.
    return joined if joined.shape == shape or not formula.reduces else None


def _rows_agree(first: Evaluate, second: Evaluate) -> bool:
    """Where one has a single value for each row, the other may have any number. But a reduction of
    one column must not become that of many."""
    lengths = [call.shape[-1:] for call in (first, second)]
    if lengths[0] == lengths[1]:
        return True
    return any(
        n == (1,) and not call.formula.reduces
        for n, call in zip(lengths, (first, second), strict=True)
    )


def _moved_to(call: Evaluate, shape: Shape) -> Evaluate | None:
    """The same call on views whose rows are those of `shape`, if there are such."""
    own = call.shape
    if own[:-1] == shape[:-1] and len(own) == len(shape):
        return call
    if not shape or not own:
        return None
    size, rows = int(np.prod(own)), int(np.prod(shape[:-1]))
    if size == rows * own[-1]:
        target = (*shape[:-1], own[-1])
    elif size == rows * shape[-1] and not call.formula.reduces:
        target = shape
    else:
        return None

    def moved(x: Traced) -> Traced | None:
        per_row = x.shape[-1:] in ((), (1,)) and own[-1] == target[-1]
        old, new = ((*own[:-1], 1), (*target[:-1], 1)) if per_row else (own, target)
        stretched: Traced = x.viewed(lambda view: np.broadcast_to(view, old))
        return stretched.reshaped_view(new)

    if own[-1] != target[-1] and any(y.shape != own for y in call.outputs):
        return None
    views = [moved(x) for x in (*call.inputs, *call.outputs)]
    found = [view for view in views if view is not None]
    if len(found) < len(views):
        return None
    return Evaluate(call.formula, found[: len(call.inputs)], found[len(call.inputs) :])


def _walk(x: Traced, shape: Shape) -> tuple[int, ...]:
    """Equal for two views of one buffer that have the same element at each place of `shape`."""
    steps = [0 if n == 1 else step for n, step in zip(x.shape, x.steps, strict=True)]
    return x.offset, *[0] * (len(shape) - len(steps)), *steps


class _Inputs:
    def __init__(self) -> None:
        self.arrays: list[Traced] = []
        self._numbers: dict[tuple[Any, ...], int] = {}

    def load(self, builder: FormulaBuilder, x: Traced) -> int:
        number = self._numbers.setdefault((x.buffer, x.offset, x.shape, x.steps), len(self.arrays))
        if number == len(self.arrays):
            self.arrays.append(x)
        return builder.add("load", number)


def _with_epilogues(calls: Sequence[Call], results: Collection[Buffer]) -> list[Call]:
    readers = Counter(x.buffer for call in calls for x in call.inputs)
    products = {
        call.out.buffer: call
        for call in calls
        if isinstance(call, Dot) and readers[call.out.buffer] == 1 + call.accumulate
        if call.out.buffer not in results
    }
    placed: dict[Call, None] = {}
    for call in calls:
        if isinstance(call, Evaluate) and not call.formula.reduces:
            # Of several products, the last is the one whose operands are still in cache.
            found = [products[x.buffer] for x in call.inputs if x.buffer in products]
            latest = (
                next((dot for dot in reversed(placed) if dot in found), None) if found else None
            )
            if isinstance(latest, Dot) and (epilogue := _as_epilogue(call, latest)):
                del placed[latest]
                latest.epilogue, call = epilogue, latest
        placed[call] = None
    return list(placed)


def _as_epilogue(call: Evaluate, dot: Dot) -> Evaluate | None:
    shape = dot.out.shape
    moved = _moved_to(call, shape)
    if moved is None or moved.shape != shape or any(y.shape != shape for y in moved.outputs):
        return None
    builder, inputs = FormulaBuilder(), _Inputs()
    sums = inputs.load(builder, dot.out)
    values = []
    for x in moved.inputs:
        if x.buffer is dot.out.buffer and _walk(x, shape) != _walk(dot.out, shape):
            return None
        values.append(sums if x.buffer is dot.out.buffer else inputs.load(builder, x))
    return Evaluate(
        builder.finish(builder.include(call.formula, values)), inputs.arrays, moved.outputs
    )


def _store_in_16_bits(calls: Sequence[Call], results: Collection[Buffer]) -> None:
    """Stores rounded buffers in 16 bits, and notes their roundings, which readers can then skip."""
    readers: dict[Buffer, list[Call]] = defaultdict(list)
    for call in calls:
        for x in call.inputs:
            readers[x.buffer].append(call)
    for call in calls:
        if isinstance(call, Dot):
            call.out.buffer.rounded = call.write
        formula_call = call.epilogue if isinstance(call, Dot) else call
        if not isinstance(formula_call, Evaluate):
            continue
        known = roundings_of(formula_call.formula, [rounding_of(x) for x in formula_call.inputs])
        for y, value in zip(formula_call.outputs, formula_call.formula.outputs, strict=True):
            buffer, rounded = y.buffer, known[value]
            if buffer.dtype != FLOAT32 or rounded is None:
                continue
            buffer.rounded = rounded
            is_free = buffer not in results and all(
                _takes_16_bits(r, buffer) for r in readers[buffer]
            )
            if rounded.format in HALF_DTYPE_OF and buffer.size >= _WORTH_16_BITS and is_free:
                buffer.dtype = HALF_DTYPE_OF[rounded.format]


def rounding_of(x: Traced) -> Any:
    return x.buffer.rounded or HALF_CONVERSIONS.get(x.dtype)


def _takes_16_bits(call: Call, buffer: Buffer) -> bool:
    if not isinstance(call, Dot):
        return isinstance(call, Evaluate)
    is_gathered = (
        call.offsets is not None and isinstance(call.b, Traced) and call.b.buffer is buffer
    )
    is_scale = any(x.buffer is buffer for x in call.scales)
    return call.out.shape[-2] > THIN_ROWS and not is_gathered and not is_scale
