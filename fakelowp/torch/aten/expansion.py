"""An operator's decomposition, traced once for given shapes into operators that have a lowering."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fakelowp._messages import one_line
from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Spec, Symbol
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.torch._private import (
    OpOverload,
    dispatch_keys,
    fx,
    mode_stack,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from fakelowp.torch.aten.calls.overloads import functional_form, written_arguments
from fakelowp.torch.aten.decompositions import decompositions
from fakelowp.torch.aten.table import lowering_of
from fakelowp.torch.tensors import Results, results_of, torch_dtype

_EXPANSIONS_KEPT = 1024


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor: first the operator's own, in order, and then each that a step gives."""

    number: int


class Step(NamedTuple):
    op: OpOverload
    args: Any
    kwargs: Any
    results: Results
    slots: Sequence[Slot]  # For the results that are tensors.


@dataclass
class Expansion:
    steps: list[Step] = field(default_factory=list)
    returned: Any = None
    # The tensors that it writes into, such as batch norm's statistics, and what they then hold.
    updates: dict[Slot, Slot] = field(default_factory=dict)


@dataclass(frozen=True)
class _Leaf:
    """Python takes 1, 1.0 and True for equal, and 0.0 and -0.0 too."""

    value: Any = field(compare=False)
    spelling: str


def expansion_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Expansion:
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    described = [Spec(x.dtype, x.shape) if is_value(x) else x for x in leaves]
    return _traced(op, structure, tuple(_Leaf(x, repr(x)) for x in described))


def is_value(x: Any) -> bool:
    return isinstance(x, Symbol | np.ndarray)


@lru_cache(maxsize=_EXPANSIONS_KEPT)
def _traced(op: OpOverload, structure: Any, leaves: Sequence[_Leaf]) -> Expansion:
    with torch.inference_mode(False), fx.only_fake_tensors(), torch.no_grad():
        examples = [
            torch.empty(x.shape, dtype=torch_dtype(x.dtype), device="cpu")  # type: ignore[arg-type]
            if isinstance(x := leaf.value, Spec)
            else x
            for leaf in leaves
        ]
        inputs = [x for x in examples if isinstance(x, torch.Tensor)]
        args, kwargs = tree_unflatten(examples, structure)
        tracer = _Tracer(inputs)
        try:
            returned = tracer.expand(decompositions()[op], args, kwargs)
        except Unsupported:
            raise
        except (RuntimeError, AssertionError) as error:  # Such as a shape that depends on data.
            raise Unsupported(f"its decomposition fails: {one_line(error)[:200]}") from error
    expansion = tracer.expansion
    expansion.returned = tree_map(tracer.slot_of, returned)
    for number, x in enumerate(inputs):
        if (slot := tracer.slot_of(x)) != Slot(number):
            expansion.updates[Slot(number)] = slot
    expansion.steps = _needed_steps(expansion)
    return expansion


def _needed_steps(expansion: Expansion) -> list[Step]:
    def slots_in(tree: Any) -> set[Slot]:
        return {x for x in tree_leaves(tree) if isinstance(x, Slot)}

    needed, steps = slots_in([expansion.returned, *expansion.updates.values()]), []
    for step in reversed(expansion.steps):
        if not needed.isdisjoint(step.slots):
            needed |= slots_in([step.args, step.kwargs])
            steps.append(step)
    return steps[::-1]


class _Tracer(mode_stack.DispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.expansion = Expansion()
        self._tensors: list[torch.Tensor] = []  # One per slot, which also keeps their ids unique.
        self._slots: dict[int, Slot] = {}
        self._aliased: set[int] = set()
        for x in inputs:
            self._number(x)

    def _number(self, x: torch.Tensor) -> Slot:
        self._slots[id(x)] = Slot(len(self._tensors))
        self._tensors.append(x)
        return self._slots[id(x)]

    def slot_of(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) in self._slots:
            return self._slots[id(x)]
        with mode_stack.no_modes():
            return to_numpy(x, "a constant")

    def expand(self, decomposition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self:
            returned = decomposition(*args, **kwargs)
        if returned is NotImplemented:
            raise Unsupported("these arguments are not covered")
        return returned

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if written_arguments(op):
            return self._in_place(op, args, kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            op = torch.ops.aten.lift_fresh_copy.default
        if not lowering_of(op):
            if op in decompositions():
                return self.expand(decompositions()[op], args, kwargs)
            if dispatch_keys.is_composite(op):
                return self.expand(partial(dispatch_keys.decompose, op), args, kwargs)
        returned = op(*args, **kwargs)
        tensors = [y for y in tree_leaves(returned) if isinstance(y, torch.Tensor)]
        if not tensors:  # A question about a tensor's device, say.
            return returned
        if not lowering_of(op):
            raise Unsupported(f"it needs {op}, and fakelowp has no such operator")
        slots, named_slots = tree_map(self.slot_of, (args, kwargs))
        made = list(map(self._number, tensors))
        self.expansion.steps.append(Step(op, slots, named_slots, results_of(returned), made))
        if op.is_view:
            self._aliased.update(map(id, (args[0], *tensors)))
        return returned

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> Any:
        functional, target = functional_form(op), args[0]
        if functional is None or written_arguments(op) != [0] or id(target) in self._aliased:
            raise Unsupported(f"it needs {op}, which writes into a view")
        result = self.expand(lambda: functional(*args, **kwargs).to(target.dtype), (), {})
        self._slots[id(target)] = self._slots[id(result)]
        return target
