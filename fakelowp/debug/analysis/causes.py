"""Reruns a node alone on the baseline's inputs, and names the cause of its own error.

Alone, a node inherits no error, so whatever it gets wrong is its own. Each is checked in turn:

1. Its float inputs and its results are held against the range of the format that it rounds them to.
   That finds overflow and underflow. A value out of range is remembered as *unstorable*.
2. A node that reads an unstorable value is a *victim*: its error is measured, but not blamed on it.
3. The node is rerun. A large one runs on a sample of its rows first, and stops there if that error
   is ordinary.
4. An error of more than a few steps of the format is examined by `inner_causes.diagnose`, which
   tells a cancellation from a poor sum or a plain rounding.

All this only makes *suspects*. `diff` then measures what each does to the outputs.
"""

import math

import numpy as np
import onnx_ir as ir

from fakelowp._messages import one_line
from fakelowp._types import Array
from fakelowp.arithmetic.formats import FP32, is_float
from fakelowp.debug.analysis.measures import (
    as_floats,
    is_numeric,
    largest_magnitude,
    relative_error,
)
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.debug.analysis.suspects.inner_causes import (
    ORDINARY_STEPS,
    diagnose,
    may_cancel,
    multiplies_narrowly,
)
from fakelowp.debug.analysis.suspects.records import Cause, Suspect
from fakelowp.debug.analysis.suspects.sampling import some_rows
from fakelowp.graph.nodes import describe, is_16_bits, name_of, operator_of
from fakelowp.graph.passes.marks.rounding_marks import unrounded_of
from fakelowp.testing.compare.comparison import Pair

__all__ = ["Cause", "CauseFinder", "Suspect"]


class CauseFinder:
    """Sees the stages in order. Its public members are those of a Survey."""

    def __init__(self, run: PairedRun, thorough: bool) -> None:
        self.suspects: list[Suspect] = []
        self.minor: list[Suspect] = []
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
        if not stage.emulated and not (stage.steadies and stage.region.target):
            return 0
        if self._rounds:
            self._check_sources(stage, inputs)
        if stage.node.op_type != "ConstantOfShape":
            self._range_checked.update(wanted)
        victim = any(name_of(value) in self.unstorable for value in stage.region.inputs)
        # A step inside a larger kernel stores nothing, and hands the loss on.
        if victim and (stage.moves or unrounded_of(stage.node).outputs):
            self.unstorable.update(name for name, x in wanted.items() if is_float(x.dtype))
        if not wanted or ((stage.moves or stage.same_in_both) and not stage.foreign):
            return 0
        harm = self._harm_to_results(stage, wanted, largest) if self._rounds else None
        step = self._step(stage)
        if not (self._thorough or harm or victim) and (rows := some_rows(stage, inputs, wanted)):
            own = relative_error(stage.tested.execute(rows[0]), rows[1])
            if own <= ORDINARY_STEPS * step:
                return own

        try:
            alone = stage.tested.execute(inputs)
        except ValueError as error:  # A backend of the user's may raise any.
            if stage.foreign:
                self.suspects.append(Suspect(stage.name, "mismatch", one_line(error), inside=True))
            return math.inf
        own = relative_error(alone, wanted)
        if stage.foreign and (mismatch := self._mismatch(stage, inputs, alone)):
            self.suspects.append(Suspect(stage.name, "mismatch", mismatch, inside=True))
            return own
        if stage.moves or not self._rounds:
            return own

        self.sensitivity[stage.name] = own / step
        floats = {name: as_floats(x) for name, x in wanted.items() if is_float(x.dtype)}
        if own == math.inf:
            self._check_baseline(stage, floats, alone)
        if harm and not victim:
            self.suspects.append(Suspect(stage.name, *harm))
            if not self.unstorable.isdisjoint(wanted):
                return own
        return self._look_inside(stage, inputs, floats, alone, own, victim)

    def _harm_to_results(
        self, stage: Stage, wanted: Values, largest: float
    ) -> tuple[Cause, str] | None:
        harms = []
        for value in () if stage.moves else stage.region.outputs:
            if (x := wanted.get(name_of(value))) is not None and is_float(x.dtype):
                its_largest = largest if len(wanted) == 1 else largest_magnitude(as_floats(x))
                harms.append(self._out_of_range(stage, value, as_floats(x), its_largest))
        return next(filter(None, harms), None)

    def _look_inside(
        self, stage: Stage, inputs: Values, wanted: Values, alone: Values, own: float, victim: bool
    ) -> float:
        step = self._step(stage)
        is_unusual = own > ORDINARY_STEPS * step
        if stage.multiplies and stage.profile.recipe:
            if self._thorough:
                words = f"under {stage.profile.recipe}, it is off by {own:.1%} of its largest value"
                suspect = Suspect(stage.name, "quantization", words, inside=True)
                (self.suspects if is_unusual and not victim else self.minor).append(suspect)
            return own
        may_hide_harm = self._thorough and (may_cancel(stage) or multiplies_narrowly(stage))
        if not is_unusual and not may_hide_harm:
            return own
        proper, found, is_marked = diagnose(stage, inputs, wanted, alone, step)
        if not found or victim:
            return proper
        (self.suspects if is_marked else self.minor).append(found)
        return own if found.cause == "cancellation" else proper

    def _step(self, stage: Stage) -> float:
        """A node that works in float32 is measured in the steps of the model around it."""
        return max(stage.format.eps, self._usual_format.eps)

    def _mismatch(self, stage: Stage, inputs: Values, alone: Values) -> str | None:
        step = stage.natively(stage.profile)
        for name, x in step.execute(inputs).items() if step else ():
            if x.shape != alone[name].shape:
                return f"the shape {alone[name].shape} instead of {x.shape}"
            pair = Pair(alone[name], x, stage.format)
            if worst := pair.worst(pair.differs):
                return pair.values_with_distance(worst[0])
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
        if not stage.emulated:
            return
        operator = operator_of(stage.nodes[0])
        for position, value in enumerate(stage.nodes[0].inputs):
            if value is None or (name := name_of(value)) in self._range_checked:
                continue
            x = stage.value_of(value, inputs)
            steers = operator and position in operator.control_inputs
            if steers or not is_numeric(x) or not is_float(x.dtype):
                continue
            if stage.moves and value.producer() and not self._is_ever_rounded(value):
                continue
            self._range_checked.add(name)
            floats = as_floats(x)
            if harm := self._out_of_range(stage, value, floats, largest_magnitude(floats)):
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
        # Below this, a value keeps at most about two bits, or is flushed.
        on_store = stage.profile.store_flush if value.producer() is stage.node else "none"
        flushes = (stage.profile.load_flush, on_store) != ("none", "none")
        tiny = format.smallest_normal
        tiny = tiny if flushes else min(4 * format.smallest_subnormal, tiny)
        if largest >= tiny and not self._thorough:
            return None
        magnitudes = np.abs(x)
        if not (faded := (magnitudes < format.smallest_normal) & (magnitudes > 0)).any():
            return None
        if largest < tiny:
            self.unstorable.add(name)
        if 2 * np.count_nonzero(lost := faded & (magnitudes < tiny)) >= np.count_nonzero(faded):
            words = f"below {tiny:.3g}, where {format} has no digits left"
            return "underflow", _count(x, lost, words)
        words = f"below {format.smallest_normal:.3g}, where {format} runs out of digits"
        return "underflow", _count(x, faded, words)


def _count(x: Array, chosen: Array, what: str) -> str:
    culprits = x[chosen]
    largest = culprits[np.abs(culprits).argmax()]
    return f"{culprits.size:,} of {x.size:,} values are {what}, such as {largest:.6g}"
