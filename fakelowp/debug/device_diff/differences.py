"""What a comparison of bits has found, and how that becomes findings and rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from fakelowp._messages import counted, listing
from fakelowp._types import Array
from fakelowp.arithmetic.formats import DTYPE_FORMATS, FP32, Format, is_float
from fakelowp.arithmetic.per_node.rules import describe_unmatched
from fakelowp.debug.analysis.magnitudes import histogram_of, least_of, sample_of, summed
from fakelowp.debug.analysis.measures import distance, is_numeric
from fakelowp.debug.analysis.survey import NodeFigures
from fakelowp.debug.diff.findings import Finding
from fakelowp.errors import FakelowpError
from fakelowp.graph.backends import Backend
from fakelowp.graph.nodes import dtype_of
from fakelowp.graph.passes.marks.rounding_marks import unrounded_of
from fakelowp.graph.passes.placement import Placement, summarize
from fakelowp.graph.passes.selection import labels_of, module_of
from fakelowp.graph.passes.sources import source_of
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.compare.comparison import IN_THEIR_BITS, Pair
from fakelowp.testing.golden import Golden
from fakelowp.testing.mismatch.parts import NATIVE, Compiled, Part, Values, as_numbers, differing
from fakelowp.testing.mismatch.products import Product
from fakelowp.testing.mismatch.search import MismatchExplanation


@dataclass(frozen=True, eq=False)
class Difference:
    """On these `inputs`, the device's results for `part` are not its reference's.

    The fault lies in the `suspects`, and is charged to `node`. `error` is the relative one.
    """

    part: Part
    inputs: Values
    text: str
    error: float
    node: ir.Node
    suspects: Sequence[ir.Node]
    explanation: MismatchExplanation | None = None

    def as_finding(self, effect: float | None, reference: Backend = NATIVE) -> Finding:
        node, group = self.node, self.suspects if len(self.suspects) > 1 else ()
        return Finding(
            node.name or "",
            node.op_type,
            module_of(node),
            "mismatch",
            self.text,
            effect,
            partial(_golden, self.part, self.inputs, reference),
            source=source_of(node),
            phase=labels_of(node).phase,
            group=tuple(member.name or "" for member in group),
            explanation=self.explanation,
        )

    def saying(self, *sentences: object) -> "Difference":
        return replace(self, text="; ".join(filter(None, map(str, [self.text, *sentences]))))


def _golden(part: Part, inputs: Values, reference: Backend) -> Golden:
    targets = part.targets.items()
    profile = next((target.profile for _, target in targets if target), part.placement.host_profile)
    on_host = [node.name or "" for node, target in targets if not target]
    feeds = part.declared_feeds(inputs)
    return Golden.record(
        part.to_model(), feeds, profile=profile, backend=reference, keep_fp32=on_host
    )


def named(nodes: Iterable[ir.Node]) -> str:
    return listing([repr(node.name) for node in nodes])


def format_of(part: Part, value: ir.Value) -> Format:
    """What the part rounds one of its results to."""
    node = value.producer()
    assert node is not None
    if unrounded_of(node).outputs:
        return FP32
    profile, dtype = part.profile_of(node), dtype_of(value)
    declared = FP32 if dtype is None else DTYPE_FORMATS.get(dtype, FP32)
    return declared if profile.dtypes == "declared" else profile.storage


@ieee_defaults
def described(found: Array, wanted: Array, format: Format) -> str | None:
    """How two arrays differ in shape or in bits, if they do."""
    if found.shape != wanted.shape:
        return f"the shape {found.shape} instead of {wanted.shape}"
    if not (wrong := differing(found, wanted)).any():
        return None
    found, wanted = as_numbers(found), as_numbers(wanted)
    if is_float(found.dtype) != is_float(wanted.dtype) or not is_numeric(wanted):
        return f"{wrong.sum():,} of {wrong.size:,} elements differ"
    pair = Pair(found, wanted, format)
    worst, *_ = pair.worst(pair.differs)
    return f"{pair.summary(pair.differs, IN_THEIR_BITS)}, {pair.values_at(worst)}"


def numbers_in(values: Iterable[Any]) -> list[Array]:
    """The tensors of real numbers among these values, and within those that are sequences."""
    members = (x for value in values for x in (value if isinstance(value, list) else [value]))
    return list(filter(is_numeric, (as_numbers(x) for x in members if isinstance(x, np.ndarray))))


def relative_error(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> float:
    numeric = (name for name, x in wanted.items() if is_numeric(x))
    return max((_relative(found.get(name), wanted[name]) for name in numeric), default=0)


def _relative(found: Any, wanted: Array) -> float:
    if found is wanted:
        return 0
    return distance(found, wanted).relative if is_numeric(found) else math.inf


def rerun(run: Compiled, part: Part, other: Values, values: Values, results: Values) -> Values:
    """The part's results in the `other` run, given its `results` from `values`.

    A run that is beyond repair, as after a wrong index, has None for each.
    """
    if all(other[name] is values[name] for name in part.reads):
        return results
    try:
        if all(other[name] is not None for name in part.reads):
            return run(other)
    except FakelowpError:
        pass
    return dict.fromkeys(results)


def row_of(part: Part, wanted: Values, accumulated: float, own: float) -> NodeFigures:
    node, numeric = part.nodes[-1], [x for x in wanted.values() if is_numeric(x)]
    samples, tops = list(map(sample_of, numeric)), [distance(x, x).magnitude for x in numeric]
    has_floats = any(is_float(x.dtype) for x in numeric)
    return NodeFigures(
        node.name or "",
        node.op_type,
        module_of(node),
        accumulated,
        own,
        min(map(least_of, samples), default=0),
        max(tops, default=0),
        summed(map(histogram_of, samples, tops)),
        format_of(part, part.outputs[0]) if has_floats else None,
    )


def usual_format(rows: Sequence[NodeFigures]) -> Format:
    narrow = [row.format for row in rows if row.format and row.format != FP32]
    return max(dict.fromkeys(narrow), key=narrow.count, default=FP32)


class Depths:
    """The lengths of the sums in the products that agree, and in those that differ."""

    def __init__(self) -> None:
        self._agreeing: list[int] = []
        self._differing: list[int] = []

    def note(self, part: Part, values: Values, differs: bool) -> None:
        if product := Product.of(part, values):
            (self._differing if differs else self._agreeing).append(product.depth)

    def remarks(self) -> list[str]:
        """One product that differs would say nothing about k."""
        agreeing, differing = self._agreeing, self._differing
        if not agreeing or len(differing) < 2 or max(agreeing) >= min(differing):
            return []
        return [
            f"products differ only beyond k = {max(agreeing)}: up to that there are"
            f" {counted(len(agreeing), 'product')} and none differs; from k = {min(differing)}"
            f" there are {len(differing):,} and all do"
        ]


def remarks_on(placement: Placement) -> list[str]:
    remarks = []
    if hosts := placement.host_nodes:
        remarks.append(f"on the host: {summarize(hosts)}")
    if placement.unmatched_rules:
        remarks.append(describe_unmatched(placement.unmatched_rules))
    return remarks
