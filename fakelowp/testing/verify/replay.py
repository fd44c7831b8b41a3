"""The line that runs a failed verification again."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fakelowp.arithmetic.catalog import ProfileLike, is_built_in_profile
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.backends import BackendLike, get_backend, is_built_in


@dataclass(frozen=True)
class ReplayLine:
    """`verify`'s arguments as they were given. Its text is a shell command. Where a command cannot
    name an argument, it is a call in Python, with the argument's name standing for the object.

    `inputs` are the command's `--inputs`, or None for feeds that are in memory.
    """

    model: object
    inputs: Sequence[str] | None
    profile: ProfileLike | None
    backend: BackendLike
    reference: BackendLike | None
    examples: int | None
    any_order: bool
    seed: int
    sizes: Mapping[str, int] = field(default_factory=dict)
    operators: Sequence[str] = ()
    limits: str | None = None

    def __str__(self) -> str:
        given = {"profile": self.profile, "backend": self.backend, "reference": self.reference}
        named = {key: _name_of(value) for key, value in given.items() if value is not None}
        is_file = isinstance(self.model, str | os.PathLike)
        if None in named.values() or self.inputs is None or not (is_file or self.model is None):
            return self._call(named)
        words = ["fakelowp", "verify"]
        words += [as_argument(self.model)] if isinstance(self.model, str | os.PathLike) else []
        options: list[tuple[str, object]] = [("op", name) for name in self.operators]
        options += [("inputs", source) for source in self.inputs]
        options += [("dim", f"{axis}={size}") for axis, size in self.sizes.items()]
        options += [("seed", self.seed), ("examples", self.examples), *named.items()]
        options += [("limits", self.limits)]
        for option, value in options:
            words += [] if value is None else [f"--{option}", str(value)]
        return shlex.join([*words, "--any-order"] if self.any_order else words)

    def _call(self, named: Mapping[str, str | None]) -> str:
        words = []
        if self.model is not None:
            is_file = isinstance(self.model, str | os.PathLike)
            words.append(repr(str(self.model)) if is_file else "model")
        words += ["feeds"] if self.inputs is None else []
        words += [f"{key}={key if name is None else repr(name)}" for key, name in named.items()]
        others = {
            "operators": list(self.operators),
            "sizes": dict(self.sizes),
            "limits": self.limits,
        }
        options = {**others, "examples": self.examples, "any_order": self.any_order}
        words += [f"{key}={value!r}" for key, value in options.items() if value]
        return f"fl.verify({', '.join([*words, f'seed={self.seed}'])})"


def as_argument(path: str | os.PathLike[str]) -> str:
    """The path as an argument of a command, where it must not look like an option."""
    text = os.fspath(path)
    return os.path.join(os.curdir, text) if text.startswith("-") else text


def _name_of(given: ProfileLike | BackendLike) -> str | None:
    """What the command line would find it by."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, Profile):
        return given.name if is_built_in_profile(given) else None
    if is_built_in(given) or given == get_backend("onnxruntime"):
        return given.name
    return getattr(given, "imported_as", None)
