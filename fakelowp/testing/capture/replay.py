"""Runs a recording's cases under a profile, and counts the values that differ from the device's."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx
from google.protobuf.message import DecodeError

from fakelowp._messages import counted, lines_of, printable_lines
from fakelowp.arithmetic.catalog import PROFILES, ProfileLike, get_profile
from fakelowp.arithmetic.devices.mufu.files import using_table
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import (
    HostFallbackWarning,
    InputError,
    UndescribedKernelWarning,
    UnmatchedRuleWarning,
)
from fakelowp.graph.backends import BackendLike, get_backend, ignores_profile
from fakelowp.graph.session import Session
from fakelowp.testing.capture.recording import RecordedCase, Recording
from fakelowp.testing.compare.comparison import compare, proves_nothing
from fakelowp.testing.golden import GoldenFileError

_CASES_SHOWN = 10
# The report has what the first two would say, and no small case has a node for every rule.
_IGNORED_WARNINGS = HostFallbackWarning, UndescribedKernelWarning, UnmatchedRuleWarning


@dataclass(frozen=True)
class Outcome:
    """`undescribed` has the profile's reasons for not claiming the device's bits in this case."""

    case: RecordedCase
    compared: int
    differing: int
    undescribed: Sequence[str] = ()

    @property
    def counts(self) -> bool:
        """Whether it enters the verdict."""
        return bool(self.compared) and not self.undescribed


def _totals(outcomes: Iterable[Outcome]) -> tuple[int, int]:
    listed = list(outcomes)
    return sum(o.compared for o in listed), sum(o.differing for o in listed)


@dataclass(frozen=True)
class Report:
    recording: Recording
    profile: Profile
    outcomes: Sequence[Outcome]

    @property
    def status(self) -> Literal["passed", "failed", "inconclusive"]:
        counting = [outcome for outcome in self.outcomes if outcome.counts]
        if _totals(counting)[1]:
            return "failed"
        is_idle = proves_nothing(outcome.case.output for outcome in counting)
        return "inconclusive" if is_idle else "passed"

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def __str__(self) -> str:
        device = self.recording.facts.get("device", "a device")
        lines = [f"{device} against {self.profile.name}", *self._table(), *self._notes()]
        return printable_lines([*lines, *lines_of(self._verdict())])

    def _table(self) -> list[str]:
        operators = dict.fromkeys(outcome.case.operator for outcome in self.outcomes)
        width = max(map(len, ["operator", *operators]))
        lines = [f"{'operator':{width}}   compared     differ  undescribed kernels"]
        for operator in operators:
            its = [outcome for outcome in self.outcomes if outcome.case.operator == operator]
            compared, differing = _totals(o for o in its if o.counts)
            aside, aside_differing = _totals(o for o in its if o.undescribed)
            undescribed = f"{aside_differing:,} of {aside:,} differ" if aside else "none"
            lines.append(f"{operator:{width}} {compared:10,} {differing:10,}  {undescribed}")
        return lines

    def _notes(self) -> list[str]:
        reasons = dict.fromkeys(reason for o in self.outcomes for reason in o.undescribed)
        notes = [f"undescribed: {reason}" for reason in reasons]
        notes += [f"not recorded: {omission}" for omission in self.recording.omissions]
        if idle := sum(not outcome.compared for outcome in self.outcomes):
            notes.append(f"not compared: {counted(idle, 'case')} that the backend left to the host")
        failed = [outcome for outcome in self.outcomes if outcome.counts and outcome.differing]
        notes += [
            f"{o.case.operator}, {o.case.description}: {o.differing:,} of {o.compared:,} differ"
            for o in failed[:_CASES_SHOWN]
        ]
        if len(failed) > _CASES_SHOWN:
            notes.append(f"and {counted(len(failed) - _CASES_SHOWN, 'more case')} with differences")
        return notes

    def _verdict(self) -> str:
        compared, differing = _totals(outcome for outcome in self.outcomes if outcome.counts)
        if not self.ok and not differing:
            return "no number from a described kernel was compared, which proves nothing"
        return f"{differing:,} of {compared:,} values differ"


def replay(
    recording: Recording, profile: ProfileLike | None = None, backend: BackendLike = "native"
) -> Report:
    """`profile` defaults to the one that the recording names."""
    if profile is None and recording.profile not in PROFILES:
        named = f"{recording.profile!r}, which this release lacks" if recording.profile else "none"
        raise InputError(f"give --profile: the profile of this recording's device is {named}")
    if ignores_profile(get_backend(backend)):
        raise ValueError("this backend ignores the profile, so it cannot replay a recording")
    chosen = get_profile(profile or str(recording.profile))
    with using_table(recording.mufu), warnings.catch_warnings():
        for category in _IGNORED_WARNINGS:
            warnings.simplefilter("ignore", category)
        outcomes = [_outcome(case, chosen, backend) for case in recording.cases]
    return Report(recording, chosen, outcomes)


def _outcome(case: RecordedCase, profile: Profile, backend: BackendLike) -> Outcome:
    try:
        model = onnx.ModelProto.FromString(case.program)
    except DecodeError:
        raise GoldenFileError(f"its model of {case.operator} is damaged") from None
    session = Session(model, profile=profile, backend=backend)
    if len(session.output_names) != 1:
        raise GoldenFileError(f"its model of {case.operator} is damaged: it must have one output")
    if session.host_nodes or not session.offloaded:
        return Outcome(case, 0, 0)
    (found,) = session.run(None, {name: x.copy() for name, x in case.inputs.items()})
    comparison = compare(found, case.output)
    return Outcome(case, comparison.size, comparison.mismatches, tuple(session.undescribed))
