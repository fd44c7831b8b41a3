"""Reruns a node alone on the baseline's inputs, and names the cause of its own error."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp._messages import one_line
from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format, is_float
from fakelowp.debug.analysis.measures import (
    as_floats,
    is_numeric,
    largest_magnitude,
    relative_error,
)
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.graph.nodes import constant_of, describe, is_16_bits, name_of, operator_of
from fakelowp.kernels import native
from fakelowp.testing.compare.comparison import compare

Cause = Literal[
    "overflow", "underflow", "cancellation", "accumulation", "quantization", "rounding", "mismatch"
]

_ORDINARY_STEPS = 4  # What rounding a node's inputs and result can cost without any amplification.
_CANCELLED_STEPS, _CANCELLED_SHARE = 16, 0.25


class Suspect(NamedTuple):
    """`source` names a value that was too large or too small before anything rounded it: a
    constant, an input or a float32 node's result. Then `stage` is the first that reads it."""

    stage: str
    cause: Cause
    values: str
    source: str | None = None


class CauseFinder:
    """Sees the stages in order. Its public members are those of a Survey."""

    def __init__(self, run: PairedRun, thorough: bool) -> None:
        self.suspects: list[Suspect] = []
        self.unstorable: set[str] = set()
        self.sensitivity: dict[str, float] = {}
        self.remarks: list[str] = []
        self._baseline, self._thorough = run.baseline, thorough
        self._usual_format = run.format
        self._rounds = not run.same_arithmetic
        self._range_checked: set[str] = set()
        self._stage_of = {node: stage for stage in run.stages for node in stage.nodes}

    def inspect(self, stage: Stage, inputs: Values, wanted: Values, largest: float) -> float:
        """Returns the stage's own error. `largest` is the largest magnitude among `wanted`."""
        if not stage.emulated:
            return 0
        if self._rounds:
            self._check_sources(stage, inputs)
        if stage.node.op_type != "ConstantOfShape":
            self._range_checked.update(wanted)
        victim = any(name_of(value) in self.unstorable for value in stage.region.inputs)
        floats = {name: as_floats(x) for name, x in wanted.items() if is_float(x.dtype)}
        if stage.moves and victim:
            self.unstorable.update(floats)
        if not wanted or (stage.moves and not stage.foreign):
            return 0

        try:
            alone = stage.tested.execute(inputs)
        except ValueError as error:  # A backend of the user's may raise any.
            if stage.foreign:
                self._suspect(stage, "mismatch", one_line(error))
            return math.inf
        own = relative_error(alone, wanted)
        if stage.foreign and (mismatch := self._mismatch(stage, inputs, alone)):
            self._suspect(stage, "mismatch", mismatch)
            return own
        if stage.moves or not self._rounds:
            return own

        step = self._step(stage)
        self.sensitivity[stage.name] = own / step
        if own == math.inf:
            self._check_baseline(stage, floats, alone)
        harms = [
            self._out_of_range(
                stage, value, x, largest if len(wanted) == 1 else largest_magnitude(x)
            )
            for value in stage.region.outputs
            if (x := floats.get(name_of(value))) is not None
        ]
        if not victim and (harm := next(filter(None, harms), None)):
            self._suspect(stage, *harm)
            if harm[0] == "overflow":
                return own
        if stage.operator and stage.operator.operands and stage.profile.recipe:
            if self._thorough and own > _ORDINARY_STEPS * step:
                detail = (
                    f"under {stage.profile.recipe}, it is off by {own:.1%} of its largest value"
                )
                self._suspect(stage, "quantization", detail)
            return own
        may_cancel = self._thorough and _adds(stage.node)
        if own <= _ORDINARY_STEPS * step and not may_cancel:
            return own
        return self._amplified(stage, inputs, floats, alone, victim, own)

    def _step(self, stage: Stage) -> float:
        """A node that works in float32 is measured in the steps of the model around it."""
        return max(stage.format.eps, self._usual_format.eps)

    def _suspect(self, stage: Stage, cause: Cause, values: str) -> None:
        self.suspects.append(Suspect(stage.name, cause, values))

    def _mismatch(self, stage: Stage, inputs: Values, alone: Values) -> str | None:
        step = stage.natively(stage.profile)
        for name, x in step.execute(inputs).items() if step else ():
            if x.shape != alone[name].shape:
                return f"the shape {alone[name].shape} instead of {x.shape}"
            if not (comparison := compare(alone[name], x, format=stage.format)):
                return str(comparison).splitlines()[1].strip()
        return None

    def _check_baseline(self, stage: Stage, wanted: Values, alone: Values) -> None:
        baseline = self._baseline
        if self.remarks or baseline.storage == FP32:
            return
        if any((np.isinf(x) & np.isfinite(as_floats(alone[n]))).any() for n, x in wanted.items()):
            self.remarks.append(
                f"the baseline, {baseline}, itself overflows at {describe(stage.node)};"
                " compare each profile with fp32"
            )

    def _check_sources(self, stage: Stage, inputs: Values) -> None:
        operator = operator_of(stage.nodes[0])
        for position, value in enumerate(stage.nodes[0].inputs):
            if value is None or (name := name_of(value)) in self._range_checked:
                continue
            x = _value_of(value, inputs)
            steers = operator and position in operator.control_inputs
            if steers or not is_numeric(x) or not is_float(x.dtype):
                continue
            if stage.moves and value.producer() and not self._is_ever_rounded(value):
                continue
            self._range_checked.add(name)
            if harm := self._out_of_range(
                stage, value, as_floats(x), largest_magnitude(as_floats(x))
            ):
                self.suspects.append(Suspect(stage.name, *harm, name))

    def _is_ever_rounded(self, value: ir.Value) -> bool:
        """A float32 result may only be moved on to other nodes that work in float32."""
        pending, seen = [value], {value}
        while pending:
            value = pending.pop()
            if value.is_graph_output() and is_16_bits(value):
                return True
            for stage in filter(None, map(self._stage_of.get, value.consumers())):
                if stage.moves:
                    pending += [result for result in stage.node.outputs if result not in seen]
                    seen.update(stage.node.outputs)
                elif stage.emulated and stage.format_of(value) != FP32:
                    return True
        return False

    def _out_of_range(
        self, stage: Stage, value: ir.Value, x: Array, largest: float
    ) -> tuple[Cause, str] | None:
        name, format = name_of(value), stage.format_of(value)
        if format == FP32 and x.dtype == np.float32:
            self._range_checked.discard(name)  # A later reader may still round it.
            return None
        if largest > format.max:
            self.unstorable.add(name)
            beyond = np.isfinite(x) & (np.abs(x) > format.max)
            return "overflow", _count(x, beyond, f"beyond {format.max:.5g}")
        # Below this, a value keeps at most about two bits.
        tiny = min(4 * format.smallest_subnormal, format.smallest_normal)
        if largest >= tiny and not self._thorough:
            return None
        if not (lost := (x != 0) & (np.abs(x) < tiny)).any():
            return None
        if largest < tiny:
            self.unstorable.add(name)
        return "underflow", _count(x, lost, f"below {tiny:.3g}, where {format} has no digits left")

    def _amplified(
        self, stage: Stage, inputs: Values, wanted: Values, alone: Values, victim: bool, own: float
    ) -> float:
        """Tells what the node itself did from what the rounding of its inputs did."""
        rounded = {
            name_of(value): _rounded(inputs[name_of(value)], stage, value)
            for value in stage.region.feeds
        }
        exact = stage.baseline.execute(rounded)
        proper = relative_error(alone, {name: exact[name] for name in wanted})
        operands = list(self._operands(stage, inputs))
        for name, x in wanted.items():
            y = as_floats(alone[name])
            if victim or not x.size or x.shape != y.shape:
                continue
            gaps = np.abs(y - x)
            where = np.unravel_index(np.nan_to_num(gaps, nan=np.inf).argmax(), x.shape)
            detail = f"at {list(map(int, where))}: {y[where]:.6g} instead of {x[where]:.6g}"
            overflowed = (~np.isfinite(y) & np.isfinite(as_floats(exact[name]))).any()
            if overflowed or any(largest_magnitude(z) > format.max for z, format in operands):
                self._suspect(stage, "overflow", f"inside the operator, {detail}")
            elif operands and proper > _ORDINARY_STEPS * max(
                self._step(stage), *(f.eps for _, f in operands)
            ):
                if faded := next((f for z, f in operands if _mostly_subnormal(z, f)), None):
                    self._suspect(stage, "underflow", f"an operand fades in {faded}; {detail}")
                else:
                    self._suspect(stage, "accumulation", detail)
            elif proper > _ORDINARY_STEPS * self._step(stage) and _sums_narrowly(stage):
                self._suspect(stage, "accumulation", detail)
            elif self._cancels(stage, gaps, x, own):
                self._suspect(stage, "cancellation", detail)
                return own
        return proper

    def _operands(self, stage: Stage, inputs: Values) -> Iterator[tuple[Array, Format]]:
        operator, given = operator_of(stage.node), stage.node.inputs
        positions = operator.operands if operator else ()
        for position, format in zip(positions, stage.numerics.unit.inputs, strict=False):
            if position < len(given) and (value := given[position]) is not None:
                yield as_floats(_value_of(value, inputs)), format

    def _cancels(self, stage: Stage, gaps: Array, x: Array, own: float) -> bool:
        limit = _CANCELLED_STEPS * self._step(stage)
        if not _adds(stage.node) or _takes_a_fraction(stage.node):
            return False
        return own > limit or bool((gaps > limit * np.abs(x)).mean() >= _CANCELLED_SHARE)


def _rounded(x: Array, stage: Stage, value: ir.Value) -> Array:
    if not is_numeric(x) or x.dtype != np.float32:
        return x
    return native.round(x, Conversion(stage.format_of(value), stage.profile.saturate))


def _sums_narrowly(stage: Stage) -> bool:
    operator = operator_of(stage.node)
    return (
        operator is not None and operator.order != "none" and stage.numerics.sums.narrowest != FP32
    )


def _adds(node: ir.Node) -> bool:
    operator = operator_of(node)
    return operator is not None and operator.adds


def _value_of(value: ir.Value, inputs: Values) -> Array:
    constant = constant_of(value)
    return inputs[name_of(value)] if constant is None else constant


def _mostly_subnormal(x: Array, format: Format) -> bool:
    return bool(x.any()) and bool(np.median(np.abs(x[x != 0])) < format.smallest_normal / 2)


def _count(x: Array, chosen: Array, what: str) -> str:
    culprits = x[chosen]
    largest = culprits[np.abs(culprits).argmax()]
    return f"{culprits.size:,} of {x.size:,} values are {what}, such as {largest:.6g}"


def _takes_a_fraction(node: ir.Node, depth: int = 3) -> bool:
    """x - floor(x) is meant to keep the low digits; whoever rounded x lost them."""
    producers = [p for value in node.inputs if value is not None and (p := value.producer())]
    if any(operator and operator.truncates for operator in map(operator_of, producers)):
        return True
    return depth > 1 and any(_takes_a_fraction(producer, depth - 1) for producer in producers)
