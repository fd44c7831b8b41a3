"""Which nodes a dump can speak for, when others' dumps are missing."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fakelowp._messages import listing
from fakelowp.arithmetic.formats import is_float
from fakelowp.debug.analysis.measures import is_numeric
from fakelowp.debug.device_diff.differences import Difference, named
from fakelowp.graph.nodes import SHAPE_READERS, name_of, reads, with_nested
from fakelowp.graph.passes.placement import Placement
from fakelowp.graph.passes.selection import profile_for
from fakelowp.graph.runtime.quantized_pairs import find_pairs
from fakelowp.graph.runtime.regions import fusions_in
from fakelowp.testing.mismatch.parts import Part, Values


def stages_of(model: ir.Model, placement: Placement, dumped: Collection[str]) -> list[Part]:
    """Each node, together with those before it that the profile runs as one with it.

    A device that has saved a value from inside a fusion has not fused those nodes.
    """
    targets = placement.targets
    before: dict[ir.Node, list[ir.Node]] = {}
    skipped = set[ir.Node]()
    for node in find_pairs({n: profile_for(n, t.profile) for n, t in targets.items() if t}):
        producers = {value.producer() for value in node.inputs[:2] if value}
        before[node] = [other for other in producers if other]
    for fused in fusions_in(placement):
        inner = fused.replaced[:-1]
        if not any(value.name in dumped for node in inner for value in node.outputs):
            before[fused.chain[-1]] = fused.chain[:-1]
            skipped.update(inner)
    needed = {value for node in targets for value in reads(node)} | set(model.graph.outputs)
    return [
        Part(
            model,
            placement,
            [*before.get(node, ()), node],
            [value for value in node.outputs if value in needed or value.name in dumped],
            open_edges=True,
        )
        for node in targets
        if node not in skipped
    ]


class Suspicion:
    """Follows a run, and knows for each value without a dump what it was computed from."""

    def __init__(self) -> None:
        self.cleared = set[ir.Node]()
        self._order: dict[ir.Node, int] = {}
        self._stages: dict[str, Part] = {}  # By the names of their results that are not known.
        self._sources: dict[str, Values] = {}  # The known values that each of those comes from.
        self._unsure = set[str]()
        self._beyond_suspicion = set[str]()  # Values that have dumps, and what shapes decide.
        self._of_shapes = set[str]()

    def enter(
        self, stage: Part, values: Values, results: Values, is_exact: bool, is_emulated: bool
    ) -> None:
        """Takes in a stage that has run on `values`."""
        for node in stage.nodes:
            self._order.setdefault(node, len(self._order))
        sources: Values = {}
        for name in stage.reads:
            sources |= self._sources[name] if name in self._stages else {name: values[name]}
        for name in self._sources.keys() - values.keys():  # Nothing reads them any more.
            del self._sources[name]
        has_floats = any(is_numeric(x) and is_float(x.dtype) for x in results.values())
        reads_shape = stage.nodes[-1].op_type in SHAPE_READERS
        if reads_shape or (self._of_shapes.issuperset(stage.reads) and not has_floats):
            self._of_shapes.update(results)
            self._beyond_suspicion.update(results)
        is_sure = is_exact and is_emulated and self._unsure.isdisjoint(stage.reads)
        for name in results:
            self._stages[name], self._sources[name] = stage, sources
            if not is_sure and not reads_shape:
                self._unsure.add(name)

    def know(self, name: str, is_exact: bool) -> None:
        """From here on, the run has the device's value; or unless `is_exact`, one near it."""
        self._beyond_suspicion.add(name)
        self._stages.pop(name, None)
        self._sources.pop(name, None)
        (self._unsure.discard if is_exact else self._unsure.add)(name)

    def group(self, stage: Part, value: ir.Value) -> tuple[Part, Values, bool]:
        """The nodes that lead from known values to this one, those values, and whether the device
        had to give the same result."""
        nodes, seen, pending = set(stage.nodes), set[str](), list(stage.reads)
        while pending:
            if (name := pending.pop()) in self._stages and name not in seen:
                seen.add(name)
                nodes.update(self._stages[name].nodes)
                pending += self._stages[name].reads
        part = replace(stage, nodes=sorted(nodes, key=self._order.__getitem__), outputs=[value])
        return part, self._sources[name_of(value)], value.name not in self._unsure

    def suspects_in(self, group: Part) -> list[ir.Node]:
        """The group's nodes, without the bookkeeping of shapes and what is only measured by it."""
        needed, suspects = set(group.outputs), []
        for node in reversed(group.nodes):
            if not needed.isdisjoint(node.outputs):
                suspects.append(node)
                needed.update(v for v in reads(node) if v.name not in self._beyond_suspicion)
        return suspects[::-1]

    def clear(self, group: Part) -> None:
        """Clears a group whose dump agrees, but for its last node, whose other results may not."""
        self.cleared.update(self.suspects_in(group)[:-1])


def merged(differences: Iterable[Difference], cleared: Collection[ir.Node]) -> list[Difference]:
    """One for each fault, as far as the dumps tell them apart."""
    faults: list[tuple[list[ir.Node], list[Difference]]] = []
    for difference in map(_narrowed, differences):
        for common, members in faults:
            shared = [node for node in common if node in difference.suspects]
            if len(difference.suspects) == 1 or len(members[0].suspects) == 1:
                is_same = difference.suspects == members[0].suspects
            else:
                is_same = any(node not in cleared for node in shared)
            if is_same:
                common[:] = shared
                members.append(difference)
                break
        else:
            faults.append((list(difference.suspects), [difference]))
    return [_as_one(common, members) for common, members in faults]


def _narrowed(difference: Difference) -> Difference:
    """Charges the difference to one node, if a change in that explains it all."""
    fits = difference.explanation.fits if difference.explanation else ()
    alone = [
        node for node in with_nested(difference.suspects) if fits and fits[0].nodes == (node.name,)
    ]
    return replace(difference, suspects=alone) if alone else difference


def _as_one(common: Sequence[ir.Node], members: Sequence[Difference]) -> Difference:
    first, node = members[0], common[-1]
    suspects = list(dict.fromkeys(node for member in members for node in member.suspects))
    dumps = listing([repr(name) for member in members for name in member.part.results])
    if len(members) > 1 and len(suspects) > 1:
        where = (
            f"the dumps {dumps} differ, and all depend on {named(common)}, which no dump shows;"
            f" either the fault is there, or there are several among {named(suspects)};"
            " in the first dump, "
        )
    elif len(suspects) > 1:
        where = f"the fault is in one of {named(suspects)}, which have no dumps between them: "
    elif len(members) > 1 or len(node.outputs) > 1 or node is not first.part.nodes[-1]:
        where = f"in the {'dump' if len(members) == 1 else 'first of the dumps'} {dumps}, "
    else:
        where = ""
    merged = replace(first, text=where + first.text, node=node, suspects=suspects)
    return merged.saying(first.explanation or "")


def uncovered(placement: Placement, compared: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes that an output depends on, and no dump does."""
    outputs = [v for node in placement.targets for v in node.outputs if v.is_graph_output()]
    covered = set(_sources_of(placement, compared))
    return [node for node in _sources_of(placement, outputs) if node not in covered]


def _sources_of(placement: Placement, values: Iterable[ir.Value]) -> list[ir.Node]:
    """A shape says nothing about the elements, so the search ends there."""
    needed, nodes = set(values), []
    for node in reversed(placement.targets):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(() if node.op_type in SHAPE_READERS else reads(node))
    return nodes[::-1]
