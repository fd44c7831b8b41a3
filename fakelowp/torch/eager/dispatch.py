"""Runs one ATen operator for the device.

PyTorch's CPU kernel runs first. That checks the arguments, and settles dtypes, shapes and strides
exactly as on the CPU. Where there is arithmetic, the emulated values then replace its results.
"""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch

from fakelowp.errors import HostFallbackWarning
from fakelowp.graph.builders import Eager
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import to_numpy
from fakelowp.torch._private import OpOverload, schema, tree_leaves, tree_map, tree_map_only
from fakelowp.torch.aten import MOVES, decompositions, lower, lowering_of
from fakelowp.torch.eager.memory import DEVICE, as_device, as_host, attach, on_device
from fakelowp.torch.tensors import from_array, is_plain

# They make, move or select data, so the CPU's result is the device's.
_ALSO_EXACT = """
    _index_put_impl _local_scalar_dense _to_copy _to_dense _to_sparse equal fill index_copy
    index_fill is_set_to masked_fill masked_scatter masked_select nonzero put record_stream resize
    roll set take tril triu zero
"""
_EXACT = MOVES | set(_ALSO_EXACT.split())


@dataclass
class State:
    """Global, not per thread: autograd runs backward on a thread of its own."""

    ctx: Any
    strict: bool
    host: Counter[str] = field(default_factory=Counter)


def _signature(op: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema(op).arguments if not a.is_out]


@cache
def _functional(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes into its arguments."""
    if not schema(op).is_mutable:
        return op
    packet = getattr(
        getattr(torch.ops, op.namespace), op.__name__.partition(".")[0].removesuffix("_"), None
    )
    candidates = (getattr(packet, name) for name in (packet.overloads() if packet else ()))
    return next(
        (c for c in candidates if not schema(c).is_mutable and _signature(c) == _signature(op)),
        None,
    )


def moves_data(op: OpOverload) -> bool:
    return op.__name__.partition(".")[0].removesuffix("_") in _EXACT or op.is_view


def _is_exact(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    name = op.__name__.partition(".")[0].removesuffix("_")
    if name == "_index_put_impl" and len(args) > 3 and args[3]:  # It accumulates.
        return False
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    random = (
        torch.Tag.nondeterministic_seeded in op.tags
        and "attention" not in name
        and "dropout" not in name
    )
    return moves_data(op) or random or not tensors


def run(state: State, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in tree_leaves((args, kwargs)) if on_device(x)]
    hosts = {id(x): as_host(x) for x in tensors}

    def to_host(x: Any) -> Any:
        if isinstance(x, torch.device) and x.type == DEVICE:
            return torch.device("cpu")
        return hosts.get(id(x), x)

    host_args, host_kwargs = tree_map(to_host, (args, kwargs))
    emulated = (
        None
        if _is_exact(op, args, kwargs)
        else _emulate(state, op, (args, kwargs), (host_args, host_kwargs))
    )
    result = (
        op(*host_args, **host_kwargs) if emulated is None or schema(op).is_mutable else emulated
    )
    if emulated is not None and result is not emulated:
        written = result if result is not None else host_args[0]
        for target, value in zip(tree_leaves(written), tree_leaves(emulated), strict=True):
            target.copy_(value)

    originals = {id(hosts[id(x)]): x for x in tensors}
    for x in tensors if schema(op).is_mutable else ():
        _follow(x, hosts[id(x)])
    storages = {
        hosts[id(x)].untyped_storage().data_ptr(): x.untyped_storage()
        for x in tensors
        if op.is_view and not x.is_sparse
    }
    leaves_device = getattr(kwargs.get("device"), "type", DEVICE) != DEVICE

    def to_device(y: torch.Tensor) -> Any:
        if id(y) in originals or leaves_device or any(y is x for x in args):
            return originals.get(id(y), y)
        return as_device(y, None if y.is_sparse else storages.get(y.untyped_storage().data_ptr()))

    return tree_map_only(torch.Tensor, to_device, result)


def _follow(x: torch.Tensor, host: torch.Tensor) -> None:
    """After the host's tensor may have been resized."""
    if x.is_sparse:
        torch.ops.aten.copy_sparse_to_sparse_(x, as_device(host))
    elif (x.shape, x.stride(), x.data_ptr()) != (host.shape, host.stride(), host.data_ptr()):
        attach(x, host)


@ieee_defaults
def _emulate(state: State, op: OpOverload, on_the_device: Any, on_the_host: Any) -> Any:
    """Host tensors with what the functional form of `op` returns; None if it is left to the CPU."""
    outs = {argument.name for argument in schema(op).arguments if argument.is_out}
    args = on_the_host[0]
    kwargs = {name: x for name, x in on_the_host[1].items() if name not in outs}
    functional = _functional(op)
    if op.__name__.startswith("_index_put_impl"):
        functional, args = torch.ops.aten.index_put.default, args[:4]
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    reason = "fakelowp has no such operator"
    if (
        functional
        and all(map(is_plain, inputs))
        and (lowering_of(functional) or functional in decompositions())
    ):
        # Batch norm updates its statistics although its schema does not say so.
        example = functional(
            *(
                tree_map_only(torch.Tensor, torch.clone, args)
                if "batch_norm" in op.__name__
                else args
            ),
            **kwargs,
        )
        results = [y for y in tree_leaves(example) if isinstance(y, torch.Tensor)]
        if not any(x.is_floating_point() for x in (*inputs, *results)):
            return example
        try:
            values = (
                _values(state, functional, (args, kwargs), example)
                if lowering_of(functional)
                else _decomposed(functional, on_the_device, outs)
            )
        except NotImplementedError as error:
            reason = str(error)
        else:
            for target, value in zip(tree_leaves(example), tree_leaves(values), strict=True):
                if target is not None and value is not None and target.numel():
                    target.copy_(value)
            return example
    if any(x.is_floating_point() or x.is_complex() for x in inputs):
        _left_to_the_host(state, op, reason)
    return None


def _values(state: State, op: OpOverload, arguments: Any, example: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda x: to_numpy(x, "an operand"), arguments)
    return tree_map_only(
        np.ndarray, from_array, lower(Eager(*state.ctx), op, args, kwargs, example)
    )


def _decomposed(op: OpOverload, arguments: Any, outs: set[str]) -> Any:
    values = decompositions()[op](
        *arguments[0], **{name: x for name, x in arguments[1].items() if name not in outs}
    )
    if values is NotImplemented:
        raise NotImplementedError("these arguments are not covered")
    return tree_map(lambda y: as_host(y) if on_device(y) else y, values)


def _left_to_the_host(state: State, op: OpOverload, reason: str) -> None:
    if state.strict:
        raise NotImplementedError(f"strict=True, but {op} would run on the host: {reason}")
    if str(op) not in state.host:
        warnings.warn(
            HostFallbackWarning(f"{op} runs in PyTorch, without emulation: {reason}"), stacklevel=2
        )
    state.host[str(op)] += 1
