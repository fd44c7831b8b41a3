"""Which module is running, as a path of `named_modules()`.

Python's own stack tells: no hook is needed, and `model.generate(...)` or `model.forward(...)` shows
the model just as a call does. Paths start from the outermost module on the stack that holds the
one in question.
"""

import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from weakref import WeakKeyDictionary, WeakSet

from torch.nn import Module

_COMPILED_WRAPPER = "_orig_mod"

# For each root, the paths of its modules by their ids.
_paths: WeakKeyDictionary[Module, dict[int, str]] = WeakKeyDictionary()
# For each root, modules that have run within it without being its own. Finding that out takes a
# walk over all that it holds.
_strangers: WeakKeyDictionary[Module, WeakSet[Module]] = WeakKeyDictionary()


def frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> Module | None:
    """The module whose method the frame runs."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    owner = frame.f_locals.get("self")
    return owner if isinstance(owner, Module) and "_modules" in vars(owner) else None


def running_modules() -> list[Module]:
    """Innermost first."""
    return [module for module in map(module_of, frames()) if module is not None]


def path_of(modules: Sequence[Module]) -> str:
    """The path of the first of these nested modules that a later one holds; "" for a root."""
    for index, module in enumerate(modules):
        for root in reversed(modules[index + 1 :]):
            if root is not module and (path := _path_within(root, module)) is not None:
                return path
    return ""


def _path_within(root: Module, module: Module) -> str | None:
    path = _paths.get(root, {}).get(id(module))
    if path is None and module in _strangers.get(root, ()):
        return None
    if path is None or _submodule(root, path) is not module:  # The model may have been changed.
        _paths[root] = {id(child): name for name, child in root.named_modules()}
        path = _paths[root].get(id(module))
    if path is None:
        _strangers.setdefault(root, WeakSet()).add(module)
        return None
    return ".".join(part for part in path.split(".") if part != _COMPILED_WRAPPER)


def _submodule(root: Module, path: str) -> Module | None:
    try:
        return root.get_submodule(path)
    except AttributeError:
        return None
