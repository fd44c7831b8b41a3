"""Each kernel runs at once on real arrays. Given a traced one, it is recorded on its tape."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fakelowp import _native
from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion, Rounding
from fakelowp.arithmetic.fields import whole_number
from fakelowp.arithmetic.orders import Order
from fakelowp.arithmetic.units import (
    IntegerUnit,
    Unit,
)
from fakelowp.kernels.formulas import IDENTITY, Formula, Reduction, converting
from fakelowp.kernels.native.plans import Plan
from fakelowp.kernels.native.records import (
    native_conversion,
    native_integer_unit,
    native_unit,
    product_steps,
)
from fakelowp.kernels.native.tape import FLOAT32, Tape, batched_scales
from fakelowp.kernels.native.traced import Traced
from fakelowp.kernels.protocol import (
    Bags,
    Extreme,
    Gathered,
    Packed,
    Pooling,
    Quantizer,
    product_shape,
)

MAX_THREADS = 1024
_PLANS_KEPT = 1024
_BYTES = np.dtype(np.uint8), np.dtype(np.int8)
_EXACT_DEPTH = 256  # So many products of 8-bit integers add up to less than 2^24.

instruction_set, num_threads = _native.instruction_set, _native.num_threads


def set_num_threads(n: int) -> None:
    _native.set_num_threads(whole_number("the number of threads", n, 1, MAX_THREADS))


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


set_num_threads(min(_usable_cpus(), MAX_THREADS))


_plans: dict[Any, Plan] = {}


def empty(shape: tuple[int, ...]) -> Floats:
    return np.empty(shape, np.float32)


def _tape_of(arrays: Iterable[Any]) -> Tape | None:
    for x in arrays:
        if type(x) is Traced:
            return x.tape
    return None


def round(
    x: Array,
    to: Conversion,
    rounding: Rounding | None = None,
    seed: int = 0,
    out: Floats | None = None,
) -> Floats:
    to = to._replace(rounding=rounding) if rounding else to
    if to.rounding != "stochastic" and _tape_of([x]):
        rounded: Floats = evaluate(converting(to), [x])[0]
        return rounded
    out = empty(x.shape) if out is None else out
    kernel = _native.round_doubles if x.itemsize == 8 else _native.round
    kernel(np.ascontiguousarray(x), out, native_conversion(to), seed)
    return out


def pack(b: Floats, read: Conversion) -> Packed:
    try:
        return Packed(b.shape, _native.pack(b, native_conversion(read)))
    except MemoryError:
        raise MemoryError(f"there is no memory for packing weights of shape {b.shape}") from None


def dot(
    a: Floats,
    b: Floats | Packed | Gathered,
    c: Floats | None,
    unit: Unit,
    read: tuple[Conversion, Conversion],
    write: Conversion,
    scales: tuple[Floats, Floats] | None = None,
    order: Order | None = None,
) -> Any:
    if tape := _tape_of([a, b.data if isinstance(b, Gathered) else b, c, *(scales or ())]):
        return tape.dot(a, b, c, unit, read, write, order, scales)
    # Only a plan gathers, and only a plan reads 16-bit operands.
    if isinstance(b, Gathered):
        tape = Tape()
        return Plan(tape, [], [tape.dot(a, b, c, unit, read, write, order, scales)]).run()[0]
    if scales and not isinstance(b, Packed) and b.dtype != FLOAT32:
        b = evaluate(IDENTITY, [b])[0]
    if not isinstance(b, Packed) and b.dtype != FLOAT32:

        def record(tape: Tape, a: Traced, b: Traced, c: Traced | None = None) -> list[Traced]:
            return [tape.dot(a, b, c, unit, read, write, order)]

        return _as_plan((unit, read, write, order), [a, b] if c is None else [a, b, c], record)[0]
    if a.dtype != FLOAT32:
        a = evaluate(IDENTITY, [a])[0]
    out = empty(product_shape(a.shape, b.shape))
    if c is not None:
        out[...] = c
    how = (
        c is not None,
        native_unit(unit),
        native_conversion(read[0]),
        native_conversion(read[1]),
        native_conversion(write),
    )
    steps = product_steps(order, unit, a.shape[-1], c is not None)
    right, packed = (a, b.contents) if isinstance(b, Packed) else (b, None)
    scales = scales and batched_scales(scales, out.shape[:-2])
    scale_a, scale_b = map(np.ascontiguousarray, scales) if scales else (None, None)
    _native.dot(a, right, packed, out, *how, scale_a, scale_b, steps)
    return out


def evaluate(
    formula: Formula, inputs: Sequence[Any], dtypes: Sequence[np.dtype[Any]] = ()
) -> list[Any]:
    if tape := _tape_of(inputs):
        return tape.evaluate(formula, inputs, dtypes)
    return _as_plan(
        (formula, *dtypes), inputs, lambda tape, *given: tape.evaluate(formula, given, dtypes)
    )


def _as_plan(
    call: tuple[Any, ...], arrays: Sequence[Array], record: Callable[..., Sequence[Traced]]
) -> list[Any]:
    """Runs one call as a plan, which then serves any arrays that are laid out like these."""
    key = call, instruction_set(), *[(x.dtype, x.shape, x.strides) for x in arrays]
    if (plan := _plans.get(key)) is None:
        tape = Tape()
        given = list(map(tape.given, arrays))
        plan = Plan(tape, given, record(tape, *given))
        if len(_plans) >= _PLANS_KEPT:
            _plans.clear()
        _plans[key] = plan
    return plan.run(*arrays)


def reduce(op: Reduction, x: Any, read: Conversion, write: Conversion) -> Any:
    if type(x) is Traced:
        return x.tape.reduce(op, x, read, write)
    out = empty((x.shape[0], x.shape[2]))
    x = np.ascontiguousarray(x)
    _native.reduce(_native.Reduction[op], x, out, native_conversion(read), native_conversion(write))
    return out


def block_extrema(x: Any, read: Conversion, wanted: Sequence[Extreme]) -> list[Any]:
    if type(x) is Traced:
        return x.tape.block_extrema(x, read, wanted)
    return _as_plan((read, *wanted), [x], lambda tape, x: tape.block_extrema(x, read, wanted))


def quantize(
    x: Array,
    read: Conversion,
    how: Quantizer,
    factor: Floats,
    zero: Floats | None = None,
    scale: Floats | None = None,
) -> Any:
    if tape := _tape_of([x, factor, zero, scale]):
        return tape.quantize(x, read, how, factor, zero, scale)
    optional = {name: y for name, y in (("zero", zero), ("scale", scale)) if y is not None}

    def record(tape: Tape, x: Traced, factor: Traced, *rest: Traced) -> list[Traced]:
        return [tape.quantize(x, read, how, factor, **dict(zip(optional, rest, strict=True)))]

    return _as_plan((read, how, *optional), [x, factor, *optional.values()], record)[0]


def integer_dot(a: Array, b: Array, unit: IntegerUnit = "exact") -> NDArray[np.int64]:
    shape, unrounded = product_shape(a.shape, b.shape), native_conversion(TO_FP32)
    if unit == "exact" and a.dtype in _BYTES and b.dtype in _BYTES:
        total = np.empty(shape, np.int64)
        is_signed = a.dtype == np.int8, b.dtype == np.int8
        _native.integer_dot(a.view(np.uint8), is_signed[0], b.view(np.uint8), is_signed[1], total)
        return total
    total, part = np.zeros(shape, np.int64), empty(shape)
    how = False, native_integer_unit(unit), unrounded, unrounded, unrounded
    for k in range(0, a.shape[-1], _EXACT_DEPTH):
        left, right = a[..., k : k + _EXACT_DEPTH], b[..., k : k + _EXACT_DEPTH, :]
        left, right = left.astype(np.float32), right.astype(np.float32)
        _native.dot(left, right, None, part, *how, None, None, None)
        total += part.astype(np.int64)
    return total


def pool_rows(bags: Bags, pooling: Pooling, read: Conversion, flush_subnormals: bool) -> Floats:
    out = empty((len(bags.offsets) - 1, bags.columns))
    _native.pool_rows(
        np.ascontiguousarray(bags.table).view(np.uint8),
        bags.bits,
        np.ascontiguousarray(bags.indices),
        bags.offsets,
        None if bags.weights is None else np.ascontiguousarray(bags.weights),
        out,
        _native.Pooling[pooling],
        native_conversion(read),
        flush_subnormals,
    )
    return out


def distance(found: Floats, wanted: Floats) -> tuple[float, float]:
    """The largest difference, and the largest finite magnitude wanted. NaN equals NaN."""
    return _native.distance(np.ascontiguousarray(found), np.ascontiguousarray(wanted))
