"""Puts back what running a module changes in it, other than its tensors' contents."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module

from fakelowp.torch.recording.structures import parts_of

_Container: TypeAlias = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
_KINDS = dict, list, set, deque
# A cache holds layers, which hold tensors. Further down are only loggers and the like.
_DEEPEST = 4


@contextmanager
def preserving(module: Module) -> Iterator[None]:
    """Restores the module's attributes, containers and gradients, and the random generator."""
    containers: dict[int, tuple[_Container, list[Any]]] = {}
    tensors: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}
    for layer in module.modules():
        for _, part in parts_of(vars(layer), depth=_DEEPEST):
            if isinstance(part, Tensor):
                tensors[id(part)] = part, part.data, part.grad if part.is_leaf else None
            elif not callable(part):
                found = part if isinstance(part, _KINDS) else getattr(part, "__dict__", None)
                if isinstance(found, _KINDS):
                    containers[id(found)] = found, _contents(found)
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        for container, contents in containers.values():
            if list(map(id, _contents(container))) != list(map(id, contents)):
                _refill(container, contents)
        for x, data, gradient in tensors.values():
            if x.layout == torch.strided and type(data) is Tensor and not x.is_set_to(data):
                x.data = data
            if x.is_leaf and x.grad is not gradient:
                x.grad = gradient


def _contents(container: _Container) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: _Container, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
