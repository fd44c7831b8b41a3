"""Lets `diff` see inside If, Loop and Scan, by unrolling the path that the baseline takes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fakelowp._batches import Feeds
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.debug.analysis.losses import merged
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.survey import NodeFigures, worse
from fakelowp.debug.diff.findings import Diff, Finding
from fakelowp.graph.control_flow.unrolling import has_control_flow, unrolled
from fakelowp.graph.io.recorded import RecordedModel
from fakelowp.graph.nodes import is_control_flow
from fakelowp.graph.passes.selection import original_name, selected

_REMARK = (
    "both runs follow the baseline's path through the control flow, and what decides that path is"
    " judged as an output"
)


def has_inside(run: PairedRun) -> bool:
    on_host = any(map(is_control_flow, run.placement.host_reasons))
    return has_control_flow(run.model) and not on_host


def unrolled_run(run: PairedRun, feeds: Feeds) -> PairedRun:
    flat = unrolled(run.model, run.start(feeds), run.baseline)
    model = RecordedModel.of(flat)
    kept = run.settings.keep_fp32
    if kept:  # A selector may name control flow, or a node in a branch that was not taken.
        names = {node.name for node in selected(run.model.graph, kept, "keep_fp32")}
        present = sorted(name for name in map(original_name, model.graph) if name in names)
        kept = (Select(name=present),) if present else None
    return PairedRun(run.settings._replace(model=model, keep_fp32=kept))


def rolled_together(diffs: Sequence[tuple[Diff, ir.Graph]], remark: str = _REMARK) -> Diff:
    """One diff from each batch's diff and unrolled graph. A node gets its worst iteration."""
    rows: dict[str, NodeFigures] = {}
    losses = []
    for diff, graph in diffs:
        names = {node.name: original_name(node) for node in graph}
        for row in diff.nodes:
            row = row._replace(node=names.get(row.node, row.node))
            rows[row.node] = worse(rows[row.node], row) if row.node in rows else row
        losses += [loss._replace(node=names[loss.node]) for loss in diff.losses]
    worst = max((diff for diff, _ in diffs), key=badness)
    doubts = dict.fromkeys(
        f"in another batch, {x.doubt}" for x, _ in diffs if x.doubt not in ("", worst.doubt)
    )
    findings = _each_once(worst.findings)
    found = {finding.node for finding in findings}
    return replace(
        worst,
        findings=findings,
        notes=_each_once(note for note in worst.notes if note.node not in found),
        nodes=list(rows.values()),
        losses=merged(losses),
        remarks=[*worst.remarks, *doubts, remark],
    )


def badness(diff: Diff) -> tuple[bool, bool, float]:
    """A batch that proves nothing yields to one that does, but a finding always counts."""
    return bool(diff.findings), not diff.doubt, diff.excess


def _each_once(findings: Iterable[Finding]) -> list[Finding]:
    first: dict[str, Finding] = {}
    for finding in findings:
        kept = first.setdefault(finding.node, finding)
        cure = tuple(dict.fromkeys([*kept.keep_fp32, *finding.keep_fp32]))
        first[finding.node] = replace(kept, keep_fp32=cure)
    return list(first.values())
