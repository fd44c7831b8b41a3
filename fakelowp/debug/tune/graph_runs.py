"""Runs an ONNX model on batches, for the search among layers."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import onnx_ir as ir

from fakelowp._batches import Feeds, each
from fakelowp.arithmetic.formats import FP32, is_float
from fakelowp.arithmetic.profiles import Profile
from fakelowp.debug.analysis.measures import as_floats, is_numeric, largest_magnitude
from fakelowp.debug.analysis.outputs.meanings import MeaningFinder
from fakelowp.debug.analysis.paired_run import PairedRun, seed_random_nodes
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.errors import HostFallbackWarning, UnmatchedRuleWarning
from fakelowp.graph.dataflow import Call, float32_readers
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.io.recorded import RecordedModel
from fakelowp.graph.nodes import is_16_bits, is_random
from fakelowp.graph.passes.selection import labels_of
from fakelowp.graph.session import Session
from fakelowp.kernels.float_state import ieee_defaults

_MASK = FP32.max / 2  # What is larger fits any format, by saturating.


def widened(values: Values) -> Values:
    """A metric should not have to compute in 16 bits."""
    return {
        n: as_floats(x) if is_numeric(x) and is_float(x.dtype) else x for n, x in values.items()
    }


class GraphRuns:
    """The counterpart of `ModuleRuns`. A layer is a module if `by_module`, and else a node."""

    def __init__(
        self, run: PairedRun, batches: Sequence[Feeds], by_module: bool, executor: Executor | None
    ) -> None:
        self._run, self._batches, self._executor = run, batches, executor
        self._by_module = by_module
        self.profile, self.remarks = run.profile, list[str]()
        self._numbers: dict[ir.Value, int] = {}
        self.calls: list[Call] = []
        if by_module and not any(labels_of(stage.node).module for stage in run.stages):
            raise ValueError('the nodes of this model name no PyTorch modules; use by="node"')

    def survey(self) -> Iterator[Values]:
        """Each batch's outputs in float32 arithmetic. It fills `calls`."""
        for feeds in self._batches:
            meanings = MeaningFinder(self._run)
            yield meanings.expected(self._run.outputs(feeds, partial(self._observed, meanings)))

    @ieee_defaults
    def _observed(self, meanings: MeaningFinder, stage: Stage, values: Values) -> Values:
        results = stage.baseline.execute(values)
        meanings.observe(stage, values, results)
        stage.release()  # Each trial compiles the model anew.
        reads, writes = stage.region.inputs, stage.region.outputs
        arrays = [stage.value_of(value, values) for value in reads]
        floats = [x for x in (*arrays, *results.values()) if is_numeric(x) and is_float(x.dtype)]
        if not floats or (stage.region.target is None and not stage.moves):
            return results
        sizes = (largest_magnitude(as_floats(x)) for x in floats if not stage.moves)
        labels, own = labels_of(stage.node), stage.profile
        is_declared = self.profile.dtypes == "declared"
        call = Call(
            layer=labels.module if self._by_module else labels.name,
            op=labels.aten.split(".")[1] if "." in labels.aten else labels.op_type,
            reads=tuple(self._numbers.setdefault(v, len(self._numbers)) for v in reads),
            writes=tuple(self._numbers.setdefault(v, len(self._numbers)) for v in writes),
            moves=stage.moves or not stage.emulated,
            is_float32=is_declared and stage.format == FP32 and not any(map(is_16_bits, writes)),
            work=_work(stage, arrays, results) if stage.multiplies else 0,
            largest=max((size for size in sizes if size < _MASK), default=0),
            recipe=own.recipe if stage.multiplies else None,
            is_kept=own.widens and own.storage == FP32,
        )
        self.calls.append(call)
        return results

    @property
    def deployed(self) -> Sequence[Call]:
        return self.calls

    def own_float32(self, kept: Collection[str]) -> list[Call]:
        return float32_readers(self.calls, kept)

    def outputs(self, profile: Profile) -> Iterator[Values]:
        model, draws = self._run.settings.model, any(map(is_random, self._run.model.graph))
        if self._executor:
            work = partial(_in_new_session, model, profile, draws)
            yield from each(work, self._batches, self._executor, None, "")
        else:
            yield from map(partial(_outputs, _session(model, profile, draws)), self._batches)


def _work(stage: Stage, inputs: Sequence[Any], results: Values) -> int:
    """Its multiply-adds: each element of the result is a sum over one operand's inner axes."""
    y, a = next(iter(results.values())), inputs[0]
    if stage.node.op_type.startswith("Conv"):
        filters = inputs[1] if len(inputs) > 1 else a
        return int(y.size * filters[0].size)
    is_transposed = stage.node.attributes.get_int("transA")
    return int(y.size * (a.shape[0 if is_transposed else -1] if a.ndim else 1))


def _session(model: ModelLike, profile: Profile, draws: bool) -> Session:
    if draws:  # It has to draw the baseline's numbers.
        loaded = load_model(model)
        seed_random_nodes(loaded.graph)
        model = RecordedModel.of(loaded)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", HostFallbackWarning)
        warnings.simplefilter("ignore", UnmatchedRuleWarning)
        return Session(model, profile=profile)


def _outputs(session: Session, feeds: Feeds) -> Values:
    return widened(dict(zip(session.output_names, session.run(None, feeds), strict=True)))


def _in_new_session(model: ModelLike, profile: Profile, draws: bool, feeds: Feeds) -> Values:
    return _outputs(_session(model, profile, draws), feeds)
