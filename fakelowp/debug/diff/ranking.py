"""Picks the culprits among the suspects, by what each alone does to the outputs."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from fakelowp._batches import Feeds
from fakelowp.debug.analysis.causes import Suspect
from fakelowp.debug.analysis.measures import Tolerance
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.survey import Survey, survey
from fakelowp.debug.diff.error_injection import ErrorInjector
from fakelowp.graph.nodes import name_of

Ranking: TypeAlias = list[tuple[Suspect, float]]

_MOST_FINDINGS, _MOST_ROUNDINGS, _MOST_RUNS = 8, 3, 48
# Plain rounding is everywhere, so a specific cause outranks it unless it does far less harm.
_ROUNDING_HANDICAP = 4


def culprits(run: PairedRun, feeds: Feeds, tolerance: Tolerance) -> Ranking:
    """Worst first, each with its effect as a multiple of the tolerance. Never empty."""
    thorough = survey(run, feeds, thorough=True)
    effect = ErrorInjector(run, feeds, thorough, tolerance).effect
    found = _worst_first(thorough.suspects, effect, _MOST_FINDINGS, floor=1)
    # With nothing worse, the largest contributors are the findings, whatever each does alone.
    roundings = _roundings(run, thorough, found)
    found += _worst_first(roundings, effect, _MOST_ROUNDINGS, floor=1 if found else 0)
    if (worst := max((size for _, size in found), default=0)) <= 1:
        found += _worst_first(_rounded_sources(run), effect, 1, floor=worst)
    if not found:  # No error does harm alone, but together they do.
        row = max(thorough.nodes, key=lambda row: (row.own, row.accumulated))
        largest = Suspect(row.node, "rounding", "it has the largest error of its own")
        return [(next(iter(thorough.suspects), largest), 0)]
    found = [pair for pair in found if pair[1] > 1] or found
    found.sort(key=lambda p: -p[1] / (_ROUNDING_HANDICAP if p[0].cause == "rounding" else 1))
    return found[:_MOST_FINDINGS]


def _worst_first(
    suspects: Sequence[Suspect],
    effect: Callable[[Sequence[Suspect]], float],
    limit: int,
    floor: float,
) -> Ranking:
    """Up to `limit` whose effect exceeds `floor`, found by halving the worst group."""
    groups = [(-effect(suspects), 0, len(suspects))] if suspects else []
    found: Ranking = []
    runs = 0
    while groups and len(found) < limit:
        negated, first, end = heapq.heappop(groups)
        if -negated <= floor or (runs > _MOST_RUNS and found):
            break
        if end - first == 1:
            found.append((suspects[first], -negated))
            continue
        for low, high in (first, (first + end) // 2), ((first + end) // 2, end):
            heapq.heappush(groups, (-effect(suspects[low:high]), low, high))
            runs += 1
    return found


def _roundings(run: PairedRun, thorough: Survey, specific: Ranking) -> list[Suspect]:
    causes = {s.stage: s.cause for s, _ in specific if not s.source}
    # What a subtraction lays bare is charged to it, and not to the roundings before it.
    excused = _ancestors(s.node for s in run.stages if causes.get(s.name) == "cancellation")
    return [
        Suspect(
            stage.name,
            "rounding",
            f"values up to {row.largest:.4g} are off by up to {row.own * row.largest:.3g}",
        )
        for stage, row in zip(run.stages, thorough.nodes, strict=True)
        if stage.emulated and not stage.exact
        if stage.name not in causes and stage.node not in excused
    ]


def _rounded_sources(run: PairedRun) -> list[Suspect]:
    """Constants, inputs, and the results of nodes in float32."""
    unrounded = {None, *(stage.node for stage in run.stages if not stage.emulated)}
    first_readers = {
        name_of(value): stage.name
        for stage in reversed(run.stages)
        for value in stage.region.inputs
        if value.producer() in unrounded
    }
    return [
        Suspect(stage, "rounding", "the outputs depend on digits that it loses", name)
        for name, stage in first_readers.items()
    ]


def _ancestors(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    found, pending = set(), list(nodes)
    while pending:
        for parent in pending.pop().predecessors():
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found
