"""Names the operator that spoils a model, and the cause."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial

import onnx_ir as ir

from fakelowp._messages import listing, unknown
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.debug.comparison_run import ComparisonRun, Settings, Stage, Values, open_run
from fakelowp.debug.effects import Injector, worst_first
from fakelowp.debug.findings import Diff, Finding
from fakelowp.debug.measures import Tolerance, is_numeric, tolerance_for
from fakelowp.debug.survey import NodeError, Survey, Suspect, source_name, survey
from fakelowp.graph.backends import BackendLike
from fakelowp.graph.model_files import ModelLike
from fakelowp.graph.nodes import MODULE_PATH, name_of
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.batches import Feeds, Progress, as_batches, each
from fakelowp.testing.golden import Golden
from fakelowp.testing.trials import proves_nothing

_MOST_FINDINGS, _MOST_ROUNDINGS = 8, 3
# Plain rounding is everywhere, so a specific cause outranks it unless it does far less harm.
_ROUNDING_HANDICAP = 4


@ieee_defaults
def diff(
    model: ModelLike,
    feeds: Feeds | Sequence[Feeds],
    *,
    profile: ProfileLike | None = None,
    against: ProfileLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    backend: BackendLike = "native",
    keep_fp32: Iterable[str] = (),
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compares a model under `profile` with the same under `against`, node by node.

    `against` is a profile, by default fp32; or "reference", the default for a backend of your own,
    which must then give the profile's very bits. `rtol` defaults to eight steps of the format, and
    `atol` to `rtol` times the largest output. Of several batches, the worst is explained.
    """
    batches = as_batches(feeds)
    run = open_run(model, profile, against, backend, keep_fp32)
    settings = run.settings
    tolerance = tolerance_for(settings.profile, settings.baseline, rtol, atol)
    surveys = each(
        partial(survey, run, last=len(batches) == 1), batches, executor, progress, "surveying"
    )
    excess, worst, batch = -1.0, Survey(), batches[0]
    nodes: list[NodeError] = []
    for given, result in zip(batches, surveys, strict=True):
        nodes = list(map(_worse, nodes or result.nodes, result.nodes))
        if (found := tolerance.excess(result.tested, result.baseline)) > excess:
            excess, worst, batch = found, result, given

    if excess > 1 and progress:
        progress("ranking the suspects", 0, 1)
    culprits = _culprits(run, batch, tolerance, worst.baseline) if excess > 1 else []
    stages = {stage.name: stage for stage in run.stages}
    blamed = {(s.stage, s.source) for s, _ in culprits}
    findings, notes = (
        [_finding(stages[suspect.stage], suspect, effect, batch) for suspect, effect in pairs]
        for pairs in (
            culprits,
            [(s, None) for s in worst.suspects if (s.stage, s.source) not in blamed],
        )
    )
    remarks = (
        [f"on the host: {listing(list(map(str, hosts)))}"]
        if (hosts := run.placement.host_nodes)
        else []
    )
    if proves_nothing(filter(is_numeric, worst.baseline.values())):
        remarks.append("the baseline's outputs are all NaN too, so this comparison proves nothing")
    same = settings.profile == settings.baseline
    title = (
        f"{settings.backend.name} against the reference under {settings.profile}"
        if same
        else f"{settings.profile} against {settings.baseline}"
    )
    return Diff(
        title, str(tolerance), excess, settings.profile.storage, findings, notes, nodes, remarks
    )


def _worse(a: NodeError, b: NodeError) -> NodeError:
    smallest = min(a.smallest or b.smallest, b.smallest or a.smallest)
    return a._replace(
        accumulated=max(a.accumulated, b.accumulated),
        own=max(a.own, b.own),
        smallest=smallest,
        largest=max(a.largest, b.largest),
    )


def _culprits(
    run: ComparisonRun, feeds: Feeds, tolerance: Tolerance, wanted: Values
) -> list[tuple[Suspect, float]]:
    effect = Injector(run, feeds, wanted, tolerance).effect
    thorough = survey(run, feeds, thorough=True)
    specific = worst_first(thorough.suspects, effect, _MOST_FINDINGS, floor=1)

    # What a subtraction lays bare is charged to it, and not to the roundings before it.
    causes = {s.stage: s.cause for s, _ in specific if not s.source}
    excused = _ancestors(
        stage.node for stage in run.stages if causes.get(stage.name) == "cancellation"
    )
    rows = {row.node: row for row in thorough.nodes}
    plain = [
        Suspect(
            stage.name,
            "rounding",
            f"values up to {row.largest:.4g} are off by up to {row.own * row.largest:.3g}",
        )
        for stage in run.stages
        if stage.emulated
        and not stage.moves
        and stage.name not in causes
        and stage.node not in excused
        and (row := rows[stage.name])
    ]
    # With nothing worse, the largest contributors are the findings, whatever each does alone.
    rounding = worst_first(plain, effect, _MOST_ROUNDINGS, floor=1 if specific else 0)
    if not specific and not any(size > 1 for _, size in rounding):
        readers = {
            name_of(v): s.name
            for s in reversed(run.stages)
            for v in s.region.inputs
            if v.producer() is None
        }
        sources = [
            Suspect(stage, "rounding", "the outputs depend on digits that it loses", name)
            for name, stage in readers.items()
        ]
        rounding += worst_first(
            sources, effect, 1, floor=max((size for _, size in rounding), default=0)
        )
    ranked = sorted(
        specific + rounding,
        key=lambda pair: -pair[1] / (_ROUNDING_HANDICAP if pair[0].cause == "rounding" else 1),
    )
    if ranked:
        return ranked[:_MOST_FINDINGS]
    # No error does harm alone, but together they do.
    row = max(thorough.nodes, key=lambda row: (row.own, row.accumulated))
    return [
        (
            next(
                iter(thorough.suspects),
                Suspect(row.node, "rounding", "it has the largest error of its own"),
            ),
            0,
        )
    ]


def _ancestors(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    found, pending = set(), list(nodes)
    while pending:
        for parent in pending.pop().predecessors():
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found


def _finding(stage: Stage, suspect: Suspect, effect: float | None, feeds: Feeds) -> Finding:
    name, op_type = stage.name, stage.node.op_type
    for value in stage.region.inputs:
        if value.name == suspect.source:
            name, op_type = source_name(value), "input" if value.const_value is None else "Constant"
    module = stage.node.metadata_props.get(MODULE_PATH, "")
    return Finding(
        name,
        op_type,
        module,
        suspect.cause,
        suspect.values,
        effect,
        partial(_one_node_case, stage.run.settings, stage.name, feeds),
    )


@ieee_defaults
def baseline_inputs(run: ComparisonRun, name: str, feeds: Feeds) -> tuple[Stage, Values]:
    values = run.start(feeds)
    for stage in run.stages:
        if stage.name == name:
            return stage, {key: values[key] for key in map(name_of, stage.region.feeds)}
        run.advance(stage, values, stage.baseline.execute(values))
    raise unknown("node", name, [stage.name for stage in run.stages])


def _one_node_case(settings: Settings, name: str, feeds: Feeds) -> Golden:
    stage, inputs = baseline_inputs(ComparisonRun(settings), name, feeds)
    return Golden.record(
        stage.region.to_model(stage.run.model.opset_imports), inputs, profile=settings.profile
    )
