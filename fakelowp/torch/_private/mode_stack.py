"""Dispatch modes, and the stack of those that are on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.utils import _python_dispatch

from fakelowp.torch._private import extension
from fakelowp.torch._private.dynamo import hide_from_dynamo


class DispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """PyTorch's, with types."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        hide_from_dynamo(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's way to hide a mode is two wrappers, which take longer than a view does."""
        return False


def active_modes() -> list[Any]:
    return [extension._get_dispatch_stack_at(i) for i in range(count_modes())]


count_modes: Callable[[], int] = extension._len_torch_dispatch_stack


def is_tracing() -> bool:
    """Whether one of PyTorch's own modes is on, as during torch.export."""
    return any(mode.is_infra_mode() for mode in active_modes())


def as_on_entry() -> AbstractContextManager[Any]:
    """Inside a mode, autocast is off. This brings back the state of the operator's caller."""
    restored: AbstractContextManager[Any] = extension._RestorePythonTLSSnapshot()
    return restored


def push_mode(mode: Any) -> None:
    """Turns a mode on. In a hook of an autograd node, it lasts until that node is done."""
    extension._push_on_torch_dispatch_stack(mode)


def pop_mode() -> None:
    extension._pop_torch_dispatch_stack(None)


def call_without_modes(kind: type, function: Callable[..., Any], *args: Any) -> Any:
    """Calls the function with the modes of this kind off the stack, and the others on it."""
    if not count_modes():
        return function(*args)
    modes = [mode for mode in active_modes() if not mode.is_infra_mode()]
    others = [mode for mode in modes if not isinstance(mode, kind)]
    _replace_modes(modes, others)
    try:
        return function(*args)
    finally:
        _replace_modes(others, modes)


def _replace_modes(old: Sequence[Any], new: Sequence[Any]) -> None:
    for _ in old:
        pop_mode()
    for mode in new:
        push_mode(mode)


def no_modes() -> AbstractContextManager[Any]:
    modes_off: AbstractContextManager[Any] = _python_dispatch._disable_current_modes()
    return modes_off
