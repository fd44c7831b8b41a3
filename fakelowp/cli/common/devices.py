"""The built-in profiles, gathered by device, with their evidence."""

from collections.abc import Iterator
from typing import NamedTuple

from fakelowp.arithmetic.catalog import PROFILES, declared_twin, is_built_in_profile
from fakelowp.arithmetic.devices.evidence import BY_OPERATOR, Evidence, Kind
from fakelowp.arithmetic.per_node.numerics import GENERAL
from fakelowp.arithmetic.profiles import Profile

_EMULATORS = "MMA-Sim", "QEMU", "ttsim", "Caffe2"
_STRONGEST_FIRST: tuple[Kind, ...] = "measured", "interpreted", "emulator", "definition"


class Device(NamedTuple):
    name: str
    summary: str
    casting_profiles: list[str]


def _device_of(profile: Profile) -> str:
    if profile.dtypes == "declared":
        return profile.name
    return declared_twin(profile) if profile.operators == GENERAL else profile.operators


def _casting_profiles(device: str) -> list[Profile]:
    return [p for p in PROFILES.values() if p.dtypes != "declared" and _device_of(p) == device]


def devices() -> Iterator[Device]:
    for name in dict.fromkeys(map(_device_of, PROFILES.values())):
        profile, rows = PROFILES[name], evidence_of(PROFILES[name])
        best = next(row for kind in _STRONGEST_FIRST for row in rows if row.kind == kind)
        summary: str = best.kind
        if best.kind == "emulator":
            texts = best.note + profile.evidence
            summary = next((emulator for emulator in _EMULATORS if emulator in texts), summary)
        if best.kind != "definition" and profile.operators == GENERAL:
            summary += " units"
        yield Device(name, summary, [p.name for p in _casting_profiles(name)])


def evidence_of(profile: Profile) -> tuple[Evidence, ...]:
    """Nothing is known of a profile that is not built in."""
    if not is_built_in_profile(profile):
        return ()
    name = profile.name.partition("+")[0]
    if name in BY_OPERATOR:
        return BY_OPERATOR[name]
    sources = _casting_profiles(name) if profile.dtypes == "declared" else [profile]
    units = [
        Evidence(
            (f"products in {source.unit.input}",),
            "measured" if source.evidence.startswith("Measured") else "emulator",
            source.evidence,
        )
        for source in sources
        if declared_twin(source) != "ieee"
    ]
    return *units, Evidence(("*" if units else "all",), "definition")
