"""Profiles as TOML, the one form in which files and offloaded models store them."""

import dataclasses
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from fakelowp._files import checked_input
from fakelowp._messages import unknown
from fakelowp.arithmetic.attention import Attention
from fakelowp.arithmetic.formats import FORMATS, Format
from fakelowp.arithmetic.functions import Steps, Table
from fakelowp.arithmetic.orders import KIND_NAMES, ORDER_KINDS
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.quantization.recipes import RECIPES, Recipe
from fakelowp.arithmetic.quantization.scalings import IntFormat, Scaling
from fakelowp.arithmetic.units import FAMILY_NAMES, UNIT_FAMILIES, Unit
from fakelowp.errors import ProfileError

FORMAT_VERSION = 2
MAX_FILE_BYTES = 1 << 24  # A table of every 16-bit code takes about 2 MB.
_LONGEST_QUOTE = 100
_KEYS_OF_VERSION_1 = {
    "name", "storage", "unit", "saturate", "saturate_constants", "split_k", "split_k_tile",
    "promotion_interval", "bias", "operators", "fusions", "evidence",
}  # fmt: skip

_Record = TypeVar("_Record")

_EXPLANATIONS = {
    "storage": "the format that a float32 model is cast to",
    "dtypes": "declared, storage, or auto: declared if the graph has 16-bit floats",
    "tf32": "float32 products take units.tf32",
    "tf32_rounding": "nearest_even, nearest_away or toward_zero",
    "integer_unit": "exact or saturating_pairs",
    "saturate": "overflow gives the largest value",
    "saturate_constants": "a graph's finite constants do so in any case",
    "store_rounding": "or nearest_away, toward_zero, up, down, odd, stochastic",
    "store_flush": "subnormals stay, or become a signed or a positive zero; likewise load_flush",
    "split_k": "contiguous parts of k, added in order in float32",
    "split_k_tile": "parts are whole tiles of this many k; 0 is the unit's block",
    "promotion_interval": "restart the sum after this many k; 0 is never",
    "bias": "epilogue or accumulator",
    "divide": "exact or reciprocal",
    "variance": "two_pass, one_pass or welford",
}


def profile_to_toml(profile: Profile, explained: bool = False) -> str:
    """Fields that have their defaults are left out, unless they are to be `explained`."""
    comments = _EXPLANATIONS if explained else {}
    table = _table(profile)
    table |= {key: _plain(getattr(profile, key)) for key in comments}
    if profile.units:
        table["units"] = {format.name: _table(unit) for format, unit in profile.units}
    in_order = {f.name: table[f.name] for f in dataclasses.fields(profile) if f.name in table}
    text = tomli_w.dumps({"format_version": FORMAT_VERSION, **in_order})
    for key, comment in comments.items():
        line = tomli_w.dumps({key: table[key]})
        text = text.replace(f"\n{line}", f"\n{line.rstrip()}  # {comment}\n", 1)
    return text


def _table(record: Any) -> dict[str, Any]:
    table: dict[str, Any] = (
        {"family": FAMILY_NAMES[type(record)]} if type(record) in FAMILY_NAMES else {}
    )
    if type(record) in KIND_NAMES:
        table["kind"] = KIND_NAMES[type(record)]
    for field in sorted(dataclasses.fields(record), key=lambda field: bool(field.kw_only)):
        if (value := getattr(record, field.name)) == field.default:
            continue
        if field.name == "functions":
            table[field.name] = {name: _plain(function) for name, function in value}
        else:
            table[field.name] = _plain(value)
    return table


def _plain(value: Any) -> Any:
    if isinstance(value, Format) and value.name in FORMATS:
        return value.name
    if isinstance(value, IntFormat) or (
        isinstance(value, Recipe) and RECIPES.get(value.name) == value
    ):
        return str(value)
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if not dataclasses.is_dataclass(value):
        return value
    table = _table(value)
    return table["kind"] if table.keys() == {"kind"} else table


def read_profile(path: Path) -> Profile:
    with checked_input(path, ProfileError).open("rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(raw) > MAX_FILE_BYTES:
            raise ProfileError(f"a profile is at most {MAX_FILE_BYTES} bytes long")
        return profile_from_toml(raw.decode(json.detect_encoding(raw)), path.stem)
    except UnicodeDecodeError as error:
        raise ProfileError(f"profile {path}: not text ({error.reason}); save it as UTF-8") from None
    except ValueError as error:
        raise ProfileError(f"profile {path}: {error}") from None


def profile_from_toml(text: str, default_name: str = "custom") -> Profile:
    try:
        table = _lowered(tomllib.loads(text))
        version = table.pop("format_version", None)
        if isinstance(version, str):
            raise ProfileError(f"format_version is the text {version!r}; a number has no quotes")
        if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
            raise ProfileError(
                f"format_version is {'missing' if version is None else repr(version)};"
                f" this release of fakelowp reads 1 and {FORMAT_VERSION}"
            )
        return _record(
            Profile, {"name": default_name} | (_migrated(table) if version == 1 else table)
        )
    except tomllib.TOMLDecodeError as error:
        raise ProfileError(f"not valid TOML: {error}{_quoted_line(text, error)}") from None
    except RecursionError:
        raise ProfileError("tables are nested too deeply") from None


def _quoted_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """In ASCII, which shows a no-break space or a curly quote for what it is."""
    place = re.search(r"at line (\d+), column \d+\)$", str(error))
    lines = text.replace("\r\n", "\n").split("\n")
    return f": {lines[int(place[1]) - 1][:_LONGEST_QUOTE]!a}" if place else ""


def _migrated(table: dict[str, Any]) -> dict[str, Any]:
    """A table of format version 1 as a current one, with the meaning that it was written with."""
    for field in dataclasses.fields(Profile):
        if (key := field.name) in table and key not in _KEYS_OF_VERSION_1:
            raise ProfileError(f"the key {key!r} needs format_version = 2")
    return _without_zero_biases(table) | {"legacy": True}


def _without_zero_biases(table: dict[str, Any]) -> dict[str, Any]:
    """In version 1, an exponent bias of 0 stood for the usual one."""
    return {
        key: _without_zero_biases(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if not (key.lower() == "bias" and type(value) is int and value == 0)
    }


def _lowered(table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ProfileError(f"it must be a table, not {table!r}")
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        twice = next(key for key in lowered if sum(k.lower() == key for k in table) > 1)
        raise ProfileError(f"the key {twice!r} is given twice")
    return lowered


def _record(kind: type[_Record], table: Any) -> _Record:
    table = _lowered(table)
    fields = {f.name: f for f in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in table:
        if key not in fields:
            raise ProfileError(unknown("key", key, fields))
    for name, field in fields.items():
        if name not in table and field.default is dataclasses.MISSING:
            raise ProfileError(f"the key {name!r} is missing")
    values = {key: _inside(key, _READERS.get(key, _format), value) for key, value in table.items()}
    try:
        return kind(**values)
    except (TypeError, ValueError) as error:
        raise ProfileError(str(error)) from None


def _inside(place: str, read: Callable[[Any], _Record], value: Any) -> _Record:
    try:
        return read(value)
    except ValueError as error:
        raise ProfileError(f"in {place}: {error}") from None


def _format(value: Any) -> Any:
    """Any other table is a format. What is no table is left for the record to check."""
    return _record(Format, value) if isinstance(value, dict) else value


def _unit(value: Any) -> Unit:
    table = _lowered(value)
    family = str(table.pop("family", "")).lower()
    if family not in UNIT_FAMILIES:
        raise unknown("family", family, UNIT_FAMILIES)
    return _record(UNIT_FAMILIES[family], table)


def _units(value: Any) -> dict[str, Unit]:
    return {format: _inside(format, _unit, unit) for format, unit in _lowered(value).items()}


def _rules(value: Any) -> list[Rule]:
    if not isinstance(value, list):
        raise ProfileError("each rule needs the heading [[rules]], with double brackets")
    return [
        _inside(f"rule {number}", lambda table: _record(Rule, table), table)
        for number, table in enumerate(value, 1)
    ]


def _select(value: Any) -> Any:
    return _record(Select, value) if isinstance(value, dict) else value


def _order(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table = _lowered(value)
    kind = str(table.pop("kind", "")).lower()
    if kind not in ORDER_KINDS:
        raise unknown("kind", kind, ORDER_KINDS)
    return _record(ORDER_KINDS[kind], table)


def _function(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return _record(Steps if "steps" in _lowered(value) else Table, value)


def _functions(value: Any) -> dict[str, Any]:
    return {name: _inside(name, _function, function) for name, function in _lowered(value).items()}


_READERS: dict[str, Callable[[Any], Any]] = {
    "unit": _unit,
    "units": _units,
    "rules": _rules,
    "where": _select,
    **dict.fromkeys(["sums", "products", "each", "combine", "rest"], _order),
    "functions": _functions,
    "scaled_units": lambda value: list(map(_unit, value)) if isinstance(value, list) else value,
    **dict.fromkeys(
        ["recipe", "grad_input", "grad_weight"],
        lambda value: _record(Recipe, value) if isinstance(value, dict) else value,
    ),
    **dict.fromkeys(["weights", "activations"], lambda value: _record(Scaling, value)),
    "table": lambda value: _record(Table, value),
    "attention": lambda value: _record(Attention, value),
}
