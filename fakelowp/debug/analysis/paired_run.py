"""A model compiled twice, node by node: under test, and as the baseline."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.profiles import Profile
from fakelowp.debug.analysis.float32_baseline import as_declared, declares_halves, widened_step
from fakelowp.graph.backends import (
    Backend,
    BackendLike,
    KernelBackend,
    get_backend,
    ignores_profile,
)
from fakelowp.graph.io import onnxifi
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.nodes import (
    constant_of,
    name_of,
    operator_objection,
    operator_of,
    outside_reads,
)
from fakelowp.graph.passes.fusions import find_fusions
from fakelowp.graph.passes.partition import Region
from fakelowp.graph.passes.placement import Placement, Target, place
from fakelowp.graph.passes.shape_arithmetic import is_shape_arithmetic
from fakelowp.graph.runtime.feeds import checked_feeds, describe_input
from fakelowp.graph.runtime.program import Program, Step
from fakelowp.graph.runtime.regions import region_step

Values: TypeAlias = dict[str, Array]

_SELECTING = {
    "Abs", "Clip", "GlobalMaxPool", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin",
    "Relu",
}  # fmt: skip


class Settings(NamedTuple):
    """All that a worker process needs."""

    model: ModelLike
    profile: Profile
    backend: Backend
    baseline: Profile
    # None keeps nothing, whatever an offloaded model stores.
    keep_fp32: tuple[str, ...] | None = ()


@dataclass(eq=False)
class Stage:
    """A node, or the nodes that the profile fuses, which cannot be observed apart."""

    run: "PairedRun"
    nodes: list[ir.Node]

    @property
    def node(self) -> ir.Node:
        return self.nodes[-1]

    @property
    def name(self) -> str:
        return self.node.name or ""

    @cached_property
    def region(self) -> Region:
        outputs = [value for value in self.node.outputs if value.uses() or value.is_graph_output()]
        return Region(
            self.run.placement.targets[self.node], self.nodes, outside_reads(self.nodes), outputs
        )

    @property
    def reads(self) -> list[str]:
        return list(map(name_of, self.region.feeds))

    @property
    def results(self) -> list[str]:
        return list(map(name_of, self.region.outputs))

    def execute(self, values: Mapping[str, Any]) -> Values:
        return self.tested.execute(values)

    @cached_property
    def moves(self) -> bool:
        operator = operator_of(self.node)
        return bool(operator and operator.moves and "reduction" not in self.node.attributes)

    @property
    def exact(self) -> bool:
        """Its results are among its operands, but for the sign: it adds no rounding of its own."""
        return self.moves or self.node.op_type in _SELECTING

    @property
    def emulated(self) -> bool:
        exempt = self.node in self.run.placement.keep_fp32 or is_shape_arithmetic(self.node)
        return self.region.target is not None and not exempt

    @property
    def widens(self) -> bool:
        """Whether the baseline replaces 16-bit tensors that the model declares."""
        settings = self.run.settings
        in_float32 = settings.baseline.storage == FP32 and settings.baseline != settings.profile
        return in_float32 and self._runs_natively and declares_halves(self.region)

    @cached_property
    def _runs_natively(self) -> bool:
        placed = self.region.target and isinstance(self.region.target.backend, KernelBackend)
        return bool(placed) or not any(map(operator_objection, self.nodes))

    def _compiled(self, target: Target | None) -> Step:
        region = replace(self.region, target=target)
        return as_declared(
            region_step(region, self.run.model, self.run.placement, "native"), region
        )

    def natively(self, profile: Profile) -> Step | None:
        runs = self.region.target and self._runs_natively
        return self._compiled(Target(profile, get_backend("native"))) if runs else None

    def compile_baseline(self) -> Step:
        profile = self.run.settings.baseline
        if self.widens:
            return widened_step(self.region, self.run.model.opset_imports, profile)
        return self.natively(profile) or self._compiled(None)

    @cached_property
    def tested(self) -> Step:
        return self._compiled(self.region.target)

    @cached_property
    def baseline(self) -> Step:
        return self.compile_baseline()

    @cached_property
    def kept(self) -> Step:
        """What keep_fp32 makes of the stage, which still has its declared dtypes."""
        if not self.widens:
            return self.baseline
        return self.natively(self.run.settings.baseline) or self._compiled(None)

    def release(self) -> None:
        """Frees the compiled steps, with their packed weights."""
        for name in "tested", "baseline", "kept":
            vars(self).pop(name, None)


class PairedRun:
    def __init__(self, settings: Settings, loaded: ir.Model | None = None) -> None:
        self.settings = settings
        self.model = load_model(settings.model) if loaded is None else loaded
        for value in self.model.graph.initializers.values():  # Each read of a proto copies it.
            value.const_value = ir.Tensor(np.asarray(constant_of(value)), name=value.name)
        self.placement = place(
            self.model,
            settings.profile,
            settings.backend,
            keep_fp32=settings.keep_fp32 or (),
            as_stored=True,
        )
        if settings.keep_fp32 is None:
            self.placement.keep_fp32.clear()
        self.stages = [Stage(self, nodes) for nodes in _groups(self.placement, settings.profile)]
        self.output_names = list(map(name_of, self.model.graph.outputs))
        self.program = Program(self.stages, self.output_names)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process compiles the model for itself."""
        return PairedRun, (self.settings,)

    def start(self, feeds: Mapping[str, ArrayLike]) -> Values:
        values = checked_feeds([describe_input(value) for value in self.model.graph.inputs], feeds)
        constants = {name_of(value): constant_of(value) for value in self.model.graph.outputs}
        return values | {name: x for name, x in constants.items() if x is not None}

    def outputs(
        self, feeds: Mapping[str, ArrayLike], execute: Callable[[Stage, Values], Values]
    ) -> Values:
        results = self.program.views(self.start(feeds), execute)
        return dict(zip(self.output_names, results, strict=True))


def open_run(
    model: ModelLike,
    profile: ProfileLike | None,
    against: ProfileLike | None,
    backend: BackendLike = "native",
    keep_fp32: Iterable[str] | None = (),
) -> PairedRun:
    """Fills in the defaults that diff, tune and explain share."""
    loaded, backend = load_model(model), get_backend(backend)
    if profile is None:
        stored = filter(None, map(onnxifi.stored_for, loaded.graph))
        profile = next((s.profile for s in stored), DEFAULT_PROFILE)
    if ignores_profile(backend):
        raise ValueError(
            f"{backend.name} ignores the profile, so there is nothing to diff; use verify"
        )
    if against is None:
        against = "fp32" if isinstance(backend, KernelBackend) else "reference"
    baseline = get_profile(profile if against == "reference" else against)
    names = [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32
    kept = None if names is None else tuple(names)
    return PairedRun(Settings(model, get_profile(profile), backend, baseline, kept), loaded)


def _groups(placement: Placement, profile: Profile) -> Iterable[list[ir.Node]]:
    emulated = {
        n: None
        for n, target in placement.targets.items()
        if target and n not in placement.keep_fp32
    }
    chains = {
        quantizer: [*fused.chain, quantizer]
        for quantizer, fused in find_fusions(emulated, profile).items()
    }
    absorbed = {node for chain in chains.values() for node in chain[:-1]}
    return (chains.get(node, [node]) for node in placement.targets if node not in absorbed)
