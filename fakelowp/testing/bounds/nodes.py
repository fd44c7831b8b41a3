"""Chooses and derives the bounds for a node of a graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.arithmetic.formats import FP32, is_float
from fakelowp.arithmetic.orders import Sequential
from fakelowp.arithmetic.per_node.selectors import standard_type
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import Unsupported
from fakelowp.graph.nodes import (
    attributes_of,
    constant_of,
    is_control_flow,
    name_of,
    operator_objection,
    operator_of,
)
from fakelowp.graph.passes.marks.rounding_marks import unrounded_of
from fakelowp.graph.passes.partition import Region
from fakelowp.graph.passes.selection import profile_for
from fakelowp.graph.runtime.compiler import compile_nodes
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.contrib.steps import stored_sum
from fakelowp.ops.core.binding import ROUNDS_EVERYWHERE, node_numerics
from fakelowp.ops.core.checks import checked_affine, per_channel, trailing_axes
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.implementations.names import is_built_in_set
from fakelowp.ops.core.implementations.operators import find_implementation, implementations_in
from fakelowp.ops.core.registry import Operator
from fakelowp.testing.bounds import attention, folds, normalization, softmax
from fakelowp.testing.bounds.elementary import OPERATORS, elementary
from fakelowp.testing.bounds.interval_kernels import IntervalKernels
from fakelowp.testing.bounds.intervals import Interval
from fakelowp.testing.bounds.limits import get_limits
from fakelowp.testing.bounds.precision import Precision
from fakelowp.testing.compare.bounds import Bound

_Attributes: TypeAlias = Mapping[str, Any]
# Gives the intervals of a node's first outputs, before they are rounded.
_Rule: TypeAlias = Callable[[Precision, Operator, Sequence[Any], _Attributes], Sequence[Interval]]

# IEEE 754 defines these, so their bits are compared unless a standard is chosen.
_CORRECTLY_ROUNDED = "add", "sub", "mul"
# The attributes that an elementary function takes as arguments.
_FACTORS = {"alpha", "gamma"}
# onnxruntime's activations, of which two first add a bias.
_FUSED_FUNCTIONS = {
    "com.microsoft.Gelu": "gelu",
    "BiasGelu": "gelu",
    "FastGelu": "gelu_tanh",
    "QuickGelu": "silu",
}


def _softmax(
    derive: Callable[[Precision, Array, int], Interval],
    precision: Precision,
    operator: Operator,
    inputs: Sequence[Any],
    attributes: _Attributes,
) -> list[Interval]:
    (x,), axis = inputs, attributes["axis"]
    if operator.since >= 13:
        return [derive(precision, x, axis)]
    outer = x.shape[: trailing_axes(x, axis).start]
    rows = x.reshape(*outer, math.prod(x.shape[len(outer) :]))
    return [derive(precision, rows, -1)]


def _layer_norm(
    precision: Precision, operator: Operator, inputs: Sequence[Any], attributes: _Attributes
) -> list[Interval]:
    (x, weight, bias, *_), axis = (*inputs, None, None), attributes["axis"]
    if not x.size:
        raise Unsupported("no bound is derived for the statistics of nothing")
    is_caffe2 = operator.name == "LayerNorm"
    centres = standard_type(operator.name) != "RMSNormalization"
    if is_caffe2:
        weight, bias = checked_affine(x, axis, weight, bias) or (None, None)
    if centres:
        precision = normalization.for_layer_norm(precision, x, axis)
    found = normalization.normalized(
        precision, x, weight, bias, axis, attributes["epsilon"], centres
    )
    if not centres:
        return [found.y, found.inverse_deviation]
    return [found.y, found.mean, found.deviation if is_caffe2 else found.inverse_deviation]


def _group_norm(
    precision: Precision, operator: Operator, inputs: Sequence[Any], attributes: _Attributes
) -> list[Interval]:
    x, *parameters = map(precision.read, inputs)
    if not x.size:
        raise Unsupported("no bound is derived for the statistics of nothing")
    groups = attributes.get("num_groups", x.shape[1])
    weight, bias = per_channel(x, *(p.repeat(x.shape[1] // p.size) for p in parameters))
    rows = x.reshape(len(x), groups, -1)
    y = normalization.standardized(precision, rows, attributes["epsilon"], centres=True).y
    y = Interval(*(end.reshape(x.shape) for end in y))
    return [normalization.affine(precision, y, weight, bias)]


def _attention(
    precision: Precision, operator: Operator, inputs: Sequence[Any], attributes: _Attributes
) -> list[Interval]:
    return [attention.attention(precision, *inputs, **attributes)]


def _weighted_sum(
    count: Callable[[Sequence[Any], _Attributes], int],
    precision: Precision,
    operator: Operator,
    inputs: Sequence[Any],
    attributes: _Attributes,
) -> list[Interval]:
    """For sums with positive weights. Run on magnitudes, the operator gives the scale of its own
    errors. Both its result here and the backend's may be that far from the exact one."""
    terms, numerics = count(inputs, attributes), precision.numerics
    plain = numerics.in_float32()._replace(
        sums=Sequential(), by_sizes=None, functions=(), divide="exact"
    )
    run = partial(operator.function, Context(get_kernels("reference"), plain), **attributes)
    centre, magnitude = (
        run(*(f(precision.read(x)).astype(np.float32) if is_float(x.dtype) else x for x in inputs))
        for f in (np.positive, np.abs)
    )
    accumulator = numerics.for_sum(terms, max(centre.size, 1)).sums.narrowest
    if operator.name in ("CumSum", "Sum") and find_implementation(numerics, operator.name):
        accumulator = numerics.storage.format  # As in NNP-I's sums, and PyTorch's scans on a GPU.
    if precision.approximates("reciprocal"):
        raise Unsupported("no bound is derived for it with a profile's own reciprocal")
    growth = np.float64(1 + accumulator.eps) ** (terms + 3)
    radius = (growth - 1) * magnitude.astype(np.float64) + terms * accumulator.smallest_subnormal
    fits = terms * growth * magnitude <= accumulator.max
    return [Interval.around(centre.astype(np.float64), radius).only_where(fits)]


def _fold(
    precision: Precision, operator: Operator, inputs: Sequence[Any], attributes: _Attributes
) -> list[Interval]:
    return folds.RULES[operator.name](precision, *inputs, **attributes)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(folds.RULES, _fold),
    "Softmax": partial(_softmax, softmax.softmax),
    "LogSoftmax": partial(_softmax, softmax.log_softmax),
    **dict.fromkeys(["LayerNormalization", "LayerNorm", "RMSNormalization"], _layer_norm),
    "SimplifiedLayerNormalization": _layer_norm,
    **dict.fromkeys(["InstanceNormalization", "GroupNormalization"], _group_norm),
    "Attention": _attention,
    **dict.fromkeys(["Sum", "Mean"], partial(_weighted_sum, lambda inputs, _: len(inputs))),
    "AveragePool": partial(_weighted_sum, lambda _, given: math.prod(given["kernel_shape"])),
    "CumSum": partial(_weighted_sum, lambda inputs, _: inputs[0].shape[inputs[1].item()]),
}


def _function_of(operator: Operator, attributes: _Attributes, inputs: Sequence[Any]) -> str | None:
    if operator.name == "Pow":  # ONNX has no rsqrt, so this is how models spell it.
        x, y = inputs
        if y.size == 1 and y.ndim <= x.ndim and y.item() == -0.5:
            return "rsqrt"
        return "pow" if is_float(y.dtype) else None
    if operator.name in ("Expm1", "Log1p"):
        return operator.name.lower()
    if operator.name in _FUSED_FUNCTIONS:
        return _FUSED_FUNCTIONS[operator.name]
    spelling = operator.name, {key: attributes[key] for key in attributes.keys() - _FACTORS}
    return next((name for name, spelt in OPERATORS.items() if spelt == spelling), None)


@ieee_defaults
def bounds_of(
    region: Region,
    profile: Profile,
    feeds: Mapping[str, Array],
    expected: Sequence[Array],
    limits: str | None = None,
) -> list[Bound | None] | None:
    """For each output of a region of one node; None where its bits must be the `expected` ones.

    Raises Unsupported if a correct backend may differ, but no bound is derived.
    """
    (node,), own = region.nodes, profile_for(region.nodes[0], profile)
    if is_control_flow(node):
        raise Unsupported("bounds do not compose through the nodes inside it")
    operator = operator_of(node)
    if not operator or operator_objection(node, own) or not is_float(expected[0].dtype):
        return None
    attributes = operator.defaults | dict(attributes_of(node))
    attributes.pop("outputs", None)
    is_one_contraction = node.op_type == "Einsum" and len(node.inputs) < 3
    if (operator.order == "monotonic" or is_one_contraction) and not own.recipe:
        return [_by_monotonic_sum(region, own, feeds)]

    precision, inputs = as_read(node, operator, own, feeds)
    precision = replace(precision, limits=get_limits(limits))
    if name := _function_of(operator, attributes, inputs):
        is_exact = name in _CORRECTLY_ROUNDED and not limits
        if is_exact or expected[0].dtype == np.float64:
            return None
        if operator.name in _FUSED_FUNCTIONS:
            inputs = [stored_sum(Context(get_kernels("reference"), precision.numerics), *inputs)]
        operands, result = inputs[: 1 if name == "rsqrt" else 2], expected[0].astype(np.float32)
        factors = {key: attributes[key] for key in attributes.keys() & _FACTORS}
        bound = elementary(precision, name, *operands, own=result, **factors)
        return [_in_dtype(bound, precision, expected[0])]
    if operator.order == "none" and not attributes.get("training_mode"):
        return None
    return _by_rule(region, precision, operator, inputs, attributes, expected)


def _by_rule(
    region: Region,
    precision: Precision,
    operator: Operator,
    inputs: Sequence[Any],
    attributes: _Attributes,
    expected: Sequence[Array],
) -> list[Bound | None]:
    (node,) = region.nodes
    numerics, rule = precision.numerics, _RULES.get(operator.name)
    is_unknown = not is_built_in_set(numerics.operators)  # The bounds allow only for those kernels.
    if rule is None or (is_unknown and implementations_in(numerics, operator)):
        raise Unsupported("no bound is derived for it")
    if operator.name == "Attention" and any(value.name for value in node.outputs[3:]):
        raise Unsupported("no bound is derived for its scores")

    intervals, bounds = rule(precision, operator, inputs, attributes), list[Bound | None]()
    for value, wanted in zip(region.outputs, expected, strict=True):
        if (position := node.outputs.index(value)) >= len(intervals):
            bounds.append(None)
            continue
        is_statistic = position in operator.float32_outputs and numerics.results == "declared"
        storing = Precision(numerics.in_float32()) if is_statistic else precision
        ends = Interval(*(end.reshape(wanted.shape) for end in intervals[position]))
        bound = storing.bound(ends, f"a correct {node.op_type}")
        bounds.append(_in_dtype(bound, storing, wanted))
    return bounds


def as_read(
    node: ir.Node, operator: Operator, profile: Profile, feeds: Mapping[str, Array]
) -> tuple[Precision, list[Any]]:
    """The node's arithmetic, and its inputs with their constants saturated."""
    inputs: list[Any] = [
        None if value is None else feeds.get(name_of(value), constant_of(value))
        for value in node.inputs
    ]
    unrounded = unrounded_of(node)
    dtypes = [None if x is None else x.dtype for x in inputs]
    numerics = node_numerics(operator, profile, dtypes, unrounded)
    ctx = Context(get_kernels("reference"), numerics)
    operands = dict(zip(operator.operands, numerics.operands, strict=False))
    for position, (value, x) in enumerate(zip(node.inputs, inputs, strict=True)):
        if value is None or not is_float(x.dtype):
            continue
        is_exact = position in unrounded.inputs
        if name_of(value) not in feeds and not is_exact:
            x = ctx.saturated(x, operands.get(position))
        loads_here = unrounded != ROUNDS_EVERYWHERE and not is_exact
        inputs[position] = ctx.load(x) if loads_here else ctx.widen(x, operands.get(position))
    if unrounded != ROUNDS_EVERYWHERE:
        storage = TO_FP32 if unrounded.outputs else numerics.storage
        numerics = numerics._replace(load=TO_FP32, storage=storage)
    return Precision(numerics), inputs


def _in_dtype(bound: Bound, precision: Precision, wanted: Array) -> Bound:
    """A result may be rounded once more, to its declared dtype. One that would pass on widened
    is, too, since the node runs alone."""
    if wanted.dtype.itemsize >= FP32.bits // 8:
        return bound
    ctx = Context(get_kernels("reference"), precision.numerics)
    low, high = (
        ctx.cast(ctx.as_result(end.astype(np.float32), wanted.dtype), wanted.dtype)
        for end in (bound.low, bound.high)
    )
    return replace(bound, low=low.astype(np.float32), high=high.astype(np.float32))


def _by_monotonic_sum(region: Region, profile: Profile, feeds: Mapping[str, Array]) -> Bound:
    # One interval has to hold the whole sum, so it is not cut into blocks.
    profile = replace(profile, sums=Sequential(accumulator=profile.sums.narrowest))
    a, b = (
        compile_nodes(region.nodes, region.outputs, IntervalKernels(end), profile)(feeds)[0]
        for end in (0, 1)
    )
    format = profile.resolve(dtypes=[a.dtype]).storage.format
    a, b = a.astype(np.float32), b.astype(np.float32)
    return Bound(np.minimum(a, b), np.maximum(a, b), format)
