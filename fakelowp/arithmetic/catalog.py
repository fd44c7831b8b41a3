"""The built-in profiles, and finding a profile by name or path."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeAlias

from fakelowp._messages import unknown
from fakelowp.arithmetic.devices import nnpi, torch_cpu, torch_cuda
from fakelowp.arithmetic.devices.evidence import BY_OPERATOR, Evidence
from fakelowp.arithmetic.devices.matrix_units import DEVICES, device_units, scaled_units
from fakelowp.arithmetic.formats import BF16, FP16, FP32, TF32
from fakelowp.arithmetic.functions import Functions
from fakelowp.arithmetic.orders import WITHOUT_DRIFT
from fakelowp.arithmetic.profile_files import read_profile
from fakelowp.arithmetic.profiles import Dtypes, Profile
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

PROFILES |= nnpi.PROFILES
BY_OPERATOR.update(dict.fromkeys(nnpi.PROFILES, nnpi.EVIDENCE))

PROFILES["ieee"] = Profile(
    "ieee",
    FP32,
    Chain(FP32),
    dtypes="declared",
    sums=WITHOUT_DRIFT,
    evidence="A definition, for every operator.",
)


_DEVICE_UNITS = list(device_units())


def _device_profiles(device: str) -> Iterator[Profile]:
    """The device as models use it, and then one profile per format that a model can be cast to."""
    rows = [row for row in _DEVICE_UNITS if row[0].startswith(f"{device}-")]
    units = {unit.input: unit for _, unit, _ in rows if unit.input != FP32}
    narrow, scaled = {f: unit for f, unit in units.items() if f.bits <= 8}, scaled_units(device)
    yield replace(
        PROFILES["ieee"],
        name=device,
        units=tuple(units.items()),
        scaled_units=scaled,
        evidence=f"Each matrix unit has the evidence of {device}-<format>;"
        " the rest is a definition.",
    )
    for name, unit, evidence in rows:
        if unit.input.bits <= 8:  # Tensors stay in 16 bits, and become narrow only as operands.
            storage, others = BF16, {FP16: unit}
        else:
            storage = FP32 if unit.input == TF32 else unit.input
            others = {half: units[half] for half in {FP16, BF16} - {storage} if half in units}
        own = tuple((others | narrow).items())
        yield Profile(name, storage, unit, units=own, scaled_units=scaled, evidence=evidence)


PROFILES |= {profile.name: profile for device in DEVICES for profile in _device_profiles(device)}

PROFILES["x86-avx2"] = replace(
    PROFILES["ieee"],
    name="x86-avx2",
    integer_unit="saturating_pairs",
    evidence="Integer products equal onnxruntime's MatMulInteger on a CPU without VNNI;"
    " the rest is a definition.",
)

BY_OPERATOR["x86-avx2"] = (
    Evidence(("integer products",), "measured", "against onnxruntime on a CPU without VNNI"),
    Evidence(("*",), "definition"),
)

PROFILES[torch_cpu.NAME] = torch_cpu.PROFILE
BY_OPERATOR[torch_cpu.NAME] = torch_cpu.EVIDENCE

for _name, _gpu in torch_cuda.TORCH_GPUS.items():
    PROFILES[_name] = torch_cuda.torch_profile(_name, PROFILES[_gpu.name])
    BY_OPERATOR[_name] = torch_cuda.EVIDENCE


def declared_twin(profile: Profile) -> str:
    """The name of the built-in profile that runs a model as declared on the same device."""
    return next((name for name in DEVICES if f"{profile.name}-".startswith(f"{name}-")), "ieee")


def get_profile(name_or_toml_path: ProfileLike) -> Profile:
    """A built-in profile by name, or the one in a TOML file. A Profile is returned as it is.

    Args:
        name_or_toml_path: Such as "h100", "fp16-acc32", "b200+nvfp4" or "my-chip.toml".

    Returns:
        The profile, to look at or to change with `dataclasses.replace`.

    Examples:
        >>> fl.get_profile("h100-bf16").unit.block
        16
    """
    wanted = name_or_toml_path
    if isinstance(wanted, Profile):
        return wanted
    if isinstance(wanted, str) and wanted.lower() in PROFILES:
        return PROFILES[wanted.lower()]
    if isinstance(wanted, str) and "+" in wanted and not _is_path(wanted):
        return _with_option(*wanted.rsplit("+", 1))
    if not isinstance(wanted, str | os.PathLike):
        raise TypeError(f"profile must be a name, a TOML file's path or a Profile, not {wanted!r}")
    if _is_path(wanted):
        return read_profile(Path(wanted))
    if f"{str(wanted).lower()}-acc32" in PROFILES:
        raise UnknownNameError(
            f"unknown profile {wanted!r}, which is a format; did you mean '{wanted}-acc32'?"
            " `fakelowp profiles` lists them all"
        )
    raise unknown("profile", str(wanted), [*PROFILES, "the path of a .toml file"])


def _is_path(name: str | os.PathLike[str]) -> bool:
    return Path(name).suffix.lower() == ".toml" or os.path.isfile(name)


def is_built_in_profile(profile: Profile) -> bool:
    """Whether its name alone gives this very arithmetic."""
    if profile.name.partition("+")[0] not in PROFILES or _is_path(profile.name):
        return False
    try:
        return get_profile(profile.name) == profile and not profile.legacy
    except UnknownNameError:
        return False


def _with_option(base: str, option: str) -> Profile:
    """What follows a plus is tf32, or a recipe."""
    is_built_in = base.lower().partition("+")[0] in PROFILES
    return (_cached_option if is_built_in else _optioned)(base, option.lower())


def _optioned(base: str, option: str) -> Profile:
    profile = get_profile(base)
    if option != "tf32":
        return profile.quantized(option)
    if TF32 not in dict(profile.units):
        capable = [name for name, other in PROFILES.items() if TF32 in dict(other.units)]
        raise unknown("GPU with tf32:", base, capable)
    return replace(profile, name=f"{profile.name}+tf32", tf32=True)


_cached_option = cache(_optioned)


def in_float32(profile: Profile) -> Profile:
    """Plain float32 arithmetic, for nodes beside those that run under `profile`."""
    return _float32(profile.dtypes, profile.legacy)


def for_shapes(profile: Profile) -> Profile:
    """For what is computed from shapes alone, such as a rotary embedding's sines. A device that
    runs a model as declared computes that with its own functions."""
    functions = profile.functions if profile.dtypes == "declared" else ()
    return _float32(profile.dtypes, profile.legacy, functions)


@cache
def _float32(dtypes: Dtypes, legacy: bool, functions: Functions = ()) -> Profile:
    return replace(PROFILES["fp32"], dtypes=dtypes, legacy=legacy, functions=functions)
