"""Profiles as TOML, the one form in which files and offloaded models store them."""

import codecs
import dataclasses
import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from fakelowp._messages import unknown
from fakelowp.arithmetic.formats import FORMATS, Format
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import FAMILY_NAMES, UNIT_FAMILIES
from fakelowp.errors import ProfileError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 16

_Record = TypeVar("_Record")

_EXPLANATIONS = {
    "storage": "operators round their inputs and outputs to this format",
    "saturate": "overflow gives the largest value",
    "saturate_constants": "a graph's finite constants do so in any case",
    "split_k": "contiguous parts of k, added in order in float32",
    "split_k_tile": "parts are whole tiles of this many k; 0 is the unit's block",
    "promotion_interval": "restart the sum after this many k; 0 is never",
    "bias": "epilogue or accumulator",
}


def profile_to_toml(profile: Profile, explained: bool = False) -> str:
    settings = {"format_version": FORMAT_VERSION, **_fields(profile)}
    unit = _fields(settings.pop("unit"))
    lines = _assignments(settings, _EXPLANATIONS if explained else {})
    return "\n".join([*lines, "", "[unit]", *_assignments(unit, {}), ""])


def _fields(record: Any) -> dict[str, Any]:
    family = {"family": FAMILY_NAMES[type(record)]} if type(record) in FAMILY_NAMES else {}
    return family | {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}


def _assignments(table: dict[str, Any], comments: dict[str, str]) -> list[str]:
    return [
        f"{key} = {_literal(value)}" + (f"  # {comments[key]}" if key in comments else "")
        for key, value in table.items()
        if value is not None
    ]


def _literal(value: Any) -> str:
    if isinstance(value, Format) and value.name in FORMATS:
        value = value.name
    if dataclasses.is_dataclass(value):
        return f"{{ {', '.join(_assignments(_fields(value), {}))} }}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def read_profile(path: Path) -> Profile:
    with path.open("rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(raw) > MAX_FILE_BYTES:
            raise ProfileError(f"a profile is at most {MAX_FILE_BYTES} bytes long")
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return profile_from_toml(raw.decode("utf-16" if utf16 else "utf-8-sig"), path.stem)
    except UnicodeDecodeError as error:
        raise ProfileError(f"profile {path}: not text ({error.reason}); save it as UTF-8") from None
    except ValueError as error:
        raise ProfileError(f"profile {path}: {error}") from None


def profile_from_toml(text: str, default_name: str = "custom") -> Profile:
    try:
        table = _lowered(tomllib.loads(text))
        version = table.pop("format_version", None)
        if type(version) is not int or version != FORMAT_VERSION:
            raise ProfileError(
                f"format_version is {'missing' if version is None else repr(version)};"
                f" this release of fakelowp reads format_version = {FORMAT_VERSION}"
            )
        return _record(Profile, {"name": default_name} | table)
    except tomllib.TOMLDecodeError as error:
        raise ProfileError(f"not valid TOML: {error}") from None
    except RecursionError:
        raise ProfileError("tables are nested too deeply") from None


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        twice = next(key for key in lowered if sum(k.lower() == key for k in table) > 1)
        raise ProfileError(f"the key {twice!r} is given twice")
    return lowered


def _record(kind: type[_Record], table: dict[str, Any]) -> _Record:
    fields = {f.name: f for f in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in table:
        if key not in fields:
            raise unknown("key", key, fields)
    for name, field in fields.items():
        if name not in table and field.default is dataclasses.MISSING:
            raise ProfileError(f"the key {name!r} is missing")
    try:
        return kind(**{key: _nested(key, value) for key, value in table.items()})
    except TypeError as error:
        raise ProfileError(str(error)) from None


def _nested(key: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table = _lowered(value)
    try:
        if key != "unit":
            return _record(Format, table)
        family = str(table.pop("family", "")).lower()
        if family not in UNIT_FAMILIES:
            raise unknown("family", family, UNIT_FAMILIES)
        return _record(UNIT_FAMILIES[family], table)
    except ValueError as error:
        raise ProfileError(f"in {key}: {error}") from None
