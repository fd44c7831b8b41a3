"""Picks the culprits among the suspects, by what each alone does to the outputs.

1. Suspects with a specific cause are put into the baseline in groups, one cause at a time, so that
   errors of two kinds cannot hide each other. Overflows are also grouped by operator: a norm whose
   squares overflow gives zeros, and then nothing after it grows large. A group that does no harm is
   cleared. Otherwise it is halved, and the search follows the worse half down to one suspect.
2. Each culprit gets its repair: the nodes to keep in float32. A suspect within the repair of an
   earlier culprit is that one's victim, and is dropped.
3. The model runs with those repairs. Only if it still misses the tolerance is plain rounding
   searched in the same way, among the nodes that are left.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from fakelowp._batches import Feeds
from fakelowp.debug.analysis.measures import Tolerance
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage
from fakelowp.debug.analysis.survey import Survey, survey
from fakelowp.debug.analysis.suspects.records import Suspect
from fakelowp.debug.analysis.suspects.roundings import (
    computed_values,
    given_values,
    holds_integers,
    origin_of,
)
from fakelowp.debug.diff.error_injection import ErrorInjector
from fakelowp.debug.diff.repairs import MEASURED_VALUES, RepairFinder

_MOST_FINDINGS, _MOST_ROUNDINGS = 8, 3
# A search ends after the dive in which it has run so many nodes, within these numbers of runs.
_NODES_PER_SEARCH, _FEWEST_RUNS, _MOST_RUNS = 40_000, 12, 48
# A likelier explanation, such as a specific cause beside plain rounding, comes first unless it does
# so many times less harm.
_FAR_LESS = 4


class Culprit(NamedTuple):
    """`effect` is a multiple of the tolerance, and `kept` is what cures it in float32."""

    suspect: Suspect
    effect: float
    kept: set[Stage]


class Ranking(NamedTuple):
    """`culprits` are worst first, and never none. `unlisted` are the suspects that were neither
    named, nor cleared, nor victims. `left` is the excess with every culprit's repair in place."""

    culprits: list[Culprit]
    unlisted: list[Suspect]
    left: float
    survey: Survey


def rank(run: PairedRun, feeds: Feeds, tolerance: Tolerance) -> Ranking:
    return _Ranker(run, feeds, tolerance).rank()


class _Ranker:
    def __init__(self, run: PairedRun, feeds: Feeds, tolerance: Tolerance) -> None:
        self._run, self._survey = run, survey(run, feeds, thorough=True)
        self._injector = ErrorInjector(run, feeds, self._survey, tolerance)
        self._repairs = RepairFinder(run, self._survey, self._injector)
        self._stages = {stage.name: stage for stage in run.stages}
        self._positions = {name: position for position, name in enumerate(self._stages)}
        self._runs = min(max(_NODES_PER_SEARCH // len(run.stages), _FEWEST_RUNS), _MOST_RUNS)
        self._cleared: set[Suspect] = set()
        fading = (s for s in self._survey.suspects if s.cause == "underflow" and not s.source)
        self._fading = {s.stage: s for s in fading if s.is_out_of_range}

    def rank(self) -> Ranking:
        suspects, specific = self._survey.suspects, list[Suspect]()
        for cause in dict.fromkeys(suspect.cause for suspect in suspects):
            groups: dict[str, list[Suspect]] = {}
            for suspect in (s for s in suspects if s.cause == cause):
                op_type = self._stages[suspect.stage].node.op_type
                groups.setdefault(op_type if cause == "overflow" else "", []).append(suspect)
            specific += self._search(groups.values(), _MOST_FINDINGS, 1)
        specific = list(dict.fromkeys(map(self._first_to_fade, specific)))
        found = self._without_victims(specific)
        open_cases = [s for s in suspects if s not in self._cleared and s not in specific]
        kept = _union(culprit.kept for culprit in found)
        if any(culprit.effect > 1 for culprit in found):
            kept |= _union(self._repairs.repair(s, measured=0) for s in open_cases)
        if not found or self._injector.excess_keeping(kept) > 1:
            found += self._roundings(found, kept)
        found = [culprit for culprit in found if culprit.effect > 1] or found or [self._guess()]
        found = self._in_order(found)[:_MOST_FINDINGS]
        kept = _union(culprit.kept for culprit in found)
        harmful = [s for s in specific if self._effect(s) > 1]
        unlisted = [s for s in (*harmful, *open_cases) if self._stages[s.stage] not in kept]
        left = self._injector.excess_keeping(kept)
        return Ranking(found, unlisted, left, self._survey)

    def _effect(self, suspect: Suspect) -> float:
        return self._injector.effect([suspect])

    def _search(self, groups: Iterable[list[Suspect]], limit: int, floor: float) -> list[Suspect]:
        """Up to `limit`, from groups whose effect exceeds `floor`. Each may do less alone."""
        effect, order = self._injector.effect, count()
        # The worst is on top. A half that has not been run yet has the effect of its whole.
        waiting = sorted((-effect(group), next(order), group) for group in groups if group)
        last_run, found = self._injector.runs + self._runs, list[Suspect]()
        while waiting and len(found) < limit and not (found and self._injector.runs > last_run):
            _, _, group = heapq.heappop(waiting)
            if (size := effect(group)) <= floor:
                self._cleared.update(group)
                continue
            while len(group) > 1:
                early, late = group[: len(group) // 2], group[len(group) // 2 :]
                of_late = size if effect(early) >= size else effect(late)
                if effect(early) >= min(size, of_late):
                    heapq.heappush(waiting, (-of_late, -next(order), late))
                    group, size = early, effect(early)
                else:
                    heapq.heappush(waiting, (-effect(early), -next(order), early))
                    group, size = late, of_late
            found += group
        self._cleared.update(s for negated, _, group in waiting if -negated <= floor for s in group)
        return found

    def _first_to_fade(self, suspect: Suspect) -> Suspect:
        """Traces a partial underflow to its start: the survey cannot tell that from a victim."""
        while suspect.cause == "underflow" and suspect.is_out_of_range and not suspect.source:
            producers = (origin_of(v).producer() for v in self._stages[suspect.stage].region.feeds)
            earlier = [s for node in producers if node and (s := self._fading.get(node.name or ""))]
            if max(map(self._effect, earlier), default=0) <= 1:
                break
            suspect = max(earlier, key=self._effect)
        return suspect

    def _in_order(self, culprits: Sequence[Culprit]) -> list[Culprit]:
        """Worst first; but of those that spoil the same values in the same way, the earliest."""

        def position(culprit: Culprit) -> int:
            return self._positions[culprit.suspect.stage]

        worst, *others = sorted(
            culprits, key=lambda culprit: (-_weight(culprit), position(culprit))
        )
        alike = [
            other
            for other in others
            if other.suspect.cause == worst.suspect.cause and not other.kept.isdisjoint(worst.kept)
            if other.effect * _FAR_LESS >= worst.effect and other.effect > 1
        ]
        first = min([worst, *alike], key=position)
        return [first, *(culprit for culprit in (worst, *others) if culprit is not first)]

    def _without_victims(self, suspects: Sequence[Suspect]) -> list[Culprit]:
        """What does harm alone comes first; then a range before lost digits; then the earlier."""

        def precedence(s: Suspect) -> tuple[bool, bool, int, bool]:
            is_weak, position = self._effect(s) <= 1, self._positions[s.stage]
            return is_weak, s.cause == "cancellation", position, not s.source

        found: list[Culprit] = []
        for suspect in sorted(suspects, key=precedence):
            stage, least = self._stages[suspect.stage], self._effect(suspect) / _FAR_LESS
            if not any(stage in culprit.kept and culprit.effect >= least for culprit in found):
                found.append(self._culprit(suspect, len(found)))
        return found

    def _culprit(self, suspect: Suspect, earlier: int) -> Culprit:
        effect = self._effect(suspect)
        measured = MEASURED_VALUES if earlier < _MOST_ROUNDINGS or self._runs == _MOST_RUNS else 0
        return Culprit(suspect, effect, self._repairs.repair(suspect, measured))

    def _roundings(self, specific: Sequence[Culprit], kept: set[Stage]) -> list[Culprit]:
        """With nothing worse, the largest contributors are the findings, whatever each does."""
        has_culprit = any(culprit.effect > 1 for culprit in specific)
        excused = kept if has_culprit else _union(culprit.kept for culprit in specific)
        candidates = [
            s
            for s in computed_values(self._run, self._survey)
            if self._stages[s.stage] not in excused
        ]
        suspects = self._search([candidates], _MOST_ROUNDINGS, 1 if has_culprit else 0)
        worst = max(map(self._effect, suspects), default=0)
        if worst <= 1 and not has_culprit:
            sources = self._search([given_values(self._run)], 1, worst)
            suspects += [s for s in sources if self._effect(s) > worst]
        found: list[Culprit] = []
        for suspect in sorted(suspects, key=self._effect, reverse=True):
            if not any(self._stages[suspect.stage] in culprit.kept for culprit in found):
                found.append(self._first_to_lose(self._culprit(suspect, len(found)), candidates))
        return found

    def _first_to_lose(self, culprit: Culprit, candidates: Sequence[Suspect]) -> Culprit:
        """Integers that lose their identity as floats are the cause, whatever rounds them later."""
        least = max(1, culprit.effect / _FAR_LESS)
        for suspect in candidates if culprit.effect > 1 else ():
            stage = self._stages[suspect.stage]
            sources = (v for v in stage.region.inputs if v.name == suspect.source)
            value = next(sources, stage.node.outputs[0])
            is_cast = stage in culprit.kept and holds_integers(value)
            if is_cast and self._effect(suspect) > least:
                return Culprit(suspect, self._effect(suspect), culprit.kept)
        return culprit

    def _guess(self) -> Culprit:
        """The likeliest culprit, where no error does harm alone but together they do."""
        rows = self._survey.nodes
        broken = next((row for row in rows if row.accumulated == math.inf), None)
        if broken and broken.format and 2 * broken.largest > broken.format.max:
            words = f"earlier errors take values of up to {broken.largest:.6g} beyond the range"
            return self._culprit(Suspect(broken.node, "overflow", words), 0)
        row = max(rows, key=lambda row: (row.own, row.accumulated))
        largest = Suspect(row.node, "rounding", "it has the largest error of its own")
        lost = (s for s in self._survey.suspects if s.cause != "underflow")
        return self._culprit(next(lost, largest), 0)


def _weight(culprit: Culprit) -> float:
    return culprit.effect / (_FAR_LESS if culprit.suspect.cause == "rounding" else 1)


def _union(sets: Iterable[set[Stage]]) -> set[Stage]:
    return set[Stage]().union(*sets)
