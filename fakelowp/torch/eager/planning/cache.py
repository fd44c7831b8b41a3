"""Finds the plan for a call by its signature: all that its arguments say, but for their values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fakelowp.arithmetic.per_node.selectors import ALIGNMENT, NodeLabels
from fakelowp.errors import Unsupported
from fakelowp.kernels.protocol import Kernels
from fakelowp.torch._private import OpOverload, tree_leaves
from fakelowp.torch.aten.calls.strides import sees_address
from fakelowp.torch.aten.calls.work import is_product
from fakelowp.torch.aten.translation import operator_label
from fakelowp.torch.eager.emulation import Emulation
from fakelowp.torch.eager.planning.examples import example_of
from fakelowp.torch.eager.planning.plans import Feed, Plan, is_fed, takes_numbers
from fakelowp.torch.eager.routes import Args, Kwargs
from fakelowp.torch.eager.tracking.places import Place
from fakelowp.torch.eager.tracking.shadows import Shadows
from fakelowp.torch.tensors import has_floats, is_plain

_PLANS_KEPT = 4096
_NOT_PLAIN = "an input is not a dense, real tensor"
_INDICES = torch.int32, torch.int64


class _Facts(NamedTuple):
    """What decides how an operator's signature is made and checked."""

    takes_numbers: bool
    may_index: bool
    sees_address: bool


class Plans:
    def __init__(self, emulation: Emulation, kernels: Kernels) -> None:
        self._emulation, self._kernels = emulation, kernels
        # Text says why there is no plan.
        self._known: dict[tuple[Any, ...], Plan | str] = {}
        # By id, since an operator's hash is computed in Python. PyTorch keeps operators alive.
        self._facts: dict[int, _Facts] = {}

    def find(
        self, op: OpOverload, args: Args, kwargs: Kwargs, place: Place, shadows: Shadows | None
    ) -> tuple[Plan, list[Feed]]:
        """Raises what PyTorch does for bad arguments, and Unsupported if there is no plan."""
        with_numbers, may_index, with_address = self._facts.get(id(op)) or self._learn(op)
        parts: list[Any] = [id(op), place]
        feeds: list[Feed] = []
        _describe(args, parts, feeds, with_numbers)
        if with_address:
            parts.append(args[0].storage_offset() % ALIGNMENT)
        if kwargs:
            parts += kwargs
            _describe(kwargs.values(), parts, feeds, with_numbers)
        shadowed = shadows.has_any(feeds) if shadows else False
        key = *parts, shadowed
        plan = self._known.get(key)
        if plan is None:
            plan = self._planned(op, args, kwargs, place, feeds, shadowed)
            if len(self._known) >= _PLANS_KEPT:
                self._known.pop(next(iter(self._known)), None)
            self._known[key] = plan
        elif may_index and not isinstance(plan, str) and _has_integers(feeds):
            example_of(op, args, kwargs)  # Whether an index is valid depends on its value.
        if isinstance(plan, str):
            raise Unsupported(plan)
        return plan, feeds

    def _learn(self, op: OpOverload) -> _Facts:
        may_index = torch.Tag.pointwise not in op.tags and not is_product(op)
        with_numbers = takes_numbers(op, self._emulation.profile)
        self._facts[id(op)] = _Facts(with_numbers, may_index, sees_address(op))
        return self._facts[id(op)]

    def _planned(
        self,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        place: Place,
        feeds: list[Feed],
        shadowed: bool,
    ) -> Plan | str:
        if not all(is_plain(x) for x in feeds if isinstance(x, Tensor)):
            return _NOT_PLAIN
        example = example_of(op, args, kwargs)
        if not has_floats([*feeds, *tree_leaves(example)]):
            return "it has only integers, for which PyTorch is exact"
        labels = NodeLabels(
            "", "", place.module, operator_label(op), place.phase, weight=place.weight
        )
        profile = self._emulation.profile
        try:
            plan = Plan(op, args, kwargs, example, labels, profile, self._kernels, shadowed)
        except Unsupported as error:
            return str(error)
        if plan.has_16_bits:
            self._emulation.note_16_bits()
        return plan


def _describe(values: Any, parts: list[Any], feeds: list[Feed], with_numbers: bool) -> None:
    """Adds to the `parts` of a signature, and to the `feeds` of its plan."""
    for x in values:
        if isinstance(x, Tensor):
            if x.layout is not torch.strided or x.is_nested:
                raise Unsupported(_NOT_PLAIN)
            parts += x.dtype, x.shape, x.stride()
            feeds.append(x)
        elif isinstance(x, (list, tuple)):
            parts += list, len(x)
            _describe(x, parts, feeds, False)
        elif with_numbers and is_fed(x):
            parts.append(float)
            feeds.append(x)
        else:  # 1.0 is not 1, nor -0.0 the same as 0.0.
            parts.append(repr(x) if isinstance(x, (float, bool, complex)) else x)


def _has_integers(feeds: list[Feed]) -> bool:
    return any(isinstance(x, Tensor) and x.dtype in _INDICES for x in feeds)
