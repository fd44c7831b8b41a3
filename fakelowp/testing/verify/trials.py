"""One run of a backend against the reference."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp._messages import listing, one_line
from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import in_float32
from fakelowp.arithmetic.formats import Format, is_float
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import BackendError, MufuTableError
from fakelowp.graph.backends import Backend, get_backend, ignores_profile, is_built_in
from fakelowp.graph.control_flow.steps import recording_decisions
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import (
    declares_16_bits,
    describe,
    leaves_draws_open,
    name_of,
    operator_objection,
    with_nested,
)
from fakelowp.graph.passes.partition import Region
from fakelowp.graph.passes.placement import Placement, Target, Targets, place
from fakelowp.graph.passes.selection import profile_for
from fakelowp.graph.runtime.feeds import checked_feeds, describe_input
from fakelowp.graph.runtime.program import Program, Step
from fakelowp.graph.runtime.regions import build_program
from fakelowp.graph.runtime.stepping import step_through
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.compare.bounds import Bound
from fakelowp.testing.compare.comparison import (
    Comparison,
    Pair,
    bits_differ,
    compare,
    count_numbers,
    proves_nothing,
)
from fakelowp.testing.compare.reach import NEVER_REACHED, reached_by_backend
from fakelowp.testing.generate.shrinking import Tensors
from fakelowp.testing.mismatch.parts import Part, count_differing

# For a backend that ignores the profile: the error allowed, relative to the largest output or 1.
FLOAT32_TOLERANCE = 1e-3
# What a new program on the native backend does in its first runs, each with code of its own.
NATIVE_RUNS = "", " while planning", " in a planned run"
_NO_EVIDENCE = "every output that the backend has a part in is NaN or empty, which proves nothing"

# "unjudged": the reference refuses a node; or the bits differ, but a random node may explain that,
# or the order of a sum for which no bound is derived.
Status = Literal["passed", "failed", "inconclusive", "unjudged", "unsupported"]


class Outcome(NamedTuple):
    status: Status
    explanation: str = ""
    compared: int = 0
    # Only values differ: no exception, and the right shapes and dtypes.
    numerical: bool = False
    error: BackendError | None = None
    # It came only after the same compiled model had run on other feeds.
    after_other_runs: bool = False


class Trial:
    """A model, offloaded to a backend and to the reference in the same regions.

    `reference` is another backend to take the place of ours. The nodes that it refuses are
    `unjudged`: they run on the backend in both programs. If `native_stands_in` is set, a run that
    has the native kernels' bits passes without the slower reference.
    """

    def __init__(
        self,
        model: ModelLike,
        profile: Profile | None,
        backend: Backend | None,
        reference: Backend | None = None,
    ) -> None:
        self.model = load_model(model)
        self.inputs = [describe_input(value) for value in self.model.graph.inputs]
        self.placement = place(self.model, profile, backend, as_stored=True)
        placed = self.placement.all_targets
        self.targets = list(dict.fromkeys(filter(None, placed.values())))
        self.offloaded = [node for node, target in placed.items() if target]
        self.approximate = not reference and any(ignores_profile(t.backend) for t in self.targets)
        self._reference_backend = reference
        self._given = _every_target(self.model, profile, reference) if reference else {}
        self.unjudged = [n for n in self.offloaded if reference and not self._given.get(n)]
        self._program: Program[Step] | None = None
        self.native_stands_in = False

    @cached_property
    def _reference(self) -> Program[Step]:
        return build_program(self.model, self.on_reference(), "reference")

    @cached_property
    def _stand_in(self) -> Program[Step]:
        return build_program(self.model, self.on_reference("native"))

    def on_reference(self, kernels: str = "reference") -> Placement:
        if self._reference_backend:
            return self.placement.retargeted(lambda node, ours: self._given.get(node) or ours)
        twins = {
            target: replace(
                target,
                profile=in_float32(target.profile) if self.approximate else target.profile,
                backend=get_backend(kernels),
            )
            for target in self.targets
        }

        def twin(node: ir.Node, ours: Target) -> Target | None:
            return (
                None if operator_objection(node, profile_for(node, ours.profile)) else twins[ours]
            )

        return self.placement.retargeted(twin)

    def target_of(self, node: ir.Node) -> Target | None:
        """The target of a node of the main graph, also if the backend has only nodes inside it."""
        if node not in self.placement.opened:
            return self.placement.targets[node]
        if set(self.offloaded).isdisjoint(with_nested([node])):
            return None
        opened = self.placement.opened[node]
        if is_built_in(opened.backend):
            return opened
        # The rules that select the nodes inside are still to be applied.
        return replace(opened, profile=opened.asked.for_graph(declares_16_bits(self.model.graph)))

    def nodes_alone(self, feeds: Mapping[str, ArrayLike]) -> Iterator[tuple[Region, Tensors]]:
        """Each node that the backend has a part in, with the inputs that the reference gives it."""
        checked = checked_feeds(self.inputs, feeds)
        for region, inputs in step_through(self.model, self.on_reference(), checked):
            if target := self.target_of(region.nodes[0]):
                yield replace(region, target=target), inputs

    def part(self, region: Region) -> "Trial":
        """The trial of one offloaded node. A whole model keeps its state from earlier runs."""
        graph, target = self.model.graph, self.target_of(region.nodes[0])
        is_whole = region.feeds == list(graph.inputs) and region.outputs == list(graph.outputs)
        if not target or is_whole:
            return self
        model = region.to_model(self.model.opset_imports)
        return Trial(model, target.profile, target.backend, self._reference_backend)

    def blamed(self, node: ir.Node, inputs: Tensors) -> list[ir.Node]:
        """For a node that differs: itself, or if the executor steers it, those inside that change
        its results when only they are on the backend."""
        if node not in self.placement.opened:
            return [node]
        on_reference, placed = self.on_reference(), self.placement.all_targets

        def results(suspect: ir.Node | None) -> list[Array]:
            placement = on_reference.retargeted(lambda n, old: placed[n] if n is suspect else old)
            part = Part(self.model, placement, [node], [v for v in node.outputs if v.name])
            return [x for x in part.execute(inputs).values() if isinstance(x, np.ndarray)]

        wanted, inside = results(None), filter(placed.get, with_nested([node]))
        return [inner for inner in inside if count_differing(results(inner), wanted)] or [node]

    def expected(self, feeds: Mapping[str, ArrayLike]) -> list[Array]:
        return self._reference(checked_feeds(self.inputs, feeds))

    def run(
        self, feeds: Mapping[str, ArrayLike], bounds: Sequence[Bound | None] | None = None
    ) -> Outcome:
        """Runs both sides. Bad feeds raise; whatever goes wrong in the backend is a failure."""
        if not self.targets:
            return Outcome("unsupported", "no node is offloaded, so there is nothing to verify")
        outcome = self._compared(feeds, bounds)
        random = list(filter(leaves_draws_open, self.placement.targets))
        if not outcome.numerical or not random:
            return outcome
        for region, inputs in self.nodes_alone(feeds):
            (node,) = region.nodes
            if node not in random and (alone := self.part(region).run(inputs)).status == "failed":
                return alone._replace(explanation=f"{describe(node)}: {alone.explanation}")
        return Outcome("unjudged", f"node {random[0].name!r} is random, so no two runs agree")

    def _compared(
        self, feeds: Mapping[str, ArrayLike], bounds: Sequence[Bound | None] | None
    ) -> Outcome:
        stands_in = self.native_stands_in and not bounds
        with recording_decisions() as decisions:
            reference = self._stand_in if stands_in else self._reference
            expected = reference(checked_feeds(self.inputs, feeds))
        names = list(map(name_of, self.model.graph.outputs))
        check_comparable(names, expected)
        try:
            runs = list(self._runs(checked_feeds(self.inputs, feeds)))
        except (ImportError, MemoryError, MufuTableError):
            raise
        except BackendError as error:
            return Outcome("failed", str(error), error=error)
        except Exception as error:
            return Outcome(
                "failed", f"the backend raised {type(error).__name__}: {one_line(error)}"
            )

        if stands_in and any(map(_differs, runs[-1][1], expected)):
            expected = self.expected(feeds)  # Only the reference may blame a backend.
        format = comparison_format(self.targets[0].profile)
        for when, actual in runs:
            for index, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
                bound = bounds[index] if bounds else None
                if problem := difference(found, wanted, format, self.approximate, bound):
                    explanation = f"output {names[index]!r}{when}: {problem}"
                    only_values = _layout(found) == _layout(wanted)
                    return Outcome("failed", explanation, numerical=only_values)
        if bounds and (count := _beyond_judging(runs[-1][1], expected, bounds)):
            why = f"the bits of {count:,} elements differ, and their bounds are too wide to judge"
            return Outcome("inconclusive", why, numerical=True)
        if self.unjudged:
            refused = listing(list(map(describe, self.unjudged)))
            return Outcome("unjudged", f"the reference does not support {refused}")
        reached = reached_by_backend(self.placement.targets, self.placement.host_nodes, decisions)
        evidence = [x for name, x in zip(names, expected, strict=True) if name in reached]
        if proves_nothing(evidence):
            return Outcome("inconclusive", _NO_EVIDENCE if reached else NEVER_REACHED)
        return Outcome("passed", compared=sum(map(count_numbers, evidence)))

    def _runs(self, feeds: Mapping[str, Array]) -> Iterator[tuple[str, list[Array]]]:
        def copies() -> dict[str, Array]:
            """Copies the feeds, so that a backend which writes to them cannot spoil the case."""
            return {name: x.copy() for name, x in feeds.items()}

        is_planned = any(makes_plans(target.backend) for target in self.targets)
        if is_planned and self._program:
            # Only a plan that was made on other values shows whether it has kept any of them.
            yield " after other inputs", self._program(copies())
            self._program = None
        program = self._program = self._program or build_program(self.model, self.placement)
        for when in NATIVE_RUNS if is_planned else [""]:
            yield when, program(copies())


def _every_target(model: ir.Model, profile: Profile | None, backend: Backend) -> Targets:
    """Each node's target, also inside control flow that the backend takes whole."""
    placement = place(model, profile, backend, as_stored=True)
    return Part(model, placement, list(placement.targets), []).targets


@ieee_defaults
def _beyond_judging(
    actual: Sequence[Array], expected: Sequence[Array], bounds: Sequence[Bound | None]
) -> int:
    """How many elements have neither the expected bits nor a bound that says anything."""
    return sum(
        int((bits_differ(found, wanted) & ~bound.judged).sum())
        for found, wanted, bound in zip(actual, expected, bounds, strict=True)
        if bound
    )


def makes_plans(backend: Backend) -> bool:
    return backend == get_backend("native")


def comparison_format(profile: Profile | None) -> Format | None:
    """The format in whose steps a difference is told; None for that of the output's dtype."""
    return profile.storage if profile and profile.dtypes != "declared" else None


def _differs(found: Array, wanted: Array) -> bool:
    return difference(found, wanted, None, approximate=False) is not None


def _layout(x: Array) -> str:
    return f"{x.dtype}{list(x.shape)}"


def check_comparable(names: Iterable[str], outputs: Iterable[object]) -> None:
    for name, x in zip(names, outputs, strict=True):
        if not isinstance(x, np.ndarray) or x.dtype.kind in "OSUc":
            raise TypeError(
                f"the output {name!r} is not a tensor of real numbers,"
                " so its bits cannot be compared"
            )


def difference(
    found: Array,
    wanted: Array,
    format: Format | None,
    approximate: bool,
    bound: Bound | None = None,
) -> str | None:
    if _layout(found) != _layout(wanted):
        return f"{_layout(found)} instead of {_layout(wanted)}"
    if not bound and found.tobytes() == wanted.tobytes():
        return None
    if bound and is_float(wanted.dtype):
        comparison = bound.check(found)
    elif approximate and is_float(wanted.dtype):
        comparison = _roughly(found, wanted)
    else:
        comparison = compare(found, wanted, format=format)
    return None if comparison.ok else str(comparison)


@ieee_defaults
def _roughly(found: Array, wanted: Array) -> Comparison:
    pair = Pair(found, wanted, None)
    largest = np.abs(pair.expected).max(initial=1, where=np.isfinite(pair.expected))
    limit = FLOAT32_TOLERANCE * largest
    close = np.abs(pair.actual - pair.expected) <= limit
    return pair.judge(pair.differs & ~close, f"by more than {limit:.3g}")
