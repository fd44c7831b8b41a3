"""What recording has to know about one call of an ATen operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch._private import OpOverload, tree_map_only
from fakelowp.torch.aten.calls.overloads import only_compares
from fakelowp.torch.aten.calls.work import is_product
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.eager.routes import Args, Kwargs, Route, Routing, tensors_among
from fakelowp.torch.tensors import HALVES, has_floats, is_plain

aten = torch.ops.aten

_MASKS = torch.bool, torch.uint8


def ignores_first_values(op: OpOverload) -> bool:
    """Whether it takes only the layout of its first tensor."""
    name = base_name(op)
    is_factory = name.endswith("_like") or name.startswith("new_")
    return is_factory or name in ("copy", "fill", "zero") or op is aten.bernoulli.p


def updated_statistics(op: OpOverload, args: Args) -> list[Tensor]:
    """Those that a batch norm writes into, although its schema is silent."""
    return tensors_among(args[3:5], {}) if op is aten.native_batch_norm.default and args[5] else []


def may_round(routing: Routing, args: Args, tensors: Sequence[Tensor]) -> bool:
    """Whether the result may depend on the profile. `tensors` include the results."""
    if routing.route is Route.CAST or routing.op is aten.copy.default:
        dtypes = {x.dtype for x in tensors}
        return len(dtypes) > 1 and not dtypes.isdisjoint(HALVES)
    accumulates = routing.route is Route.INDEX_PUT and len(args) > 3 and args[3]
    computes = routing.route in (Route.ARITHMETIC, Route.COMPARING)
    return bool(computes or accumulates) and has_floats(tensors)


def is_exact(routing: Routing, tensors: Sequence[Tensor]) -> bool:
    return routing.route is Route.EXACT or only_compares(routing.op) or not has_floats(tensors)


def _takes_indices(op: OpOverload, args: Args) -> bool:
    return "index" in base_name(op) and len(args) > 1 and isinstance(args[1], list | tuple)


def deciding_shapes(op: OpOverload, args: Args) -> list[Tensor]:
    """The tensors on whose values a shape depends, of a result or of another argument."""
    if _takes_indices(op, args):
        is_fill = len(args) > 2 and isinstance(args[2], Tensor) and not args[2].ndim
        return [x for x in tensors_among(args[1], {}) if x.dtype in _MASKS and not is_fill]
    if torch.Tag.dynamic_output_shape not in op.tags:
        return []
    is_unique = "unique" in base_name(op)
    return [x for x in tensors_among(args, {}) if is_unique or not x.is_floating_point()]


def with_copies_of(tensors: Sequence[Tensor], op: OpOverload, args: Args) -> Args:
    """Among indices, a mask becomes the positions that it selects, for which there are nodes."""
    chosen = set(map(id, tensors))
    if not _takes_indices(op, args):
        copied: Args = tree_map_only(Tensor, lambda x: x.clone() if id(x) in chosen else x, args)
        return copied
    indices: list[Any] = []
    for x in args[1]:
        if id(x) not in chosen:
            indices.append(x)
        elif x.ndim and x.shape == args[0].shape[len(indices) : len(indices) + x.ndim]:
            indices += x.nonzero().unbind(1)
        else:  # PyTorch says what is wrong with it.
            indices.append(x.clone())
    return args[0], indices, *args[2:]


def computed(routing: Routing, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch's own result."""
    op, dtypes = routing.op, [x.dtype for x in tensors_among(args, kwargs)]
    is_plain_product = is_product(op) and op.namespace == "aten" and "dtype" not in op.__name__
    if is_plain_product and len(set(dtypes)) == 1 and dtypes[0] in HALVES:
        # The CPU takes far longer for a product in 16 bits.
        wide = routing.call(*tree_map_only(Tensor, Tensor.float, tuple(args)), **kwargs)
        return tree_map_only(Tensor, lambda y: y.to(dtypes[0]), wide)
    result = routing.call(*args, **kwargs)
    # What the allocator left there must not be taken for the model's constants.
    return result.zero_() if "empty" in base_name(op) and is_plain(result) else result
