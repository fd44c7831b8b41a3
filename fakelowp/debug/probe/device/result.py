"""What `probe_device` returns."""

import os
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from fakelowp._files import checked_suffix, write_atomically
from fakelowp._messages import ShownAsText
from fakelowp.arithmetic.profile_files import profile_to_toml
from fakelowp.arithmetic.profiles import Profile
from fakelowp.debug.probe.identification import Identification, as_python

_WIDTH = 100
_SHOWN_OTHERWISE = "name", "functions", "rules", "evidence"


@dataclass(frozen=True)
class DeviceIdentification(ShownAsText):
    """A device's profile, and how far it can be trusted.

    Attributes:
        profile: What was found. A field that stayed unknown has its default.
        unknown: From each field, function or operator that is not explained, to the reason.
        checked: From each operator that gave the profile's bits on fresh cases, to the number of
            results compared.
        differing: The operators that did not. They are in `unknown` too.
        product: What `probe` says of the device's product, with the shapes that it checked or a
            counterexample; None if the backend has no product.

    Example: `fl.probe_device(MyChip(), "fp16").save("my-chip.toml")`.
    """

    profile: Profile
    unknown: Mapping[str, str]
    checked: Mapping[str, int]
    differing: tuple[str, ...]
    product: Identification | None

    @property
    def ok(self) -> bool:
        """Whether the profile explains all that the device was asked."""
        return not self.differing and (self.product is None or self.product.profile is not None)

    @property
    def toml(self) -> str:
        """The profile, as the text of a file."""
        return profile_to_toml(self.profile, explained=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the profile to a TOML file, whose path then serves wherever a profile is taken."""
        write_atomically(checked_suffix(Path(path), ".toml"), self.toml.encode())

    def __str__(self) -> str:
        profile = self.profile
        settings = [
            f"{field.name} = {as_python(value)}"
            for field in fields(profile)
            if field.name not in _SHOWN_OTHERWISE
            and (value := getattr(profile, field.name)) != field.default
        ]
        if profile.functions:
            settings.append(f"tables of {', '.join(dict(profile.functions))}")
        for rule in profile.rules:
            changes = (f"{name} = {as_python(value)}" for name, value in rule.changes.items())
            settings.append(f"where {rule.where}: {', '.join(changes)}")
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.unknown.items():
            by_reason.setdefault(reason, []).append(name)
        sections = {
            "found": settings,
            "checked, bit for bit": [", ".join(self.checked) or "nothing"],
            "unknown": [f"{', '.join(x)}: {reason}" for reason, x in by_reason.items()]
            or ["nothing"],
        }
        return "\n".join(f"{title}:\n{_indented(lines)}" for title, lines in sections.items())


def _indented(lines: list[str]) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(map(wrapper.fill, lines))
