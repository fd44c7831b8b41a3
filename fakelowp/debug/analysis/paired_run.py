"""A model compiled twice, node by node: under test, and as the baseline."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp._messages import listing
from fakelowp._types import ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, PROFILES, ProfileLike, get_profile
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.orders import WITHOUT_DRIFT, chain_length
from fakelowp.arithmetic.per_node.rules import describe_unmatched
from fakelowp.arithmetic.per_node.selectors import Select, Selectors, get_selects
from fakelowp.arithmetic.profiles import Profile
from fakelowp.debug.analysis.measures import Tolerance, tolerance_for
from fakelowp.debug.analysis.stages import Stage, Values
from fakelowp.graph.backends import Backend, BackendLike, get_backend, ignores_profile, is_built_in
from fakelowp.graph.io import onnxifi
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import constant_of, declares_16_bits, is_random, name_of, subgraphs
from fakelowp.graph.passes.placement import Placement, place
from fakelowp.graph.runtime.feeds import checked_feeds, describe_input
from fakelowp.graph.runtime.program import Program
from fakelowp.graph.runtime.regions import fusions_in
from fakelowp.graph.runtime.widening import declared

_EXACT_IN_FLOAT32 = 1 << 24


class Settings(NamedTuple):
    """All that a worker process needs."""

    model: ModelLike
    profile: Profile
    backend: Backend
    baseline: Profile
    # None keeps nothing, whatever an offloaded model stores.
    keep_fp32: tuple[Select, ...] | None = ()
    # Whether the baseline adds long sums in blocks, whatever its profile says.
    steady: bool = False
    # Whether the baseline, where it is tied in a choice, takes the one of the run under test.
    follows_ties: bool = False


class PairedRun:
    """`profile` and `baseline` are those of the settings, settled for the graph."""

    def __init__(self, settings: Settings, loaded: ir.Model | None = None) -> None:
        self.settings = settings
        self.model = load_model(settings.model) if loaded is None else loaded
        graph = self.model.graph
        for value in graph.initializers.values():  # Each read of a proto copies it.
            value.const_value = ir.Tensor(np.asarray(constant_of(value)), name=value.name)
        seed_random_nodes(graph)
        self.placement = place(
            self.model,
            settings.profile,
            settings.backend,
            keep_fp32=settings.keep_fp32,
            as_stored=True,
        )
        has_16_bits = declares_16_bits(graph)
        self.profile = settings.profile.for_graph(has_16_bits)
        self.baseline = settings.baseline.for_graph(has_16_bits)
        is_float32 = settings.baseline.storage == FP32 and settings.baseline.dtypes == "auto"
        if has_16_bits and is_float32 and not self.same_arithmetic:
            self.baseline = replace(settings.baseline, dtypes="storage", legacy=False)
        self.stages = [
            Stage(self.model, self.placement, self.baseline, nodes, settings.steady)
            for nodes in _groups(self.placement)
        ]
        self.output_names = list(map(name_of, graph.outputs))
        self.program = Program(self.stages, self.output_names)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process compiles the model for itself."""
        return PairedRun, (self.settings,)

    @property
    def same_arithmetic(self) -> bool:
        return self.settings.profile == self.settings.baseline and not self.settings.steady

    @property
    def remarks(self) -> list[str]:
        """What a reader of any result should know."""
        remarks = []
        if self.placement.unmatched_rules:
            remarks.append(describe_unmatched(self.placement.unmatched_rules))
        results = (v for stage in self.stages if not stage.moves for v in stage.region.outputs)
        untyped = [repr(value.name) for value in results if value.dtype is None]
        if untyped and self.baseline.widens:
            remarks.append(
                "the baseline cannot keep in float32 what has no known dtype, so its rounding is"
                f" not judged; add value_info for {listing(untyped)}"
            )
        return remarks

    @property
    def doubts_about_profile(self) -> list[str]:
        """Remarks on where the profile may answer another question than the user's."""
        asked = self.settings.profile
        if self.profile.dtypes != "declared" or self.same_arithmetic:
            return []
        if asked.dtypes == "auto" and FP32 != asked.storage != self.format:
            return [
                f"the model declares 16-bit tensors, so {asked} does not cast it to {asked.storage}"
            ]
        of_float32 = tolerance_for(FP32.eps, None, None)
        if asked.dtypes == "declared" and self.tolerance(None, None) == of_float32:
            return [
                f"{asked} rounds nothing in this model to fewer bits than float32;"
                ' a profile such as "h100-fp16" asks what a cast does'
            ]
        return []

    @cached_property
    def format(self) -> Format:
        """The narrow format that most results are rounded to."""
        if self.profile.dtypes != "declared":
            return self.profile.storage
        counts = Counter(stage.format for stage in self.stages if stage.format != FP32)
        return max(counts, key=counts.__getitem__, default=FP32)

    def tolerance(self, rtol: float | None, atol: float | None) -> Tolerance:
        formats, steps = {self.format}, list[float]()
        for profile in self.profile, self.baseline:
            if profile.dtypes != "declared":
                formats |= {profile.storage, *profile.unit.inputs}
        for stage in self.stages:
            if stage.emulated and not stage.moves:
                formats |= {stage.format, *(stage.numerics.unit.inputs if stage.multiplies else ())}
                if stage.multiplies and (recipe := stage.profile.recipe):
                    steps += [x.step for x in (recipe.weights, recipe.activations) if x]
        step = 0 if self.same_arithmetic else max(steps + [format.eps for format in formats])
        return tolerance_for(step, rtol, atol)

    def start(self, feeds: Mapping[str, ArrayLike]) -> Values:
        values = checked_feeds([describe_input(value) for value in self.model.graph.inputs], feeds)
        constants = {name_of(value): constant_of(value) for value in self.model.graph.outputs}
        return values | {name: x for name, x in constants.items() if x is not None}

    def outputs(
        self, feeds: Mapping[str, ArrayLike], execute: Callable[[Stage, Values], Values]
    ) -> Values:
        results = self.program.views(self.start(feeds), execute)
        return dict(zip(self.output_names, results, strict=True))

    def as_declared(self, values: Values) -> Values:
        """The outputs among `values`, in the dtypes in which a Session returns them."""
        return {name_of(v): declared(v, values[name_of(v)]) for v in self.model.graph.outputs}


def open_run(
    model: ModelLike,
    profile: ProfileLike | None,
    against: ProfileLike | None,
    backend: BackendLike = "native",
    keep_fp32: Selectors | None = (),
    judging: bool = False,
) -> PairedRun:
    """Fills in the defaults that diff, tune and explain share.

    A run that is `judging` has the fairest baseline: steady by default, and following ties. Any
    other has one that `keep_fp32` can reach.
    """
    loaded, backend = load_model(model), get_backend(backend)
    if profile is None:
        stored = filter(None, map(onnxifi.stored_for, loaded.graph))
        profile = next((s.profile for s in stored), DEFAULT_PROFILE)
    profile = get_profile(profile)
    if ignores_profile(backend):
        raise ValueError(
            f"{backend.name} ignores the profile, so there is nothing to diff; use verify"
        )
    by_default = against is None and is_built_in(backend)
    if by_default:
        # A baseline must not drift on sums that the profile adds in blocks.
        sums = WITHOUT_DRIFT if chain_length(profile.sums) is None else profile.sums
        baseline = replace(PROFILES["fp32"], sums=sums)
    else:
        baseline = profile if against is None or against == "reference" else get_profile(against)
    kept = None if keep_fp32 is None else tuple(get_selects(keep_fp32))
    settings = Settings(model, profile, backend, baseline, kept, judging and by_default, judging)
    return PairedRun(settings, loaded)


def seed_random_nodes(graph: ir.Graph) -> None:
    """Seeds the random nodes, so that every run draws the same numbers, and each node others."""
    seeds = random.Random(0)
    for node in graph.all_nodes():
        if is_random(node) and not subgraphs(node) and "seed" not in node.attributes:
            node.attributes.add(ir.AttrFloat32("seed", seeds.randrange(1, _EXACT_IN_FLOAT32)))


def _groups(placement: Placement) -> Iterable[list[ir.Node]]:
    chains = {fused.chain[-1]: fused.chain for fused in fusions_in(placement)}
    absorbed = {node for chain in chains.values() for node in chain[:-1]}
    return (chains.get(node, [node]) for node in placement.targets if node not in absorbed)
