"""How each ATen operator is run eagerly. It is worked out once per operator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fakelowp.torch._private import OpOverload, dispatch_keys, schema
from fakelowp.torch.aten.calls.overloads import (
    functional_form,
    moves_data,
    only_compares,
    only_draws,
    out_names,
    written_arguments,
)
from fakelowp.torch.aten.decompositions import SPLITS
from fakelowp.torch.aten.kernels import can_lower
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.eager.training import TRAINING_SPLITS

aten = torch.ops.aten

Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]


class Route(IntEnum):
    VIEW = auto()  # It touches no values.
    EXACT = auto()  # The CPU's result is the device's.
    CAST = auto()  # Exact too, unless a rule keeps it from rounding.
    INDEX_PUT = auto()  # Exact, unless it accumulates.
    COMPARING = auto()  # Exact, unless the profile rounds float32 values first.
    ARITHMETIC = auto()  # It has a lowering.
    SPLIT = auto()  # We have written it in terms of other operators.
    GENERIC = auto()  # PyTorch has, for every device.
    COMPOSITE = auto()  # Autograd takes it apart before it gets here, unless that is off.
    UNKNOWN = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Routing:
    op: OpOverload
    call: Callable[..., Any]  # The same, without a frame of Python.
    route: Route
    moves: bool
    autocasts: bool
    functional: OpOverload | None
    out_names: frozenset[str]
    written: tuple[tuple[int, str], ...]  # The position and the name of each such argument.

    def targets(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """The tensors that a call writes into."""
        given = [args[i] if i < len(args) else kwargs.get(name) for i, name in self.written]
        return tensors_among(given, {})


def tensors_among(args: Args, kwargs: Kwargs) -> list[Tensor]:
    found = []
    for x in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, (list, tuple)):
            found += [y for y in x if isinstance(y, Tensor)]
    return found


# By id, since an operator's hash is computed in Python. Each value keeps its operator alive.
_routings: dict[int, Routing] = {}


def routing_of(op: OpOverload) -> Routing:
    if (routing := _routings.get(id(op))) is None:
        arguments = schema(op).arguments
        routing = _routings[id(op)] = Routing(
            op,
            dispatch_keys.direct_call(op),
            _route_of(op),
            moves_data(op),
            dispatch_keys.has_autocast_kernel(op),
            functional_form(op),
            out_names(op),
            tuple((i, arguments[i].name) for i in written_arguments(op)),
        )
    return routing


def _route_of(op: OpOverload) -> Route:
    if op in SPLITS or op in TRAINING_SPLITS:
        return Route.SPLIT
    if op is aten._to_copy.default:
        return Route.CAST
    if base_name(op) in ("index_put", "_index_put_impl", "_unsafe_index_put"):
        return Route.INDEX_PUT
    if dispatch_keys.is_composite(op) and not dispatch_keys.has_cpu_kernel(op):
        return Route.COMPOSITE
    only_views = op.is_view or torch.Tag.inplace_view in op.tags or base_name(op) == "_unsafe_view"
    if only_views and op.namespace == "aten":
        return Route.VIEW
    if moves_data(op) or only_draws(op) or op is aten._amp_update_scale_.default:
        return Route.EXACT
    if (functional := functional_form(op)) is not None and can_lower(functional):
        return Route.COMPARING if only_compares(op) else Route.ARITHMETIC
    return Route.GENERIC if dispatch_keys.has_generic_kernel_only(op) else Route.UNKNOWN
