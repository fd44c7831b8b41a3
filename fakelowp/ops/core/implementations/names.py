"""Finding what a profile names.

A name is found among what has been registered; failing that, the module that an installed package
offers under it is imported. So no file can name a path to import.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, TypeVar

from fakelowp._messages import listing, unknown
from fakelowp.arithmetic.per_node.numerics import GENERAL
from fakelowp.errors import UnknownNameError
from fakelowp.ops.core.registry import REGISTERED, definitions_of

ENTRY_POINTS = "fakelowp.implementations"

_BUILT_IN = {
    "nnpi": "fakelowp.ops.devices.nnpi",
    "torch-cpu": "fakelowp.ops.devices.torch_cpu",
    "torch-cuda": "fakelowp.ops.devices.torch_cuda",
    "torch-a100": "fakelowp.ops.devices.torch_cuda",
    "torch-h100": "fakelowp.ops.devices.torch_cuda",
}
# Fusions whose names do not begin with their package's.
PACKAGE_OF = {"tanh-quantize": "nnpi", "dequantize-swish-quantize": "nnpi"}

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

# A set has its name while its module is still being imported, perhaps by another thread.
_imported: set[str] = set()


def _package_of(name: str) -> str:
    return PACKAGE_OF.get(name) or name.partition(".")[0].partition("@")[0]


def is_built_in_set(name: str) -> bool:
    """Whether fakelowp itself has the implementations that a profile's `operators` names."""
    return _package_of(name.lower()) in _BUILT_IN


def look_up(kind: str, name: str, registered: Mapping[str, Any]) -> Any:
    name = name.lower()
    package = _package_of(name)
    if package in _BUILT_IN:
        if name not in registered or package not in _imported:
            import_module(_BUILT_IN[package])
            _imported.add(package)
    elif name not in registered:
        from importlib.metadata import entry_points  # It is slow to import.

        for entry_point in entry_points(group=ENTRY_POINTS, name=package):
            entry_point.load()
    if name not in registered:
        built_in = {"operators": [GENERAL, *_BUILT_IN], "fusion": [*PACKAGE_OF]}.get(kind, [])
        known = sorted({*registered, *built_in})
        raise UnknownNameError(
            f"the profile names the {kind} {name!r}, which nothing has registered. Import the"
            f" module that does, or install a package with the entry point {package!r} in the"
            f" group {ENTRY_POINTS}. Known so far: {listing(known)}"
        )
    return registered[name]


def check_operator(name: str) -> str:
    """Returns the operator's own name, which has a domain only where it needs one."""
    from fakelowp.ops.core import catalog  # noqa: F401

    if not (definitions := definitions_of(str(name))):
        raise unknown("operator", name, sorted(entry.name for entry, *_ in REGISTERED.values()))
    return definitions[0].name
