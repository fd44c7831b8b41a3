"""Runs a part as it would be with some changes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp._messages import listing
from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.per_node.resolution import changed_by
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import FakelowpError
from fakelowp.graph.nodes import moves_data
from fakelowp.graph.passes.marks.rounding_marks import mark
from fakelowp.kernels import get_kernels
from fakelowp.ops.core.binding import Unrounded
from fakelowp.testing.mismatch.changes import Change, Skip
from fakelowp.testing.mismatch.parts import Part, count_differing
from fakelowp.testing.mismatch.products import Product

_NOT_IN_RULES = "saturate_constants", "tf32_rounding"


@dataclass(frozen=True)
class Hypothesis:
    """The `changes` hold for the nodes of these `names`, or if there are none, for all."""

    changes: tuple[Change, ...] = ()
    names: tuple[str, ...] = ()

    @property
    def settings(self) -> dict[str, Any]:
        return {name: x for change in self.changes for name, x in change.settings.items()}

    @property
    def is_profile(self) -> bool:
        return all(change.is_profile for change in self.changes)

    @property
    def can_be_confined(self) -> bool:
        """Whether it can hold for only some of a part's nodes."""
        return self.is_profile and self.settings.keys().isdisjoint(_NOT_IN_RULES)

    def adds_to(self, other: "Hypothesis") -> bool:
        """Whether it is the other one, with settings that are not needed."""
        mine, theirs = self.settings, other.settings
        has_theirs = all(name in mine and mine[name] == x for name, x in theirs.items())
        return self.is_profile and other.is_profile and has_theirs

    def changed(self, profile: Profile) -> Profile:
        settings = self.settings
        if whole := {name: settings.pop(name) for name in _NOT_IN_RULES if name in settings}:
            profile = replace(profile, **whole)
        if not settings:
            return profile
        rule = Rule(Select(name=self.names), **settings)
        is_plain = not self.names and not profile.rules
        return changed_by(profile, [rule]) if is_plain else profile.with_rules(rule)

    def results(self, part: Part, values: Mapping[str, Any]) -> list[Array]:
        """The results with the changes; ValueError if the part or its profile refuses them."""
        original, part = part, part.under(self.changed)
        for change in (change for change in self.changes if change.needs_product):
            if (product := Product.of(part, values)) is None:
                raise ValueError("the change is for a lone product")
            if change.operands:
                part, values = change.operands(product).as_part()
        if any(change.in_float64 for change in self.changes):
            product = Product.of(part, values)
            assert product is not None
            return [product.in_float64()]
        at_edges = any(change.at_edges for change in self.changes)
        if at_edges:
            computing = [node for node in original.nodes if not moves_data(node)] or original.nodes
            first, last = original.numerics_of(computing[0]), original.numerics_of(computing[-1])
            values = {name: _rounded(values[name], first.load) for name in part.reads}
            part = replace(part, open_edges=False)
        with _skipping(part, [skip for change in self.changes for skip in change.skips]):
            results = list(part.compile()(values).values())
        return [_rounded(y, last.storage) for y in results] if at_edges else results

    @property
    def in_short(self) -> str:
        return " and ".join(
            f"{change.words} ({change})" if change.words and change.is_profile else str(change)
            for change in self.changes
        )

    def __str__(self) -> str:
        where = f" in {listing(list(map(repr, self.names)))}" if self.names else ""
        settings = f"equal with {' and '.join(map(str, self.changes))}{where}"
        if not all(change.words for change in self.changes):
            return settings
        words = f"every difference is {' and '.join(change.words for change in self.changes)}"
        return f"{words} ({settings})" if self.is_profile else words


class Evidence(NamedTuple):
    """A part, its inputs, and the device's results in the order of its outputs."""

    part: Part
    values: Mapping[str, Any]
    found: Sequence[Array]

    def results(self, hypothesis: Hypothesis) -> list[Array]:
        """The results in the device's dtypes, in which a kept value may have been saved."""
        pairs = zip(hypothesis.results(self.part, self.values), self.found, strict=True)
        return [y.astype(x.dtype, copy=False) if is_float(y.dtype) else y for y, x in pairs]

    def misses(self, hypothesis: Hypothesis) -> int | None:
        """How many elements the hypothesis gets wrong; None if its changes cannot be made here."""
        try:
            return count_differing(self.found, self.results(hypothesis))
        except (FakelowpError, ValueError):
            return None


def _rounded(x: Any, to: Conversion) -> Any:
    is_float32 = isinstance(x, np.ndarray) and x.dtype == np.float32
    return get_kernels("native").round(x, to) if is_float32 else x


@contextmanager
def _skipping(part: Part, skips: Sequence[Skip]) -> Iterator[None]:
    """Marks the nodes as steps of one kernel, for as long as the block lasts."""
    before = {node: dict(node.metadata_props) for node in part.offloaded} if skips else {}

    def is_skipped(value: ir.Value | None) -> bool:
        inside = value is not None and value.producer() in before
        return ("between" if inside else "inputs") in skips

    for node in before:
        inputs = tuple(i for i, value in enumerate(node.inputs) if is_skipped(value))
        is_result = any(value in part.outputs for value in node.outputs)
        mark(node, Unrounded(inputs, ("results" if is_result else "between") in skips))
    try:
        yield
    finally:
        for node, metadata in before.items():
            node.metadata_props.clear()
            node.metadata_props.update(metadata)
