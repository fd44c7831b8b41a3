"""Kernels that replace a chain of nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fakelowp.ops.core.implementations.names import PACKAGE_OF, Decorated, check_operator, look_up

_OpTypes: TypeAlias = Sequence[str | Sequence[str]]


class FusedNode(NamedTuple):
    """One node of a fusion's chain.

    Attributes:
        inputs: Arrays, None for an absent one, and `...` for one that has no value: the result of
            the node before, and in a condition whatever is not a constant of the model.
        attributes: With defaults filled in.
        op_type: Its ONNX operator.

    Example: `ctx.read(node.input(1))` starts a formula from the node's second input.
    """

    op_type: str
    inputs: tuple[Any, ...]
    attributes: Mapping[str, Any]

    def input(self, position: int) -> Any:
        """The input there; None for an optional one that the node leaves out, even at the end."""
        return self.inputs[position] if position < len(self.inputs) else None


class Fusion(NamedTuple):
    name: str
    after: tuple[tuple[str, ...], ...]
    chain: tuple[tuple[str, ...], ...]
    when: Callable[..., bool] | None
    function: Callable[..., Any]


_fusions: dict[str, Fusion] = {}


def fusion(
    name: str, chain: _OpTypes, *, after: _OpTypes = (), when: Callable[..., bool] | None = None
) -> Callable[[Decorated], Decorated]:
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
    if not isinstance(name, str) or ("." not in name and name not in PACKAGE_OF):
        raise ValueError(f"a fusion's name has a dot, as in 'acme.mul-add'; not {name!r}")
    before, replaced = _op_types("after", after), _op_types("chain", chain)
    if len(replaced) < 2:
        raise ValueError("chain needs two operators or more; for one, register an implementation")
    if when is not None and not callable(when):
        raise TypeError(f"when must be a function of the chain's nodes, not {when!r}")

    def register(definition: Decorated) -> Decorated:
        _fusions[name.lower()] = Fusion(name, before, replaced, when, definition)
        return definition

    return register


def _op_types(argument: str, given: _OpTypes) -> tuple[tuple[str, ...], ...]:
    if not isinstance(given, list | tuple):
        raise TypeError(f"{argument} must be a list of operator types, not {given!r}")
    places = (x if isinstance(x, list | tuple) else (x,) for x in given)
    return tuple(tuple(map(check_operator, choices)) for choices in places)


def registered_fusion(name: str) -> Fusion:
    found: Fusion = look_up("fusion", name, _fusions)
    return found
