"""The one table of graph operators.

An operator is a function `(machine, *inputs, **attributes)`. Its signature is also its contract:
an attribute that it does not name, or a value outside a `Literal` annotation, makes a node
unsupported. A keyword `outputs` receives the node's number of outputs.
"""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.ops.core.context import Context

DOMAIN = "ai.fakelowp"
OLDEST_OPSET = 11

Attributes: TypeAlias = Mapping[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    name: str
    function: Callable[..., Any]
    domain: str = ""
    since: int = 1
    # It only moves or selects data, so it sees its inputs in their own dtypes and never rounds.
    moves: bool = False
    # Positions of inputs that say how to work (shapes, indices, scales); they stay exact.
    control_inputs: Collection[int] = ()
    # Positions of the left and the right operand of the dot-product unit.
    operands: Sequence[int] = ()
    # Turns a constant right operand into the matrix to pack, given the attributes.
    as_matrix: Callable[[Array, Attributes], Array] | None = None
    # It decides its outputs' dtypes. Otherwise float outputs get that of the first float input.
    types_outputs: bool = False
    # Positions of outputs that stay float32 in any case.
    float32_outputs: Collection[int] = ()
    # Devices' own definitions, by Profile.operators. They have the signature of `function`.
    variants: dict[str, Callable[..., Any]] = field(default_factory=dict, compare=False)

    @cached_property
    def keywords(self) -> dict[str, tuple[Any, ...] | None]:
        """Each attribute, with its allowed values if they are limited."""
        return {
            name: typing.get_args(p.annotation)
            if typing.get_origin(p.annotation) is Literal
            else None
            for name, p in inspect.signature(self.function).parameters.items()
            if p.kind is p.KEYWORD_ONLY
        }

    def objection(self, attributes: Attributes) -> str | None:
        for name, value in attributes.items():
            if name not in self.keywords:
                return f"the attribute {name} is not implemented"
            if (allowed := self.keywords[name]) and value not in allowed:
                return f"{name}={value!r} is not implemented"
        return None

    def constant(self, ctx: Context, position: int, value: Array, attributes: Attributes) -> Any:
        """Does once, for a constant input, what every run would otherwise do."""
        if self.moves or position in self.control_inputs or value.dtype != np.float32:
            return value
        if position not in self.operands:
            # A variant may read its input unrounded.
            return value if ctx.profile.operators in self.variants else ctx.store(value)
        # A packed matrix cannot be cut into pieces of k.
        if (
            position == self.operands[1]
            and self.as_matrix
            and value.ndim == 2
            and not ctx.profile.cuts_k
        ):
            return ctx.pack(self.as_matrix(value, attributes))
        return value

    def bind(
        self, ctx: Context, attributes: Attributes, outputs: int
    ) -> Callable[..., list[Array]]:
        keywords = {**attributes, "outputs": outputs} if "outputs" in self.keywords else attributes
        function = self.variants.get(ctx.profile.operators, self.function)
        left_alone = {*self.control_inputs, *self.operands}

        def run(*inputs: Any) -> list[Array]:
            floats = (
                []
                if self.moves
                else [i for i, x in enumerate(inputs) if x is not None and is_float(x.dtype)]
            )
            arguments = list(inputs)
            for i in floats:
                if i not in left_alone:
                    arguments[i] = ctx.widen(inputs[i])
            returned = function(ctx, *arguments, **keywords)
            results = list(map(np.asarray, returned if isinstance(returned, tuple) else [returned]))
            if (
                floats
                and not self.types_outputs
                and (dtype := inputs[floats[0]].dtype) != np.float32
            ):
                return [
                    y.astype(dtype)
                    if y.dtype == np.float32 and i not in self.float32_outputs
                    else y
                    for i, y in enumerate(results)
                ]
            return results

        return run


REGISTERED: dict[tuple[str, str], list[Operator]] = {}


def operator(name: str, **traits: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        entry = Operator(name, function, **traits)
        REGISTERED.setdefault((entry.domain, name), []).append(entry)
        return function

    return register


def variant(operator_set: str, name: str, domain: str = "") -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for entry in REGISTERED[domain, name]:
            entry.variants[operator_set] = function
        return function

    return register
