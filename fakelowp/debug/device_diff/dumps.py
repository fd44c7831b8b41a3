"""Judges the tensors that a device has saved.

The model runs a node at a time. Where a result has a dump, the two are compared, and the run goes
on from the dump. So each node is judged on the device's own inputs, and a fault has no victims.

Where a result has no dump, the run goes on from its own. A dump that then differs casts suspicion
on every node back to the nearest dumps. An exact explanation can single one out. Several dumps that
differ, and depend on one such node, count as one fault, unless another dump has cleared that node.

Some differences prove nothing: that of a node which is random or not emulated, and one that follows
a dump from which the device's own value cannot be told. They make the verdict inconclusive.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp._batches import Feeds, Progress
from fakelowp._messages import counted, listing
from fakelowp._types import Array
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.formats import DTYPE_FORMATS, FP32, Format, is_float
from fakelowp.arithmetic.per_node.selectors import Selectors
from fakelowp.debug.analysis.measures import Tolerance, is_numeric
from fakelowp.debug.analysis.survey import NodeFigures
from fakelowp.debug.device_diff import differences
from fakelowp.debug.device_diff.differences import Depths, Difference, named, relative_error, rerun
from fakelowp.debug.device_diff.dump_files import DumpsLike, match_dumps
from fakelowp.debug.device_diff.dump_values import DumpReader
from fakelowp.debug.device_diff.suspects import Suspicion, merged, stages_of, uncovered
from fakelowp.debug.diff.findings import SAME_BITS, Diff, Finding
from fakelowp.errors import FakelowpError, InputError
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.io.tensors.bit_patterns import DType, get_dtype
from fakelowp.graph.nodes import leaves_draws_open, moves_data, name_of
from fakelowp.graph.passes.placement import place
from fakelowp.graph.runtime.feeds import Input, checked_feeds, describe_input
from fakelowp.graph.runtime.program import Program
from fakelowp.graph.runtime.widening import declared
from fakelowp.kernels import get_kernels
from fakelowp.testing.compare.comparison import proves_nothing
from fakelowp.testing.golden import Golden
from fakelowp.testing.mismatch.parts import Part, Values, as_numbers, count_differing
from fakelowp.testing.mismatch.search import Explainer


class Saved(NamedTuple):
    """`diff`'s arguments `dumps`, `dump_names` and `dump_dtype`."""

    dumps: DumpsLike
    names: DumpsLike | None
    dtype: DType | None


def saved_tensors(dumps: DumpsLike | None, names: DumpsLike | None, dtype: object) -> Saved | None:
    if dumps is not None:
        return Saved(dumps, names, None if dtype is None else get_dtype(dtype))
    if names is not None or dtype is not None:
        raise ValueError("the names and the dtype of dumps need the dumps themselves")
    return None


class _Verdict(NamedTuple):
    """`value` is what the run goes on with, and `is_exact` says that the device had just that."""

    text: str | None
    value: Array
    is_exact: bool = True


class _Walk:
    def __init__(
        self,
        model: ModelLike,
        saved: Saved,
        profile: ProfileLike | None,
        keep_fp32: Selectors,
        tolerance: Tolerance | None,
    ) -> None:
        self.model, self._tolerance = load_model(model), tolerance
        self.placement = place(self.model, profile, "native", keep_fp32=keep_fp32, as_stored=True)
        asked = [target.asked for target in self.placement.all_targets.values() if target]
        self.profile = asked[0] if asked else get_profile(profile or DEFAULT_PROFILE)
        settled = next((t.profile for t in self.placement.all_targets.values() if t), self.profile)
        self._on_load = settled.resolve().load if settled.rounds_float32 else None
        matched = match_dumps(self.model.graph, saved.dumps, saved.names)
        self.reader, self.remarks = DumpReader(matched.by_value, saved.dtype), matched.remarks
        self.stages = stages_of(self.model, self.placement, matched.by_value)
        self.suspicion, self.depths, self._explainer = Suspicion(), Depths(), Explainer()
        self.differences: list[Difference] = []
        self.wrong_inputs: list[Finding] = []
        self.rows: list[NodeFigures] = []
        self.compared: list[ir.Value] = []
        self.coarse: list[str] = []
        self.unjudged: list[str] = []
        self.has_numbers, self.excess = False, 0.0

    def run(self, feeds: Feeds, progress: Progress | None) -> None:
        values = self._start(feeds)
        clean = dict(values)  # The profile's own run.
        outputs = [name_of(value) for value in self.model.graph.outputs if value.producer()]
        program = Program(self.stages, outputs)
        for stage in self.stages:
            if progress:
                progress("comparing nodes", len(self.rows), len(self.stages))
            run, is_exact = stage.compile(), True
            try:
                ours = run(values)
                wanted = rerun(run, stage, clean, values, ours)
            except FakelowpError:  # A wrong index, say. If the inputs cause it, it comes again.
                ours = wanted = run(clean)
                is_exact = False
            results = self._judged(stage, values, ours, is_exact)
            wanted = {name: ours[name] if x is None else x for name, x in wanted.items()}
            errors = relative_error(results, wanted), relative_error(results, ours)
            self.rows.append(differences.row_of(stage, wanted, *errors))
            program.advance(stage, values, results)
            program.advance(stage, clean, wanted)
        self.has_numbers &= not proves_nothing(differences.numbers_in(program.outputs_in(values)))

    def _start(self, feeds: Feeds) -> Values:
        """An input that is not fed is taken from its dump."""
        inputs = [describe_input(value) for value in self.model.graph.inputs]
        dumped = [wanted for wanted in inputs if wanted.name in self.reader.dumps]
        absent = {wanted.name: self._input(wanted) for wanted in dumped if wanted.name not in feeds}
        if missing := [x.name for x in inputs if x.name not in feeds and x.name not in absent]:
            raise InputError(f"neither the feeds nor the dumps have the input {listing(missing)}")
        values = checked_feeds(inputs, {**feeds, **absent})
        for name in (x.name for x in dumped if x.name in feeds and is_numeric(values[x.name])):
            fed = values[name]
            format = self._on_load.format if self._on_load else DTYPE_FORMATS.get(fed.dtype, FP32)
            dump = self.reader.read(name, fed.dtype, fed.shape, format)
            text, values[name], is_exact = self._verdict(name, dump, fed, format, True, fed)
            self.suspicion.know(name, is_exact)
            if text:
                text = f"the device's input is not the one that was fed: {text}"
                self.wrong_inputs.append(
                    Finding(name, "input", "", "mismatch", text, math.inf, partial(_no_case, name))
                )
        return values

    def _input(self, wanted: Input) -> Array:
        dtype = np.dtype(np.float32) if wanted.dtype is None else wanted.dtype
        format = self._on_load.format if self._on_load else DTYPE_FORMATS.get(dtype, FP32)
        extents = [n if isinstance(n, int) else -1 for n in wanted.shape or ()]
        is_static = wanted.shape is not None and -1 not in extents
        x = self.reader.read(wanted.name, dtype, tuple(extents) if is_static else None, format)
        if x.ndim == 1 and extents.count(-1) == 1 and x.size % (-math.prod(extents) or 1) == 0:
            x = x.reshape(extents)
        converted = x.astype(dtype)
        if is_numeric(x) and count_differing([converted], [x]):
            raise InputError(f"the dump of {wanted.name!r} has values that its {dtype} cannot hold")
        return converted

    def _judged(self, stage: Part, values: Values, ours: Values, is_exact: bool) -> Values:
        node, results = stage.nodes[-1], dict(ours)
        is_emulated = all(stage.targets.values())
        is_exact &= not leaves_draws_open(node)
        self.suspicion.enter(stage, values, ours, is_exact, is_emulated)
        for value in stage.outputs:
            name, x = name_of(value), ours[name_of(value)]
            if (
                name not in self.reader.dumps
                or isinstance(x, list)
                or not differences.numbers_in([x])
            ):
                continue
            format = differences.format_of(stage, value)
            dump = self.reader.read(name, x.dtype, x.shape, format)
            may_round = not is_emulated or (moves_data(node) and not value.is_graph_output())
            if moves_data(node) and not self._on_load and x.dtype == np.float32:
                format = FP32  # It may move a value that is kept in float32.
            as_output = declared(value, x) if value.is_graph_output() else x
            verdict = self._verdict(name, dump, x, format, may_round, as_output)
            group, inputs, is_sure = self.suspicion.group(stage, value)
            self.compared.append(value)
            self.has_numbers |= not proves_nothing([as_numbers(x)])
            if verdict.text is None:
                self.suspicion.clear(group)
            elif is_sure:
                self._add(group, inputs, verdict.text, dump, x)
            else:
                self.unjudged.append(repr(name))
            if is_sure:
                self.depths.note(group, inputs, verdict.text is not None)
            results[name] = verdict.value
            self.suspicion.know(name, verdict.is_exact)
        return results

    def _verdict(
        self, name: str, dump: Array, ours: Array, format: Format, may_round: bool, leaving: Array
    ) -> _Verdict:
        """With `may_round`, the profile leaves it to the value's readers to round it, and it makes
        no difference to them if the device has done so already. `leaving` is `ours` in the dtype in
        which it leaves the graph, if it does."""
        if dump.shape != ours.shape:
            self.excess = math.inf
            return _Verdict(differences.described(dump, ours, format), ours, is_exact=False)
        if not count_differing([dump], [ours]) or not count_differing([dump], [leaving]):
            return _Verdict(None, ours)
        floats = is_float(dump.dtype) and is_float(ours.dtype)
        is_narrower = floats and dump.itemsize < ours.itemsize
        if may_round and self._on_load and ours.dtype == np.float32:
            ours, unrounded = get_kernels("native").round(ours, self._on_load), ours
            if not count_differing([dump], [ours]):
                return _Verdict(None, unrounded if is_narrower else ours)
        is_coarse = is_narrower and not _holds(DTYPE_FORMATS[dump.dtype], format)
        self.coarse += [repr(name)] if is_coarse else []
        wanted = ours.astype(dump.dtype) if is_coarse else ours
        if (text := differences.described(dump, wanted, format)) is None:
            return _Verdict(None, ours)
        excess = (
            self._tolerance.excess({name: dump}, {name: wanted}) if self._tolerance else math.inf
        )
        self.excess = max(self.excess, excess)
        value = dump.astype(ours.dtype)
        is_exact = not is_coarse and not count_differing([value], [dump])
        return _Verdict(text if excess > 1 else None, value, is_exact)

    def _add(self, group: Part, inputs: Values, text: str, dump: Array, ours: Array) -> None:
        (name,) = group.results
        error = relative_error({name: dump}, {name: ours})
        suspects = self.suspicion.suspects_in(group)
        found = Difference(group, inputs, text, error, group.nodes[-1], suspects)
        is_whole = dump.shape == ours.shape and repr(name) not in self.coarse
        if is_whole and is_float(dump.dtype) == is_float(ours.dtype):
            found = replace(found, explanation=self._explainer.explain(group, inputs, {name: dump}))
        self.differences.append(found)


def _holds(wide: Format, narrow: Format) -> bool:
    has_range = wide.max >= narrow.max and wide.smallest_subnormal <= narrow.smallest_subnormal
    return has_range and wide.mantissa_bits >= narrow.mantissa_bits


def _no_case(name: str) -> Golden:
    raise ValueError(f"the finding is about the input {name!r}, so there is no node to save")


def diff_dumps(
    model: ModelLike,
    batches: Sequence[Feeds],
    saved: Saved,
    profile: ProfileLike | None,
    keep_fp32: Selectors,
    tolerance: Tolerance | None,
    progress: Progress | None,
) -> Diff:
    """With a `tolerance`, a dump need only be that close to what its inputs give."""
    if len(batches) > 1:
        raise ValueError(f"dumps are those of one run, but there are {len(batches)} batches")
    walk = _Walk(model, saved, profile, keep_fp32, tolerance)
    walk.run(batches[0], progress)
    found = merged(walk.differences, walk.suspicion.cleared)
    findings = [*walk.wrong_inputs, *(x.as_finding(None if tolerance else math.inf) for x in found)]
    doubts = list(_doubts(walk))
    return Diff(
        f"the device's run against {walk.profile}",
        str(tolerance or SAME_BITS),
        walk.excess,
        differences.usual_format(walk.rows),
        findings,
        [],
        walk.rows,
        [*_remarks(walk), *doubts[0 if findings else 1 :]],
        doubt=doubts[0] if doubts else "",
    )


def _doubts(walk: _Walk) -> Iterator[str]:
    if not walk.has_numbers and walk.compared:
        yield "the results are all NaN or empty, which proves nothing"
    if walk.unjudged:
        yield (
            "not judged, as they differ after a node that is random or on the host, or after a dump"
            f" that is not the device's whole value: {listing(walk.unjudged)}"
        )
    if nodes := uncovered(walk.placement, walk.compared):
        yield f"no dump depends on {counted(len(nodes), 'node')}, so nothing judges {named(nodes)}"


def _remarks(walk: _Walk) -> Iterator[Any]:
    total = sum(len(stage.outputs) for stage in walk.stages)
    yield f"{len(walk.compared):,} of the nodes' {counted(total, 'result')} have dumps"
    yield from walk.depths.remarks()
    if walk.coarse:
        yield f"saved with fewer bits than they have, and compared in those: {listing(walk.coarse)}"
    yield from [*walk.reader.remarks, *walk.remarks, *differences.remarks_on(walk.placement)]
