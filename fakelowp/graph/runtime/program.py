"""The executor: steps in order, each value dropped after its last use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from fakelowp._messages import one_line
from fakelowp._types import Array
from fakelowp.errors import NodeError, NodeRangeError, NodeTypeError
from fakelowp.kernels.float_state import ieee_defaults

Values: TypeAlias = dict[str, Any]


class Executable(Protocol):
    """What a Program needs of a step."""

    @property
    def reads(self) -> Sequence[str]: ...

    @property
    def results(self) -> Sequence[str]: ...

    def execute(self, values: Mapping[str, Any]) -> Values: ...


_Step = TypeVar("_Step", bound=Executable)


@dataclass(frozen=True, eq=False)
class Step:
    """An argument is the name of a value, a ready constant, or None. An unused result is ""."""

    run: Callable[..., Sequence[Any]]
    arguments: Sequence[Any]
    results: Sequence[str]
    # Who to blame for an error; None if `run` does that itself.
    label: str | None = None
    # Whether `run` may be given arrays that have a layout but no values, to make a plan.
    traceable: bool = True

    @property
    def reads(self) -> list[str]:
        return [argument for argument in self.arguments if isinstance(argument, str)]

    def execute(self, values: Mapping[str, Any]) -> Values:
        arguments = [values[a] if isinstance(a, str) else a for a in self.arguments]
        try:
            results = self.run(*arguments)
            return {name: results[i] for i, name in enumerate(self.results) if name}
        # Operators leave it to NumPy to refuse a bad shape, axis or index.
        except (ValueError, TypeError, IndexError, ArithmeticError, MemoryError) as error:
            if self.label is None:
                raise
            # In a variable it would be a cycle with this frame, which keeps the run's arrays.
            raise _blamed(self.label, arguments, error) from error


def _blamed(label: str, arguments: Sequence[Any], error: Exception) -> Exception:
    kinds = (TypeError, NodeTypeError), (IndexError, NodeRangeError)
    kind = next((ours for theirs, ours in kinds if isinstance(error, theirs)), NodeError)
    if isinstance(error, NodeError):  # From inside control flow, whose own inputs tell little.
        return kind(f"in {label}, {error.node}", error.inputs, error.reason)
    blamed = kind(label, list(map(_summary, arguments)), one_line(error))
    return MemoryError(str(blamed)) if isinstance(error, MemoryError) else blamed


def _summary(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__


class Program(Generic[_Step]):
    def __init__(self, steps: Sequence[_Step], outputs: Sequence[Any]) -> None:
        """An output is the name of a value, or a constant."""
        self.steps, self.outputs = steps, outputs
        self._last_used_by: dict[_Step, set[str]] = {}
        needed = {name for name in outputs if isinstance(name, str)}
        for step in reversed(steps):
            touched = {*step.reads, *step.results} - {""}
            self._last_used_by[step] = touched - needed
            needed |= touched

    def advance(self, step: _Step, values: Values, results: Mapping[str, Any]) -> None:
        """Takes in a step's results, and drops what no later step reads. With this, a tool that
        looks at every value can walk through `steps` at its own pace."""
        values.update(results)
        for name in self._last_used_by[step]:
            del values[name]

    def outputs_in(self, values: Values) -> list[Any]:
        return [values[output] if isinstance(output, str) else output for output in self.outputs]

    @ieee_defaults
    def views(
        self, feeds: Mapping[str, Any], execute: Callable[[_Step, Values], Values] | None = None
    ) -> list[Any]:
        """The outputs, which may share memory with feeds, constants and each other.

        `execute` runs each step in place of the step's own method.
        """
        values = dict(feeds)
        for step in self.steps:
            self.advance(step, values, execute(step, values) if execute else step.execute(values))
        return self.outputs_in(values)

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        """The outputs, safe to write to: none is a view of a feed, a constant or another."""
        taken = {id(_owner(x)) for x in feeds.values()}
        views = self.views(feeds)
        results = list(views)
        for index, x in enumerate(views):
            if isinstance(x, np.ndarray) and (id(_owner(x)) in taken or not x.flags.carray):
                results[index] = x.copy()
            elif isinstance(x, list):
                results[index] = [tensor.copy() for tensor in x]
            else:
                taken.add(id(_owner(x)))
        return results


def _owner(x: Any) -> Any:
    while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
        x = x.base
    return x


def frozen(constant: Any) -> Any:
    """Makes a constant read-only: it serves every later run, so a caller must get a copy."""
    if isinstance(constant, np.ndarray):
        constant.flags.writeable = False
    return constant
