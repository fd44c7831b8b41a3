"""Backends and functions that the command line names as module:object."""

import inspect
import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fakelowp._files import note_input
from fakelowp.graph.backends import Backend, BackendLike, instantiate
from fakelowp.graph.foreign import blaming


class Renamed:
    """A backend under the name by which the command line found it, for lines that replay it."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self.imported_as, self._backend = name, name, backend

    def __getattr__(self, member: str) -> Any:
        return getattr(self._backend, member)


def find_backend(name: str) -> BackendLike:
    """Only the command line imports `module:object`; a name stored in a model must not."""
    if ":" not in name:
        return name
    return Renamed(name, instantiate(imported(name), name))


def find_baseline(name: str | None) -> BackendLike | None:
    """A profile's name or path stays as it is."""
    is_object = name and name.rpartition(":")[2].replace(".", "_").isidentifier()
    return find_backend(name) if name and is_object and not os.path.exists(name) else name


def imported(name: str) -> Any:
    sys.path.append(os.getcwd())
    with blaming(name, "being imported"):
        found = resolve_name(name)
    note_sources()
    return found


def note_sources() -> None:
    """The user's own code is an input too, and so is whatever that has imported."""
    for module in list(sys.modules.values()):
        # Not by getattr, which makes a lazy module load itself.
        if isinstance(file := inspect.getattr_static(module, "__file__", None), str):
            note_input(Path(file))


def find_function(name: str) -> Any:
    return blaming(name, "running")(imported(name))


def find_black_box(name: str) -> Any:
    if not name.partition(":")[2].replace(".", "_").isidentifier():  # Not cuda:0, say.
        return name
    found = imported(name)
    if hasattr(found, "compile"):
        return Renamed(name, instantiate(found, name))
    return blaming(name, "running")(found) if callable(found) else found
