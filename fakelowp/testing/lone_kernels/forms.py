"""The simple shapes in which a lone kernel gets an operator's inputs, whatever a case has drawn."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fakelowp._types import Array, Shape
from fakelowp.ops.core.checks import trailing_axes

# Takes the kernel's arrays, its result's shape, and the extents that a C function needs.
Call: TypeAlias = Callable[[Sequence[Array], Shape, Shape], Array]

_ELEMENTWISE = (
    "Abs", "Add", "Ceil", "Cos", "Div", "Elu", "Erf", "Exp", "Floor", "Function", "Gelu",
    "HardSigmoid", "HardSwish", "LeakyRelu", "Log", "Logit", "Max", "Min", "Mul", "MultiplyAdd",
    "Neg", "Pow", "PRelu", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Softplus",
    "Sqrt", "Sub", "Swish", "Tanh",
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Celu", "Cosh", "Expm1", "Log1p", "Mish",
    "Selu", "Shrink", "Sinh", "Softsign", "Tan", "ThresholdedRelu",
)  # fmt: skip


class Form(NamedTuple):
    """`run` makes the operator out of calls of the kernel, and takes care of the attributes that it
    `absorbs`. `extents` names what a C function gets after its pointers. `takes` says whether
    inputs of these shapes fit."""

    run: Callable[[Call, Sequence[Array], Mapping[str, Any]], Array]
    extents: tuple[str, ...]
    absorbs: tuple[str, ...] = ()
    takes: Callable[[Sequence[Shape], Mapping[str, Any]], bool] = lambda shapes, attributes: True


def _on_elements(call: Call, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> Array:
    inputs = np.broadcast_arrays(*inputs)
    count = (inputs[0].size,)
    return call([x.ravel() for x in inputs], count, count).reshape(inputs[0].shape)


def _along_axis(call: Call, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> Array:
    x = np.moveaxis(inputs[0], attributes["axis"], -1)
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    y = call([x.reshape(shape)], shape, shape)
    return np.moveaxis(y.reshape(x.shape), -1, attributes["axis"])


def _on_trailing_axes(call: Call, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> Array:
    x, *parameters = inputs
    first = trailing_axes(x, attributes["axis"]).start
    shape = math.prod(x.shape[:first]), math.prod(x.shape[first:])
    vectors = [np.broadcast_to(p, x.shape[first:]).ravel() for p in parameters]
    return call([x.reshape(shape), *vectors], shape, shape).reshape(x.shape)


def _serves_every_row(shapes: Sequence[Shape], attributes: Mapping[str, Any]) -> bool:
    rank = len(shapes[0])
    return all(len(shape) <= rank - attributes["axis"] % rank for shape in shapes[1:])


def _on_matrices(call: Call, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> Array:
    """One call for each index of the leading axes."""
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in inputs))
    stacks = [np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in inputs]
    (rows, depth), (inner, columns) = inputs[0].shape[-2:], inputs[-1].shape[-2:]
    extents = (rows, depth, columns) if len(inputs) == 2 else (rows, inner, depth, columns)
    results = [call([x[i] for x in stacks], (rows, columns), extents) for i in np.ndindex(batch)]
    return np.reshape(results, (*batch, rows, columns))


def _on_heads(call: Call, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> Array:
    q, *others = inputs
    repeated = (x.repeat(q.shape[1] // x.shape[1], 1) for x in others)
    return _on_matrices(call, [q, *repeated], attributes)


FORMS: dict[str, Form] = {
    **dict.fromkeys(_ELEMENTWISE, Form(_on_elements, ("count",))),
    **dict.fromkeys(["Softmax", "LogSoftmax"], Form(_along_axis, ("rows", "columns"), ("axis",))),
    **dict.fromkeys(
        ["LayerNormalization", "RMSNormalization"],
        Form(_on_trailing_axes, ("rows", "columns"), ("axis",), _serves_every_row),
    ),
    "MatMul": Form(
        _on_matrices, ("m", "k", "n"), takes=lambda shapes, _: min(map(len, shapes)) >= 2
    ),
    "Attention": Form(
        _on_heads,
        ("queries", "keys", "size", "value_size"),
        takes=lambda shapes, _: list(map(len, shapes)) == [4, 4, 4],
    ),
}
