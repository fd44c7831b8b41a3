"""Emulates what torch.compile leaves to eager PyTorch.

Dynamo gives a backend only the graphs that it can capture. An `nn.LSTM`, a shape that depends on
data, or a function that was recompiled too often runs between them, and would silently be plain
PyTorch. So each call of a compiled function runs as if under `emulate`, and the gradients of those
operators do so later.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from fakelowp.graph.backends import is_built_in
from fakelowp.kernels import get_kernels
from fakelowp.torch._private import autograd_engine, dynamo, mode_stack
from fakelowp.torch.aten.calls.overloads import moves_data
from fakelowp.torch.compile.plans import CompiledGraph, add_to_history
from fakelowp.torch.compile.regions import Settings
from fakelowp.torch.eager.dispatch import Dispatcher
from fakelowp.torch.eager.emulation import Emulation
from fakelowp.torch.eager.mode import EmulatingMode, emulating
from fakelowp.torch.eager.routes import tensors_among

_RESULTS_KEPT = 64  # The latest ones of a Function's forward pass; its outputs are among them.


class BetweenGraphs(EmulatingMode):
    """One per compiled function."""

    def __init__(self, settings: Settings) -> None:
        emulation = Emulation(settings.profile, settings.strict, settings.keep_fp32, settings.state)
        self._backend = settings.backend
        kernels = get_kernels(self._backend.name if is_built_in(self._backend) else "native")
        super().__init__(Dispatcher(emulation, kernels))
        self._report = CompiledGraph("between graphs")
        self._records = False
        self._latest: deque[tuple[torch.Tensor, bool]] = deque(maxlen=_RESULTS_KEPT)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def call(self, function: Callable[[], Any]) -> Any:
        emulation, self._records = self.dispatcher.emulation, torch.is_grad_enabled()
        try:
            with dynamo.keeping_operators_whole(), emulating(self):
                result = function()
        finally:
            self._follow_gradients()
        if emulation.host and not self._report.host:
            add_to_history(self._report)
        self._report.host[:] = emulation.host
        emulation.report_unmatched(backward_too=False)
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            self._follow_gradients()
        if not is_built_in(self._backend) and not moves_data(op):
            reason = f"it is in no graph, so {self._backend.name!r} does not get it"
            on_host = self.dispatcher.on_host
            return mode_stack.call_without_modes(
                EmulatingMode, on_host, op, args, kwargs or {}, reason
            )
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if torch.is_grad_enabled() or (self._records and not op.is_view):
            self._latest.extend((y, op.is_view) for y in tensors_among([result], {}))
        return result

    def _follow_gradients(self) -> None:
        """A result gets its `grad_fn` only after it has left this mode. That of an
        `autograd.Function` gets it later still, when gradients are on again."""
        while self._latest:
            if node := autograd_engine.gradient_node(*self._latest.pop()):
                self._emulate(node)

    def emulate_gradients_of(self, results: Any) -> None:
        for node in {y.grad_fn for y in tensors_among([results], {})} - {None}:
            self._emulate(node)

    def _emulate(self, node: Any) -> None:
        node.register_prehook(lambda _: mode_stack.push_mode(EmulatingMode(self.dispatcher)))
