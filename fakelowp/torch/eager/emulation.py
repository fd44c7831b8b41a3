"""What an emulation was asked for, and what it has done so far."""

from collections import Counter
from typing import Any

import onnx
import torch

from fakelowp._messages import counted, listing, warn_at_caller
from fakelowp.arithmetic.catalog import ProfileLike, declared_twin, get_profile
from fakelowp.arithmetic.per_node.rules import Rule, describe_unmatched
from fakelowp.arithmetic.per_node.selectors import PART_OF, Select, Selectors, get_selects
from fakelowp.errors import (
    CastProfileWarning,
    HostFallbackWarning,
    UnmatchedRuleWarning,
    Unsupported,
)
from fakelowp.ops.core.implementations.checks import check_names
from fakelowp.ops.core.training import TrainingState, checked_state


class Emulation:
    """What `emulate` yields. It can be read during the block and after it.

    Attributes:
        profile: The arithmetic, with `keep_fp32` as its last rules.
        host: How often each operator ran in PyTorch, without emulation.
        undescribed: Where the real device would have run a kernel that the profile lacks.
        state: The `fl.TrainingState` of its stochastic rounding and delayed scales.

    Example:
        with emulate("h100") as run:
            model(x)
        print(run.coverage, run.host)
    """

    def __init__(
        self,
        profile: ProfileLike,
        strict: bool,
        keep_fp32: Selectors = (),
        state: TrainingState | None = None,
    ) -> None:
        self.profile = get_profile(profile).keeping_fp32(get_selects(keep_fp32))
        self.strict, self.state = strict, checked_state(state)
        self.host: dict[str, int] = {}
        self.undescribed: list[str] = []
        check_names(self.profile)
        self._emulated_work = 0
        self._host_work = Counter[str]()
        self._matched = {rule for rule in self.profile.rules if rule.optional}
        self._reported: set[Rule] = set()
        self._has_met_16_bits = False

    @property
    def coverage(self) -> float:
        """The emulated share of the multiply-adds of products, convolutions and attention.

        Where there were none, it is 1 unless something ran on the host.
        """
        total = self._emulated_work + self._host_work.total()
        return self._emulated_work / total if total else float(not self.host)

    @property
    def host_shares(self) -> dict[str, float]:
        """For each operator in `host`, its share of the multiply-adds."""
        total = self._emulated_work + self._host_work.total()
        return {name: self._host_work[name] / (total or 1) for name in self.host}

    @property
    def unmatched_rules(self) -> tuple[str, ...]:
        """The names of the rules that have selected no operator."""
        return tuple(str(rule) for rule in self.profile.rules if rule not in self._matched)

    def __str__(self) -> str:
        on_host = [
            f"{name} ({counted(self.host[name], 'call')}, {share:.1%})"
            for name, share in self.host_shares.items()
        ]
        summary = f"{self.profile}: {self.coverage:.1%} of the multiply-adds were emulated"
        lines = [f"{summary}; on the host: {listing(on_host)}"]
        return "\n".join([*lines, *(f"not described: {reason}" for reason in self.undescribed)])

    def note_emulated(self, work: int, matched: set[Rule]) -> None:
        self._emulated_work += work
        if matched:
            self._matched |= matched

    def refuse_if_strict(self, op: Any, reason: str) -> None:
        if self.strict:
            raise Unsupported(f"strict=True, but {op} would run on the host: {reason}")

    def note_on_host(self, op: Any, reason: str, work: int) -> None:
        name = str(op)
        self.host[name] = self.host.get(name, 0) + 1
        self._host_work[name] += work
        if self.host[name] == 1:
            warn_at_caller(
                HostFallbackWarning(f"{op} runs in PyTorch, without emulation: {reason}")
            )

    def note_16_bits(self) -> None:
        """One operator at a time, float32 tensors that a 16-bit model declares cannot be told from
        those of a float32 model that is to be cast."""
        profile = self.profile
        if profile.rounds_float32 and not self._has_met_16_bits:
            self._has_met_16_bits = True
            warn_at_caller(
                CastProfileWarning(
                    f"{profile} is for casting a float32 model, and rounds every float32 tensor to"
                    f" {profile.storage}, but this model has 16-bit tensors of its own; use"
                    f" {declared_twin(profile)!r}, which runs it as it is declared"
                )
            )

    @property
    def has_unreported(self) -> bool:
        return not (self._matched | self._reported).issuperset(self.profile.rules)

    def report_unmatched(self, backward_too: bool = True) -> None:
        rules = [
            rule
            for rule in self.profile.rules
            if rule not in self._matched and rule not in self._reported
            if backward_too or not _may_wait_for_backward(rule.where)
        ]
        self._reported.update(rules)
        if rules:
            warn_at_caller(UnmatchedRuleWarning(describe_unmatched(rules)))


def _may_wait_for_backward(where: Select) -> bool:
    """Whether it could select a gradient, although it has selected nothing so far. A module's
    gradients cannot come without the module, but an operator may occur only among them."""
    if where.phase is not None or not torch.is_grad_enabled():
        return where.phase == "backward" or where.phase in PART_OF
    names = (pattern.removeprefix("aten.").partition(".")[0] for pattern in where.any)
    return bool(where.op) or any(map(_is_operator, names))


def _is_operator(name: str) -> bool:
    spellings = name, f"_{name}", f"native_{name}"
    return onnx.defs.has(name) or any(hasattr(torch.ops.aten, s) for s in spellings)
