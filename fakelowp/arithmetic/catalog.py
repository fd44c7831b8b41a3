"""The built-in profiles, and finding a profile by name or path."""

import os
from pathlib import Path
from typing import TypeAlias

from fakelowp._messages import unknown
from fakelowp.arithmetic.devices.gpus import gpu_units
from fakelowp.arithmetic.formats import BF16, FP16, FP32, TF32, Format
from fakelowp.arithmetic.profile_files import read_profile
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import Chain
from fakelowp.errors import UnknownNameError

ProfileLike: TypeAlias = Profile | str | os.PathLike[str]

DEFAULT_PROFILE = "fp16-acc32"

_DEFINED = {
    "fp32": Chain(FP32),
    "fp16-acc32": Chain(FP16),
    "fp16-acc16": Chain(FP16, product=FP16, accumulator=FP16),
    "bf16-acc32": Chain(BF16),
    "bf16-acc16": Chain(BF16, product=BF16, accumulator=BF16),
}

PROFILES = {
    name: Profile(name, unit.input, unit, evidence="A definition, for every operator.")
    for name, unit in _DEFINED.items()
}

_NNPI_UNITS = {
    "nnpi": Chain(FP16),
    "nnpi-acc16": Chain(FP16, product=FP16, accumulator=FP16, flush_products=True, flush_sums=True),
}
PROFILES |= {
    name: Profile(
        name,
        FP16,
        unit,
        saturate=True,
        operators="nnpi",
        fusions=("tanh-quantize", "dequantize-swish-quantize"),
        evidence="Matches recordings of Caffe2's NNPI emulator for the operators that it defined;"
        " the others follow the general rule. Not compared with a card.",
    )
    for name, unit in _NNPI_UNITS.items()
}


def _storage(input: Format) -> Format:
    return BF16 if input.bits <= 8 else FP32 if input == TF32 else input


PROFILES |= {
    name: Profile(name, _storage(unit.input), unit, evidence=evidence)
    for name, unit, evidence in gpu_units()
}


def get_profile(name_or_toml_path: ProfileLike) -> Profile:
    """A built-in profile by name, or the one in a TOML file. A Profile is returned as it is."""
    wanted = name_or_toml_path
    if isinstance(wanted, Profile):
        return wanted
    if isinstance(wanted, str) and wanted.lower() in PROFILES:
        return PROFILES[wanted.lower()]
    if not isinstance(wanted, str | os.PathLike):
        raise TypeError(f"profile must be a name, a TOML file's path or a Profile, not {wanted!r}")
    path = Path(wanted)
    if path.suffix.lower() == ".toml" or path.is_file():
        return read_profile(path)
    if f"{str(wanted).lower()}-acc32" in PROFILES:
        raise UnknownNameError(
            f"unknown profile {wanted!r}, which is a format; did you mean '{wanted}-acc32'?"
            " `fakelowp profiles` lists them all"
        )
    raise unknown("profile", str(wanted), [*PROFILES, "the path of a .toml file"])
