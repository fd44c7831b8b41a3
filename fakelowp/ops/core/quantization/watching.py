"""Lets a tool see the operands that are about to be quantised."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeAlias

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.quantization.scalings import Scaling

Role = Literal["weights", "activations"]
Watcher: TypeAlias = Callable[[Role, Array, Scaling, Conversion], None]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Constant weights are quantised as a node is compiled, and a plan shows nothing. So compile
    the node within the block, and run it once."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def show(role: Role, x: Array, scaling: Scaling, read: Conversion) -> None:
    if watcher := _watcher.get():
        watcher(role, x, scaling, read)
