"""Finds few nodes to keep in float32, so that a model meets a goal.

Each trial costs a run of the model, so the search spends few:

1. A survey gives each node's own error. Nodes that write or read a value beyond the format's range,
   or that sum badly, come first. The rest are ordered by how much they, or nodes shortly after
   them, amplify a rounding.
2. A prefix of that order is kept, and about doubled until the goal is met.
3. The prefix is pruned until nothing can go. Nodes that pass such a value between them are tried
   as a group, since keeping only one of them gains nothing.

Eager PyTorch has no node names. So nodes that came from it are selected by module and operator in
the resulting profile, if that wider choice meets the goal too.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import onnx_ir as ir

from fakelowp._batches import Feeds
from fakelowp._messages import counted
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import ROOT_MODULE, Select
from fakelowp.debug.analysis.dtype_code import check_dtype_code
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.debug.analysis.survey import Survey, survey
from fakelowp.debug.subject import Subject
from fakelowp.debug.tune.goals import BROKEN, Goal, Judge, Mark
from fakelowp.debug.tune.graph_runs import widened
from fakelowp.debug.tune.layerwise.layers import tuned
from fakelowp.debug.tune.minimization import Names, pruned
from fakelowp.debug.tune.mixed_precision import to_mixed_precision
from fakelowp.debug.tune.paths import Paths
from fakelowp.debug.tune.result import Tuning, failure, verdict
from fakelowp.debug.tune.trials import Clock, Trials
from fakelowp.errors import NodeError
from fakelowp.graph.nodes import name_of
from fakelowp.graph.passes.selection import labels_of, module_of, original_name
from fakelowp.kernels.float_state import ieee_defaults

_RUNS_PER_SURVEY = 3
_MOST_URGENT = 1000.0  # In steps of the format.
_FADING = 0.75  # Of a node's urgency, what reaches the one before it.
_NOTHING = Names()
_FLOAT32_MISSES = "even float32 throughout misses it"
_LEGACY_CANNOT_WIDEN = "a profile of format version 1 cannot widen the model's 16-bit tensors"


def tune_nodes(
    run: PairedRun,
    subject: Subject,
    goal: Goal,
    expected: Sequence[Any] | None,
    clock: Clock,
    executor: Executor | None,
) -> Tuning:
    return _NodeTuner(run, subject, goal, expected, clock, executor).tune()


class _NodeTuner:
    """Making one surveys the model. A choice is a set of names, as `Paths.name_of` gives them."""

    def __init__(
        self,
        run: PairedRun,
        subject: Subject,
        goal: Goal,
        expected: Sequence[Any] | None,
        clock: Clock,
        executor: Executor | None,
    ) -> None:
        self._run, self._subject, self._clock = run, subject, clock
        self._paths = paths = Paths(run, subject.batches, executor)
        self._name = paths.name_of
        self._judges_raw_outputs = goal.metric is None and expected is None
        self._cannot_widen = run.profile.legacy and run.baseline.widens

        self._surveys = surveys = clock.run("surveying", paths.each(partial(survey, thorough=True)))
        self._baseline = [s.baseline for s in surveys]
        self._unstorable = set[str]().union(*(s.unstorable for s in surveys))
        self._strong = _strongly_suspected(paths.stages, surveys, self._unstorable)
        self._order = _by_priority(paths.stages, surveys, self._strong)
        self._everything = Names(map(self._name, self._order))

        tolerances = (flat.tolerance(goal.rtol, goal.atol) for flat in paths.distinct)
        self._tolerance = max(tolerances, key=lambda x: x.rtol)
        self._judge = Judge(goal, self._tolerance, self._as_judged(self._baseline), expected)
        self._trials = Trials(self._attempt)

    def tune(self) -> Tuning:
        run, trials = self._run, self._trials
        if self._judge.obstacle:
            return self._failure(self._judge.obstacle, math.inf)
        checks = [check_dtype_code(run, self._subject, s, self._tolerance) for s in self._surveys]
        if self._judges_raw_outputs and checks[0].excess > 1:
            reason = f'{checks[0].harm}. No set of nodes changes that, but by="module" does'
            return self._failure(reason, checks[0].excess)

        self._mark_surveyed_choices()
        kept = self._clock.search(self._search)
        kept = trials.best(len) if kept is None else kept
        if trials.marks[kept].excess > 1:
            reason = _LEGACY_CANNOT_WIDEN if self._cannot_widen else _FLOAT32_MISSES
            return self._failure(reason, min(mark.excess for mark in trials.marks.values()))
        remarks = dict.fromkeys(x for check in checks for x in (check.harm, *check.remarks) if x)
        return self._success(kept, list(remarks))

    def _as_judged(self, outputs: Sequence[Values]) -> Sequence[Any]:
        """The outputs for the judge. A metric and `expected` go by what a module returns."""
        outputs = self._paths.outputs(outputs)
        if self._judges_raw_outputs:
            return outputs
        return [returned for x in outputs for returned in self._subject.returned(widened(x))]

    def _mark(self, outputs: Sequence[Values]) -> Mark:
        if not self._paths.decide_alike(outputs, self._baseline):
            return BROKEN
        return self._judge.mark(self._as_judged(outputs))

    def _mark_surveyed_choices(self) -> None:
        """The survey has already run the model with every node kept, and with none."""
        marks = self._trials.marks
        if not self._cannot_widen:
            declared = list(map(self._run.as_declared, self._baseline))
            marks[self._everything] = self._judge.mark(self._as_judged(declared))
        broke = any(s.broke for s in self._surveys)
        marks[_NOTHING] = BROKEN if broke else self._mark([s.tested for s in self._surveys])

    def _attempt(self, kept: Names) -> Mark:
        results = self._paths.each(partial(_outputs, {s.name for s in self._stages_of(kept)}))
        try:
            found = self._clock.run(f"trying {counted(len(kept), 'node')}", results)
        except NodeError:  # A rounding error has sent an index out of range.
            return BROKEN
        return self._mark(found)

    def _search(self) -> Names:
        excess, order, clock = self._trials.excess, self._order, self._clock
        if excess(_NOTHING) <= 1 or excess(self._everything) > 1:
            return _NOTHING
        count = len(self._strong)
        clock.expected = count + 2
        while excess(Names(map(self._name, order[:count]))) > 1:
            count = 2 * count + 2
            clock.expected = min(count, len(order))
        kept = pruned(_linked(order[:count], self._unstorable, self._name), excess)
        excess(self._on_every_route(kept))  # `_success` looks this mark up.
        return kept

    def _stages_of(self, kept: Names) -> list[Stage]:
        return [stage for stage in self._paths.stages if self._name(stage) in kept]

    def _nodes_of(self, kept: Names) -> list[ir.Node]:
        return [node for stage in self._stages_of(kept) for node in stage.nodes]

    def _on_every_route(self, kept: Names) -> Names:
        """The choice, with all else that its selectors for eager PyTorch would keep."""
        if not (selects := _for_every_route(self._nodes_of(kept))):
            return kept
        others = {self._name(s): labels_of(s.node) for s in self._order}
        return kept | {name for name, x in others.items() if any(s.matches(x) for s in selects)}

    def _failure(self, reason: str, excess: float) -> Tuning:
        return failure(self._judge, reason, excess, _RUNS_PER_SURVEY, self._run.profile)

    def _success(self, kept: Names, more_remarks: Sequence[str]) -> Tuning:
        run, clock, marks = self._run, self._clock, self._trials.marks
        nodes = self._nodes_of(kept)
        names = list(dict.fromkeys(map(original_name, nodes)))
        selects = [Select(name=names)] if names else []
        remarks = [*self._subject.remarks, *self._paths.remarks, *more_remarks]
        if portable := _for_every_route(nodes):
            if marks.get(self._on_every_route(kept), BROKEN).excess <= 1:
                selects = portable
            else:
                remarks.append("the profile selects nodes by name, which eager PyTorch has none of")
        runs = _RUNS_PER_SURVEY + clock.runs - 1
        claim = f"keeping {counted(len(names), 'node')} in float32 meets {self._judge}"
        return Tuning(
            True,
            names,
            marks[kept].excess,
            runs,
            verdict(claim, clock, runs),
            partial(to_mixed_precision, run.settings.model, run.settings.profile, names),
            profile=tuned(run.profile, list(map(Rule.keep_fp32, selects))),
            modules=list(dict.fromkeys(filter(None, map(module_of, nodes)))),
            score=marks[kept].score,
            finished=not clock.stopped,
            remarks=remarks,
            _lines=names,
        )


def _for_every_route(nodes: Sequence[ir.Node]) -> list[Select]:
    """Selects nodes that came from PyTorch, and perhaps more, by their modules and operators."""
    operators = defaultdict(list)
    for labels in map(labels_of, nodes):
        if not labels.aten:
            return []
        operators[labels.module or ROOT_MODULE].append(labels.aten)
    return [Select(own=path, op=sorted(set(names))) for path, names in operators.items()]


@ieee_defaults
def _outputs(kept: set[str], run: PairedRun, feeds: Feeds) -> Values:
    def execute(stage: Stage, values: Values) -> Values:
        return (stage.kept if stage.name in kept else stage.tested).execute(values)

    return run.as_declared(run.outputs(feeds, execute))


def _strongly_suspected(
    stages: Sequence[Stage], surveys: Sequence[Survey], unstorable: set[str]
) -> list[Stage]:
    """Whatever writes or reads a value that storage cannot hold, or sums badly."""
    named = {
        x.stage for s in surveys for x in s.suspects if x.cause != "underflow" and not x.source
    }
    return [
        stage
        for stage in stages
        if stage.emulated
        and (
            stage.name in named
            or any(name_of(v) in unstorable for v in (*stage.region.inputs, *stage.region.outputs))
        )
    ]


def _by_priority(
    stages: Sequence[Stage], surveys: Sequence[Survey], strong: Sequence[Stage]
) -> list[Stage]:
    """The strong suspects; then what amplifies its inputs' errors most, or is shortly before it."""
    suspected = set(strong)
    urgency: dict[ir.Node, float] = {}
    for stage in reversed(stages):
        own = max(s.sensitivity.get(stage.name, 0) for s in surveys)
        readers = max((urgency.get(node, 0) for node in stage.node.successors()), default=0)
        found = max(
            _MOST_URGENT if stage in suspected else min(own, _MOST_URGENT),
            readers * (1 if stage.exact else _FADING),
        )
        urgency.update(dict.fromkeys(stage.nodes, found))
    others = [s for s in stages if s.emulated and not s.moves and s not in suspected]
    return [*strong, *sorted(others, key=lambda stage: -urgency[stage.node])]


def _linked(
    stages: Sequence[Stage], unstorable: set[str], name: Callable[[Stage], str]
) -> list[list[str]]:
    """Groups the stages between which a value passes that storage cannot hold, and runs of
    stages that only hand digits on."""
    exact = {stage.node for stage in stages if stage.exact}
    iterations: dict[str, list[Stage]] = defaultdict(list)
    for stage in stages:
        iterations[name(stage)].append(stage)
    group_of = {stage.node: iterations[name(stage)] for stage in stages}
    for stage in stages:
        for value in stage.region.inputs:
            ours, theirs = group_of[stage.node], group_of.get(value.producer() or stage.node)
            handed_on = stage.exact and value.producer() in exact
            if (value.name in unstorable or handed_on) and theirs and theirs is not ours:
                theirs += ours
                group_of.update({member.node: theirs for member in ours})
    groups = {id(group): group for group in group_of.values()}
    return [list(dict.fromkeys(map(name, group))) for group in groups.values()]
