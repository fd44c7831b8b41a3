"""The executor: steps in order, each value dropped after its last use."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fakelowp._messages import one_line
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Array

# NumPy's ValueErrors for an array whose size overflows.
_BEYOND_ADDRESSING = re.compile(
    "array is too big|(dimensions|iterator is) too large|Maximum allowed (dimension|size) exceeded"
)


class Step(NamedTuple):
    """An argument is the name of a value, a ready constant, or None. An unused result is ""."""

    run: Callable[..., Sequence[Any]]
    arguments: Sequence[Any]
    results: Sequence[str]
    # Who to blame for an error; None if `run` does that itself.
    label: str | None = None

    def execute(self, values: Mapping[str, Any]) -> dict[str, Any]:
        arguments = [values[a] if isinstance(a, str) else a for a in self.arguments]
        try:
            results = self.run(*arguments)
            return {name: results[i] for i, name in enumerate(self.results) if name}
        except (ValueError, TypeError, IndexError, ArithmeticError, MemoryError) as error:
            if self.label is None:
                raise
            found = ", ".join(map(_summary, arguments))
            raise _kind_of(error)(f"{self.label} on inputs {found}: {one_line(error)}") from error


def _kind_of(error: Exception) -> type[Exception]:
    if isinstance(error, MemoryError) or _BEYOND_ADDRESSING.search(str(error)):
        return MemoryError
    return TypeError if isinstance(error, TypeError) else ValueError


def _summary(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__


class Program:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[Any]) -> None:
        """An output is the name of a value, or a constant."""
        self._outputs = outputs
        needed = {name for name in outputs if isinstance(name, str)}
        self._steps: list[tuple[Step, set[str]]] = []
        for step in reversed(steps):
            touched = {a for a in (*step.arguments, *step.results) if isinstance(a, str) and a}
            self._steps.append((step, touched - needed))
            needed |= touched
        self._steps.reverse()

    @ieee_defaults
    def views(self, feeds: Mapping[str, Array]) -> list[Array]:
        """The outputs, which may share memory with feeds, constants and each other."""
        values = dict(feeds)
        for step, finished in self._steps:
            values.update(step.execute(values))
            for name in finished:
                del values[name]
        return [values[output] if isinstance(output, str) else output for output in self._outputs]

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Callers may write to results, so none is a view of a feed, a constant or another."""
        taken = {id(_owner(x)) for x in feeds.values()}
        views = self.views(feeds)
        results = list(views)
        for index, x in enumerate(views):
            if isinstance(x, np.ndarray) and (id(_owner(x)) in taken or not x.flags.carray):
                results[index] = x.copy()
            else:
                taken.add(id(_owner(x)))
        return results


def _owner(x: Any) -> Any:
    while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
        x = x.base
    return x
