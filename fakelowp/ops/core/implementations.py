"""The door for a device's own operators, functions and fusions. The built-in devices use it too.

A profile holds only names. A name is found among what has been registered; failing that, the
module that an installed package offers under it is imported. So no file can name a path to import.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from fakelowp._messages import listing, unknown, warn_at_caller
from fakelowp.arithmetic.formats import Format, FormatLike, get_format
from fakelowp.arithmetic.functions import ACCURATE
from fakelowp.arithmetic.numerics import GENERAL, Numerics
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.quantization.recipes import Recipe
from fakelowp.arithmetic.rules import Rule
from fakelowp.errors import DequantizedRecipeWarning, ProfileError, UnknownNameError, Unsupported
from fakelowp.ops.core.registry import REGISTERED, Operator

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
# Fusions whose names do not begin with their package's.
_PACKAGE_OF = {"tanh-quantize": "nnpi", "dequantize-swish-quantize": "nnpi"}

_OpTypes: TypeAlias = Sequence[str | Sequence[str]]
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


class FusedNode(NamedTuple):
    """One node of a fusion's chain.

    Attributes:
        inputs: Arrays, None for an absent one, and `...` for one that has no value: the result of
            the node before, and in a condition whatever is not a constant of the model.
        attributes: With defaults filled in.
    """

    op_type: str
    inputs: tuple[Any, ...]
    attributes: Mapping[str, Any]

    def input(self, position: int) -> Any:
        """None for an optional input that the node leaves out, even at the end."""
        return self.inputs[position] if position < len(self.inputs) else None


class Fusion(NamedTuple):
    name: str
    after: tuple[tuple[str, ...], ...]
    chain: tuple[tuple[str, ...], ...]
    when: Callable[..., bool] | None
    function: Callable[..., Any]


@dataclass
class _Device:
    operators: dict[str, Implementation] = field(default_factory=dict)
    storage: Format | None = None


_devices: dict[str, _Device] = {}
_functions: dict[str, Callable[["Term"], "Term"]] = {}
_fusions: dict[str, Fusion] = {}
# A set has its name while its module is still being imported, perhaps by another thread.
_imported: set[str] = set()


def _device(name: str) -> _Device:
    if not isinstance(name, str) or not name or name.lower() == GENERAL:
        raise ValueError(f"implementations need a name of their own, such as 'acme', not {name!r}")
    return _devices.setdefault(name.lower(), _Device())


def _check_operator(op_type: str) -> None:
    from fakelowp.ops.core import catalog  # noqa: F401

    known = sorted({known for _, known in REGISTERED})
    if op_type not in known:
        raise unknown("operator", op_type, known)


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
    if op_type != OTHER_OPERATORS:
        _check_operator(op_type)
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


def fusion(
    name: str, chain: _OpTypes, *, after: _OpTypes = (), when: Callable[..., bool] | None = None
) -> Callable[[_Function], _Function]:
    """Registers one kernel for a chain of nodes, for profiles that have `name` in their `fusions`.

    Each node's result must be the first input of the next, and nothing else may read it. The
    function takes a `Context` and a `FusedNode` for each node, whose floats are float32 and not yet
    rounded. It returns the last node's outputs.

    Args:
        name: The package's name, a dot, and the fusion's own.
        chain: Two or more operator types, in order. A list in place of one means any of those.
        after: Operator types that must come before the chain in the same way, but run as usual.
        when: Takes the `FusedNode`s as the model is compiled, and says whether to fuse them.

    Example:
        @fl.ops.fusion("acme.mul-add", ["Mul", "Add"])
        def multiply_add(ctx, mul, add):
            a, b, c = map(ctx.read, (*mul.inputs, add.inputs[1]))
            return ctx.write(a.fma(b, c))
    """
    if not isinstance(name, str) or ("." not in name and name not in _PACKAGE_OF):
        raise ValueError(f"a fusion's name has a dot, as in 'acme.mul-add'; not {name!r}")
    before, replaced = _op_types("after", after), _op_types("chain", chain)
    if len(replaced) < 2:
        raise ValueError("chain needs two operators or more; for one, register an implementation")
    if when is not None and not callable(when):
        raise TypeError(f"when must be a function of the chain's nodes, not {when!r}")

    def register(definition: _Function) -> _Function:
        _fusions[name.lower()] = Fusion(name, before, replaced, when, definition)
        return definition

    return register


def _op_types(argument: str, given: _OpTypes) -> tuple[tuple[str, ...], ...]:
    if not isinstance(given, list | tuple):
        raise TypeError(f"{argument} must be a list of operator types, not {given!r}")
    places = tuple(tuple(x) if isinstance(x, list | tuple) else (x,) for x in given)
    for choices in places:
        for op_type in choices:
            _check_operator(op_type)
    return places


def _found(kind: str, name: str, registered: Mapping[str, Any]) -> Any:
    name = name.lower()
    package = _PACKAGE_OF.get(name) or name.partition(".")[0].partition("@")[0]
    if package in _BUILT_IN:
        if name not in registered or package not in _imported:
            import_module(_BUILT_IN[package])
            _imported.add(package)
    elif name not in registered:
        from importlib.metadata import entry_points  # It is slow to import.

        for entry_point in entry_points(group=ENTRY_POINTS, name=package):
            entry_point.load()
    if name not in registered:
        built_in = {"operators": [GENERAL, *_BUILT_IN], "fusion": [*_PACKAGE_OF]}.get(kind, [])
        known = sorted({*registered, *built_in})
        raise UnknownNameError(
            f"the profile names the {kind} {name!r}, which nothing has registered. Import the"
            f" module that does, or install a package with the entry point {package!r} in the"
            f" group {ENTRY_POINTS}. Known so far: {listing(known)}"
        )
    return registered[name]


def registered_function(name: str) -> Callable[["Term"], "Term"]:
    definition: Callable[[Term], Term] = _found("function", name, _functions)
    return definition


def registered_fusion(name: str) -> Fusion:
    found: Fusion = _found("fusion", name, _fusions)
    return found


def _device_named(name: str) -> _Device:
    device: _Device = _found("operators", name, _devices)
    return device


def implements(profile: Profile, op_type: str) -> bool:
    return profile.operators != GENERAL and op_type in _device_named(profile.operators).operators


def find_implementation(numerics: Numerics, op_type: str) -> Implementation | None:
    if numerics.operators == GENERAL:
        return None
    device = _device_named(numerics.operators)
    return device.operators.get(op_type) if device.storage in (None, numerics.load.format) else None


def implementation_of(numerics: Numerics, operator: Operator) -> Implementation | None:
    """An older opset's definition reaches an implementation by way of the newest. A
    quantised product is another kernel than the one that a device's implementation describes."""
    if numerics.quantized and operator.operands:
        return None
    versions = REGISTERED[operator.domain, operator.name]
    is_newest = operator.since == max(version.since for version in versions)
    return find_implementation(numerics, operator.name) if is_newest else None


def check_names(profile: Profile) -> None:
    """So that a mistake shows at once, whichever operators a model has."""
    sources: list[Profile | Rule] = [profile, *profile.rules]
    for source in sources:
        parts = source.recipe.parts if isinstance(source.recipe, Recipe) else []
        if lacking := [part for part in parts if profile.method_of(part).lacks_unit]:
            warn_at_caller(
                DequantizedRecipeWarning(
                    f"{profile} has no unit for {lacking[0]}, so the operands are dequantised"
                    " first, and then multiplied as usual"
                )
            )
        if source.operators and source.operators.lower() != GENERAL:
            _device_named(source.operators)
        for _, definition in source.functions or ():
            if isinstance(definition, str) and definition != ACCURATE:
                registered_function(definition)
    for name in profile.fusions:
        registered_fusion(name)
    if profile.operators != GENERAL:
        needed = _device_named(profile.operators).storage
        if needed not in (None, profile.storage):
            raise ProfileError(
                f"operators = {profile.operators!r} needs storage {needed}, not {profile.storage}"
            )
