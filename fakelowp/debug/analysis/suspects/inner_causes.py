"""Names what goes wrong inside an operator whose inputs and results its format can hold.

A product is rerun twice more: with an exact accumulator, and then also with operands that have the
same digits but float32's range. Each rerun removes one cause, so the largest change names it. That
also sees operands which exist only inside the operator, such as attention's probabilities.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.orders import SEQUENTIAL
from fakelowp.arithmetic.per_node.numerics import GENERAL
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select, standard_type
from fakelowp.arithmetic.units import Chain
from fakelowp.debug.analysis.measures import (
    as_floats,
    gaps_between,
    is_numeric,
    largest_magnitude,
    relative_error,
)
from fakelowp.debug.analysis.stages import LONG_SUM, STEADY_SUMS, Stage, Values
from fakelowp.debug.analysis.suspects.records import Cause, Suspect
from fakelowp.graph.nodes import name_of, operator_of
from fakelowp.kernels import native

ORDINARY_STEPS = 4  # What rounding a node's inputs and result can cost without any amplification.
_CANCELLED_STEPS, _CANCELLED_SHARE = 16, 0.25
_LEAST_ROW = 8  # A shorter one may be small by chance.
_SUBTRACT_A_MEAN = {
    "LayerNormalization", "LayerNorm", "InstanceNormalization", "GroupNormalization",
    "BatchNormalization",
}  # fmt: skip


class Diagnosis(NamedTuple):
    """`proper` is the node's error without what its inputs lose on their way in. A
    suspect that is not `marked` is only the largest part of an ordinary error."""

    proper: float
    suspect: Suspect | None = None
    marked: bool = True


def may_cancel(stage: Stage) -> bool:
    return bool(stage.operator and stage.operator.adds) and not _takes_a_fraction(stage.node)


def multiplies_narrowly(stage: Stage) -> bool:
    """Whether its unit loses more than its results do in any case."""
    if not stage.multiplies:
        return False
    unit = stage.numerics.unit
    return unit.output != FP32 or unit.input.bits < stage.format.bits


def diagnose(stage: Stage, inputs: Values, wanted: Values, alone: Values, step: float) -> Diagnosis:
    """`alone` has the results under test, on the baseline's inputs. `step` is the format's."""
    exact = stage.baseline.execute(_rounded_inputs(stage, inputs))
    proper = relative_error(alone, {name: exact[name] for name in wanted})
    comparable = [n for n, x in wanted.items() if x.size and x.shape == alone[n].shape]
    if not comparable:
        return Diagnosis(proper)
    name = max(comparable, key=lambda n: relative_error(alone, {n: wanted[n]}))
    x, y = wanted[name], as_floats(alone[name])
    gaps = gaps_between(y, x)
    where = np.unravel_index(gaps.argmax(), x.shape)
    detail = f"at {list(map(int, where))}: {y[where]:.6g} instead of {x[where]:.6g}"

    def suspect(cause: Cause, about: str = "") -> Suspect:
        return Suspect(stage.name, cause, about + detail, inside=True)

    if (~np.isfinite(y) & np.isfinite(as_floats(exact[name]))).any():
        return Diagnosis(proper, suspect("overflow", "inside the operator, "))
    if stage.multiplies:
        cause, about, size = _of_product(stage, inputs, name, x, y, step)
        if not cause:
            return Diagnosis(proper)
        is_marked = size > ORDINARY_STEPS * step
        return Diagnosis(proper, suspect(cause, about), is_marked)
    if proper > ORDINARY_STEPS * step and _sum_may_drift(stage, inputs, x):
        return Diagnosis(proper, suspect("accumulation"))
    cancels = _cancels(stage, gaps, x, step)
    if cancels and stage.format.exponent_bits < FP32.exponent_bits:
        # Operands that underflow look the same, so that part of the error is taken out.
        in_range = stage.baseline.execute(_rounded_inputs(stage, inputs, full_range=True))[name]
        faded = gaps_between(as_floats(exact[name]), as_floats(in_range))
        cancels = _cancels(stage, gaps - faded - stage.format.smallest_subnormal, x, step)
    return Diagnosis(proper, suspect("cancellation") if cancels else None)


def _cancels(stage: Stage, gaps: Array, wanted: Array, step: float) -> bool:
    limit = _CANCELLED_STEPS * step
    largest_allowed = limit * largest_magnitude(wanted)
    if not may_cancel(stage):
        centres = standard_type(stage.node.op_type) in _SUBTRACT_A_MEAN
        return centres and bool(gaps.max() > largest_allowed / 2)
    share = (gaps > limit * np.abs(wanted)).mean()
    return bool(gaps.max() > largest_allowed or share >= _CANCELLED_SHARE)


def _of_product(
    stage: Stage, inputs: Values, name: str, wanted: Array, found: Array, step: float
) -> tuple[Cause | None, str, float]:
    """The cause of the largest part of its error, words for it, and that part's size."""
    formats = stage.numerics.unit.inputs
    profiles = (stage.profile.with_rules(rule, STEADY_SUMS) for rule in _remedies(stage))
    reruns = list(map(stage.natively, profiles))
    results = [as_floats(rerun.execute(inputs)[name]) for rerun in reruns if rerun]
    if not results:
        return None, "", 0
    summed_exactly, in_range = results
    of_sum = _error_by_rows(found, summed_exactly, wanted)
    of_range = _error_by_rows(summed_exactly, in_range, wanted)
    of_digits = _error_by_rows(in_range, wanted, wanted)
    if of_range > max(of_sum, of_digits):
        for operand, format in _operands(stage, inputs):
            # What saturates by less than this cannot be what went wrong.
            if (largest := largest_magnitude(operand)) > format.max * (1 + format.eps):
                return "overflow", f"an operand of {largest:.6g} is beyond {format}; ", of_range
        return "underflow", f"{_what_fades(stage, inputs)} in {formats[0]}; ", of_range
    if of_sum > of_digits:
        return "accumulation", "", of_sum
    is_one_sum = stage.operator and stage.operator.order == "monotonic"
    overall = relative_error({name: in_range}, {name: wanted})
    if is_one_sum and overall > _CANCELLED_STEPS / 2 * max(step, *(f.eps for f in formats)):
        return "cancellation", "", overall
    return None, "", of_digits


def _remedies(stage: Stage) -> tuple[Rule, Rule]:
    """Rules for an exact sum, and for that with operands of unlimited range too."""
    numerics = stage.numerics
    format, attention = max(numerics.unit.inputs, key=lambda f: f.eps), numerics.attention
    exact_sum = Rule(
        Select(), unit=Chain(format), sums=SEQUENTIAL, products=SEQUENTIAL, operators=GENERAL
    )
    unlimited = replace(
        attention,
        scores=attention.scores and with_full_range(attention.scores),
        probabilities=attention.probabilities and with_full_range(attention.probabilities),
    )
    in_range = replace(
        exact_sum, unit=Chain(with_full_range(format)), load_flush="none", attention=unlimited
    )
    return exact_sum, in_range


def with_full_range(format: Format) -> Format:
    return Format(FP32.exponent_bits, format.mantissa_bits)


def _error_by_rows(found: Array, other: Array, wanted: Array) -> float:
    """Each row against its own largest value, since a norm may follow that makes them alike."""
    axis = -1 if wanted.ndim and wanted.shape[-1] >= _LEAST_ROW else None
    gaps, scales = gaps_between(found, other).max(axis), np.abs(wanted).max(axis)
    errors = np.asarray(gaps / scales)
    return float(errors.max(initial=0, where=scales > 0)) if np.any(scales > 0) else 0


def _operands(stage: Stage, inputs: Values) -> list[tuple[Array, Format]]:
    given, (left, right) = stage.node.inputs, stage.numerics.unit.inputs
    positions = stage.operator.operands if stage.operator else ()
    return [
        (as_floats(stage.value_of(value, inputs)), right if order else left)
        for order, position in enumerate(positions)
        if position < len(given) and (value := given[position]) is not None
    ]


def _what_fades(stage: Stage, inputs: Values) -> str:
    fades = any(
        x.any() and np.median(np.abs(x[x != 0])) < format.smallest_normal
        for x, format in _operands(stage, inputs)
    )
    is_attention = "Attention" in stage.node.op_type
    return "the probabilities fade" if is_attention and not fades else "an operand fades"


def _rounded_inputs(stage: Stage, inputs: Values, full_range: bool = False) -> Values:
    rounded = {}
    for value in stage.region.feeds:
        x, format = inputs[name_of(value)], stage.format_of(value)
        to = Conversion(with_full_range(format) if full_range else format, stage.profile.saturate)
        is_float32 = is_numeric(x) and x.dtype == np.float32
        rounded[name_of(value)] = native.round(x, to) if is_float32 else x
    return rounded


def _sum_may_drift(stage: Stage, inputs: Values, result: Array) -> bool:
    if not stage.operator or stage.operator.order == "none":
        return False
    shapes = [x.shape for name in stage.reads if is_numeric(x := inputs[name])]
    terms = (max(math.prod(shape) // result.size, *shape, 1) for shape in shapes)
    return stage.numerics.sums.narrowest != FP32 or max(terms, default=0) > LONG_SUM


def _takes_a_fraction(node: ir.Node, depth: int = 3) -> bool:
    """x - floor(x) is meant to keep the low digits; whoever rounded x lost them."""
    producers = [p for value in node.inputs if value is not None and (p := value.producer())]
    if any(map(_truncates, producers)):
        return True
    return depth > 1 and any(_takes_a_fraction(producer, depth - 1) for producer in producers)


def _truncates(node: ir.Node) -> bool:
    operator, dtype = operator_of(node), node.outputs[0].dtype
    to_float = node.op_type == "Cast" and dtype is not None and dtype.is_floating_point()
    return operator is not None and operator.truncates and not to_float
