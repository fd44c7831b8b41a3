"""What checking a model and sweeping the operators have in common."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import BackendError
from fakelowp.graph.backends import Backend, ignores_profile
from fakelowp.graph.io.model_files import ModelLike, as_one_file
from fakelowp.graph.io.recorded import needs_pytorch
from fakelowp.testing.bounds.limits import get_limits
from fakelowp.testing.generate.shrinking import Tensors
from fakelowp.testing.golden import Golden
from fakelowp.testing.mismatch.explaining import explanation_of_failure
from fakelowp.testing.verify.any_order import run_in_any_order
from fakelowp.testing.verify.trials import FLOAT32_TOLERANCE, Outcome, Trial

_Candidate = TypeVar("_Candidate")


@dataclass(frozen=True)
class Checker:
    """A `reference` of None is fakelowp's own."""

    profile: Profile
    backend: Backend
    reference: Backend | None
    any_order: bool
    seed: int
    limits: str | None = None

    @property
    def approximate(self) -> bool:
        return not self.reference and ignores_profile(self.backend)

    def trial(self, model: ModelLike) -> Trial:
        return Trial(model, self.profile, self.backend, self.reference)

    def run(self, trial: Trial, feeds: Tensors) -> Outcome:
        return run_in_any_order(trial, feeds, self.limits) if self.any_order else trial.run(feeds)

    def explain(self, model: ModelLike, feeds: Tensors, profile: Profile) -> list[str]:
        """Other bits are no fault where sums may go in any order."""
        if self.any_order:
            return []
        return explanation_of_failure(model, feeds, profile, self.backend, self.reference)

    def golden(self, model: ModelLike, trial: Trial, feeds: Tensors) -> Golden | None:
        """What ran on the host stays in float32, so that the file holds for every backend."""
        if needs_pytorch(model) or as_one_file(model) is None:
            return None
        kept = [n.name or "" for n in (*trial.placement.host_reasons, *trial.placement.keep_fp32)]
        profile = PROFILES["fp32"] if trial.approximate else self.profile
        reference: Any = "reference"
        if own := self.reference:  # Its bits are the right ones, even if it ignores the profile.
            reference = SimpleNamespace(name=own.name, supports=own.supports, compile=own.compile)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The notes have them.
            return Golden.record(model, feeds, profile=profile, backend=reference, keep_fp32=kept)

    @property
    def title(self) -> str:
        how = "sums in any order" if self.any_order else "bit for bit"
        how += f", within the limits of {get_limits(self.limits).title}" if self.limits else ""
        if self.approximate:
            how = how if self.any_order else f"within {FLOAT32_TOLERANCE:g}"
            return f"{self.backend.name} against the fp32 reference, {how}"
        against = self.reference.name if self.reference else "the reference"
        return f"{self.backend.name} against {against} under {self.profile.name}, {how}"


def fails_like(
    original: Outcome, run: Callable[[_Candidate], Outcome]
) -> Callable[[_Candidate], bool]:
    """The test for shrinking, which must not trade wrong values for an odd shape's exception."""

    def fails(candidate: _Candidate) -> bool:
        try:
            outcome = run(candidate)
        except (ValueError, TypeError, BackendError):  # The reference finds the candidate invalid.
            return False
        return outcome.status == "failed" and _symptom(outcome) == _symptom(original)

    return fails


def _symptom(outcome: Outcome) -> object:
    """The kind of a failure. Of an exception, its words alone: the numbers may be shapes."""
    if outcome.error:
        return re.sub(r"[\W\d]", "", outcome.explanation.rpartition(": ")[2])
    return outcome.numerical


def describe_failure(case: str, rerun: Outcome, original: Outcome) -> str:
    if rerun.status != "failed":
        return f"\nnot deterministic: a case failed once and then passed\n{original.explanation}"
    indented = case.replace("\n", "\n  ")
    return f"\nshrunk case:\n  {indented}\n{rerun.explanation}"
