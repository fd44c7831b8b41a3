"""Finds a device's saved tensors, and the value of the model that each one is.

A value's name need not be a legal file name, and devices use names of their own. So a dump is
matched by the user's map, or else by its very name, or else by a name that differs only in case
and punctuation, or else by that of the value's node. What could be either of two is refused.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import onnx_ir as ir

from fakelowp._messages import listing, one_line, unknown
from fakelowp._types import Array
from fakelowp.errors import InputError
from fakelowp.graph.io.tensors.bit_patterns import DType, get_dtype, split_dtype
from fakelowp.graph.io.tensors.tensor_files import (
    NAMELESS,
    holds_arrays,
    is_text,
    read_arrays,
    read_json,
)
from fakelowp.graph.nodes import name_of
from fakelowp.ops.api.arrays import to_numpy

PathLike: TypeAlias = str | os.PathLike[str]
DumpsLike: TypeAlias = PathLike | Mapping[str, Any]

NAMES_FILE = "names.json"
_NAMING_THEIR_ARRAYS = ".npz", ".safetensors", ".pb"


class Dump(NamedTuple):
    """`names` are those that it goes by, the surest first, and `dtype` is what the user states."""

    label: str
    names: tuple[str, ...]
    read: Callable[[], Array]
    dtype: DType | None = None
    is_text: bool = False


class Matched(NamedTuple):
    by_value: dict[str, Dump]
    remarks: list[str]


def match_dumps(graph: ir.Graph, source: DumpsLike, names: DumpsLike | None) -> Matched:
    """It is an error if no dump is a node's result."""
    dumps = list(_dumps_in(source, names))
    if names is None and not isinstance(source, Mapping) and Path(source, NAMES_FILE).is_file():
        names = Path(source, NAMES_FILE)
    results = [value for node in graph for value in node.outputs if value.name]
    values = [name_of(value) for value in (*graph.inputs, *results, *graph.initializers.values())]
    by_value, absent = ({}, []) if names is None else _by_map(dumps, names, values)

    of_nodes = {node.name or "": name_of(node.outputs[0]) for node in graph if node.outputs}
    for side, ends in ("input", graph.inputs), ("output", graph.outputs):
        of_nodes = {f"{side}_{n}": name_of(value) for n, value in enumerate(ends)} | of_nodes
    for known in {name: name for name in values}, of_nodes:
        for spelling in str, _loosely:
            taken = {dump.label for dump in by_value.values()}
            left = [dump for dump in dumps if dump.label not in taken]
            by_value |= _by_name(left, known, spelling, by_value)

    taken = {dump.label for dump in by_value.values()}
    strays = [dump.label for dump in dumps if dump.label not in taken]
    if by_value.keys().isdisjoint(map(name_of, results)):
        raise InputError(
            f"no dump is named after a node's result; found {listing([d.label for d in dumps])},"
            f" and the results are {listing(list(map(name_of, results)))};"
            f" a {NAMES_FILE} can map these to those"
        )
    constants = [name for name in graph.initializers if by_value.pop(name, None)]
    notes = {
        "no value of the model has the name of": strays,
        "the map names dumps that are not there": absent,
        "dumps of constants are not compared": constants,
    }
    return Matched(by_value, [f"{note}: {listing(some)}" for note, some in notes.items() if some])


def _dumps_in(source: DumpsLike, names: DumpsLike | None) -> Iterator[Dump]:
    if isinstance(source, Mapping):
        for name, given in source.items():
            yield _given(str(name), given)
        return
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "dumps must be a folder, a file, or a mapping from the names of values to arrays or"
            f" files; found a {type(source).__name__}"
        )
    root = Path(source)
    if not root.is_dir():
        yield from _dumps_of(root, root.name, is_opened=True)
        return
    maps = [root / NAMES_FILE, *([] if isinstance(names, Mapping | None) else [Path(names)])]
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in relative.parts)
        is_map = any(path.resolve() == other.resolve() for other in maps)
        if holds_arrays(path) and not (is_hidden or is_map or path.is_dir()):
            is_opened = path.suffix.lower() in _NAMING_THEIR_ARRAYS
            yield from _dumps_of(path, relative.as_posix(), is_opened)


def _given(name: str, given: Any) -> Dump:
    if not isinstance(given, str | os.PathLike):
        return Dump(repr(name), (name,), partial(to_numpy, given, f"the dump {name!r}"))
    path = Path(given)
    label, dtype = f"{path} for {name!r}", split_dtype(path.stem, ".")[1]
    return Dump(label, (name,), partial(_only_array, path), dtype, is_text(path))


def _dumps_of(path: Path, label: str, is_opened: bool) -> Iterator[Dump]:
    """A file of one array is read only when its turn comes."""
    stem = label.removesuffix(path.suffix)
    bare, dtype = split_dtype(stem, ".")
    of_file = label, stem, bare
    if not is_opened:
        yield Dump(label, of_file, partial(_only_array, path), dtype, is_text(path))
        return
    arrays = read_arrays(path)
    for name, x in arrays.items():
        names: tuple[str, ...] = (name,) if name != NAMELESS else ()
        names += of_file if len(arrays) == 1 else (f"{label}:{name}",)
        yield Dump(f"{label}:{name}" if name else label, names, x.view, dtype, is_text(path))


def _only_array(path: Path) -> Array:
    arrays = list(read_arrays(path).values())
    if len(arrays) != 1:
        raise InputError(f"{path} holds {len(arrays)} arrays, where one is needed")
    return arrays[0]


def _loosely(name: str) -> str:
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", unquote(name))).strip("_").casefold()


def _by_name(
    dumps: list[Dump],
    known: Mapping[str, str],
    spelling: Callable[[str], str],
    done: Mapping[str, Dump],
) -> dict[str, Dump]:
    """`known` leads from a name to that of a value, and those that are `done` have their dumps."""
    spelt = defaultdict[str, dict[str, None]](dict)
    for name, value in known.items():
        if value not in done and spelling(name):
            spelt[spelling(name)][value] = None
    found: dict[str, Dump] = {}
    for dump in dumps:
        values = next((list(spelt[key]) for key in map(spelling, dump.names) if key in spelt), [])
        if len(values) > 1:
            raise InputError(
                f"{dump.label} could be any of {listing(list(map(repr, values)))};"
                f" say which in a {NAMES_FILE}"
            )
        if values and found.setdefault(values[0], dump) is not dump:
            raise InputError(
                f"{found[values[0]].label} and {dump.label} are both dumps of {values[0]!r};"
                f" remove one, or choose in a {NAMES_FILE}"
            )
    return found


def _by_map(
    dumps: list[Dump], names: DumpsLike, values: list[str]
) -> tuple[dict[str, Dump], list[str]]:
    """The dumps that the map names, and the names that no dump has."""
    where = "dump_names" if isinstance(names, Mapping) else os.fspath(names)
    entries = _entries(names, where)
    known = set(values)
    targets = [entry for entry in entries.values() if isinstance(entry, str)]
    if known.isdisjoint(entries) and len(known.intersection(targets)) == len(entries):
        entries = {value: dump for dump, value in entries.items()}  # It was written the other way.
    by_name = defaultdict[str, list[Dump]](list)
    for dump in dumps:
        for name in dict.fromkeys(dump.names):
            by_name[name].append(dump)
    found, absent = {}, []
    for value, entry in entries.items():
        if value not in known:
            raise InputError(f"{where}: {unknown('value', value, values)}")
        name, dtype = _entry(entry, f"{where}: the entry for {value!r}")
        named = by_name.get(name) or by_name.get(name.replace("\\", "/").removeprefix("./"), [])
        if len(named) > 1:
            raise InputError(f"{where}: {name!r} could be {listing([d.label for d in named])}")
        if named:
            found[value] = named[0]._replace(dtype=named[0].dtype if dtype is None else dtype)
        else:
            absent.append(repr(name))
    return found, absent


def _entries(names: DumpsLike, where: str) -> dict[str, Any]:
    try:
        entries = names if isinstance(names, Mapping) else read_json(Path(names))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} cannot be read as JSON: {one_line(error)[:200]}") from None
    if not isinstance(entries, Mapping):
        raise InputError(f'{where} must be an object such as {{"a value\'s name": "its dump"}}')
    return dict(entries)


def _entry(entry: Any, where: str) -> tuple[str, DType | None]:
    fields = {"dump": entry} if isinstance(entry, str) else entry
    is_known = isinstance(fields, Mapping) and fields.keys() <= {"dump", "dtype"}
    if not is_known or not isinstance(fields.get("dump"), str):
        raise InputError(f'{where} must be a name, or {{"dump": a name, "dtype": a dtype}}')
    try:
        return fields["dump"], None if fields.get("dtype") is None else get_dtype(fields["dtype"])
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
