"""What diff returns."""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fakelowp._messages import counted, lines_of, listing, printable, printable_lines
from fakelowp.arithmetic.formats import Format
from fakelowp.arithmetic.per_node.selectors import Phase
from fakelowp.debug.analysis.causes import Cause
from fakelowp.debug.analysis.losses import Loss
from fakelowp.debug.analysis.survey import NodeFigures
from fakelowp.debug.diff.roll_up import ModuleFinding, rolled_up
from fakelowp.graph.passes.sources import Source
from fakelowp.testing.golden import Golden
from fakelowp.testing.mismatch.search import MismatchExplanation

JSON_VERSION = 1
SAME_BITS = "the same bits"  # The tolerance of a device that has to follow its reference.
_WORST_LAYERS = 3

# For a note, which has no repair of its own.
ADVICE: dict[Cause, str] = {
    "overflow": "nothing for these inputs; bf16 has a wider range",
    "underflow": "nothing for these inputs; bf16 has a wider range",
    "cancellation": "nothing for these inputs",
    "accumulation": "nothing for these inputs; a float32 accumulator loses less",
    "quantization": "nothing for these inputs",
    "rounding": "nothing for these inputs",
    "mismatch": "save it as a golden file, and show that to the backend's authors",
}


@dataclass(frozen=True)
class Finding:
    """One entry of `Diff.findings` or `Diff.notes`: a place, and what goes wrong there.

    Attributes:
        node: The name of a node, a constant or an input.
        op_type: Its operator.
        module: Its path in the PyTorch module, or "".
        cause: Such as "overflow" or "cancellation".
        values: The evidence, in words.
        effect: What this error alone does to the outputs, as a multiple of the tolerance; None in a
            note, where it was not measured.
        source: The line of the model's Python, if that is known.
        phase: The pass of training.
        keep_fp32: The nodes that cure it if they are kept in float32.
        group: If the fault of a mismatch lies in several nodes, their names.
        explanation: For a mismatch, the arithmetics that give the device's bits.

    Examples:
        >>> fl.diff(square, {"x": np.float32([3, 300])}).findings[0].keep_fp32
        ('Mul_0',)
    """

    node: str
    op_type: str
    module: str
    cause: Cause
    values: str
    effect: float | None
    _case: Callable[[], Golden] = field(repr=False, compare=False)
    source: Source | None = field(default=None, kw_only=True)
    phase: Phase = field(default="forward", kw_only=True)
    keep_fp32: tuple[str, ...] = field(default=(), kw_only=True)
    _advice: str = field(default="", kw_only=True, repr=False)
    # For a mismatch: the nodes among which it lies, if there are several, and what fits it.
    group: tuple[str, ...] = field(default=(), kw_only=True)
    explanation: MismatchExplanation | None = field(default=None, kw_only=True, compare=False)

    @property
    def advice(self) -> str:
        """What to try, in words."""
        return self._advice or ADVICE[self.cause]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a one-node golden file: the baseline's inputs, and the profile's outputs."""
        self._case().save(path)

    def __str__(self) -> str:
        where = f"{self.op_type} in {self.module}" if self.module else self.op_type
        where += "" if self.phase == "forward" else ", in the backward pass"
        return printable(f"{self.node!r} ({where}): {self.cause}; {self.values}")


@dataclass(frozen=True)
class Diff:
    """What `fl.diff` found. `ok` means that `status` is "passed".

    Attributes:
        title: What was compared with what.
        tolerance: The tolerance, in words.
        excess: The outputs' worst error, as a multiple of it.
        storage: The profile's storage format.
        findings: Worst first, and empty if the outputs meet the tolerance.
        notes: What went out of range without doing that harm.
        nodes: The errors and magnitudes of each node.
        remarks: What else a reader should know.
        losses: Those of the layers that a recipe quantises.
        doubt: Why the lack of findings would prove nothing, if that is so.

    Examples:
        >>> fl.diff(square, {"x": np.float32([3, 300])}, profile="bf16-acc32").status
        'passed'
    """

    title: str
    tolerance: str
    excess: float
    storage: Format
    findings: Sequence[Finding]
    notes: Sequence[Finding]
    nodes: Sequence[NodeFigures] = field(repr=False)
    remarks: Sequence[str] = ()
    losses: Sequence[Loss] = field(default=(), repr=False)
    doubt: str = field(default="", kw_only=True)

    @property
    def status(self) -> Literal["passed", "failed", "inconclusive"]:
        """It fails if there are findings, and is otherwise inconclusive if there is a `doubt`."""
        return "failed" if self.findings else "inconclusive" if self.doubt else "passed"

    @property
    def ok(self) -> bool:
        """Whether it passed. An inconclusive result is not ok."""
        return self.status == "passed"

    @property
    def verdict(self) -> str:
        """The first line of the report."""
        if self.status == "inconclusive":
            return f"inconclusive: {self.title}; {self.doubt}"
        found = "no findings" if self.ok else counted(len(self.findings), "finding")
        if self.tolerance == SAME_BITS:
            return f"{found}: {self.title} {'has the same' if self.ok else 'has other'} bits"
        if self.ok:
            return f"{found}: {self.title} is within the tolerance ({self.tolerance})"
        return f"{found}: {self.title} misses the tolerance ({self.tolerance})"

    @property
    def keep_fp32(self) -> list[str]:
        """The nodes that cure all the findings. A remark says whether that is enough."""
        return list(dict.fromkeys(name for f in self.findings for name in f.keep_fp32))

    @property
    def by_module(self) -> list[ModuleFinding]:
        """The findings, rolled up over the layers that a model repeats; worst first."""
        return rolled_up(self.findings)

    @property
    def worst_layers(self) -> list[Loss]:
        """The quantised layers whose outputs have the lowest signal-to-noise ratios."""
        outputs = (loss for loss in self.losses if loss.tensor == "output")
        return sorted(outputs, key=lambda loss: loss.snr)[:_WORST_LAYERS]

    def to_html(self) -> str:
        """The report as one self-contained page."""
        from fakelowp.debug.report.page import to_html

        return to_html(self)

    def _repr_html_(self) -> str:
        from fakelowp.debug.report.page import to_notebook

        return to_notebook(self)

    def __str__(self) -> str:
        lines = [self.verdict]
        lines += lines_of(*(f"{rank}. {group}" for rank, group in enumerate(self.by_module, 1)))
        if self.notes:
            notes = [group.brief for group in rolled_up(self.notes)]
            lines.append(f"notes: {listing(notes)}")
        if worst := [f"{x.node!r} ({x.snr:.1f} dB)" for x in self.worst_layers]:
            lines.append(f"the noisiest layers: {listing(worst)}")
        return printable_lines([*lines, *self.remarks])

    def to_json(self) -> str:
        """Infinity is written as the string "inf", since JSON has no such number."""
        report = {
            "format_version": JSON_VERSION,
            "ok": self.ok,
            "status": self.status,
            "verdict": self.verdict,
            "excess": _number(self.excess),
            "findings": list(map(_finding_as_json, self.findings)),
            "by_module": [
                {"pattern": group.pattern, "nodes": [finding.node for finding in group.findings]}
                for group in self.by_module
            ],
            "notes": list(map(_finding_as_json, self.notes)),
            "remarks": self.remarks,
            "losses": [
                {key: _number(getattr(loss, key)) for key in (*Loss._fields, "snr")}
                for loss in self.losses
            ],
            "nodes": list(map(_node_as_json, self.nodes)),
        }
        return json.dumps(report, indent=1, allow_nan=False)


def _finding_as_json(finding: Finding) -> dict[str, Any]:
    keys = "node", "op_type", "module", "phase", "cause", "values", "effect", "advice", "keep_fp32"
    plain = {key: _number(getattr(finding, key)) for key in keys}
    fits = finding.explanation.fits if finding.explanation else ()
    plain |= {"group": finding.group, "fits": [fit.description for fit in fits]}
    return plain | {"source": finding.source and finding.source._asdict()}


def _node_as_json(row: NodeFigures) -> dict[str, Any]:
    plain = {key: _number(x) for key, x in row._asdict().items()}
    return plain | {"exponents": row.exponents._asdict(), "format": row.format and str(row.format)}


def _number(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
