"""What one error alone does to the outputs: the baseline runs with only that error put in.

A value that its format cannot hold usually makes the next ones so too: a square overflows, and so
does its mean. Those nodes are its victims, and their harm is put in with it.

Only the nodes that the error reaches are run. The others' results are remembered.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.per_node.numerics import conversion
from fakelowp.debug.analysis.measures import Tolerance, distance, is_numeric
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.debug.analysis.survey import Survey
from fakelowp.debug.analysis.suspects.inner_causes import with_full_range
from fakelowp.debug.analysis.suspects.records import Cause, Suspect
from fakelowp.errors import NodeError
from fakelowp.graph.nodes import is_written_down, name_of
from fakelowp.kernels import native
from fakelowp.kernels.float_state import ieee_defaults

_REMEMBERED_BYTES = 256 << 20
_NEARLY_ONE = 0.99


class ErrorInjector:
    """`runs` counts its runs of the model."""

    def __init__(
        self,
        run: PairedRun,
        feeds: Mapping[str, ArrayLike],
        survey: Survey,
        tolerance: Tolerance,
    ) -> None:
        self._run, self._feeds, self._survey, self._tolerance = run, feeds, survey, tolerance
        self._remembered: dict[Stage, Values] = {}
        self._room = _REMEMBERED_BYTES
        self._effects: dict[tuple[Suspect, ...], float] = {}
        self.runs = 0

    def effect(self, suspects: Sequence[Suspect]) -> float:
        """The outputs' error with these suspects' harm put in, as a multiple of the tolerance."""
        if (key := tuple(suspects)) not in self._effects:
            self._effects[key] = self._effect(suspects)
        return self._effects[key]

    def excess_keeping(self, kept: Collection[Stage]) -> float:
        """The excess of the run under test, with these stages in float32."""

        def execute(stage: Stage, values: Values) -> Values:
            return (stage.kept if stage in kept else stage.tested).execute(values)

        return self._excess(execute)

    def _effect(self, suspects: Sequence[Suspect]) -> float:
        injection = _Injection(suspects, self._survey.unstorable)
        changed: set[str] = set()
        towards_a_change = 0.0

        def execute(stage: Stage, values: Values) -> Values:
            nonlocal towards_a_change
            for name in changed.intersection(stage.reads) & self._survey.deciding.keys():
                x, gap = self._survey.deciding[name]
                share = distance(values[name], x).gap / gap if 0 < gap < math.inf else 0
                towards_a_change = max(towards_a_change, min(share, 1) * _NEARLY_ONE)
            is_reached = not changed.isdisjoint(stage.reads)
            plain = stage.baseline.execute if is_reached else self._unchanged(stage)
            results, is_spoilt = injection.execute(stage, values, plain)
            if is_reached or is_spoilt:
                changed.update(results)
            return results

        # Errors that change a choice only together are ranked by how far each moves its operands.
        excess = self._excess(execute)
        return max(excess, towards_a_change)

    def _unchanged(self, stage: Stage) -> Callable[[Values], Values]:
        def execute(values: Values) -> Values:
            if stage in self._remembered:
                return self._remembered[stage]
            results = stage.baseline.execute(values)
            size = sum(x.nbytes for x in results.values() if is_numeric(x) and not stage.moves)
            if size <= self._room and (self._room > 0 or not stage.moves):
                self._remembered[stage], self._room = results, self._room - size
            else:
                self._room = 0  # A view would keep what it shows in memory.
            return results

        return execute

    @ieee_defaults
    def _excess(self, execute: Callable[[Stage, Values], Values]) -> float:
        def with_ties_settled(stage: Stage, values: Values) -> Values:
            results = execute(stage, values)
            if choice := self._survey.choices.get(stage.name):
                return results | {choice.name: choice.imposed_on(results[choice.name])}
            return results

        self.runs += 1
        try:
            outputs = self._run.outputs(self._feeds, with_ties_settled)
        except NodeError:  # The error has sent an index out of range.
            return math.inf
        return self._tolerance.excess(outputs, self._survey.baseline)


class _Injection:
    """The errors of some suspects, through one run."""

    def __init__(self, suspects: Sequence[Suspect], unstorable: set[str]) -> None:
        self._unstorable = unstorable
        self._sources = {s.source: s.cause for s in suspects if s.source}
        self._inside = {s.stage for s in suspects if s.inside}
        self._stored = {s.stage: s.cause for s in suspects if not (s.source or s.inside)}
        # Values that are out of range on a suspect's account.
        self._lost = {s.source for s in suspects if s.source in unstorable and s.is_out_of_range}

    def execute(
        self, stage: Stage, values: Values, plain: Callable[[Values], Values]
    ) -> tuple[Values, bool]:
        """The stage's results, and whether an error was put into them here."""
        if stage.name in self._inside:
            return stage.tested.execute(values), True
        read = stage.region.inputs if stage.emulated and (self._sources or self._lost) else ()
        spoilt = {
            value: y
            for value in read
            if (cause := self._sources.get(name_of(value)))
            and (y := _spoil(stage.value_of(value, values), cause, stage, value)) is not None
        }
        results = _with_inputs(stage, values, spoilt) if spoilt else plain(values)
        own = self._stored.get(stage.name)
        # Beside another's lost value, the harm may well be that one's.
        lost = {name_of(value) for value in read} & self._unstorable
        is_victim = bool(lost) and lost <= self._lost
        if is_victim or own in ("overflow", "underflow"):
            self._lost |= results.keys() & self._unstorable
        causes: list[Cause] = [own] if own else []
        causes += ["overflow", "underflow"] if is_victim and not stage.moves else []
        is_spoilt = bool(spoilt)
        for cause in causes:
            for value in stage.region.outputs:
                if (y := _spoil(results[name_of(value)], cause, stage, value)) is not None:
                    results, is_spoilt = results | {name_of(value): y}, True
        return results, is_spoilt


def _with_inputs(stage: Stage, values: Values, given: Mapping[ir.Value, Array]) -> Values:
    if constants := [value for value in given if value.const_value is not None]:
        with _as_inputs(constants):
            step = stage.compile_baseline()
    else:
        step = stage.baseline
    return step.execute(values | {name_of(value): x for value, x in given.items()})


def _spoil(x: Array, cause: Cause, stage: Stage, value: ir.Value) -> Array | None:
    """Does to a value of the stage only the harm that the cause names; None if there is none."""
    format, profile = stage.format_of(value), stage.profile
    if is_numeric(x) and x.dtype == np.float64:
        spoilt = _spoil(x.astype(np.float32), cause, stage, value)
        return None if spoilt is None else spoilt.astype(np.float64)
    if not is_numeric(x) or x.dtype != np.float32 or format == FP32:
        return None
    is_result = value.producer() is stage.node
    mode = profile.store_rounding if is_result else profile.load_rounding
    mode = "nearest_even" if mode == "stochastic" else mode
    if cause == "rounding":
        return native.round(x, conversion(with_full_range(format), False, mode, "none"))
    magnitudes = np.abs(x)
    if cause == "underflow":
        harmed = (magnitudes < format.smallest_normal) & (magnitudes > 0)
    else:
        harmed = (magnitudes > format.max) & (magnitudes < np.inf)
    if not harmed.any():
        return None
    saturate = profile.saturate or (is_written_down(value) and profile.saturate_constants)
    flush = (
        profile.store_flush if is_result and profile.store_flush != "none" else profile.load_flush
    )
    return np.where(harmed, native.round(x, conversion(format, saturate, mode, flush)), x)


@contextmanager
def _as_inputs(values: Sequence[ir.Value]) -> Iterator[None]:
    """Within the block, a step that is compiled takes these constants as feeds."""
    tensors = [value.const_value for value in values]
    try:
        for value in values:
            value.const_value = None
        yield
    finally:
        for value, tensor in zip(values, tensors, strict=True):
            value.const_value = tensor
