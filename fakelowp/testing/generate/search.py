"""Drives hypothesis outside a test: looks for a failing case, and returns it."""

from collections.abc import Callable
from contextlib import suppress

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis.errors import Flaky
from hypothesis.strategies import SearchStrategy

from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.verify.trials import Outcome

_SHRINK_RUNS = 100


class _MismatchError(Exception):
    pass


class _ShrinkLimitReached(BaseException):
    """Hypothesis has no limit on shrinking that suits a slow backend, and lets this pass."""


def search(
    cases: SearchStrategy[Case],
    run: Callable[[Case], Outcome],
    examples: int,
    seed: int,
    shrinks: bool,
) -> tuple[list[Outcome], Case | None]:
    """The outcomes up to the first failure, and the smallest failing case, if there is one."""
    outcomes: list[Outcome] = []
    failures: list[Case] = []
    runs_left = _SHRINK_RUNS if shrinks else 0

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=examples,
        phases=[Phase.generate, Phase.shrink],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(cases)
    def attempt(case: Case) -> None:
        nonlocal runs_left
        if failures:
            runs_left -= 1
        if runs_left < 0:
            raise _ShrinkLimitReached
        outcome = run(case)
        if not failures:
            outcomes.append(outcome)
        if outcome.status == "failed":
            failures.append(case)
            raise _MismatchError

    with suppress(_MismatchError, _ShrinkLimitReached, Flaky):
        attempt()
    return outcomes, min(reversed(failures), key=_size, default=None)


def _size(case: Case) -> int:
    return sum(x.size for x in case.tensors.values())
