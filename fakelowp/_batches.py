"""Work on many batches of inputs, here or on an executor."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import TypeAlias, TypeVar

from fakelowp._types import ArrayLike

Feeds: TypeAlias = Mapping[str, ArrayLike]
Progress: TypeAlias = Callable[[str, int, int], None]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def as_batches(feeds: Feeds | Sequence[Feeds]) -> list[Feeds]:
    batches = [feeds] if isinstance(feeds, Mapping) else list(feeds)
    if not batches or not all(isinstance(batch, Mapping) for batch in batches):
        raise TypeError(
            "feeds must map input names to arrays, or be a non-empty list of such batches"
        )
    return batches


def each(
    work: Callable[[_Item], _Result],
    items: Sequence[_Item],
    executor: Executor | None,
    progress: Progress | None,
    label: str,
) -> Iterator[_Result]:
    """Results in the order of `items`. With an executor, `work` has to be picklable."""
    results = executor.map(work, items) if executor else map(work, items)
    for done in range(len(items)):
        if progress:
            progress(label or str(items[done]), done, len(items))
        yield next(results)


def is_module(model: object) -> bool:
    """Whether it is a `torch.nn.Module`. This does not import PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)
