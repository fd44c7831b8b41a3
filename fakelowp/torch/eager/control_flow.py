"""Decides when PyTorch's control flow runs as Python: under emulation, and on the device."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from fakelowp.torch._private import dynamo, mode_stack, tree_leaves
from fakelowp.torch.aten.control_flow import IN_PYTHON, is_surveying
from fakelowp.torch.eager.device.memory import on_device
from fakelowp.torch.eager.mode import EmulatingMode

# While we export a module: what takes an operator and its arguments, to put it in the graph.
exporter: ContextVar[Callable[..., Any] | None] = ContextVar("exporter", default=None)


def _runs_in_python(arguments: Sequence[Any]) -> bool:
    if is_surveying.get():
        return True
    if mode_stack.is_tracing() or torch.compiler.is_exporting():
        return False
    if any(isinstance(mode, EmulatingMode) for mode in mode_stack.active_modes()):
        return True
    return any(map(on_device, tree_leaves(arguments)))


def _stand_in(arguments: Sequence[Any]) -> Callable[..., Any] | None:
    return _in_python if _runs_in_python(arguments) else exporter.get()


def _in_python(op: Any, *arguments: Any) -> Any:
    results = IN_PYTHON[op](*arguments)
    for mode in mode_stack.active_modes():
        if isinstance(mode, EmulatingMode):
            mode.dispatcher.after_control_flow(results)
    return results


for _function in _stand_in, _in_python:
    dynamo.hide_from_dynamo(_function)
dynamo.intercept_control_flow(IN_PYTHON, _stand_in)
