"""Findings by module: a model repeats its layers, and so it repeats their faults."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fakelowp._messages import counted, listing, printable
from fakelowp.arithmetic.per_node.selectors import Phase
from fakelowp.debug.analysis.causes import Cause
from fakelowp.graph.passes.sources import Source

if TYPE_CHECKING:
    from fakelowp.debug.diff.findings import Finding


@dataclass(frozen=True)
class ModuleFinding:
    """Findings of one cause, in one operator of modules whose paths differ only in numbers.

    Attributes:
        pattern: A selector of the modules, with `*` for each number that differs, as in
            "encoder.block.*.layer.1.DenseReluDense.wo". It is "" outside every submodule.
        findings: The worst first.

    Example: `[group.pattern for group in fl.diff(module, inputs).by_module]`.
    """

    pattern: str
    findings: Sequence["Finding"]

    @property
    def modules(self) -> list[str]:
        """The paths of those that have a finding. The pattern may match others too."""
        return list(dict.fromkeys(finding.module for finding in self.findings))

    @property
    def cause(self) -> Cause:
        """The cause that the findings share."""
        return self.findings[0].cause

    @property
    def source(self) -> Source | None:
        """Their line of the model's source, if that is known."""
        return self.findings[0].source

    @property
    def phase(self) -> Phase:
        """The pass in which they arise."""
        return self.findings[0].phase

    @property
    def brief(self) -> str:
        """A few words, for a list of notes."""
        if len(self.findings) == 1:
            return f"{self.findings[0].node!r} ({self.cause})"
        return f"{self._place} ({self.cause} in {counted(len(self.findings), 'node')})"

    @property
    def _place(self) -> str:
        return self.pattern or "the outermost module"

    @property
    def heading(self) -> str:
        """One line with the place, the cause and the number of nodes."""
        phase = "" if self.phase == "forward" else " of the backward pass"
        return f"{self._place}: {self.cause} in {counted(len(self.findings), 'node')}{phase}"

    def __str__(self) -> str:
        worst, *others = self.findings
        lines = [str(worst)]
        if others:
            also = listing([repr(finding.node) for finding in others])
            lines = [self.heading, f"worst: {worst}", f"also: {also}"]
        lines += [f"at {self.source}"] if self.source else []
        return "\n   ".join(map(printable, [*lines, f"try: {worst.advice}"]))


def rolled_up(findings: Iterable["Finding"]) -> list[ModuleFinding]:
    """The findings in groups, in the order of each group's first finding."""
    groups: dict[Any, list[Finding]] = defaultdict(list)
    for position, finding in enumerate(findings):
        parts = tuple("*" if part.isdecimal() else part for part in finding.module.split("."))
        kind = parts, finding.op_type, finding.cause, finding.source, finding.phase
        groups[kind if finding.module or finding.source else position].append(finding)
    return [ModuleFinding(_pattern(group), group) for group in groups.values()]


def _pattern(group: Sequence["Finding"]) -> str:
    columns = zip(*(finding.module.split(".") for finding in group), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)
