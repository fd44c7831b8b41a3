"""Runs a 16-bit module as its code would run in float32.

A recording fixes whatever the code decides from a dtype: T5 clamps its values only in float16, and
an epsilon may come from `finfo`. Widening the recorded graph keeps those decisions. This run, in
plain PyTorch, makes them anew.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fakelowp._messages import one_line
from fakelowp._types import Array
from fakelowp.errors import Unsupported
from fakelowp.torch._private import mode_stack, tree_map_only
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.eager.mode import EmulatingMode, replacing_composites
from fakelowp.torch.eager.routes import routing_of, tensors_among
from fakelowp.torch.recording.memory import is_opaque
from fakelowp.torch.recording.runs import copied_arguments, without_compiling
from fakelowp.torch.recording.state import preserving
from fakelowp.torch.recording.structures import Path, tensors_of, with_tensors
from fakelowp.torch.repair.runs import FAILURES
from fakelowp.torch.tensors import HALVES, as_array

# From the same seed, these give other numbers in each dtype. Dropout's masks are the same.
_DRAWS_BY_DTYPE = {"rand", "randn", "rand_like", "randn_like", "uniform", "normal", "exponential"}


def outputs_in_float32(module: Module, batch: Any) -> dict[Path, Array]:
    """By where they lie in what it returns. The module is left as it was.

    Raises:
        Unsupported: There is no such run to compare with; the message says why.
    """
    try:
        result = mode_stack.call_without_modes(EmulatingMode, _called, module, batch)
    except Unsupported:
        raise
    except FAILURES as error:
        raise Unsupported(f"in float32 the module raises: {one_line(error)}") from error
    return {path: as_array(y) for path, y in result.items()}


def _called(module: Module, batch: Any) -> dict[Path, Tensor]:
    named = *module.named_parameters(), *module.named_buffers()
    tensors = {name: _float32_copy(x) for name, x in named}
    args, kwargs = with_tensors(copied_arguments(batch), lambda _, x: _float32_copy(x))
    with (
        preserving(module),
        ExitStack() as undo,
        without_compiling(),
        torch.autocast("cpu", enabled=False),
        replacing_composites(),  # The recording's dropout and attention, which draw alike.
        _WithoutHalves(undo),
    ):
        result = torch.func.functional_call(module, tensors, args, kwargs)
        return {path: y.detach().clone() for path, y in tensors_of(result) if not is_opaque(y)}


def _float32_copy(x: Tensor) -> Tensor:
    dtype = torch.float32 if x.dtype in HALVES else x.dtype
    return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


class _WithoutHalves(mode_stack.DispatchMode):
    """Widens the code's own casts to 16 bits, and the 16-bit tensors that it keeps aside.

    Writes into tensors that are older than the run are taken back by `undo`.
    """

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._new_memory: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if base_name(op) in _DRAWS_BY_DTYPE:
            raise Unsupported("in float32 the module would draw other random numbers")
        kwargs = kwargs or {}
        if kwargs.get("dtype") in HALVES:
            kwargs = kwargs | {"dtype": torch.float32}
        if op.is_view:
            return op(*args, **kwargs)
        targets = routing_of(op).targets(args, kwargs)
        for x in targets:
            if x.dtype in HALVES or is_opaque(x):
                raise Unsupported("the module writes into a tensor that cannot be widened")
            if _memory_of(x) not in self._new_memory:
                self._undo.callback(x.data.copy_, x.clone())
        result = op(*tree_map_only(Tensor, _widened, args), **kwargs)
        if not targets:
            made = (y for y in tensors_among([result], {}) if not is_opaque(y))
            self._new_memory.update(map(_memory_of, made))
        return result


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
