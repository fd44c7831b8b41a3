"""Puts our definitions in the place of PyTorch's, while a thread emulates.

PyTorch takes these operators apart above autograd, before any of our routes would see them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch._private import autograd_engine, dispatch_keys, dynamo
from fakelowp.torch.aten.whole.attention import whole_attention
from fakelowp.torch.aten.whole.recurrent import RECURRENT
from fakelowp.torch.aten.whole.rms_norm import whole_rms_norm

aten = torch.ops.aten


def _whole_dropout(x: Tensor, p: float, train: bool) -> Any:
    """The CPU's own rounds 1 / (1 - p) to the dtype of `x` before it multiplies."""
    applies = train and 0 < p < 1 and x.numel() > 0
    return aten.native_dropout(x, p, train)[0] if applies else NotImplemented


def _checked_one_hot(labels: Tensor, num_classes: int = -1) -> Any:
    """While it is traced, PyTorch's own gives a row of zeros for a label that it would refuse."""
    if num_classes < 1 or labels.dtype != torch.int64:
        return NotImplemented
    return labels.new_zeros(*labels.shape, num_classes).scatter(-1, labels[..., None], 1)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    aten.rms_norm.default: whole_rms_norm,
    aten.scaled_dot_product_attention.default: whole_attention,
    aten.dropout.default: _whole_dropout,
    aten.one_hot.default: _checked_one_hot,
    **RECURRENT,
}


def replaced(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A composite operator, as it runs under emulation."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    plain = all(x.layout == torch.strided and not x.is_nested for x in tensors)
    if op in REPLACEMENTS and plain and not autograd_engine.in_forward_ad_or_functorch():
        result = REPLACEMENTS[op](*args, **kwargs)
        if result is not NotImplemented:
            return result
    return dispatch_keys.decompose(op, *args, **kwargs)


# Between graphs, Dynamo would compile a recurrent layer's Python, again for each length.
dynamo.hide_from_dynamo(replaced)


class _Installation:
    """PyTorch's dispatcher is global, so the replacements stay while any thread needs them."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self, is_emulating: Callable[[], bool]) -> Iterator[None]:
        """`is_emulating` tells the threads that want them from the others."""
        with self._lock:
            if not self._users:
                self._install(is_emulating)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _install(self, is_emulating: Callable[[], bool]) -> None:
        def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
            return (replaced if is_emulating() else dispatch_keys.decompose)(op, *args, **kwargs)

        dynamo.hide_from_dynamo(kernel)
        kernels = {op: partial(kernel, op) for op in REPLACEMENTS}
        self._undo.enter_context(dispatch_keys.overriding(kernels, "AutogradCPU"))
        # Transformer layers would otherwise run as one opaque operator, on nested tensors.
        self._undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)


whole_kernels = _Installation()
