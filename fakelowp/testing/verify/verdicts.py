"""What verify returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fakelowp._messages import ShownAsText, counted, lines_of, listing, printable_lines
from fakelowp.errors import BackendError
from fakelowp.testing.golden import Golden
from fakelowp.testing.verify.replay import ReplayLine
from fakelowp.testing.verify.trials import Outcome, Status


class Row(NamedTuple):
    """The result for one operator, or for one example of a model."""

    name: str
    status: Status
    examples: int
    compared: int


@dataclass(frozen=True)
class Verification(ShownAsText):
    """What `fl.verify` found. `ok` means that `status` is "passed".

    Args:
        title: What was compared with what, and how.
        rows: The result for each operator, or for each example of a model.
        notes: The shrunk case and its difference, and what was left unchecked.
        failure: The shrunk case with the reference's outputs; `.failure.save(path)` keeps it. It
            is None for a model that is too large for a golden file.
        error: What the backend raised.
        differing: The operators that failed; or for a model, the names of the nodes whose results
            differ when both sides get the same inputs.
        of_a_model: Whether the rows are examples of one model.
        replay: Its text runs the failing check again.

    Examples:
        >>> fl.verify(operators=["Add"], examples=2).status
        'passed'
    """

    title: str
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    failure: Golden | None = field(default=None, repr=False)
    error: BackendError | None = field(default=None, repr=False, kw_only=True)
    differing: tuple[str, ...] = field(default=(), kw_only=True)
    of_a_model: bool = field(default=False, repr=False, kw_only=True)
    replay: ReplayLine | None = field(default=None, repr=False, kw_only=True)

    @property
    def status(self) -> Status:
        """A pass needs evidence for each supported operator, or from one of a model's examples."""
        statuses = {row.status for row in self.rows} - {"unsupported"}
        statuses -= {"inconclusive"} if self.of_a_model else set()
        if "failed" in statuses:
            return "failed"
        return "passed" if statuses == {"passed"} else "inconclusive"

    @property
    def ok(self) -> bool:
        """Whether it passed. An inconclusive result is not ok."""
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        examples, compared = sum(r.examples for r in self.rows), sum(r.compared for r in self.rows)
        lines = [
            f"{self.status}: {self.title};"
            f" {counted(examples, 'example')}, {counted(compared, 'value')} agreed"
        ]
        for status in "failed", "unjudged", "inconclusive", "unsupported":
            if names := [row.name for row in self.rows if row.status == status]:
                lines.append(f"{status}: {listing(names)}")
        replay = [f"replay: {self.replay}"] if self.replay else []
        return printable_lines([*lines, *lines_of(*self.notes), *replay])


def overall_status(outcomes: Sequence[Outcome]) -> Status:
    statuses = {outcome.status for outcome in outcomes}
    order: tuple[Status, ...] = "failed", "unjudged", "passed", "inconclusive"
    return next((status for status in order if status in statuses), "unsupported")
