"""Checks a backend on every operator, and reports on the first failure."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from fakelowp._batches import Progress, each
from fakelowp._messages import listing
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.shrinking import shrink
from fakelowp.testing.generate.simplifying import plainest
from fakelowp.testing.verify.checker import describe_failure, fails_like
from fakelowp.testing.verify.replay import ReplayLine
from fakelowp.testing.verify.survey import RAISED_ON_ODD_SHAPE, FailingCase, Survey, Surveyor
from fakelowp.testing.verify.verdicts import Row, Verification, overall_status


def sweep(
    surveyor: Surveyor,
    names: Sequence[str],
    replay: ReplayLine,
    executor: Executor | None,
    progress: Progress | None,
) -> Verification:
    checker, surveyor = surveyor.checker, surveyor.for_operators(names)
    surveys = dict(zip(names, each(surveyor.survey, names, executor, progress, ""), strict=True))
    found = [finding for survey in surveys.values() for finding in survey.findings]
    findings = [finding for finding in found if not set(finding.operators).isdisjoint(names)]
    blamed = {name for finding in findings for name in finding.operators}
    rows = [_row(name, survey, name in blamed) for name, survey in surveys.items()]
    dtypes = f", in {', '.join(map(str, surveyor.dtypes))}" if len(surveyor.dtypes) > 1 else ""
    notes = _unchecked(surveyor, surveys)
    if others := sorted({x.operators[0] for x in found if len(x.operators) == 1} - set(names)):
        notes.append(f"not asked for, but seen to differ beside those that were: {listing(others)}")
    if not findings:
        return Verification(checker.title + dtypes, rows, notes)

    groups = dict.fromkeys(" + ".join(x.operators) for x in findings if len(x.case.nodes) > 1)
    if groups:
        notes.append(f"these differ only where their nodes meet: {listing(list(groups))}")
    # One explained failure is enough to act on, and shrinking costs far more than finding.
    first = min(findings, key=lambda x: (len(x.case.nodes), x.found_with not in x.operators))
    case = _shrunk(surveyor, first)
    notes.append(describe_failure(repr(case), surveyor.run(case, first.reruns), first.outcome))
    if first.outcome.numerical:  # Before shrinking, as a few values would fit too much.
        notes += checker.explain(first.case.model, first.case.feeds, checker.profile)
    if first.reruns:
        notes.append("a golden file holds only one run, so it will not show this failure")
    needed = [name for name in names if name in (first.found_with, *first.operators)]
    return Verification(
        checker.title + dtypes,
        rows,
        notes,
        checker.golden(case.model, checker.trial(case.model), case.feeds),
        error=next((x.outcome.error for x in findings if x.outcome.error), None),
        differing=tuple(row.name for row in rows if row.status == "failed"),
        replay=replace(replay, operators=needed),
    )


def _row(name: str, survey: Survey, is_blamed: bool) -> Row:
    ran = [outcome for outcome in survey.outcomes if outcome.status != "unsupported"]
    status = "failed" if is_blamed else overall_status(ran)
    return Row(name, status, len(ran), sum(outcome.compared for outcome in ran))


def _unchecked(surveyor: Surveyor, surveys: dict[str, Survey]) -> list[str]:
    notes = []
    statuses = {name: {x.status for x in survey.outcomes} for name, survey in surveys.items()}
    if partly := [name for name, seen in statuses.items() if seen > {"unsupported"}]:
        notes.append(f"the backend refused some kinds of case: {listing(partly)}")
    if raised := [name for name, x in surveys.items() if RAISED_ON_ODD_SHAPE in x.outcomes]:
        notes.append(f"{RAISED_ON_ODD_SHAPE.explanation}, taken as a refusal: {listing(raised)}")
    checked = (name for name, seen in statuses.items() if "passed" in seen)
    if not surveyor.thorough and (brief := list(filter(surveyor.starts_briefly, checked))):
        notes.append(f"{len(brief)} operators got the brief plan; name some to check them in full")
    if surveyor.checker.reference and any("unjudged" in seen for seen in statuses.values()):
        notes.append("the reference refused cases of the unjudged operators")
    drawn = [NodeLabels(name) for name in surveys]
    rules = surveyor.checker.profile.rules
    if idle := [rule for rule in rules if not any(map(rule.where.matches, drawn))]:
        notes.append(f"no case checks a rule: {listing([repr(str(rule)) for rule in idle])}")
    return notes


def _shrunk(surveyor: Surveyor, finding: FailingCase) -> Case:
    fails = fails_like(finding.outcome, partial(surveyor.run, reruns=finding.reruns))
    case = plainest(finding.case, fails)
    tensors = shrink(case.tensors, case.axes, lambda tensors: fails(replace(case, tensors=tensors)))
    return plainest(replace(case, tensors=tensors), fails)
