"""Finds few nodes to keep in float32, so that a model meets a tolerance."""

import math
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from fakelowp._batches import Feeds, Progress, as_batches, each
from fakelowp._files import write_atomically
from fakelowp._messages import counted, printable
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.arithmetic.rules import describe_unmatched
from fakelowp.debug.analysis.measures import Tolerance, is_numeric
from fakelowp.debug.analysis.paired_run import PairedRun, Settings, open_run
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.debug.analysis.survey import Survey, survey
from fakelowp.debug.tune.minimization import Names, pruned
from fakelowp.debug.tune.mixed_precision import to_mixed_precision
from fakelowp.errors import NodeError, UnmatchedRuleWarning
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import name_of
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.testing.compare.comparison import proves_nothing

_RUNS_PER_SURVEY = 3
_MOST_URGENT = 1000.0  # In steps of the format.
_FADING = 0.75  # Of a node's urgency, what reaches the one before it.


@dataclass(frozen=True)
class Tuning:
    """If `ok`, the model meets the tolerance with `keep_fp32`, and misses it without any one of
    those nodes. `excess` is the error left, as a multiple of the tolerance. `runs` counts runs of
    the model per batch."""

    ok: bool
    keep_fp32: list[str]
    excess: float
    runs: int
    _verdict: str = field(repr=False)
    _settings: Settings = field(repr=False)

    def to_onnx(self) -> onnx.ModelProto:
        """An ordinary mixed-precision model, with casts."""
        if not self.ok:
            raise ValueError(self._verdict)
        return to_mixed_precision(self._settings.model, self._settings.profile, self.keep_fp32)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_onnx().SerializeToString())

    def __str__(self) -> str:
        return printable("\n  ".join([self._verdict, *self.keep_fp32]))


@ieee_defaults
def tune(
    model: ModelLike,
    feeds: Feeds | Sequence[Feeds],
    *,
    profile: ProfileLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    expected: Feeds | Sequence[Feeds] | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Tuning:
    """The tolerance is that of `diff`, on every batch, against the outputs under fp32 or, if they
    are given by name, the `expected` ones."""
    batches = as_batches(feeds)
    run = open_run(model, profile, None, keep_fp32=None)
    tolerance = run.tolerance(rtol, atol)
    if run.placement.unmatched_rules:
        message = describe_unmatched(run.placement.unmatched_rules)
        warnings.warn(UnmatchedRuleWarning(message), stacklevel=4)
    work = partial(survey, run, thorough=True)
    surveys = list(each(work, batches, executor, progress, "surveying"))
    wanted = [s.baseline for s in surveys] if expected is None else _checked(expected, surveys)
    unstorable = set[str]().union(*(s.unstorable for s in surveys))
    strong = _strongly_suspected(run, surveys, unstorable)
    order = _by_priority(run, surveys, strong)
    nothing, everything = Names(), Names(stage.name for stage in order)
    known = {nothing: max(s.excess(tolerance, x) for s, x in zip(surveys, wanted, strict=True))}
    cannot_widen = run.profile.legacy and run.baseline.widens
    if not cannot_widen:
        in_float32 = (run.as_declared(s.baseline) for s in surveys)
        known[everything] = max(map(tolerance.excess, in_float32, wanted))
    surveyed = len(known)

    def excess(kept: Names) -> float:
        if kept not in known:
            trial = partial(_excess, run, kept, tolerance)
            label = f"run {len(known)}, keeping {len(kept)}"
            pairs = list(zip(batches, wanted, strict=True))
            known[kept] = max(each(trial, pairs, executor, progress, label))
        return known[kept]

    def failure(reason: str) -> Tuning:
        verdict = f"no set can meet the tolerance ({tolerance}): {reason}"
        return Tuning(False, [], min(known.values()), _RUNS_PER_SURVEY, verdict, run.settings)

    if any(proves_nothing(filter(is_numeric, x.values())) for x in wanted):
        return failure("even in float32 every output is NaN")
    if known[nothing] > 1 and excess(everything) > 1:
        return failure(
            "a profile of format version 1 cannot widen the model's 16-bit tensors"
            if cannot_widen
            else "even float32 throughout misses it"
        )
    count = len(strong) if known[nothing] > 1 else 0
    while excess(Names(stage.name for stage in order[:count])) > 1:
        count = 2 * count + 2
    kept = pruned(_linked(order[:count], unstorable), excess)

    runs = _RUNS_PER_SURVEY + len(known) - surveyed
    names = [node.name or "" for stage in run.stages if stage.name in kept for node in stage.nodes]
    verdict = (
        f"keeping {counted(len(names), 'node')} in float32 meets the tolerance ({tolerance}); "
        f"{counted(runs, 'run')}"
    )
    return Tuning(True, names, known[kept], runs, verdict, run.settings)


def _checked(expected: Feeds | Sequence[Feeds], surveys: Sequence[Survey]) -> list[Values]:
    batches, names = as_batches(expected), list(surveys[0].baseline)
    if len(batches) != len(surveys) or not all(x and set(x) <= set(names) for x in batches):
        raise ValueError(f"expected must have one entry per batch, by the output names {names}")
    return [{name: to_numpy(x, name) for name, x in batch.items()} for batch in batches]


@ieee_defaults
def _excess(
    run: PairedRun, kept: Names, tolerance: Tolerance, batch: tuple[Feeds, Values]
) -> float:
    def execute(stage: Stage, values: Values) -> Values:
        return (stage.kept if stage.name in kept else stage.tested).execute(values)

    feeds, wanted = batch
    try:
        return tolerance.excess(run.as_declared(run.outputs(feeds, execute)), wanted)
    except NodeError:  # A rounding error has sent an index out of range.
        return math.inf


def _strongly_suspected(
    run: PairedRun, surveys: Sequence[Survey], unstorable: set[str]
) -> list[Stage]:
    """Whatever writes or reads a value that storage cannot hold, or sums badly."""
    named = {
        x.stage for s in surveys for x in s.suspects if x.cause != "underflow" and not x.source
    }
    return [
        stage
        for stage in run.stages
        if stage.emulated
        and (
            stage.name in named
            or any(name_of(v) in unstorable for v in (*stage.region.inputs, *stage.region.outputs))
        )
    ]


def _by_priority(run: PairedRun, surveys: Sequence[Survey], strong: Sequence[Stage]) -> list[Stage]:
    """The strong suspects; then what amplifies its inputs' errors most, or is shortly before it."""
    suspected = set(strong)
    urgency: dict[ir.Node, float] = {}
    for stage in reversed(run.stages):
        own = max(s.sensitivity.get(stage.name, 0) for s in surveys)
        readers = max((urgency.get(node, 0) for node in stage.node.successors()), default=0)
        found = max(
            _MOST_URGENT if stage in suspected else min(own, _MOST_URGENT),
            readers * (1 if stage.exact else _FADING),
        )
        urgency.update(dict.fromkeys(stage.nodes, found))
    others = [s for s in run.stages if s.emulated and not s.moves and s not in suspected]
    return [*strong, *sorted(others, key=lambda stage: -urgency[stage.node])]


def _linked(stages: Sequence[Stage], unstorable: set[str]) -> list[list[str]]:
    """Groups the stages between which a value passes that storage cannot hold, and runs of
    stages that only hand digits on."""
    exact = {stage.node for stage in stages if stage.exact}
    group_of = {stage.node: [stage] for stage in stages}
    for stage in stages:
        for value in stage.region.inputs:
            ours, theirs = group_of[stage.node], group_of.get(value.producer() or stage.node)
            handed_on = stage.exact and value.producer() in exact
            if (value.name in unstorable or handed_on) and theirs and theirs is not ours:
                theirs += ours
                group_of.update({member.node: theirs for member in ours})
    groups = {id(group): group for group in group_of.values()}
    return [[stage.name for stage in group] for group in groups.values()]
