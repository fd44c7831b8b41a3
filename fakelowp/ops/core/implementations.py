"""The door for a device's own operators and functions. The built-in devices come through it too.

A profile holds only names. A name is found among what has been registered; failing that, the
module that an installed package offers under it is imported. So no file can name a path to import.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from fakelowp._messages import listing, unknown
from fakelowp.arithmetic.formats import Format, FormatLike, get_format
from fakelowp.arithmetic.functions import ACCURATE
from fakelowp.arithmetic.numerics import GENERAL, Numerics
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.rules import Rule
from fakelowp.errors import ProfileError, UnknownNameError, Unsupported
from fakelowp.ops.core.registry import DOMAIN, REGISTERED, Operator

if TYPE_CHECKING:
    from fakelowp.ops.core.formulas import Term

ENTRY_POINTS = "fakelowp.implementations"
OTHER_OPERATORS = "*"

_BUILT_IN = {
    "nnpi": "fakelowp.ops.devices.nnpi",
    "torch-cpu": "fakelowp.ops.devices.torch_cpu",
    "torch-cuda": "fakelowp.ops.devices.torch_cuda",
    "torch-a100": "fakelowp.ops.devices.torch_cuda",
    "torch-h100": "fakelowp.ops.devices.torch_cuda",
}

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Implementation:
    device: str
    function: Callable[..., Any]
    takes_packed: bool

    @cached_property
    def _keywords(self) -> frozenset[str] | None:
        """None if it takes any."""
        parameters = inspect.signature(self.function).parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return None
        return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)

    def arguments(self, operator: Operator, given: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes that it names. One that it would ignore must have its default."""
        values = operator.defaults | dict(given)
        if self._keywords is None:
            return values
        for name in given.keys() - self._keywords - {"outputs"}:
            if name not in operator.defaults or given[name] != operator.defaults[name]:
                raise Unsupported(
                    f"the implementation {self.device!r} of {operator.name} does not take"
                    f" {name}={given[name]!r}; give it that keyword"
                )
        return {name: value for name, value in values.items() if name in self._keywords}


@dataclass
class _Device:
    operators: dict[str, Implementation] = field(default_factory=dict)
    storage: Format | None = None


_devices: dict[str, _Device] = {}
_functions: dict[str, Callable[["Term"], "Term"]] = {}
# A set has its name while its module is still being imported, perhaps by another thread.
_imported: set[str] = set()


def _device(name: str) -> _Device:
    if not isinstance(name, str) or not name or name.lower() == GENERAL:
        raise ValueError(f"implementations need a name of their own, such as 'acme', not {name!r}")
    return _devices.setdefault(name.lower(), _Device())


def implementation(
    name: str, op_type: str, *, takes_packed: bool = False
) -> Callable[[_Function], _Function]:
    """Registers a device's own definition of an operator, for profiles with `operators=name`.

    The function takes a `Context`, the inputs as float32 arrays, and as keywords those attributes
    that it names. It returns the outputs, or `NotImplemented` for the general rule. Written on
    `Term`s and views, it runs on both sets of kernels, and fuses with its neighbours.

    Args:
        name: The set that it belongs to. A version in it, as in "acme@2", lets old files replay.
        op_type: An ONNX operator, as its newest opset defines it. With "*", the function takes
            only the context, and is called before each operator that the set does not implement.
        takes_packed: Whether a product's constant right operand may come packed, fit only for
            `ctx.matmul`. That is much quicker for few rows.

    Example:
        @fl.ops.implementation("acme", "Softmax")
        def softmax(ctx, x, *, axis):
            powers = ctx.read(x).apply("exp")
            return ctx.write(powers / powers.sum([axis]))
    """
    from fakelowp.ops.core import catalog  # noqa: F401

    known = sorted({known for _, known in REGISTERED})
    if op_type != OTHER_OPERATORS and op_type not in known:
        raise unknown("operator", op_type, known)
    device = _device(name)

    def register(function: _Function) -> _Function:
        device.operators[op_type] = Implementation(name, function, takes_packed)
        return function

    return register


def require_storage(name: str, storage: FormatLike) -> None:
    """Says that a set of implementations is only for nodes that store this format."""
    _device(name).storage = get_format(storage)


def function(name: str) -> Callable[[_Function], _Function]:
    """Registers an elementary function, from a `Term` to a `Term`, for a profile's `functions`.

    Args:
        name: The package's name, a dot, and the function's own.

    Example:
        @fl.ops.function("acme.exp")
        def exp(x):
            return (x * 1.442695).accurate("exp2")
    """
    if not isinstance(name, str) or "." not in name:
        raise ValueError(f"a function's name has a dot, as in 'acme.exp'; not {name!r}")

    def register(definition: _Function) -> _Function:
        _functions[name.lower()] = definition
        return definition

    return register


def _found(kind: str, name: str, registered: Mapping[str, Any]) -> Any:
    name = name.lower()
    package = name.partition(".")[0].partition("@")[0]
    if package in _BUILT_IN:
        if name not in registered or package not in _imported:
            import_module(_BUILT_IN[package])
            _imported.add(package)
    elif name not in registered:
        from importlib.metadata import entry_points  # It is slow to import.

        for entry_point in entry_points(group=ENTRY_POINTS, name=package):
            entry_point.load()
    if name not in registered:
        known = sorted({*registered, *([GENERAL, *_BUILT_IN] if kind == "operators" else [])})
        raise UnknownNameError(
            f"the profile names the {kind} {name!r}, which nothing has registered. Import the"
            f" module that does, or install a package with the entry point {package!r} in the"
            f" group {ENTRY_POINTS}. Known so far: {listing(known)}"
        )
    return registered[name]


def registered_function(name: str) -> Callable[["Term"], "Term"]:
    definition: Callable[[Term], Term] = _found("function", name, _functions)
    return definition


def _device_named(name: str) -> _Device:
    device: _Device = _found("operators", name, _devices)
    return device


def find_implementation(numerics: Numerics, op_type: str) -> Implementation | None:
    if numerics.operators == GENERAL:
        return None
    device = _device_named(numerics.operators)
    return device.operators.get(op_type) if device.storage in (None, numerics.load.format) else None


def implementation_of(numerics: Numerics, operator: Operator) -> Implementation | None:
    """An older opset's definition reaches an implementation by way of the newest."""
    versions = REGISTERED.get(("", operator.name)) or REGISTERED[DOMAIN, operator.name]
    is_newest = operator.since == max(version.since for version in versions)
    return find_implementation(numerics, operator.name) if is_newest else None


def check_names(profile: Profile) -> None:
    """So that a mistake shows at once, whichever operators a model has."""
    sources: list[Profile | Rule] = [profile, *profile.rules]
    for source in sources:
        if source.operators and source.operators.lower() != GENERAL:
            _device_named(source.operators)
        for _, definition in source.functions or ():
            if isinstance(definition, str) and definition != ACCURATE:
                registered_function(definition)
    if profile.operators != GENERAL:
        needed = _device_named(profile.operators).storage
        if needed not in (None, profile.storage):
            raise ProfileError(
                f"operators = {profile.operators!r} needs storage {needed}, not {profile.storage}"
            )
