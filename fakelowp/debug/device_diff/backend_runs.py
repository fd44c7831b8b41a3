"""Compares a backend with its reference: the profile, or another backend.

Every node runs alone on both, on the reference's inputs, so a fault has no victims. That cannot
show what a compiler does across nodes, so each region also runs whole, as in a Session. If it still
differs without the nodes that differ alone, it is narrowed down to the groups that do.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from fakelowp._batches import Feeds, Progress
from fakelowp._messages import counted
from fakelowp.arithmetic.catalog import ProfileLike
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.debug.analysis.measures import Tolerance, is_numeric
from fakelowp.debug.analysis.survey import NodeFigures
from fakelowp.debug.device_diff import differences
from fakelowp.debug.device_diff.differences import Depths, Difference, named, relative_error, rerun
from fakelowp.debug.device_diff.narrowing import smallest_group
from fakelowp.errors import BackendError, FakelowpError
from fakelowp.graph.backends import Backend, ignores_profile, is_built_in
from fakelowp.graph.control_flow.steps import recording_decisions
from fakelowp.graph.foreign import is_supported
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import leaves_draws_open, name_of, operator_objection, reads
from fakelowp.graph.passes.partition import partition
from fakelowp.graph.passes.placement import place
from fakelowp.graph.runtime.feeds import checked_feeds, describe_input
from fakelowp.graph.runtime.program import Program
from fakelowp.testing.compare.comparison import proves_nothing
from fakelowp.testing.compare.reach import reached_by_backend
from fakelowp.testing.mismatch.parts import Compiled, Part, Values
from fakelowp.testing.mismatch.search import Explainer

_MOST_GROUPS = 16


class Sides(NamedTuple):
    """All that a worker process needs."""

    model: ModelLike
    profile: ProfileLike | None
    backend: Backend
    reference: Backend
    keep_fp32: tuple[Select, ...]

    @property
    def against(self) -> str:
        """What reports call the reference."""
        if is_built_in(self.reference):
            return "native" if self.backend.name == "reference" else "the reference"
        is_namesake = self.reference.name == self.backend.name
        return f"the other {self.reference.name}" if is_namesake else self.reference.name


@dataclass
class Batch:
    """`differing` names the nodes of each difference. `excess` is that of the model's outputs."""

    rows: list[NodeFigures] = field(default_factory=list)
    differing: set[tuple[str, ...]] = field(default_factory=set)
    has_run: bool = False
    has_numbers: bool = False
    excess: float = 0


class BackendComparison:
    def __init__(self, sides: Sides, tolerance: Tolerance | None) -> None:
        self.sides, self._tolerance = sides, tolerance
        self.model = load_model(sides.model)
        self.unjudged: list[ir.Node] = []
        self._place()
        self._order = {node: index for index, node in enumerate(self.placement.targets)}
        self._readers = defaultdict[ir.Value, set[ir.Node]](set)
        for node in self._order:
            for value in reads(node):
                self._readers[value].add(node)
        self.regions = [self._part(region.nodes) for region in partition(self.placement.targets)]
        # Kept from batch to batch, so that a backend which holds on to old inputs shows it.
        self._runs: dict[tuple[Part, int], Compiled] = {}
        self._explainer = Explainer()
        self.differences: dict[tuple[str, ...], Difference] = {}
        self.depths = Depths()
        self.remarks = differences.remarks_on(self.placement)

    def _place(self) -> None:
        """Nodes that cannot be compared get a target, and so regions, of their own."""
        sides = self.sides
        placed, other = sides.backend, sides.reference
        if is_built_in(placed) and not is_built_in(other):  # Only ours take a profile's rules.
            placed, other = other, placed
        self.placement = place(
            self.model, sides.profile, placed, keep_fp32=sides.keep_fp32, as_stored=True
        )
        targets = self.placement.targets
        apart = {target: replace(target) for target in targets.values() if target}
        for node, target in targets.items():
            part = Part(self.model, self.placement, [node], [])
            if is_built_in(other):
                is_known = not any(
                    operator_objection(n, part.profile_of(n)) for n in part.offloaded
                )
            else:
                asked = {node: target} if target else part.targets
                is_known = all(is_supported(other, n, t.profile) for n, t in asked.items() if t)
            if part.offloaded and (not is_known or leaves_draws_open(node)):
                targets[node] = target and apart[target]
                self.unjudged.append(node)

    def _part(self, nodes: Iterable[ir.Node]) -> Part:
        members = set(nodes)
        ordered = sorted(members, key=self._order.__getitem__)
        outputs = [
            value
            for node in ordered
            for value in node.outputs
            if value.is_graph_output() or self._readers[value] - members
        ]
        return Part(self.model, self.placement, ordered, outputs)

    def is_judged(self, part: Part) -> bool:
        return bool(part.offloaded) and part.nodes[0] not in self.unjudged

    def _compile(self, part: Part, backend: Backend) -> Compiled:
        """What cannot be compared runs, for both sides, where it was placed."""
        return (part.on(backend) if self.is_judged(part) else part).compile()

    def _compiled(self, region: Part, backend: Backend) -> Compiled:
        if (key := (region, id(backend))) not in self._runs:
            self._runs[key] = self._compile(region, backend)
        return self._runs[key]

    def check(self, feeds: Feeds, progress: Progress | None = None) -> Batch:
        graph, batch = self.model.graph, Batch()
        values = checked_feeds([describe_input(value) for value in graph.inputs], feeds)
        singles = {node: self._part([node]) for region in self.regions for node in region.nodes}
        outputs = [name_of(value) for value in graph.outputs if value.producer()]
        program = Program(list(singles.values()), outputs)
        if self._tolerance:
            batch.excess = self._excess(self._tolerance, values, outputs)
        drifted = dict(values)  # The backend's own run, a node at a time.
        on_host = self.placement.host_nodes
        for region in self.regions:
            with recording_decisions() as decisions:
                wanted, found = self._both(region, values)
            differs = self._text(region, found, wanted) is not None
            inside = {name: values[name] for name in region.reads} if differs else {}
            for node in region.nodes:
                if progress:
                    progress("comparing nodes", len(batch.rows), len(singles))
                results, on_backend = self._check_node(singles[node], values, drifted, batch)
                # Whatever leaves the region passes on as the reference's whole region gives it.
                passed = results | {name: wanted[name] for name in results.keys() & wanted.keys()}
                inside |= passed if differs else {}
                program.advance(singles[node], values, passed)
                program.advance(
                    singles[node], drifted, passed if on_backend is results else on_backend
                )
            if differs:
                self._check_groups(region, inside, found, wanted, batch)
            if self.is_judged(region) and reached_by_backend(region.nodes, on_host, decisions):
                batch.has_run = True
                batch.has_numbers |= not proves_nothing(differences.numbers_in(wanted.values()))
        batch.has_numbers &= not proves_nothing(differences.numbers_in(program.outputs_in(values)))
        return batch

    def _both(self, region: Part, values: Values) -> tuple[Values, Values]:
        wanted = self._compiled(region, self.sides.reference)(values)
        if not self.is_judged(region):
            return wanted, wanted
        return wanted, self._compiled(region, self.sides.backend)(values)

    def _excess(self, tolerance: Tolerance, feeds: Values, outputs: list[str]) -> float:
        program = Program(self.regions, outputs)

        def run(backend: Backend) -> Values:
            results = program.views(
                feeds,
                lambda part, values: self._compiled(part, backend)(values),
            )
            return dict(zip(outputs, results, strict=True))

        wanted = run(self.sides.reference)
        try:
            found = run(self.sides.backend)
        except BackendError:
            raise
        except FakelowpError:
            return math.inf  # The host cannot go on from what the backend gave.
        same_dtypes = all(found[n].dtype == x.dtype for n, x in wanted.items() if is_numeric(x))
        return tolerance.excess(found, wanted) if same_dtypes else math.inf

    def _check_node(
        self, part: Part, values: Values, drifted: Values, batch: Batch
    ) -> tuple[Values, Values]:
        """Its results on the reference, and in the backend's own run."""
        run = self._compile(part, self.sides.reference)
        found = wanted = run(values)
        if self.is_judged(part):
            run = self._compile(part, self.sides.backend)
            found = run(values)
            text = self._text(part, found, wanted)
            self.depths.note(part, values, text is not None)
            if text is None:
                found = wanted
            elif not self._check_inside(part, values, wanted, batch):
                self._add(part, values, found, wanted, text, batch)
        on_backend = rerun(run, part, drifted, values, found)
        accumulated, own = relative_error(on_backend, wanted), relative_error(found, wanted)
        batch.rows.append(differences.row_of(part, wanted, accumulated, own))
        return wanted, on_backend

    def _check_inside(self, part: Part, values: Values, wanted: Values, batch: Batch) -> bool:
        """Gives the backend one node at a time of control flow that the executor steers."""
        (outer,), on_reference, has_found = part.nodes, part.on(self.sides.reference), False
        bodies = on_reference.placement.bodies.values() if outer in self.placement.opened else ()
        for node in (node for body in bodies for node, target in body.items() if target):
            found = on_reference.on(self.sides.backend, [node]).execute(values)
            if text := self._text(part, found, wanted):
                text = f"with only this node of {outer.name!r} on the backend, {text}"
                self._add(part, values, found, wanted, text, batch, [node])
                has_found = True
        batch.differing |= {(outer.name or "",)} if has_found else set()
        return has_found

    def _check_groups(
        self, region: Part, values: Values, found: Values, wanted: Values, batch: Batch
    ) -> None:
        def trial(nodes: Sequence[ir.Node]) -> tuple[Part, Values, Values, str | None]:
            part = self._part(nodes)
            found, wanted = (
                part.on(b).execute(values) for b in (self.sides.backend, self.sides.reference)
            )
            return part, found, wanted, self._text(part, found, wanted)

        def differs(nodes: Sequence[ir.Node]) -> bool:
            return len(nodes) > 1 and trial(nodes)[3] is not None

        rest = [node for node in region.nodes if (node.name,) not in batch.differing]
        for _ in range(_MOST_GROUPS):
            if not differs(rest):
                break
            part, *results, text = trial(smallest_group(rest, differs))
            if text is None:
                break
            together = f"{named(part.nodes)} differ when they run together, though not alone"
            self._add(part, values, results[0], results[1], f"{together}: {text}", batch)
            rest = [node for node in rest if node not in part.nodes]
        else:
            self.remarks.append(f"the search of a region ended after {_MOST_GROUPS} groups")
        if len(rest) == len(region.nodes):
            text = (
                f"the region of {named(rest)} differed, but not when it was compiled and run again,"
                f" so it depends on more than its inputs: {self._text(region, found, wanted)}"
            )
            self._add(region, values, found, wanted, text, batch, explains=False)

    def _text(self, part: Part, found: Values, wanted: Values) -> str | None:
        return None if found is wanted else next(_texts(part, found, wanted), None)

    def _add(
        self,
        part: Part,
        values: Values,
        found: Values,
        wanted: Values,
        text: str,
        batch: Batch,
        suspects: Sequence[ir.Node] = (),
        explains: bool = True,
    ) -> None:
        suspects = suspects or part.nodes
        names = tuple(node.name or "" for node in suspects)
        batch.differing.add(names)
        if names in self.differences:
            return
        inputs = {name: values[name] for name in part.reads}
        error = relative_error(found, wanted) if _layouts(found) == _layouts(wanted) else math.inf
        difference = Difference(part, inputs, text, error, suspects[-1], suspects)
        if explains and _layouts(found) == _layouts(wanted):
            difference = self._explained(difference, found, wanted)
        self.differences[names] = difference

    def _explained(self, difference: Difference, found: Values, wanted: Values) -> Difference:
        """Against another backend, either may be the one that departs from the profile."""
        part, inputs, sides = difference.part, difference.inputs, self.sides
        is_ours = not any(
            operator_objection(node, part.profile_of(node)) for node in part.offloaded
        )
        if (
            not is_ours
            or ignores_profile(sides.backend)
            or not all(map(is_numeric, found.values()))
        ):
            return difference
        explanation = self._explainer.explain(part, inputs, found, sides.backend)
        difference = replace(difference, explanation=explanation)
        if is_built_in(sides.reference) and explanation.mismatches:
            return difference.saying(explanation)
        other = self._explainer.explain(part, inputs, wanted, sides.reference)
        return difference.saying(
            *(
                f"{name}, against the profile: {told}"
                if told.mismatches
                else f"{name} has the profile's bits"
                for name, told in ((sides.backend.name, explanation), (sides.against, other))
                if str(told)
            )
        )


def _layouts(values: Values) -> list[Any]:
    return [(x.dtype, x.shape) if hasattr(x, "dtype") else None for x in values.values()]


def _texts(part: Part, found: Values, wanted: Values) -> Iterator[str]:
    for value in part.outputs:
        where = f"in {value.name!r}, " if len(part.outputs) > 1 else ""
        x, y = found[name_of(value)], wanted[name_of(value)]
        xs, ys = (z if isinstance(z, list) else [] if z is None else [z] for z in (x, y))
        if len(xs) != len(ys):
            yield f"{where}{counted(len(xs), 'tensor')} instead of {len(ys)}"
        for x, y in zip(xs, ys, strict=False):
            if x.dtype != y.dtype:
                yield f"{where}the dtype {x.dtype} instead of {y.dtype}"
            elif text := differences.described(x, y, differences.format_of(part, value)):
                yield where + text
