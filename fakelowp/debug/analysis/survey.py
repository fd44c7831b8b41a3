"""One pass over a model, which measures every node and collects the suspects among them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fakelowp._messages import one_line
from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.formats import Format, is_float
from fakelowp.debug.analysis.causes import CauseFinder, Suspect
from fakelowp.debug.analysis.losses import Loss, losses_of
from fakelowp.debug.analysis.magnitudes import Histogram, histogram_of, least_of, sample_of, summed
from fakelowp.debug.analysis.measures import Expected, Tolerance, distance, is_numeric
from fakelowp.debug.analysis.outputs.choices import Choice
from fakelowp.debug.analysis.outputs.meanings import MeaningFinder
from fakelowp.debug.analysis.paired_run import PairedRun
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.graph.nodes import name_of
from fakelowp.graph.passes.selection import module_of
from fakelowp.kernels.float_state import ieee_defaults

_NEAR_THE_LIMIT = 0.9  # T5 clamps at 1000 below fp16's largest value; others take 60000.


class NodeFigures(NamedTuple):
    """One node's errors and magnitudes: a row of `Diff.nodes`.

    Errors are the largest difference from the baseline, over the largest magnitude there.
    `smallest` is the least non-zero magnitude in a sample of the baseline's values, and
    `exponents` is a histogram of that sample. `format` is what the node under test rounds its
    result to; None if that is no float.
    """

    node: str
    op_type: str
    module: str
    accumulated: float = 0
    own: float = 0
    smallest: float = 0
    largest: float = 0
    exponents: Histogram = Histogram()
    format: Format | None = None


@dataclass
class Survey:
    nodes: list[NodeFigures] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    # Nodes with an ordinary error, most of which has a cause other than rounding.
    minor: list[Suspect] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    # Values beyond the storage format's range, in either direction.
    unstorable: set[str] = field(default_factory=set)
    # By stage: its error when its inputs are rounded, in steps of the format.
    sensitivity: dict[str, float] = field(default_factory=dict)
    tested: Values = field(default_factory=dict)
    baseline: Expected = field(default_factory=lambda: Expected({}, {}))
    # By stage, if it is thorough: the baseline's choices, such as an ArgMax's.
    choices: dict[str, Choice] = field(default_factory=dict)
    # By name, if it is thorough: values whose error changes a choice, and how large that is.
    deciding: dict[str, tuple[Array, float]] = field(default_factory=dict)
    # The stages that clamp the baseline's values at the end of their format's range.
    clamps: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # The run under test raised an error, and went on from the baseline's values.
    broke: bool = False

    def excess(self, tolerance: Tolerance, wanted: Values | None = None) -> float:
        return math.inf if self.broke else tolerance.excess(self.tested, wanted or self.baseline)


@ieee_defaults
def survey(
    run: PairedRun, feeds: Mapping[str, ArrayLike], thorough: bool = False, last: bool = False
) -> Survey:
    """Only a `thorough` one looks for harm to a tensor's small elements. The `last` one
    frees what it compiles as it goes."""
    cause_finder, meaning_finder = CauseFinder(run, thorough), MeaningFinder(run)
    result = Survey(
        suspects=cause_finder.suspects,
        minor=cause_finder.minor,
        unstorable=cause_finder.unstorable,
        sensitivity=cause_finder.sensitivity,
    )
    baseline = run.start(feeds)
    tested = dict(baseline)
    row_of: dict[str, NodeFigures] = {}
    for stage in run.stages:
        wanted, step = stage.baseline.execute(baseline), stage.tested
        try:
            is_repeat = step is stage.baseline and all(
                tested[n] is baseline[n] for n in stage.reads
            )
            found = wanted if is_repeat else step.execute(tested)
        except ValueError as error:  # An index has gone out of range, or a backend has failed.
            result.remarks += [] if result.broke else [f"the run stops: {one_line(error)}"]
            found, result.broke = wanted, True
        meaning_finder.observe(stage, baseline, wanted)
        if run.settings.follows_ties and (choice := Choice.of(stage, baseline, wanted)):
            choice = choice.following(found[choice.name])
            wanted = wanted | {choice.name: choice.result}
            result.choices |= {stage.name: choice} if thorough else {}
        if thorough:
            result.deciding |= _deciding(stage, baseline, tested, wanted, found)
        numeric = {name: x for name, x in wanted.items() if is_numeric(x)}
        row = _measured(stage, numeric, found, None if stage.foreign else row_of)
        row = row._replace(own=cause_finder.inspect(stage, baseline, numeric, row.largest))
        result.nodes.append(row)
        if _clamps_overflow(stage, baseline, row.largest):
            result.clamps.append(stage.name)
        if not thorough:
            result.losses += losses_of(stage, baseline, numeric)
        row_of.update(dict.fromkeys(numeric, row))
        run.program.advance(stage, baseline, wanted)
        run.program.advance(stage, tested, found)
        if last:
            stage.release()
    result.tested = run.as_declared(tested)
    result.baseline = meaning_finder.expected(baseline)
    result.remarks += cause_finder.remarks
    return result


def _clamps_overflow(stage: Stage, baseline: Values, largest: float) -> bool:
    """A lower bound alone, as `Max` gives, is how masks are kept finite."""
    if stage.node.op_type not in ("Clip", "Min"):
        return False
    limit = stage.format.max
    operands = (stage.value_of(value, baseline) for value in stage.node.inputs if value)
    bounds = (float(x.item()) for x in operands if x.size == 1)
    return any(_NEAR_THE_LIMIT * limit <= bound <= min(limit, largest) for bound in bounds)


def _deciding(
    stage: Stage, baseline: Values, tested: Values, wanted: Values, found: Values
) -> dict[str, tuple[Array, float]]:
    """The floats from which the stage makes integers or flags, if those have changed."""
    discrete = [name for name, x in wanted.items() if is_numeric(x) and not is_float(x.dtype)]
    if stage.moves or all(np.array_equal(found[name], wanted[name]) for name in discrete):
        return {}
    floats = {n: x for n in stage.reads if is_numeric(x := baseline[n]) and is_float(x.dtype)}
    return {name: (x, distance(tested[name], x).gap) for name, x in floats.items()}


def _measured(
    stage: Stage, wanted: Values, found: Values, row_of: Mapping[str, NodeFigures] | None
) -> NodeFigures:
    """What only rearranges a value that is in `row_of` inherits its figures."""
    name, op_type, module = stage.name, stage.node.op_type, module_of(stage.node)
    rearranges = stage.operator and stage.operator.rearranges
    if row_of and rearranges and (source := row_of.get(name_of(stage.region.inputs[0]))):
        return source._replace(node=name, op_type=op_type, module=module, own=0)
    distances = [distance(found[name], x) for name, x in wanted.items()]
    samples = list(map(sample_of, wanted.values()))
    histograms = [histogram_of(x, d.magnitude) for x, d in zip(samples, distances, strict=True)]
    has_floats = any(is_float(x.dtype) for x in wanted.values())
    return NodeFigures(
        name,
        op_type,
        module,
        accumulated=max((d.relative for d in distances), default=0),
        smallest=min(map(least_of, samples), default=0),
        largest=max((d.magnitude for d in distances), default=0),
        exponents=histograms[0] if len(histograms) == 1 else summed(histograms),
        format=stage.format if has_floats else None,
    )


def worse(a: NodeFigures, b: NodeFigures) -> NodeFigures:
    """The figures of one node over two runs."""
    smallest = min(a.smallest or b.smallest, b.smallest or a.smallest)
    return a._replace(
        accumulated=max(a.accumulated, b.accumulated),
        own=max(a.own, b.own),
        smallest=smallest,
        largest=max(a.largest, b.largest),
        exponents=summed([a.exponents, b.exponents]),
    )
