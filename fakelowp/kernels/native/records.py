"""The arithmetic's records, in the extension's terms."""

from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp import _native
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import BF16, FP16, FP32, Format
from fakelowp.arithmetic.orders import KIND_NAMES, Blocks, Cascade, Grouped, Lanes, Order, Parts
from fakelowp.arithmetic.units import (
    FAMILY_NAMES,
    SCALE_MIN_EXPONENTS,
    AlignedSum,
    Chain,
    IntegerUnit,
    PairwiseSum,
    PhasedSum,
    Unit,
    WidenedSum,
)
from fakelowp.kernels.protocol import Quantizer

_STEPS_KEPT = 256
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
ELEMENTS: dict[np.dtype[Any], _native.Element] = {
    np.dtype(np.float32): _native.Element.float32,
    np.dtype(np.float16): _native.Element.half,
    _BFLOAT16: _native.Element.bfloat,
    np.dtype(np.bool): _native.Element.boolean,
}
# How a value is rounded when it is stored in one of these.
HALF_CONVERSIONS: dict[np.dtype[Any], Conversion] = {
    np.dtype(np.float16): Conversion(FP16),
    _BFLOAT16: Conversion(BF16),
}


@cache
def native_conversion(to: Conversion) -> _native.Narrowing:
    format = to.format
    signed_zero = format.specials != "fnuz"
    return _native.Narrowing(
        format.mantissa_bits,
        format.min_exponent,
        format.max,
        to.overflow,
        signed_zero,
        _native.Rounding[to.rounding],
        _native.Flush[to.flush],
    )


@cache
def native_order(order: Order, inherited: Format = FP32) -> _native.Order:
    accumulator = order.accumulator or inherited
    fields: dict[str, Any] = {}
    if isinstance(order, Grouped):
        fields = {
            "each": native_order(order.each, accumulator),
            "combine": native_order(order.combine, accumulator),
            "partial": order.partial and native_conversion(Conversion(order.partial)),
            "start_joins_first": order.start_joins == "first",
        }
    match order:
        case Lanes():
            fields |= {"count": order.count, "size": order.run, "tail": _native.Tail[order.tail]}
            fields["multiple"] = order.multiple or order.count * order.run
            fields["rest"] = native_order(order.rest, accumulator)
        case Blocks():
            fields |= {"size": order.size}
        case Parts():
            fields |= {"count": order.count, "size": order.tile}
        case Cascade():
            fields |= {"count": order.levels, "size": order.size}
    kind = _native.OrderKind[KIND_NAMES[type(order)]]
    return _native.Order(kind, native_conversion(Conversion(accumulator)), **fields)


@lru_cache(maxsize=_STEPS_KEPT)
def product_steps(
    order: Order | None, unit: Unit, depth: int, has_start: bool
) -> _native.SumSteps | None:
    if order is None:
        return None
    output = native_conversion(Conversion(unit.output))
    return _native.SumSteps(native_order(order), depth, has_start, output)


@cache
def native_unit(unit: Unit) -> _native.Chain | _native.MatrixUnit:
    if isinstance(unit, Chain):
        return _native.Chain(
            fused=unit.product is None,
            product=native_conversion(Conversion(unit.product or FP32)),
            accumulator=native_conversion(Conversion(unit.accumulator)),
            flush_products=unit.flush_products,
            flush_sums=unit.flush_sums,
            smallest_normal_operand=unit.input.smallest_normal,
        )
    step = unit.step if isinstance(unit, WidenedSum) else unit
    lowest = step.inputs[0].min_exponent, step.inputs[1].min_exponent
    flushes = unit.flush_operands or isinstance(unit, PairwiseSum)
    flush_a, flush_b = (format.smallest_normal * flushes for format in unit.inputs)
    common = _native.Family[FAMILY_NAMES[type(unit)]], unit.block, *lowest, flush_a, flush_b
    if isinstance(unit, PhasedSum):
        result, phases = Conversion(unit.output), sum(1 << phase for phase in unit.phases)
        return _native.MatrixUnit(
            *common, native_conversion(result), phases=phases, wormhole=unit.wormhole
        )
    if not isinstance(step, AlignedSum):
        return _native.MatrixUnit(
            *common, native_conversion(TO_FP32), lanes=getattr(unit, "lanes", 1)
        )
    return _native.MatrixUnit(
        *common,
        native_conversion(Conversion(step.result)),
        toward_zero=step.rounding == "toward_zero",
        alignment_bits=step.alignment_bits,
        exponent_floor=step.exponent_floor,
        group=step.group,
        scale_block=step.scale_block,
        min_exponent_scale=SCALE_MIN_EXPONENTS[step.scale or "ue8m0"],
    )


def native_quantizer(how: Quantizer) -> _native.Quantizer:
    common, mode = (how.divides, native_conversion(how.scaled)), _native.Rounding[how.rounding]
    if isinstance(how.element, range):
        return _native.Quantizer(*common, None, mode, how.element[0], how.element[-1])
    element = native_conversion(Conversion(how.element, how.saturate, how.rounding))
    return _native.Quantizer(*common, element, mode, -how.element.max, how.element.max)


@cache
def native_integer_unit(unit: IntegerUnit) -> _native.Chain | _native.MatrixUnit:
    """The unit for integers held as floats. It is right while the sums stay below 2^24."""
    if unit == "exact":
        return native_unit(Chain(FP32))
    return _native.MatrixUnit(
        _native.Family.saturating_pairs,
        block=2,
        min_exponent_a=0,
        min_exponent_b=0,
        flush_a_below=0,
        flush_b_below=0,
        result=native_conversion(TO_FP32),
    )
