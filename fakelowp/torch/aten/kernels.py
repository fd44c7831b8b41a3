"""Lowers one ATen operator, so that it rounds where PyTorch's kernel does."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fakelowp.arithmetic.formats import is_float
from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Builder, Spec, Value
from fakelowp.torch._private import tree_leaves, tree_map
from fakelowp.torch.aten.decompositions import decompositions
from fakelowp.torch.aten.expansion import Slot, expansion_of, is_value
from fakelowp.torch.aten.steps import KernelSteps, is_float_value, widened
from fakelowp.torch.aten.table import Call, InSteps, Number, lowering_of
from fakelowp.torch.tensors import Results

# As in `finfo(dtype).min`, which a model that was really cast would ask of the narrow dtype.
FLOAT32_LIMIT = float(np.finfo(np.float32).max)


class Lowered(NamedTuple):
    """`values` has one for each result. `updates` has new values for the operator's own tensors,
    by their position among those."""

    values: list[Value]
    updates: dict[int, Value]


def can_lower(target: Any) -> bool:
    return lowering_of(target) is not None or target in decompositions()


def lower(
    builder: Builder, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Results
) -> Lowered:
    """Raises Unsupported if the operator, or this form of it, is not covered."""
    if not can_lower(target) or not any(results.specs):
        raise Unsupported("fakelowp has no such operator")
    lowering, leaves = lowering_of(target), tree_leaves((tuple(args), dict(kwargs)))
    if lowering:
        when = lowering.in_steps(leaves) if callable(lowering.in_steps) else lowering.in_steps
        try:
            if not _needs_steps(when, leaves, results):
                return Lowered(_lowered(builder, target, args, kwargs, results), {})
            saturates_limit = when == "scalars" and results.first.dtype == np.float32
            steps, loaded = _begin(builder, args, kwargs, results, saturates_limit)
            made = _lowered(steps, target, loaded[0], loaded[1], _widened(results))
            return _end(steps, made, results)
        except Unsupported:
            if target not in decompositions():
                raise

    expansion = expansion_of(target, args, kwargs)
    steps, loaded = _begin(builder, args, kwargs, results)
    own = (x for x, was in zip(tree_leaves(loaded), leaves, strict=True) if is_value(was))
    tensors = {Slot(number): x for number, x in enumerate(own)}
    given = [x for x in leaves if is_value(x)]

    def filled(tree: Any) -> Any:
        return tree_map(lambda x: tensors[x] if isinstance(x, Slot) else x, tree)

    for step in expansion.steps:
        made = _lowered(
            steps, step.op, filled(step.args), filled(step.kwargs), _widened(step.results)
        )
        values = (y for y, spec in zip(made, step.results.specs, strict=True) if spec)
        tensors.update(zip(step.slots, values, strict=True))
    returned = filled(expansion.returned)
    lowered = _end(steps, list(returned) if results.several else [returned], results)
    for slot, new in expansion.updates.items():
        lowered.updates[slot.number] = steps.store(filled(new), given[slot.number].dtype)
    return lowered


def _lowered(
    builder: Builder, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Results
) -> list[Value]:
    lowering = lowering_of(target)
    assert lowering is not None
    values = lowering.function(Call(builder, target, results.specs), *args, **kwargs)
    return list(values) if results.several else [values]


def _widened(results: Results) -> Results:
    return results._replace(specs=[spec and widened(spec) for spec in results.specs])


def _is_scalar(x: Any, result: Spec, others: Sequence[Any]) -> bool:
    """Whether PyTorch hands the operand to its kernel as a number, in float32."""
    if isinstance(x, Number | int | float):
        return True
    if not is_value(x) or x.ndim:
        return False
    return bool(x.dtype != result.dtype) or any(is_value(y) and y.ndim for y in others)


def _needs_steps(when: InSteps, leaves: Sequence[Any], results: Results) -> bool:
    result = results.first
    if when == "never" or not is_float(result.dtype):
        return False
    mixed = any(is_float_value(x) and x.dtype != result.dtype for x in leaves)
    has_scalars = any(_is_scalar(x, result, leaves) for x in leaves)
    return when == "always" or mixed or (when == "scalars" and has_scalars)


def _begin(
    builder: Builder,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Results,
    saturates_limit: bool = False,
) -> tuple[KernelSteps, Any]:
    arguments = tuple(args), dict(kwargs)
    leaves = tree_leaves(arguments)
    operands = [x for x in leaves if is_float_value(x) and not _is_scalar(x, results.first, leaves)]
    steps = KernelSteps(builder, operands[0].dtype if operands else None)

    def loaded(x: Any) -> Any:
        if saturates_limit and type(x) is float and abs(x) == FLOAT32_LIMIT:
            return steps.load(np.array(x, np.float32))
        return steps.load(x, rounded=not _is_scalar(x, results.first, leaves))

    return steps, tree_map(loaded, arguments)


def _end(steps: KernelSteps, values: Sequence[Value], results: Results) -> Lowered:
    def stored(y: Value, spec: Spec) -> Value:
        # A kernel may leave empty what its gradient will not need, depending on strides.
        if 0 in spec.shape and y.shape != spec.shape:
            return np.zeros(spec.shape, spec.dtype)
        return steps.store(y, spec.dtype)

    pairs = zip(values, results.specs, strict=True)
    return Lowered([spec and stored(y, spec) for y, spec in pairs], {})
