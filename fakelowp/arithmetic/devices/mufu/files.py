"""Where the table comes from: a recording that is being replayed, FAKELOWP_MUFU, or the cache."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

import platformdirs

from fakelowp._files import checked_input, write_atomically
from fakelowp.arithmetic.devices.mufu.table import MufuTable
from fakelowp.errors import MufuTableError

VARIABLE = "FAKELOWP_MUFU"

_LARGEST_FILE = 1 << 20  # A table takes 12 kB.
_HOW_TO_GET_IT = (
    "Run `fakelowp mufu download`, or `fakelowp capture cuda -o gpu.golden` on an NVIDIA GPU, "
    f"or set {VARIABLE} to the mufu.json that either wrote"
)
_given: ContextVar[MufuTable | None] = ContextVar("mufu_table", default=None)


def cache_path() -> Path:
    return platformdirs.user_cache_path("fakelowp") / "mufu.json"


def table_path() -> Path:
    return Path(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else cache_path()


def table_source() -> object:
    """A key for whatever has the table built in. It is quick, as it does not look at the file."""
    return _given.get() or os.environ.get(VARIABLE)


def current_table() -> MufuTable:
    """Every call looks at the variable and at the file again, but reads it only if it changed."""
    if (given := _given.get()) is not None:
        return given
    path, is_named = table_path(), bool(os.environ.get(VARIABLE))
    try:
        status = path.stat()
        return _read(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not is_named:
            raise MufuTableError(
                "this profile needs the table of NVIDIA's special-function unit (MUFU), which is "
                f"not part of fakelowp. {_HOW_TO_GET_IT}"
            ) from None
        problem = f"cannot be read: {error.strerror}"
    except ValueError as error:
        problem = f"is not usable: {error}"
    origin = f"which {VARIABLE} names" if is_named else "in the cache"
    raise MufuTableError(f"the MUFU table {path}, {origin}, {problem}. {_HOW_TO_GET_IT}")


@lru_cache(maxsize=8)
def _read(path: Path, version: tuple[int, ...]) -> MufuTable:
    with checked_input(path, MufuTableError).open("rb") as file:
        content = file.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise ValueError(f"it has more than {_LARGEST_FILE:,} bytes")
    if not content.strip():
        raise ValueError("it is empty")
    try:
        rows = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON, or is cut short ({error})") from None
    return MufuTable(rows)


def write_table(table: MufuTable, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(table.as_lists()).encode())


@contextmanager
def using_table(table: MufuTable | None) -> Iterator[None]:
    """Within this, `table` stands in for the user's own. None leaves that in place."""
    token = _given.set(table)
    try:
        yield
    finally:
        _given.reset(token)
