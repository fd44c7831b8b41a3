"""The nodes that have to stay in float32 to cure one culprit.

Keeping a node is of no use if the next one rounds its result. So the set grows along the graph:
wherever rounding a value would do harm, its producer and all its readers join. For a value that the
format cannot hold, that is known. For any other it is measured, by putting in that one rounding.
"""

from collections import deque
from collections.abc import Iterable

import onnx_ir as ir

from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage
from fakelowp.debug.analysis.survey import Survey
from fakelowp.debug.analysis.suspects.records import Cause, Suspect
from fakelowp.debug.analysis.suspects.roundings import may_be_float
from fakelowp.debug.diff.error_injection import ErrorInjector
from fakelowp.graph.nodes import SHAPE_READERS, name_of

_HARMLESS = 0.5  # Of the tolerance, which leaves the rest to all the other roundings.
MEASURED_VALUES = 16
# Causes that end with the operator, if they arise inside it.
_LOCAL = "overflow", "underflow", "accumulation", "quantization"


class RepairFinder:
    def __init__(self, run: PairedRun, survey: Survey, injector: ErrorInjector) -> None:
        self._unstorable, self._injector = survey.unstorable, injector
        self._stages = {stage.name: stage for stage in run.stages}
        self._stage_of = {node: stage for stage in run.stages for node in stage.nodes}

    def repair(self, suspect: Suspect, measured: int = MEASURED_VALUES) -> set[Stage]:
        """`measured` is the most values that it may spend a run of the model on."""
        first = self._stages[suspect.stage]
        if suspect.cause == "mismatch" or (suspect.inside and suspect.cause in _LOCAL):
            return {first}
        harm: Cause = suspect.cause if suspect.is_out_of_range else "rounding"
        # What is too large or too small spoils what follows; lost digits may be lost before, too.
        both_ways = harm == "rounding"
        kept, seen, pending = set[Stage](), set[ir.Value](), deque[tuple[ir.Value, bool]]()

        def keep(stages: Iterable[Stage]) -> None:
            for stage in stages:
                kept.add(stage)
                for value in *(_data(stage) if both_ways else ()), *stage.region.outputs:
                    if value not in seen and may_be_float(value):
                        seen.add(value)
                        pending.append((value, stage.moves or (both_ways and stage.exact)))

        if suspect.source:
            source = next(v for v in first.region.inputs if v.name == suspect.source)
            seen.add(source)
            keep(self._readers(source))
        else:
            keep([first])
        while pending:
            value, is_handed_on = pending.popleft()
            others = [s for s in (*self._producer(value), *self._readers(value)) if s not in kept]
            if not others:
                continue
            if is_handed_on or name_of(value) in self._unstorable:
                keep(others)
            elif harm != "overflow" and measured > 0:
                measured -= 1
                rounded = Suspect("", harm, "", name_of(value))
                keep(others if self._injector.effect([rounded]) > _HARMLESS else ())
        return kept

    def _producer(self, value: ir.Value) -> list[Stage]:
        node = value.producer()
        stage = self._stage_of.get(node) if node else None
        return [stage] if stage and stage.emulated else []

    def _readers(self, value: ir.Value) -> list[Stage]:
        stages = filter(None, map(self._stage_of.get, value.consumers()))
        return [s for s in stages if s.emulated and s.node.op_type not in SHAPE_READERS]


def _data(stage: Stage) -> list[ir.Value]:
    """Constants and inputs need nothing: a node that is kept reads them whole."""
    return [value for value in stage.region.feeds if value.producer()]
