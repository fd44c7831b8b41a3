"""What one error alone does to the outputs: the baseline runs with only that error put in."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from fakelowp.arithmetic.formats import Format, Narrowing
from fakelowp.debug.comparison_run import ComparisonRun, Stage, Values
from fakelowp.debug.measures import Tolerance, is_numeric
from fakelowp.debug.survey import Suspect
from fakelowp.graph.nodes import constant_of, name_of, operator_of
from fakelowp.kernels import native
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Array
from fakelowp.ops.arrays import ArrayLike

_Item = TypeVar("_Item")
_MOST_RUNS = 48


def worst_first(
    items: Sequence[_Item], effect: Callable[[Sequence[_Item]], float], limit: int, floor: float
) -> list[tuple[_Item, float]]:
    """Up to `limit` items whose effect exceeds `floor`, found by halving the worst group."""
    groups, runs = [(-effect(items), 0, len(items))] if items else [], 0
    found: list[tuple[_Item, float]] = []
    while groups and len(found) < limit:
        negated, first, end = heapq.heappop(groups)
        if -negated <= floor or (runs > _MOST_RUNS and found):
            break
        if end - first == 1:
            found.append((items[first], -negated))
            continue
        for low, high in (first, (first + end) // 2), ((first + end) // 2, end):
            heapq.heappush(groups, (-effect(items[low:high]), low, high))
            runs += 1
    return sorted(found, key=lambda pair: -pair[1])


class Injector:
    def __init__(
        self,
        run: ComparisonRun,
        feeds: Mapping[str, ArrayLike],
        wanted: Values,
        tolerance: Tolerance,
    ) -> None:
        self._run, self._feeds, self._wanted, self._tolerance = run, feeds, wanted, tolerance
        self._profile = run.settings.profile

    @ieee_defaults
    def effect(self, suspects: Sequence[Suspect]) -> float:
        sources = {s.source: s for s in suspects if s.source}
        by_stage = {s.stage: s for s in suspects if not s.source}

        def execute(stage: Stage, values: Values) -> Values:
            suspect, operator = by_stage.get(stage.name), operator_of(stage.node)
            if (
                suspect
                and suspect.cause != "underflow"
                and (
                    suspect.cause != "rounding"
                    or (operator and (operator.operands or operator.variants))
                )
            ):
                return stage.tested.execute(values)
            spoilt = (
                [value for value in stage.region.inputs if value.name in sources]
                if stage.emulated
                else []
            )
            results = (
                self._with_sources(stage, values, spoilt, sources)
                if spoilt
                else stage.baseline.execute(values)
            )
            return (
                {name: self._spoil(x, suspect) for name, x in results.items()}
                if suspect
                else results
            )

        try:
            return self._tolerance.excess(self._run.outputs(self._feeds, execute), self._wanted)
        except ValueError:  # The error has sent an index out of range.
            return np.inf

    def _with_sources(
        self,
        stage: Stage,
        values: Values,
        spoilt: Sequence[ir.Value],
        sources: Mapping[str, Suspect],
    ) -> Values:
        changed = {}
        for value in spoilt:
            constant, suspect = constant_of(value), sources[name_of(value)]
            x = values[name_of(value)] if constant is None else constant
            changed[name_of(value)] = self._spoil(
                x, suspect, constant is not None and self._profile.saturate_constants
            )
        with _as_inputs(spoilt):
            step = stage.compiled(stage.native(self._run.settings.baseline))
        return step.execute(values | changed)

    def _spoil(self, x: Array, suspect: Suspect, saturate: bool = False) -> Array:
        """Does only the harm that the cause names."""
        if not is_numeric(x) or x.dtype != np.float32:
            return x
        format = self._profile.storage
        if suspect.cause == "rounding":
            return native.round(x, Narrowing(Format(8, format.mantissa_bits), saturate=False))
        harmed = (
            np.abs(x) < format.smallest_normal
            if suspect.cause == "underflow"
            else np.isfinite(x) & (np.abs(x) > format.max)
        )
        return np.where(
            harmed, native.round(x, Narrowing(format, saturate or self._profile.saturate)), x
        )


@contextmanager
def _as_inputs(values: Sequence[ir.Value]) -> Iterator[None]:
    """So that a step compiled meanwhile takes these constants as feeds."""
    tensors = [value.const_value for value in values]
    try:
        for value in values:
            value.const_value = None
        yield
    finally:
        for value, tensor in zip(values, tensors, strict=True):
            value.const_value = tensor
