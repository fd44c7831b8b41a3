"""The device's kernels: each runs its operator on host tensors that share the device's memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch._private import dispatch_keys, dynamo, mode_stack
from fakelowp.torch.eager.device.memory import (
    DEVICE,
    as_device,
    as_host,
    attach,
    is_sparse,
    on_device,
)
from fakelowp.torch.eager.dispatch import Dispatcher
from fakelowp.torch.eager.mode import EmulatingMode
from fakelowp.torch.eager.routes import routing_of
from fakelowp.torch.modules import running_modules

aten = torch.ops.aten

_COPY = routing_of(aten.copy_.default)
# Its kernel saves what its gradient needs only if an operand requires one.
_ASKS_FOR_GRADIENTS = aten._sparse_mm_reduce_impl.default
# The one that `enable_device` has last set up.
current: list[Dispatcher] = []


def run(op: Any, *args: Any, **kwargs: Any) -> Any:
    pairs: dict[int, tuple[Tensor, Tensor]] = {}  # Each device tensor and its host's, by id.

    def to_host(x: Any) -> Any:
        if on_device(x):
            if id(x) not in pairs:
                pairs[id(x)] = x, as_host(x)
                if op is _ASKS_FOR_GRADIENTS:
                    pairs[id(x)][1].requires_grad_(x.requires_grad)
            return pairs[id(x)][1]
        return torch.device("cpu") if isinstance(x, torch.device) and x.type == DEVICE else x

    routing = routing_of(op)
    given = dispatch_keys.numbers_as_tensors(op, _mapped(to_host, args))
    options = {name: _mapped(to_host, x) for name, x in kwargs.items()}
    result = mode_stack.call_without_modes(EmulatingMode, current[0].run, routing, given, options)

    if routing.written:
        for x, host in pairs.values():
            _follow(x, host)
    leaves_device = getattr(kwargs.get("device"), "type", DEVICE) != DEVICE
    if leaves_device or op is aten._local_scalar_dense.default:
        _report_unmatched()
    originals = {id(host): x for x, host in pairs.values()}
    storages = {
        host.untyped_storage().data_ptr(): x.untyped_storage()
        for x, host in (pairs.values() if op.is_view else ())
        if not is_sparse(x)
    }

    def to_device(y: Any) -> Any:
        if not isinstance(y, Tensor):
            return y
        if id(y) in originals or leaves_device or any(y is x for x in args):
            return originals.get(id(y), y)
        is_view = storages and not is_sparse(y)
        return as_device(y, storages.get(y.untyped_storage().data_ptr()) if is_view else None)

    return _mapped(to_device, result)


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is list or type(x) is tuple:
        return type(x)([_mapped(function, item) for item in x])
    return function(x)


def _follow(x: Tensor, host: Tensor) -> None:
    """Brings `x` up to date after the host's tensor may have been resized."""
    if x.is_sparse:
        aten.copy_sparse_to_sparse_(x, as_device(host))
    elif is_sparse(x):
        aten.resize_as_sparse_(x, written := as_device(host)).copy_(written)
    elif (x.shape, x.stride(), x.data_ptr()) != (host.shape, host.stride(), host.data_ptr()):
        attach(x, host)


def _report_unmatched() -> None:
    """The device has no block that ends. The nearest thing is that a model has run, and its caller
    now reads a result."""
    places, emulation = current[0].places, current[0].emulation
    if places and places.has_met_module and emulation.has_unreported and not running_modules():
        emulation.report_unmatched(backward_too=places.has_met_backward)


def copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    pair = [as_host(x) if on_device(x) else x for x in (target, source)]
    mode_stack.call_without_modes(EmulatingMode, current[0].run, _COPY, pair, {})
    return target


def redescribe(op: Any, host_key: str, *args: Any, **kwargs: Any) -> Any:
    """Runs an operator that touches only a tensor's description, and so needs no host tensor."""
    if places := current[0].places:
        places.note_gradient()
    return dispatch_keys.redispatch(op, host_key, *args, **kwargs)


def zeros(size: Any, **options: Any) -> Tensor:
    """Real zeros for autograd's that take no memory, which the device could not share."""
    return torch.zeros(size, **options)


for _kernel in run, copy, redescribe:
    dynamo.hide_from_dynamo(_kernel)
