"""One pass over a model, which measures every node and names the suspects among them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp.arithmetic.formats import Format, is_float
from fakelowp.debug.comparison_run import ComparisonRun, Stage, Values
from fakelowp.debug.measures import (
    as_floats,
    coarsest_step,
    distance,
    is_numeric,
    largest_magnitude,
    relative_error,
)
from fakelowp.graph.backends import KernelBackend
from fakelowp.graph.loading import CONSTANT_NODE
from fakelowp.graph.nodes import MODULE_PATH, constant_of, name_of, operator_of
from fakelowp.kernels import native
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Array
from fakelowp.ops.arrays import ArrayLike
from fakelowp.testing.comparison import compare

Cause = Literal["overflow", "underflow", "cancellation", "accumulation", "rounding", "mismatch"]

_ORDINARY_STEPS = 4  # What rounding a node's inputs and result can cost without any amplification.
_CANCELLED_STEPS, _CANCELLED_SHARE = 16, 0.25
_SUMS = {"Add", "Mean", "ReduceMean", "ReduceSum", "Sub", "Sum"}
_WHOLE = {"Cast", "Ceil", "Floor", "Round"}
_SAMPLE = 4096


class NodeError(NamedTuple):
    """Errors are the largest difference from the baseline, over the largest magnitude there.

    `smallest` is the least non-zero magnitude in a sample of the baseline's values.
    """

    node: str
    op_type: str
    module: str
    accumulated: float
    own: float
    smallest: float
    largest: float


class Suspect(NamedTuple):
    """`source` names the constant or input at fault; then `stage` is the first that reads it."""

    stage: str
    cause: Cause
    values: str
    source: str | None = None


@dataclass
class Survey:
    nodes: list[NodeError] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    # Values beyond the storage format's range, in either direction.
    unstorable: set[str] = field(default_factory=set)
    # By stage: its error when its inputs are rounded, in steps of the format.
    sensitivity: dict[str, float] = field(default_factory=dict)
    tested: Values = field(default_factory=dict)
    baseline: Values = field(default_factory=dict)


def source_name(value: ir.Value) -> str:
    return value.metadata_props.get(CONSTANT_NODE) or name_of(value)


@ieee_defaults
def survey(
    run: ComparisonRun, feeds: Mapping[str, ArrayLike], thorough: bool = False, last: bool = False
) -> Survey:
    """Only a `thorough` one looks for harm to a tensor's small elements. The `last` one
    frees what it compiles as it goes."""
    surveyor = _Surveyor(run, thorough)
    baseline = run.start(feeds)
    tested = dict(baseline)
    for stage in run.stages:
        wanted, found = stage.baseline.execute(baseline), stage.tested.execute(tested)
        surveyor.inspect(stage, baseline, wanted, found)
        run.advance(stage, baseline, wanted)
        run.advance(stage, tested, found)
        if last:
            stage.release()
    surveyor.result.tested, surveyor.result.baseline = (
        {name: v[name] for name in run.output_names} for v in (tested, baseline)
    )
    return surveyor.result


class _Surveyor:
    def __init__(self, run: ComparisonRun, thorough: bool) -> None:
        self.result, self._thorough, self._settings = Survey(), thorough, run.settings
        self._profile = run.settings.profile
        self._format = self._profile.storage
        self._rounds = self._profile != run.settings.baseline
        self._rows: dict[str, NodeError] = {}
        self._sources: set[str] = set()

    def inspect(self, stage: Stage, inputs: Values, wanted: Values, found: Values) -> None:
        numeric = {name: x for name, x in wanted.items() if is_numeric(x)}
        row = NodeError(
            stage.name,
            stage.node.op_type,
            stage.node.metadata_props.get(MODULE_PATH, ""),
            0,
            0,
            0,
            0,
        )
        if stage.emulated and self._rounds:
            self._check_sources(stage, inputs)
        foreign = not isinstance(self._settings.backend, KernelBackend) and stage.region.target
        inherited = self._rows.get(name_of(stage.region.inputs[0])) if stage.region.inputs else None
        rearranges = stage.node.op_type in (
            "Identity",
            "Reshape",
            "Squeeze",
            "Transpose",
            "Unsqueeze",
        )
        if stage.moves and any(
            name_of(value) in self.result.unstorable for value in stage.region.inputs
        ):
            self.result.unstorable.update(name for name, x in numeric.items() if is_float(x.dtype))
        if inherited and rearranges and not foreign:
            row = inherited._replace(node=row.node, op_type=row.op_type, module=row.module, own=0)
        elif numeric:
            distances = {name: distance(found[name], x) for name, x in numeric.items()}
            scales = {name: d.magnitude for name, d in distances.items()}
            row = row._replace(
                accumulated=max(d.relative for d in distances.values()),
                largest=max(scales.values()),
                smallest=min(map(_smallest, numeric.values())),
            )
            if stage.emulated and (foreign or not stage.moves):
                row = row._replace(
                    own=self._own_error(stage, inputs, numeric, scales, bool(foreign))
                )
        self.result.nodes.append(row)
        self._rows.update(dict.fromkeys(numeric, row))

    def _check_sources(self, stage: Stage, inputs: Values) -> None:
        operator = operator_of(stage.nodes[0])
        for position, value in enumerate(stage.nodes[0].inputs):
            if value is None or value.producer() is not None or name_of(value) in self._sources:
                continue
            x = inputs[name_of(value)] if value.const_value is None else constant_of(value)
            if (
                x is None
                or not is_numeric(x)
                or not is_float(x.dtype)
                or (operator and position in operator.parameters)
            ):
                continue
            self._sources.add(name_of(value))
            if harm := self._out_of_range(
                name_of(value), as_floats(x), largest_magnitude(as_floats(x))
            ):
                self.result.suspects.append(Suspect(stage.name, *harm, name_of(value)))

    def _out_of_range(self, name: str, x: Array, largest: float) -> tuple[Cause, str] | None:
        format = self._format
        if largest > format.max:
            self.result.unstorable.add(name)
            return "overflow", _count(
                x, np.isfinite(x) & (np.abs(x) > format.max), f"beyond {format.max:.5g}"
            )
        tiny = _fading(format)
        if (
            not (self._thorough or largest < tiny)
            or not (lost := (x != 0) & (np.abs(x) < tiny)).any()
        ):
            return None
        self.result.unstorable.update([name] * (largest < tiny))
        return "underflow", _count(x, lost, f"below {tiny:.3g}, where {format} has no digits left")

    def _own_error(
        self, stage: Stage, inputs: Values, wanted: Values, scales: dict[str, float], foreign: bool
    ) -> float:
        alone = stage.tested.execute(inputs)
        own = relative_error(alone, wanted)
        if foreign and (target := stage.native(self._profile)):
            for name, x in stage.compiled(target).execute(inputs).items():
                if x.shape != alone[name].shape or not (
                    comparison := compare(alone[name], x, format=self._format)
                ):
                    detail = (
                        "another shape"
                        if x.shape != alone[name].shape
                        else str(comparison).splitlines()[1].strip()
                    )
                    self._suspect(stage, "mismatch", detail)
                    return own
        if stage.moves or not self._rounds:
            return own

        self.result.sensitivity[stage.name] = own / self._format.eps
        victim = any(name_of(value) in self.result.unstorable for value in stage.region.inputs)
        floats = {name: as_floats(x) for name, x in wanted.items() if is_float(x.dtype)}
        harms = [
            harm
            for name, x in floats.items()
            if (harm := self._out_of_range(name, x, scales[name]))
        ]
        if harms and not victim:
            self._suspect(stage, *harms[0])
        amplified = own > _ORDINARY_STEPS * self._format.eps or (
            self._thorough and stage.node.op_type in _SUMS
        )
        if not amplified or (harms and not victim and harms[0][0] == "overflow"):
            return own
        return self._amplified(stage, inputs, floats, alone, victim, own)

    def _amplified(
        self, stage: Stage, inputs: Values, wanted: Values, alone: Values, victim: bool, own: float
    ) -> float:
        """Tells what the node itself did from what the rounding of its inputs did."""
        rounded = {name_of(v): self._rounded(inputs[name_of(v)]) for v in stage.region.feeds}
        exact = stage.baseline.execute(rounded)
        proper = relative_error(alone, {name: exact[name] for name in wanted})
        operator = operator_of(stage.node)
        for name, x in wanted.items() if not victim else ():
            y, gaps = as_floats(alone[name]), np.abs(as_floats(alone[name]) - x)
            where = (
                np.unravel_index(np.nan_to_num(gaps, nan=np.inf).argmax(), x.shape)
                if x.size
                else None
            )
            detail = (
                ""
                if where is None
                else f"at {list(map(int, where))}: {y[where]:.6g} instead of {x[where]:.6g}"
            )
            if (
                ~np.isfinite(y) & np.isfinite(as_floats(exact[name]))
            ).any() or self._operands_overflow(stage, inputs):
                self._suspect(stage, "overflow", f"inside the operator, {detail}")
            elif (
                operator
                and operator.operands
                and proper > _ORDINARY_STEPS * coarsest_step(self._profile)
            ):
                self._suspect(stage, "accumulation", detail)
            elif (
                stage.node.op_type in _SUMS
                and self._cancels(gaps, x, own)
                and not _takes_a_fraction(stage.node)
            ):
                self._suspect(stage, "cancellation", detail)
                return own
        return proper

    def _operands_overflow(self, stage: Stage, inputs: Values) -> bool:
        operator = operator_of(stage.node)
        positions = operator.operands if operator else ()
        for position, format in zip(positions, self._profile.unit.inputs, strict=False):
            value = stage.node.inputs[position] if position < len(stage.node.inputs) else None
            x = None if value is None else inputs.get(name_of(value), constant_of(value))
            if x is not None and largest_magnitude(as_floats(x)) > format.max:
                return True
        return False

    def _cancels(self, gaps: Array, x: Array, own: float) -> bool:
        limit = _CANCELLED_STEPS * self._format.eps
        return own > limit or (x.size > 0 and (gaps > limit * np.abs(x)).mean() >= _CANCELLED_SHARE)

    def _rounded(self, x: Array) -> Array:
        return (
            native.round(x, self._profile.to_storage)
            if is_numeric(x) and x.dtype == np.float32
            else x
        )

    def _suspect(self, stage: Stage, cause: Cause, values: str) -> None:
        self.result.suspects.append(Suspect(stage.name, cause, values))


def _fading(format: Format) -> float:
    """Below this, a value keeps at most about two bits."""
    return min(4 * format.smallest_subnormal, format.smallest_normal)


def _smallest(x: Array) -> float:
    sample = np.abs(as_floats(x.flat[:: max(1, x.size // _SAMPLE) | 1]))
    least = float(sample.min(initial=math.inf, where=sample > 0))
    return least if math.isfinite(least) else 0


def _count(x: Array, chosen: Array, what: str) -> str:
    culprits = x[chosen]
    largest = culprits[np.abs(culprits).argmax()]
    return f"{culprits.size:,} of {x.size:,} values are {what}, such as {largest:.6g}"


def _takes_a_fraction(node: ir.Node, depth: int = 3) -> bool:
    """x - floor(x) is meant to keep the low digits; whoever rounded x lost them."""
    producers = [p for value in node.inputs if value is not None and (p := value.producer())]
    return depth > 0 and any(
        p.op_type in _WHOLE or _takes_a_fraction(p, depth - 1) for p in producers
    )
