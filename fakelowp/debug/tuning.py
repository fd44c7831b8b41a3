"""Finds few nodes to keep in float32, so that a model meets a tolerance."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx

from fakelowp._files import write_atomically
from fakelowp._messages import counted, printable
from fakelowp.arithmetic.catalog import PROFILES, ProfileLike
from fakelowp.debug.comparison_run import ComparisonRun, Settings, Stage, Values
from fakelowp.debug.measures import Tolerance, is_numeric, tolerance_for
from fakelowp.debug.mixed_precision import to_mixed_precision
from fakelowp.debug.settings import settings_for
from fakelowp.debug.survey import Survey, survey
from fakelowp.graph.loading import ModelLike
from fakelowp.graph.nodes import name_of
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.batches import Feeds, Progress, as_batches, each
from fakelowp.testing.trials import proves_nothing

_RUNS_PER_SURVEY = 3
_SENSITIVE_STEPS = 4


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
    expected: Values | Sequence[Values] | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Tuning:
    """The tolerance is that of `diff`, on every batch, against the outputs under fp32 or, if they
    are given by name, the `expected` ones."""
    settings, batches = settings_for(model, profile, PROFILES["fp32"]), as_batches(feeds)
    tolerance, run = (
        tolerance_for(settings.profile, settings.baseline, rtol, atol),
        ComparisonRun(settings),
    )
    local = None if executor else run
    surveys = list(
        each(partial(_survey, local or settings), batches, executor, progress, "surveying")
    )
    wanted = (
        [s.baseline for s in surveys]
        if expected is None
        else [dict(x) for x in as_batches(expected)]
    )
    if len(wanted) != len(batches) or not all(x.keys() <= set(run.output_names) for x in wanted):
        raise ValueError(
            f"expected must have one entry per batch, by the output names {run.output_names}"
        )
    order = _by_priority(run, surveys)
    known = {
        kept: max(
            tolerance.excess(getattr(s, side), x) for s, x in zip(surveys, wanted, strict=True)
        )
        for kept, side in ((frozenset(order), "baseline"), (frozenset[str](), "tested"))
    }
    given = len(known)

    def meets(names: Sequence[str]) -> bool:
        if (kept := frozenset(names)) not in known:
            trial = partial(_excess, local or settings, kept, tolerance)
            label = f"run {len(known)}, keeping {len(kept)}"
            known[kept] = max(
                each(trial, list(zip(batches, wanted, strict=True)), executor, progress, label)
            )
        return known[kept] <= 1

    if any(proves_nothing(filter(is_numeric, x.values())) for x in wanted):
        return Tuning(
            False,
            [],
            known[frozenset()],
            _RUNS_PER_SURVEY,
            "no set can meet the tolerance: even in float32 every output is NaN",
            settings,
        )
    if not meets([]) and not meets(order):
        verdict = f"no set can meet the tolerance ({tolerance}): even float32 throughout misses it"
        return Tuning(False, [], known[frozenset(order)], _RUNS_PER_SURVEY, verdict, settings)
    kept = _pruned(_sufficient(order, meets, _strongly_suspected(run, surveys)), meets)
    runs, chosen = _RUNS_PER_SURVEY + len(known) - given, set(kept)
    names = [
        node.name or "" for stage in run.stages if stage.name in chosen for node in stage.nodes
    ]
    verdict = (
        f"keeping {counted(len(names), 'node')} in float32 meets the tolerance ({tolerance}); "
        f"{counted(runs, 'run')}"
    )
    return Tuning(True, names, known[frozenset(kept)], runs, verdict, settings)


def _opened(source: ComparisonRun | Settings) -> ComparisonRun:
    return source if isinstance(source, ComparisonRun) else ComparisonRun(source)


def _survey(source: ComparisonRun | Settings, feeds: Feeds) -> Survey:
    return survey(_opened(source), feeds, thorough=True)


@ieee_defaults
def _excess(
    source: ComparisonRun | Settings,
    kept: frozenset[str],
    tolerance: Tolerance,
    batch: tuple[Feeds, Values],
) -> float:
    try:
        found = _opened(source).outputs(
            batch[0],
            lambda stage, values: (stage.baseline if stage.name in kept else stage.tested).execute(
                values
            ),
        )
    except ValueError:  # A rounding error has sent an index out of range.
        return float("inf")
    return tolerance.excess(found, batch[1])


def _strongly_suspected(run: ComparisonRun, surveys: Sequence[Survey]) -> list[Stage]:
    """Whatever writes or reads a value that storage cannot hold, or sums badly."""
    unstorable = set[str]().union(*(s.unstorable for s in surveys))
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


def _by_priority(run: ComparisonRun, surveys: Sequence[Survey]) -> list[str]:
    """The strong suspects; then what amplifies its inputs' errors, and what feeds that, nearest
    first; then the rest, by their own errors."""
    stages = {node: stage for stage in run.stages for node in stage.nodes}
    sensitivity = {
        stage: max(s.sensitivity.get(stage.name, 0) for s in surveys) for stage in run.stages
    }
    ranked = sorted(run.stages, key=lambda stage: -sensitivity[stage])
    strong, amplifiers = (
        _strongly_suspected(run, surveys),
        [s for s in ranked if sensitivity[s] > _SENSITIVE_STEPS],
    )
    order = dict.fromkeys([*strong, *amplifiers])
    level = list(order)
    while level:
        level = list(
            {
                stages[p]: None
                for stage in level
                for p in stage.nodes[0].predecessors()
                if stages[p] not in order
            }
        )
        order.update(dict.fromkeys(level))
    return [
        stage.name
        for stage in order | dict.fromkeys(ranked)
        if stage.emulated and (not stage.moves or stage in strong)
    ]


def _sufficient(
    order: list[str], meets: Callable[[Sequence[str]], bool], strong: Sequence[Stage]
) -> list[str]:
    count = len(strong) if not meets([]) else 0
    while not meets(order[:count]):
        count = 2 * count + 2
    return order[:count]


def _pruned(kept: list[str], meets: Callable[[Sequence[str]], bool]) -> list[str]:
    """Drops from the least suspected end, in growing strides, until no single node can go."""
    while True:
        before, end, stride = len(kept), len(kept), 1
        while end:
            first = max(end - stride, 0)
            if meets(kept[:first] + kept[end:]):
                kept, end, stride = kept[:first] + kept[end:], first, stride * 2
            elif end - first > 1:
                stride = max((end - first) // 4, 1)
            else:
                end = first
        if len(kept) == before:
            return kept
