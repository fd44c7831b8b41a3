"""Runs one operator's planned cases and small graphs, until one fails through its fault."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice, product
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.formats import is_float
from fakelowp.errors import BackendError
from fakelowp.graph.backends import get_backend, is_built_in
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.core.catalog import newest_operator
from fakelowp.ops.core.registry import operator_name
from fakelowp.testing.generate.brief import COMMON_OPERATORS, brief_themes_of
from fakelowp.testing.generate.cases import operator_names
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.graphs import chained, patterns_with
from fakelowp.testing.generate.paths import emptied, has_odd_shape, path_themes_of, with_last_input
from fakelowp.testing.generate.plan import CaseSource, first_contact, themes_of, traits_of
from fakelowp.testing.generate.shrinking import Tensors
from fakelowp.testing.generate.simplifying import with_fewest_nodes
from fakelowp.testing.verify.checker import Checker, fails_like
from fakelowp.testing.verify.retyping import DECLARED_DTYPES, FLOAT32, has_dtype, retyped, stressing
from fakelowp.testing.verify.trials import Outcome, Trial, makes_plans

_MATMUL_WEIGHT = 5
_REDRAWS = 4
FEW_OPERATORS = 40  # So few all get the full plan.
_WORTH_NATIVE = 200  # From this many values on, the reference's loops cost more than a new plan.
_FURTHER_RUNS = 12  # With the others, enough to go round a ring of 16 buffers.
# What compilers fuse an operator with. Others take the place of those that a backend lacks.
_USUAL_NEIGHBOURS = "Add", "Mul", "Sub", "Relu"
_NEIGHBOURS, _MOST_NAMED_NEIGHBOURS = 5, 8
_FOLDED = "Add", "Mul"  # These are fused in one way with a constant, and in another with a feed.
_WITH_WEIGHTS = Theme(("normal",), size=(0, 17), plain=True, constants="rest")
_WITH_FEEDS = replace(_WITH_WEIGHTS, constants="none")
_REFUSED = Outcome("unsupported")
RAISED_ON_ODD_SHAPE = Outcome(
    "unsupported", "a backend raised on empty tensors, vectors in MatMul, or five axes"
)
_EARLIER_RUNS = "after earlier runs of the same compiled model, on other feeds"


class FailingCase(NamedTuple):
    """A failing case, cut down to the nodes that it takes."""

    case: Case
    outcome: Outcome
    reruns: bool
    found_with: str  # The operator whose plan has the case.

    @property
    def operators(self) -> list[str]:
        return list(dict.fromkeys(operator_name(n.domain, n.op_type) for n in self.case.nodes))


class Survey(NamedTuple):
    outcomes: list[Outcome]
    findings: list[FailingCase]


class _Drawn(NamedTuple):
    case: Case
    trial: Trial
    reruns: bool = False
    # `supports` need not look at shapes, so an exception may be a backend's only way to refuse.
    may_raise: bool = False


@dataclass(frozen=True)
class Surveyor:
    """`examples` of None is the whole plan. `named` are the operators that the user asked for.

    Unless it is `thorough`, some operators get only the brief plan. The full plan follows that one,
    so a replay of a single operator meets the same failure first.
    """

    checker: Checker
    examples: int | None
    named: Sequence[str]
    thorough: bool = True
    _supported: dict[tuple[str, np.dtype[Any], bool], bool] = field(default_factory=dict)

    @property
    def dtypes(self) -> Sequence[np.dtype[Any]]:
        as_declared = self.checker.profile.dtypes == "declared" and not self.checker.approximate
        return DECLARED_DTYPES if as_declared else [FLOAT32]

    def for_operators(self, names: Sequence[str]) -> "Surveyor":
        """The surveyor for these operators: a thorough one if the backend supports few of them."""
        if self.examples or len(names) <= FEW_OPERATORS:
            return self
        supported = (x for x in names if any(self._supports(x, dtype) for dtype in self.dtypes))
        return replace(self, thorough=not any(islice(supported, FEW_OPERATORS, None)))

    def starts_briefly(self, name: str) -> bool:
        """The plan is aimed at devices. The native kernels have tests of their own."""
        return name not in COMMON_OPERATORS or is_built_in(self.checker.backend)

    def survey(self, name: str) -> Survey:
        outcomes: list[Outcome] = []
        findings: list[FailingCase] = []
        count = self.examples and self.examples * (_MATMUL_WEIGHT if name == "MatMul" else 1)
        for dtype in filter(partial(self._supports, name), self.dtypes):
            for drawn in islice(self._plan(name, dtype), count):
                outcome = self._planned_outcome(drawn) if drawn else _REFUSED
                if drawn and outcome.status == "failed":
                    findings.append(finding := self._finding(name, drawn, outcome))
                    if name in finding.operators:
                        return Survey([*outcomes, finding.outcome], findings)
                else:
                    outcomes.append(outcome)
        return Survey(outcomes, findings)

    def run(self, case: Case, reruns: bool = False) -> Outcome:
        return self._outcome(case, self.checker.trial(case.model), reruns)

    def _expected(self, case: Case) -> Mapping[str, Array]:
        return _outputs(case, self.checker.trial(case.model))

    def _planned_outcome(self, drawn: _Drawn) -> Outcome:
        try:
            outcome = self._outcome(drawn.case, drawn.trial, drawn.reruns)
        except BackendError:  # From the backend that was given as the reference.
            if drawn.may_raise:
                return RAISED_ON_ODD_SHAPE
            raise
        return RAISED_ON_ODD_SHAPE if drawn.may_raise and outcome.error else outcome

    def _outcome(self, case: Case, trial: Trial, reruns: bool) -> Outcome:
        outcome = self.checker.run(trial, case.feeds)
        if reruns and outcome.status != "failed":
            # Each of the native backend's trials is several runs already.
            count = 1 if makes_plans(self.checker.backend) else None
            for feeds in islice(_other_feeds(case.feeds), count):
                if (later := self.checker.run(trial, feeds)).status == "failed":
                    explanation = f"{_EARLIER_RUNS}: {later.explanation}"
                    return later._replace(explanation=explanation, after_other_runs=True)
        return outcome

    def _finding(self, name: str, drawn: _Drawn, outcome: Outcome) -> FailingCase:
        case, reruns = drawn.case, outcome.after_other_runs
        for feeds in _other_feeds(case.feeds) if reruns else ():
            # The other feeds may fail by their values alone.
            other = replace(case, tensors={**case.tensors, **feeds})
            if (alone := self.run(other)).status == "failed":
                case, outcome, reruns = other, alone, False
                break
        fails = fails_like(outcome, partial(self.run, reruns=reruns))
        case = with_fewest_nodes(case, fails, self._expected)
        return FailingCase(case, outcome, reruns, name)

    def _source(self, dtype: np.dtype[Any], *names: str) -> CaseSource:
        checker = self.checker
        return CaseSource(stressing(checker.profile, dtype), checker.seed, str(dtype), *names)

    def _accepted(self, name: str, case: Case) -> _Drawn | None:
        trial = self.checker.trial(case.model)
        is_offloaded = any(operator_name(n.domain, n.op_type) == name for n in trial.offloaded)
        checker, is_large = self.checker, sum(x.size for x in case.tensors.values()) > _WORTH_NATIVE
        by_bits = not (checker.reference or checker.approximate or checker.any_order)
        trial.native_stands_in = is_large and by_bits and not is_built_in(checker.backend)
        return _Drawn(case, trial) if is_offloaded else None

    def _supports(self, name: str, dtype: np.dtype[Any], plain: bool = False) -> bool:
        if (name, dtype, plain) not in self._supported:
            source = self._source(dtype, name, "first contact")
            cases = (_draw(dtype, source, name, theme) for theme in first_contact(name, plain))
            typed = (case for case in cases if dtype == FLOAT32 or has_dtype(case, dtype))
            self._supported[name, dtype, plain] = any(self._accepted(name, case) for case in typed)
        return self._supported[name, dtype, plain]

    def _plan(self, name: str, dtype: np.dtype[Any]) -> Iterator[_Drawn | None]:
        """The operator's cases. None stands for a theme of which the backend takes no case."""
        source = self._source(dtype, name)
        profile = stressing(self.checker.profile, dtype)
        mild, accepted = self.checker.approximate, partial(self._accepted, name)
        if self.starts_briefly(name):
            brief = self._source(dtype, name, "brief")
            for theme in brief_themes_of(name, profile, mild):
                yield from self._cases(name, dtype, brief, theme)
            yield from filter(None, map(accepted, self._graphs(name, dtype, brief=True)))
            if not self.thorough:
                return
        themes = themes_of(name, profile, mild)
        for theme in themes:
            yield from self._cases(name, dtype, source, theme)
        yield from filter(None, map(accepted, self._graphs(name, dtype)))
        for drawn in self._paths(name, dtype) if name in COMMON_OPERATORS and not mild else ():
            yield drawn and drawn._replace(may_raise=has_odd_shape(drawn.case))
        for theme in cycle(themes) if self.examples else ():
            yield from self._cases(name, dtype, source, theme)

    def _paths(self, name: str, dtype: np.dtype[Any]) -> Iterator[_Drawn | None]:
        source, profile = self._source(dtype, name, "paths"), stressing(self.checker.profile, dtype)
        for theme in path_themes_of(name, profile):
            yield from self._cases(name, dtype, source, theme)
        if not self.checker.any_order:  # A sum of nothing has no order.
            whole = _draw(dtype, source, name, with_last_input(traits_of(name, profile)))
            for case in emptied(whole, self._expected):
                if dtype == FLOAT32 or has_dtype(case, dtype):
                    yield self._accepted(name, case)

    def _cases(
        self, name: str, dtype: np.dtype[Any], source: CaseSource, theme: Theme
    ) -> Iterator[_Drawn | None]:
        """A backend that takes only some forms of an operator still meets each theme in those."""
        with_weights = replace(theme, constants="rest")
        plainer = replace(theme, plain=True), with_weights, replace(with_weights, plain=True)
        for attempt in *[theme] * _REDRAWS, *plainer:
            case = _draw(dtype, source, name, attempt)
            if dtype != FLOAT32 and not has_dtype(case, dtype):
                return  # It would only count again what float32 has checked.
            if drawn := self._accepted(name, case):
                yield drawn._replace(reruns=theme.reruns)
                weights = {n: _changed(case.tensors[n]) for n in case.constants if n in case.axes}
                if theme.reruns and weights:
                    yield self._accepted(name, replace(case, tensors={**case.tensors, **weights}))
                return
        yield None

    def _graphs(self, name: str, dtype: np.dtype[Any], brief: bool = False) -> Iterator[Case]:
        operator = newest_operator(name)
        if self.checker.any_order or self.checker.approximate:
            return  # Both judge a node by itself, and would only see the same again.
        if operator.moves or operator.selects:  # It has no rounding of its own to skip.
            return
        if operator.random:  # Only its own recipe gives it a result that every generator has.
            return
        patterns = map(partial(retyped, dtype), patterns_with(name, self.checker.seed))
        yield from islice(patterns, 2 if brief else None)
        for other in self._neighbours(name, dtype, brief):
            draw = partial(_draw, dtype, self._source(dtype, name, other))
            themes = (
                [_WITH_WEIGHTS, _WITH_FEEDS] if other in _FOLDED and not brief else [_WITH_WEIGHTS]
            )
            pairs = dict.fromkeys([(name, other), (other, name)])
            for (first, second), theme in product(pairs, themes):
                rounds = not newest_operator(first).selects
                if rounds and (case := chained(first, second, draw, _outputs_in_float32, theme)):
                    yield case

    def _neighbours(self, name: str, dtype: np.dtype[Any], brief: bool) -> list[str]:
        names = operator_names()
        start = names.index(name) + self.checker.seed % len(names)
        rotated = (names[(start + step) % len(names)] for step in range(1, len(names) + 1))
        computing = (other for other in rotated if not newest_operator(other).moves)
        candidates = dict.fromkeys([*_USUAL_NEIGHBOURS, name, *computing])

        def supported(other: str) -> bool:
            return not newest_operator(other).random and self._supports(other, dtype, plain=True)

        if brief:
            return list(islice(filter(supported, candidates), 1))
        named = self.named if len(self.named) <= _MOST_NAMED_NEIGHBOURS else ()
        chosen = *islice(filter(supported, candidates), _NEIGHBOURS), *filter(supported, named)
        return list(dict.fromkeys(chosen))


def _draw(dtype: np.dtype[Any], source: CaseSource, name: str, theme: Theme) -> Case:
    return retyped(dtype, source.draw(name, theme))


def _outputs(case: Case, trial: Trial) -> Mapping[str, Array]:
    return dict(zip(case.outputs, trial.expected(case.feeds), strict=True))


def _outputs_in_float32(case: Case) -> Mapping[str, Array]:
    """The case's outputs under the fp32 profile, for where only shapes and dtypes matter."""
    return _outputs(case, Trial(case.model, PROFILES["fp32"], get_backend("reference")))


@ieee_defaults
def _changed(x: Array) -> Array:
    """Other values that are as valid: of the same sign and no larger, or the same indices."""
    if is_float(x.dtype):
        return np.array(np.flip(x) * 0.75, x.dtype)
    return np.flip(x, 0).copy() if x.ndim else x


def _other_feeds(feeds: Tensors) -> Iterator[Tensors]:
    """All change, each changes back by itself, single values change, and all go on changing."""
    current = {name: _changed(x) for name, x in feeds.items()}
    yield current
    for name, x in feeds.items():
        yield (current := {**current, name: x})
    yield current
    for place in -1, 0:
        current = {name: x.copy() for name, x in current.items()}
        for x in current.values():
            if is_float(x.dtype) and x.size:
                x.flat[place] *= 0.5
        yield current
    for _ in range(_FURTHER_RUNS):
        yield (current := {name: _changed(x) for name, x in current.items()})
