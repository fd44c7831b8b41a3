"""Joins an operator to one node's arithmetic, and gives its inputs and results their dtypes.

Operators compute on float32 arrays, and round only through their `Context`. A `Binding` does the
rest, so that none of them has to know of dtypes or rules:

- It resolves the node's `Numerics` from the profile and the dtypes of the float inputs.
- It widens narrow inputs, and gives results their declared dtype. Control inputs pass as they are,
  and so do a product's operands, which the kernel rounds while it copies them.
- It tries the profile's own implementation first. One that returns `NotImplemented` leaves the node
  to the general rule.

A node that is one step of a larger kernel needs two contexts. The operator gets a float32 one, and
the binding rounds with the real one at those edges that are the kernel's too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import Unsupported
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.context import Context, as_array
from fakelowp.ops.core.implementations.operators import (
    OTHER_OPERATORS,
    find_implementation,
    implementation_of,
    implementations_in,
)
from fakelowp.ops.core.registry import Attributes, Operator

FLOAT64_OBJECTION = "only IEEE's basic operations are emulated in float64"

_Dtypes = Sequence[np.dtype[Any] | None]


class Unrounded(NamedTuple):
    """Where a node does not round, because it is one step of a larger kernel.

    Its tensors are then float32, so `operand_dtype` says which unit a product in it takes.
    """

    inputs: tuple[int, ...] = ()
    outputs: bool = False
    operand_dtype: np.dtype[Any] | None = None


ROUNDS_EVERYWHERE = Unrounded()


def lacks_float64(operator: Operator, attributes: Attributes, dtypes: _Dtypes) -> bool:
    """Whether the operator would have to compute in float64, and cannot."""
    if operator.takes_float64 or not operator.computes(attributes):
        return False
    data = (dtype for i, dtype in enumerate(dtypes) if i not in operator.control_inputs)
    return any(dtype is not None and dtype == np.float64 for dtype in data)


def node_numerics(
    operator: Operator | None, profile: Profile, dtypes: _Dtypes, unrounded: Unrounded
) -> Numerics:
    control_inputs = operator.control_inputs if operator else ()
    data = [
        dtype
        for position, dtype in enumerate(dtypes)
        if dtype is not None and is_float(dtype) and position not in control_inputs
    ]
    numerics = profile.resolve(dtypes=data)
    if unrounded.operand_dtype is None:
        return numerics
    of_product = profile.resolve(dtypes=[unrounded.operand_dtype])
    return of_product._replace(load=numerics.load, storage=numerics.storage)


def takes_packed(numerics: Numerics, operator: Operator) -> bool:
    found, products = implementations_in(numerics, operator), (operator.name, *operator.steps[:1])
    return all(found[name].takes_packed for name in products if name in found)


class Binding:
    """An operator, ready to run as one node.

    `profile` is the node's own, with its rules applied. `dtypes` has None for an absent input.
    """

    def __init__(
        self,
        operator: Operator,
        attributes: Attributes,
        outputs: int,
        kernels: Kernels,
        profile: Profile,
        dtypes: _Dtypes,
        unrounded: Unrounded = ROUNDS_EVERYWHERE,
        labels: NodeLabels | None = None,
    ) -> None:
        self._operator, self._attributes, self._unrounded = operator, attributes, unrounded
        self._keywords = dict(attributes)
        if "outputs" in operator.keywords:
            self._keywords["outputs"] = outputs

        numerics = node_numerics(operator, profile, dtypes, unrounded)
        if numerics.results == "declared" and lacks_float64(operator, attributes, dtypes):
            raise Unsupported(FLOAT64_OBJECTION)
        # `ctx` rounds at the node's edges. Inside a larger kernel, the operator itself must not.
        self.ctx = self._inner = Context(
            kernels, numerics, labels or NodeLabels(operator.op_type), tuple(dtypes)
        )
        if unrounded != ROUNDS_EVERYWHERE:
            self._inner = self.ctx._replace(numerics=numerics.in_float32())
        self._implementation: Callable[..., Any] | None = None
        self._before = None
        if own := implementation_of(self._inner.numerics, operator):
            self._implementation = partial(own.function, **own.arguments(operator, self._keywords))
        elif operator.computes(attributes) and not find_implementation(numerics, operator.name):
            self._before = find_implementation(self._inner.numerics, OTHER_OPERATORS)
        self._keeps_float64 = operator.takes_float64 and numerics.results == "declared"
        self._typed_like = {} if numerics.results == "stored" else operator.typed_like

    def treatment(self, position: int) -> tuple[Any, ...]:
        """A key for sharing prepared constants: where it is equal, so is what `constant` gives."""
        attributes = repr(self._attributes) if self._operator.as_matrix else None
        return self._operator.name, position, self.ctx.numerics, self._unrounded, attributes

    def constant(self, position: int, value: Array, written_down: bool) -> Any:
        """Does once, for a constant input, what every run would otherwise do.

        One that is `written_down` in the model saturates; a computed one does not.
        """
        operator, ctx = self._operator, self.ctx
        exact = position in operator.control_inputs or position in self._unrounded.inputs
        if exact or not is_float(value.dtype):
            return value
        if written_down and not (value.dtype == np.float64 and ctx.numerics.results == "declared"):
            formats = dict(zip(operator.operands, ctx.numerics.operands, strict=False))
            value = ctx.saturated(value, formats.get(position))
        if operator.moves:
            return value
        if position in operator.operands:
            return self._packed(position, value)
        # An implementation may read its input unrounded, and another dtype is that of the results.
        as_it_is = implementations_in(self._inner.numerics, operator) or value.dtype != np.float32
        return value if as_it_is else ctx.load(value)

    def with_weights(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, with the weights that its constant control inputs stand for."""
        unpack, (first, weights, *others) = self._operator.unpack_weights, arguments
        if unpack and takes_packed(self._inner.numerics, self._operator):
            weights = self.ctx.pack(unpack(self._inner, *arguments, **self._keywords))
        return [first, weights, *others]

    def _packed(self, position: int, value: Array) -> Any:
        as_matrix, is_right = self._operator.as_matrix, position == self._operator.operands[1]
        if not takes_packed(self._inner.numerics, self._operator):
            return value
        if position == self._operator.operands[0] != 0:  # A convolution's weights.
            return self.ctx.compact(value)
        if not as_matrix or not is_right or value.ndim != 2:
            return value
        return self.ctx.pack(as_matrix(value, self._attributes))

    def __call__(self, *inputs: Any) -> list[Array]:
        operator, arguments = self._operator, list(inputs)
        first_float = None
        for position, x in enumerate(() if operator.moves else inputs):
            if x is not None and is_float(x.dtype):
                first_float = x.dtype if first_float is None else first_float
                arguments[position] = self._read(position, x)
        returned = self._run(arguments)
        results = list(map(as_array, returned if isinstance(returned, tuple) else [returned]))
        if self._inner is not self.ctx and not self._unrounded.outputs:
            results = list(map(self.ctx.store_if_float, results))
        if first_float is None or operator.types_outputs:
            return results
        for i, y in enumerate(results):
            source = self._typed_like.get(i, len(inputs))
            like = inputs[source] if source < len(inputs) else None
            dtype = first_float if like is None else like.dtype
            if y.dtype == np.float32 != dtype and i not in operator.float32_outputs:
                results[i] = self.ctx.as_result(y, dtype)
        return results

    def _run(self, arguments: Sequence[Any]) -> Any:
        if self._implementation:
            returned = self._implementation(self._inner, *arguments)
            if returned is not NotImplemented:
                return returned
        elif self._before:
            self._before.function(self._inner)
        return self._operator.function(self._inner, *arguments, **self._keywords)

    def _read(self, position: int, x: Array) -> Array:
        if position in self._operator.control_inputs or position in self._operator.operands:
            return x
        if self._keeps_float64 and x.dtype == np.float64:
            return x
        if self._inner is self.ctx or position in self._unrounded.inputs:
            return self._inner.widen(x)
        return self.ctx.load(x)
