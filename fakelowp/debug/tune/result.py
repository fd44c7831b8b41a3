"""What `tune` returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import onnx

from fakelowp._files import checked_suffix, write_atomically
from fakelowp._messages import ShownAsText, counted, printable_lines
from fakelowp.arithmetic.profile_files import profile_to_toml
from fakelowp.arithmetic.profiles import Profile
from fakelowp.debug.tune.goals import Judge
from fakelowp.debug.tune.trials import Clock
from fakelowp.errors import Unsupported
from fakelowp.graph.io.saving import save_model

_Module = TypeVar("_Module")


@dataclass(frozen=True)
class Tuning(ShownAsText):
    """A repair, and whether it is enough.

    Attributes:
        ok: Whether the model meets the target with it, on the inputs that were given.
        keep_fp32: What to pass as `keep_fp32`: node names, or selectors of modules.
        excess: The error that is left, as a multiple of what is allowed.
        runs: Of the model, per batch.
        profile: The profile with the repair as its last rules.
        modules: Patterns for the modules that need more precision than the rest.
        recipes: For those of them that stay narrower than float32, a recipe's name or "none".
        score: The metric's mean over the batches, if there is a metric.
        finished: False if the budget or Ctrl-C ended the search, so that less may be enough.
        remarks: What a reader of the result should know.

    Example: `repaired = fl.tune(module, inputs, profile="h100-fp16").apply(module)`.
    """

    ok: bool
    keep_fp32: list[str]
    excess: float
    runs: int
    _verdict: str = field(repr=False)
    _export: Callable[[], onnx.ModelProto] | None = field(default=None, repr=False, compare=False)
    _: KW_ONLY
    profile: Profile = field(repr=False)
    modules: list[str] = field(default_factory=list)
    recipes: Mapping[str, str] = field(default_factory=dict)
    score: float | None = None
    finished: bool = True
    remarks: Sequence[str] = ()
    _lines: Sequence[str] = field(default=(), repr=False)
    # What `apply` does, or why it cannot.
    _plan: Any = field(default="it needs an nn.Module that was tuned by module", repr=False)

    def apply(self, module: _Module) -> _Module:
        """Casts a module to 16 bits, but for the parts that have to stay in float32.

        The result is plain PyTorch: it runs, copies and unpickles without fakelowp.

        Args:
            module: The one that was tuned, or another of its kind. Like `half()`, this changes it.

        Returns:
            That module.
        """
        plan = self._checked_plan()
        from fakelowp.torch.repair import patches

        patches.apply(module, plan)  # type: ignore[arg-type]
        return module

    def _checked_plan(self) -> Any:
        if not self.ok:
            raise ValueError(self._verdict)
        if isinstance(self._plan, str):
            raise Unsupported(f"this repair cannot be written in plain PyTorch: {self._plan}")
        return self._plan

    def to_onnx(self) -> onnx.ModelProto:
        """An ordinary mixed-precision model, with casts."""
        if not self.ok or self._export is None:
            raise ValueError(self._verdict)
        return self._export()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the repair in the form that the path's suffix names.

        Args:
            path: ".toml" is the profile, and ".py" a file whose `apply(module)` needs only
                PyTorch. ".onnx", or none, is the model; over 2 GiB, its weights go to PATH.data.
        """
        path = checked_suffix(Path(path), ".onnx", ".toml", ".py")
        if path.suffix.lower() == ".py":
            plan = self._checked_plan()
            from fakelowp.torch.repair import patches

            write_atomically(path, patches.as_python(plan).encode())
        elif path.suffix.lower() != ".toml":
            save_model(self.to_onnx(), path)
        elif not self.ok:
            raise ValueError(self._verdict)
        else:
            write_atomically(path, profile_to_toml(self.profile).encode())

    def __str__(self) -> str:
        listed = (f"  {line}" for line in self._lines)
        return printable_lines([self._verdict, *listed, *self.remarks])


def verdict(claim: str, clock: Clock, runs: int) -> str:
    stopped = f"; {clock.stopped}, so less may be enough" if clock.stopped else ""
    return f"{claim}; {counted(runs, 'run')}{stopped}"


def failure(judge: Judge, reason: str, excess: float, runs: int, profile: Profile) -> Tuning:
    return Tuning(False, [], excess, runs, f"no set can meet {judge}: {reason}", profile=profile)
