"""`emulate`: every PyTorch operator in a block, on ordinary CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.arithmetic.per_node.selectors import Selectors
from fakelowp.kernels import get_kernels
from fakelowp.ops.core.training import TrainingState
from fakelowp.ops.core.undescribed import collecting_undescribed
from fakelowp.torch._private import mode_stack
from fakelowp.torch.aten.whole.replacements import whole_kernels
from fakelowp.torch.eager.device.memory import DEVICE
from fakelowp.torch.eager.dispatch import Dispatcher
from fakelowp.torch.eager.emulation import Emulation
from fakelowp.torch.eager.planning.weights import packed_weights
from fakelowp.torch.eager.routes import Args, Kwargs, Route, Routing, routing_of, tensors_among

_NOT_COMPUTING = "meta", DEVICE  # The device has an arithmetic of its own.


class EmulatingMode(mode_stack.DispatchMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_others = mode_stack.count_modes()
        if has_others and mode_stack.is_tracing():  # It only asks what would be computed.
            return op(*args, **kwargs or {})
        for kind in types:
            if kind is not Tensor and kind is not Parameter:
                return NotImplemented  # A subclass goes first, and its own operators come here.
        routing, kwargs = routing_of(op), kwargs or {}
        if routing.route is Route.VIEW and not self.dispatcher.places:  # Half of a model's calls.
            return routing.call(*args, **kwargs)
        if not has_others:
            return self._run(routing, args, kwargs)
        # Of nested blocks, the innermost decides.
        return mode_stack.call_without_modes(EmulatingMode, self._run, routing, args, kwargs)

    def _run(self, routing: Routing, args: Args, kwargs: Kwargs) -> Any:
        for x in tensors_among(args, kwargs):
            if not x.is_cpu:
                if x.device.type in _NOT_COMPUTING or routing.moves:
                    return routing.call(*args, **kwargs)
                return self.dispatcher.on_host(routing.op, args, kwargs, f"it is on {x.device}")
        return self.dispatcher.run(routing, args, kwargs)


@contextmanager
def emulating(mode: EmulatingMode) -> Iterator[None]:
    packed_weights.clear()
    # `with mode` would also set flags of the whole process, and two threads could leave them set.
    mode_stack.push_mode(mode)
    try:
        with whole_kernels(_is_emulating):
            yield
    finally:
        mode_stack.pop_mode()
        packed_weights.clear()


_tracing: ContextVar[bool] = ContextVar("tracing", default=False)


@contextmanager
def replacing_composites() -> Iterator[None]:
    """Keeps composite operators whole for tracing, during which no mode of ours is on."""
    token = _tracing.set(True)
    try:
        with whole_kernels(_is_emulating):
            yield
    finally:
        _tracing.reset(token)


def _is_emulating() -> bool:
    return _tracing.get() or any(
        isinstance(mode, EmulatingMode) for mode in mode_stack.active_modes()
    )


@contextmanager
def emulate(
    profile: ProfileLike,
    *,
    strict: bool = False,
    keep_fp32: Selectors = (),
    backend: str = "native",
    state: TrainingState | None = None,
) -> Iterator[Emulation]:
    """Runs every PyTorch operator in the block in a device's arithmetic, on ordinary CPU tensors.

    Autograd, autocast, `generate`, hooks and checkpointing work inside it. Like `torch.no_grad`, it
    holds for the thread that entered it, and the innermost of nested blocks decides.

    Args:
        profile: "h100" runs a model in the dtypes that it declares; "h100-bf16" asks what a float32
            model would give if it were cast.
        strict: Whether an operator that is not emulated is an error. Otherwise PyTorch runs it,
            with a warning.
        keep_fp32: Modules or operators to compute in float32; see `fl.Select`.
        backend: "native" or "reference".
        state: For stochastic rounding and delayed scales; by default a new `fl.TrainingState()`.

    Yields:
        An `Emulation`, whose `host` and `coverage` tell what was not emulated.

    Example:
        with emulate("h100", strict=True) as run:
            model.generate(tokens)
    """
    emulation = Emulation(profile, strict, keep_fp32, state)
    mode = EmulatingMode(Dispatcher(emulation, get_kernels(backend)))
    with collecting_undescribed(emulation.undescribed), emulating(mode):
        yield emulation
    emulation.report_unmatched()
