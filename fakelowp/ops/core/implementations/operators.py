"""Sets of a device's own operators."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fakelowp.arithmetic.formats import Format, FormatLike, get_format
from fakelowp.arithmetic.per_node.numerics import GENERAL, Numerics
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import Unsupported
from fakelowp.ops.core.implementations.names import Decorated, check_operator, look_up
from fakelowp.ops.core.registry import REGISTERED, Operator

OTHER_OPERATORS = "*"


@dataclass(frozen=True)
class Implementation:
    device: str
    function: Callable[..., Any]
    takes_packed: bool

    @cached_property
    def _keywords(self) -> frozenset[str] | None:
        """The keywords that the function names; None if it takes any."""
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


def _device(name: str) -> _Device:
    if not isinstance(name, str) or not name or name.lower() == GENERAL:
        raise ValueError(f"implementations need a name of their own, such as 'acme', not {name!r}")
    return _devices.setdefault(name.lower(), _Device())


def implementation(
    name: str, op_type: str, *, takes_packed: bool = False
) -> Callable[[Decorated], Decorated]:
    """Registers a device's own definition of an operator, for profiles with `operators=name`.

    The function takes a `Context`, the inputs as float32 arrays, and as keywords those attributes
    that it names. It returns the outputs, or `NotImplemented` for the general rule. Written on
    `Term`s and views, it runs on both sets of kernels, and fuses with its neighbours.

    Args:
        name: The set that it belongs to. A version in it, as in "acme@2", lets old files replay.
        op_type: An ONNX operator, as its newest opset defines it. Another domain's operator of the
            same type is named as "com.microsoft.Gelu" is. With "*", the function takes only the
            context, and is called before each operator that the set does not implement.
        takes_packed: Whether a product's constant right operand may come packed, fit only for
            `ctx.matmul`. That is much quicker for few rows.

    Example:
        @fl.ops.implementation("acme", "Softmax")
        def softmax(ctx, x, *, axis):
            powers = ctx.read(x).apply("exp")
            return ctx.write(powers / powers.sum([axis]))
    """
    if op_type != OTHER_OPERATORS:
        op_type = check_operator(op_type)
    device = _device(name)

    def register(function: Decorated) -> Decorated:
        device.operators[op_type] = Implementation(name, function, takes_packed)
        return function

    return register


def require_storage(name: str, storage: FormatLike) -> None:
    """Says that a set of implementations is only for nodes that store this format.

    Args:
        name: The set, as in `implementation`.
        storage: The format.

    Example: `fl.ops.require_storage("acme", "fp16")`.
    """
    _device(name).storage = get_format(storage)


def device_named(name: str) -> _Device:
    device: _Device = look_up("operators", name, _devices)
    return device


def implements(profile: Profile, op_type: str) -> bool:
    return profile.operators != GENERAL and op_type in device_named(profile.operators).operators


def find_implementation(numerics: Numerics, op_type: str) -> Implementation | None:
    if numerics.operators == GENERAL:
        return None
    device = device_named(numerics.operators)
    return device.operators.get(op_type) if device.storage in (None, numerics.load.format) else None


def implementation_of(numerics: Numerics, operator: Operator) -> Implementation | None:
    """An older opset's definition reaches an implementation by way of the newest. A
    quantised product is another kernel than the one that a device's implementation describes."""
    if numerics.quantized and operator.operands:
        return None
    versions = REGISTERED[operator.domain, operator.op_type]
    is_newest = operator.since == max(version.since for version in versions)
    return (
        find_implementation(numerics, operator.name) if is_newest or operator.like_newest else None
    )


def implementations_in(numerics: Numerics, operator: Operator) -> dict[str, Implementation]:
    """The operator's own, or else those of its steps, by their operators' names."""
    if own := implementation_of(numerics, operator):
        return {operator.name: own}
    found = {name: find_implementation(numerics, name) for name in operator.steps}
    return {name: its for name, its in found.items() if its}
