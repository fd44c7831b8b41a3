"""Tunes a module or a graph layer by layer."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import onnx

from fakelowp._batches import Feeds
from fakelowp._messages import counted
from fakelowp.arithmetic.formats import FP32, TF32, Format
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.quantization.recipes import Recipe
from fakelowp.debug.analysis.measures import Tolerance, tolerance_for
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.tune.goals import BROKEN, Goal, Judge, Mark
from fakelowp.debug.tune.graph_runs import GraphRuns
from fakelowp.debug.tune.layerwise import layer_search
from fakelowp.debug.tune.layerwise.layers import EVERYTHING, FLOAT32, NOTHING, Choice, Layers
from fakelowp.debug.tune.mixed_precision import to_mixed_precision
from fakelowp.debug.tune.result import Tuning, failure, verdict
from fakelowp.debug.tune.trials import Clock, Trials
from fakelowp.errors import NodeError, Unsupported

if TYPE_CHECKING:
    from fakelowp.torch.repair.runs import ModuleRuns


class _Tuner:
    """A choice is tried as a profile with rules."""

    def __init__(
        self,
        runs: "GraphRuns | ModuleRuns",
        judge: Judge,
        recipes: Sequence[Recipe],
        clock: Clock,
        by_module: bool,
        failures: tuple[type[Exception], ...],
    ) -> None:
        self.runs, self.judge, self.clock, self._failures = runs, judge, clock, failures
        self._noun = "pattern" if by_module else "node"
        self.layers = Layers(
            runs.profile, runs.calls, runs.deployed, runs.own_float32, recipes, by_module
        )
        self.trials = Trials(self.attempt)

    def marked(self, label: str, outputs: Iterable[Any], judge: Judge) -> Mark:
        try:
            found = self.clock.run(label, outputs)
        except Unsupported:
            raise
        except self._failures:  # A rounding error has sent an index out of range, say.
            return BROKEN
        return judge.mark(found)

    def attempt(self, choice: Choice) -> Mark:
        label = f"trying {counted(len(choice), 'layer')}"
        return self.marked(label, self.runs.outputs(self.layers.profile(choice)), self.judge)

    def plan(self, choice: Choice) -> Any:
        return "the model that was tuned is no nn.Module"

    def tuning(self, widest: Mark, format: Format, export: Callable[[Profile], Any]) -> Tuning:
        layers, trials, clock, judge = self.layers, self.trials, self.clock, self.judge
        if judge.obstacle:
            return failure(judge, judge.obstacle, math.inf, clock.runs, self.runs.profile)
        trials.marks[EVERYTHING] = widest

        def search() -> Choice:
            if widest.excess > 1 and trials.excess(NOTHING) > 1:
                return EVERYTHING
            return layer_search.search(layers, trials.excess, clock, format.max)

        choice = clock.search(search)
        choice = trials.best(layers.cost) if choice is None else choice
        if (mark := trials.marks[choice]).excess > 1:
            reason = f"even with float32 throughout, {judge.describe(widest)}"
            return failure(judge, reason, mark.excess, clock.runs, self.runs.profile)

        changes, own = layers.changes(choice), layers.own_float32(choice)
        profile, plan = layers.profile(choice), self.plan(choice)
        remarks = [*self.runs.remarks, *judge.remarks]
        if choice and NOTHING in trials.marks:
            remarks.insert(0, f"without this, {judge.describe(trials.marks[NOTHING])}")
        return Tuning(
            True,
            [c.text for c in changes if c.precision == FLOAT32] + list(map(str, own)),
            mark.excess,
            clock.runs,
            verdict(self._claim(choice, len(changes), mark), clock, clock.runs),
            partial(export, profile),
            profile=profile,
            modules=[change.text for change in changes],
            recipes={c.text: str(c.precision) for c in changes if c.precision != FLOAT32},
            score=mark.score,
            finished=not clock.stopped,
            remarks=remarks,
            _lines=[f"{c.text}: {c.precision}" if layers.quantized else c.text for c in changes],
            _plan=plan,
        )

    def _claim(self, choice: Choice, count: int, mark: Mark) -> str:
        scored = "" if mark.score is None else f": {self.judge.describe(mark)}"
        if not choice:
            return f"the model meets {self.judge} as it is{scored}"
        changed = {x for precision in self.layers.ladder for x in self.layers.at(choice, precision)}
        share = f" ({self.layers.share(changed):.0%} of the multiply-adds)"
        what = counted(count, self._noun) + (share if self.layers.work.total() else "")
        change = f"more precision for {what}" if self.layers.quantized else f"float32 for {what}"
        return f"{change} meets {self.judge}{scored}"


class _ModuleTuner(_Tuner):
    """A choice that passes as a profile is also tried as `apply` would make it."""

    def __init__(
        self, runs: "ModuleRuns", judge: Judge, recipes: Sequence[Recipe], clock: Clock
    ) -> None:
        from fakelowp.torch.repair.runs import FAILURES

        super().__init__(runs, judge, recipes, clock, True, FAILURES)
        self._runs, self.applied_judge = runs, judge
        self.can_widen_all = True
        self._used_hooks: dict[Choice, set[Any]] = {}  # Of the choices that work in real dtypes.

    def _is_wide(self, choice: Choice) -> Callable[[str], bool]:
        changes = self.layers.changes(choice)
        selects = [change.pattern.select() for change in changes if change.precision == FLOAT32]
        return cache(lambda path: any(s.matches(NodeLabels(module=path)) for s in selects))

    def applied(self, choice: Choice) -> Mark:
        plan, used = self._runs.plan(self._is_wide(choice)), set[Any]()
        outputs = self._runs.applied_outputs(plan, used)
        mark = self.marked("checking it in real dtypes", outputs, self.applied_judge)
        if mark.excess <= 1:
            self._used_hooks[choice] = used
        return mark

    def attempt(self, choice: Choice) -> Mark:
        mark = super().attempt(choice)
        if mark.excess > 1 or self._runs.obstacle or self.layers.has_recipe(choice):
            return mark
        worse = max(mark, self.applied(choice), key=lambda mark: mark.excess)
        # Where not even float32 throughout works in real dtypes, more float32 is no cure.
        return worse if self.can_widen_all or worse.excess <= 1 else mark

    def plan(self, choice: Choice) -> Any:
        if self.layers.has_recipe(choice):
            return (
                "it has no kernels for quantised products. Give `.recipes` to a library such as"
                " torchao, or run the model under `.profile`"
            )
        used = self._used_hooks.get(choice)
        if used is None and not self.can_widen_all:
            reason = "the model's own code casts to 16 bits, where no hook can reach"
            self._runs.remarks.append(f"apply() cannot repair it: {reason}")
            return reason
        return self._runs.obstacle or self._runs.final_plan(self._is_wide(choice), used)


def tune_module(
    module: Any,
    batches: Sequence[Any],
    profile: Profile,
    goal: Goal,
    expected: Sequence[Any] | None,
    recipes: Sequence[Recipe],
    clock: Clock,
) -> Tuning:
    from fakelowp.torch.repair.runs import ModuleRuns

    runs = ModuleRuns(module, batches, profile, clock.run)
    tolerance = _tolerance(runs, goal)
    judge = Judge(goal, tolerance, runs.baseline, expected, skips_states=True)
    tuner = _ModuleTuner(runs, judge, recipes, clock)
    if not (runs.is_cast or runs.obstacle or judge.obstacle):
        # Rules change no dtype, so they cannot steer code that asks for one. `apply` does.
        if (in_float32 := runs.in_float32()) is not None:
            tuner.applied_judge = Judge(goal, tolerance, in_float32, expected, skips_states=True)
            if tuner.applied_judge.mark(runs.widest).excess > 1:
                runs.remarks.append(
                    "the model's code does something else in 16 bits than in float32, such as"
                    " clamping. The profile's rules cannot change that, but apply() does"
                )
        tuner.can_widen_all = tuner.applied(EVERYTHING).excess <= 1
    if not runs.formats and not tuner.layers.quantized and not profile.tf32:
        runs.remarks.append(f'{runs.obstacle}; a profile such as "h100-fp16" asks what a cast does')
    narrowest = min(runs.formats, key=lambda format: format.max, default=FP32)
    return tuner.tuning(judge.mark(runs.widest), narrowest, partial(_exported, runs))


def _exported(runs: "ModuleRuns", profile: Profile) -> onnx.ModelProto:
    return to_mixed_precision(runs.to_onnx(), profile, ())


def _tolerance(runs: "ModuleRuns", goal: Goal) -> Tolerance:
    """The tolerance, which as for a graph goes by the coarsest format in use."""
    profile, formats = runs.profile, {FP32, *runs.formats}
    if profile.dtypes != "declared":
        formats |= {profile.storage, *profile.unit.inputs}
    formats |= {TF32} if profile.tf32 else set()
    recipes = {call.recipe for call in runs.calls if call.recipe}
    steps = [x.step for recipe in recipes for x in (recipe.weights, recipe.activations) if x]
    return tolerance_for(max(steps + [format.eps for format in formats]), goal.rtol, goal.atol)


def tune_graph(
    run: PairedRun,
    batches: Sequence[Feeds],
    goal: Goal,
    expected: Sequence[Any] | None,
    recipes: Sequence[Recipe],
    clock: Clock,
    by_module: bool,
    executor: Executor | None,
) -> Tuning:
    runs = GraphRuns(run, batches, by_module, executor)
    baseline = clock.run("surveying", runs.survey())
    judge = Judge(goal, run.tolerance(goal.rtol, goal.atol), baseline, expected)
    tuner = _Tuner(runs, judge, recipes, clock, by_module, (NodeError,))
    export = partial(to_mixed_precision, run.settings.model, keep_fp32=())
    return tuner.tuning(tuner.attempt(EVERYTHING), run.format, export)
