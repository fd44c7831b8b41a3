"""Puts culprits and harmless suspects into words, as findings and notes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from fakelowp._batches import Feeds
from fakelowp._messages import counted, unknown
from fakelowp.debug.analysis.paired_run import PairedRun, Settings
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.debug.analysis.suspects.records import Suspect
from fakelowp.debug.analysis.suspects.roundings import origin_of
from fakelowp.debug.diff.advice import AGAINST_DTYPE_CODE, advice_for, is_beyond_float32
from fakelowp.debug.diff.findings import Finding
from fakelowp.debug.diff.ranking import Culprit, Ranking
from fakelowp.graph.control_flow.unrolling import iteration_of
from fakelowp.graph.nodes import name_of
from fakelowp.graph.passes.selection import CONSTANT_NODE, labels_of, module_of, original_name
from fakelowp.graph.passes.sources import source_of
from fakelowp.graph.runtime.widening import declared
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.golden import Golden


class FindingWriter:
    """`suspects` are those of the quick survey. Without a `ranking`, they are all harmless.

    But in a model that is `spoilt_by_code` which acts on its dtype, that code hides what an
    overflow does, and keeping nodes in float32 does not cure it.
    """

    def __init__(
        self,
        run: PairedRun,
        feeds: Feeds,
        suspects: Sequence[Suspect],
        ranking: Ranking | None,
        spoilt_by_code: bool,
    ) -> None:
        self._run, self._feeds = run, feeds
        self._stages = {stage.name: stage for stage in run.stages}
        culprits = ranking.culprits if ranking else []
        self.findings = list(map(self._of_culprit, culprits))
        cured = {stage.name for culprit in culprits for stage in culprit.kept}
        unlisted = {(s.stage, s.source) for s in ranking.unlisted} if ranking else set()
        others = [suspect for suspect in suspects if suspect.stage not in cured]
        self.notes = [self._of_suspect(s) for s in others if (s.stage, s.source) not in unlisted]
        self.remarks: list[str] = []
        if more := len(others) - len(self.notes):
            self.remarks.append(f"the search ended with {counted(more, 'suspect')} left")
        if spoilt_by_code:
            self._charge_overflows()
        elif ranking and (kept := {name for f in self.findings for name in f.keep_fp32}):
            outcome = "is enough" if ranking.left <= 1 else "is not enough; tune looks further"
            nodes = counted(len(kept), "node")
            self.remarks.append(f"keeping the {nodes} of these findings in float32 {outcome}")

    def _charge_overflows(self) -> None:
        self.findings += [note for note in self.notes if note.cause == "overflow"]
        self.notes = [note for note in self.notes if note.cause != "overflow"]
        self.findings = [
            replace(f, keep_fp32=(), _advice=AGAINST_DTYPE_CODE) if f.cause == "overflow" else f
            for f in self.findings
        ]

    def _of_culprit(self, culprit: Culprit) -> Finding:
        suspect, stage = culprit.suspect, self._stages[culprit.suspect.stage]
        has_no_cure = suspect.cause == "mismatch" or is_beyond_float32(stage, suspect)
        kept = () if has_no_cure else self._names(culprit.kept, suspect)
        advice = advice_for(stage, suspect, kept)
        finding = self._of_suspect(suspect)
        return replace(finding, effect=culprit.effect, keep_fp32=kept, _advice=advice)

    def _names(self, kept: Collection[Stage], suspect: Suspect) -> tuple[str, ...]:
        """What only moves values rounds none, though it does saturate a constant."""

        def needs_keeping(stage: Stage) -> bool:
            constants = (v for v in stage.region.inputs if v.const_value is not None)
            return not stage.moves or any(value.name == suspect.source for value in constants)

        stages = (stage for stage in self._run.stages if stage in kept and needs_keeping(stage))
        return tuple({original_name(node): None for stage in stages for node in stage.nodes})

    def _of_suspect(self, suspect: Suspect) -> Finding:
        stage = self._stages[suspect.stage]
        source = next((origin_of(v) for v in stage.region.inputs if v.name == suspect.source), None)
        node = (source and source.producer()) or stage.node
        name, op_type = original_name(node), node.op_type
        if source and not source.producer():
            name = source.metadata_props.get(CONSTANT_NODE) or name_of(source)
            op_type = "input" if source.const_value is None else "Constant"
        return Finding(
            name,
            op_type,
            module_of(node),
            suspect.cause,
            suspect.values + iteration_of(node),
            None,
            partial(_one_node_case, self._run.settings, stage.name, self._feeds),
            source=source_of(node),
            phase=labels_of(node).phase,
        )


@ieee_defaults
def baseline_inputs(run: PairedRun, name: str, feeds: Feeds) -> tuple[Stage, Values]:
    values = run.start(feeds)
    for stage in run.stages:
        if stage.name == name:
            return stage, {name_of(v): declared(v, values[name_of(v)]) for v in stage.region.feeds}
        run.program.advance(stage, values, stage.baseline.execute(values))
    raise unknown("node", name, [stage.name for stage in run.stages])


def _one_node_case(settings: Settings, name: str, feeds: Feeds) -> Golden:
    stage, inputs = baseline_inputs(PairedRun(settings), name, feeds)
    model = stage.region.to_model(stage.model.opset_imports)
    return Golden.record(model, inputs, profile=stage.profile)
