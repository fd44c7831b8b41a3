"""One node of a model, compiled in each of the ways that diff and tune run it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.catalog import in_float32
from fakelowp.arithmetic.formats import DTYPE_FORMATS, FP32, Format, is_float
from fakelowp.arithmetic.numerics import Numerics
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.selectors import Select
from fakelowp.graph.backends import is_built_in
from fakelowp.graph.nodes import (
    dtype_of,
    input_dtypes,
    moves_data,
    name_of,
    operator_objection,
    operator_of,
    outside_reads,
)
from fakelowp.graph.passes.partition import Region
from fakelowp.graph.passes.placement import Placement
from fakelowp.graph.passes.rounding_marks import unrounded_of
from fakelowp.graph.passes.selection import profile_for
from fakelowp.graph.passes.shape_arithmetic import is_shape_arithmetic
from fakelowp.graph.runtime.program import Step
from fakelowp.graph.runtime.regions import kernel_step, region_step
from fakelowp.graph.runtime.widening import as_declared
from fakelowp.ops.core.binding import node_numerics
from fakelowp.ops.core.registry import Operator

Values: TypeAlias = dict[str, Array]


@dataclass(eq=False)
class Stage:
    """A node, or the nodes that the profile fuses, which cannot be observed apart.

    Its steps take 16-bit values widened too, since the baseline has them so.
    """

    model: ir.Model
    placement: Placement
    baseline_profile: Profile
    nodes: list[ir.Node]

    @property
    def node(self) -> ir.Node:
        return self.nodes[-1]

    @property
    def name(self) -> str:
        return self.node.name or ""

    @cached_property
    def operator(self) -> Operator | None:
        return operator_of(self.node)

    @cached_property
    def region(self) -> Region:
        outputs = [value for value in self.node.outputs if value.uses() or value.is_graph_output()]
        target = self.placement.targets[self.node]
        return Region(target, self.nodes, outside_reads(self.nodes), outputs)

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
        return moves_data(self.node)

    @property
    def exact(self) -> bool:
        """Whether it adds no rounding of its own."""
        return self.moves or bool(self.operator and self.operator.selects)

    @property
    def foreign(self) -> bool:
        return self.region.target is not None and not is_built_in(self.region.target.backend)

    @property
    def emulated(self) -> bool:
        exempt = self.node in self.placement.keep_fp32 or is_shape_arithmetic(self.node)
        return self.region.target is not None and not exempt

    @cached_property
    def profile(self) -> Profile:
        """The one under test, with this node's rules applied."""
        target = self.region.target
        return profile_for(self.node, target.profile) if target else self.placement.host_profile

    @cached_property
    def numerics(self) -> Numerics:
        dtypes = input_dtypes(self.node)
        return node_numerics(self.operator, self.profile, dtypes, unrounded_of(self.node))

    def format_of(self, value: ir.Value | None) -> Format:
        """What the stage rounds one of its inputs or results to, as far as the graph tells."""
        unrounded, first = unrounded_of(self.node), self.nodes[0]
        if value is None or (unrounded.outputs and value.producer() is self.node):
            return FP32
        if any(first.inputs[i] is value for i in unrounded.inputs if i < len(first.inputs)):
            return FP32
        dtype = dtype_of(value)
        declared = FP32 if dtype is None or not is_float(dtype) else DTYPE_FORMATS.get(dtype, FP32)
        return declared if self.profile.dtypes == "declared" else self.profile.storage

    @cached_property
    def format(self) -> Format:
        """That of its first result, or if that is no float, of its first input."""
        result = self.node.outputs[0]
        floating = result.dtype is None or result.dtype.is_floating_point()
        return self.format_of(result if floating else next(iter(self.node.inputs), None))

    @cached_property
    def _runs_natively(self) -> bool:
        placed = self.region.target and not self.foreign
        return bool(placed) or not any(operator_objection(n, self.profile) for n in self.nodes)

    def _placed(self, region: Region) -> Step:
        return region_step(region, self.model, self.placement, "native", open_edges=True)

    def natively(self, profile: Profile) -> Step | None:
        if not self._runs_natively:
            return None
        if self.foreign and profile_for(self.node, profile) == self.profile:
            # To give the bits of another's backend, it needs that one's edges.
            step = kernel_step(self.region, "native", profile, open_edges=False)
            return as_declared(step, self.region.feeds)
        return kernel_step(self.region, "native", profile, open_edges=True)

    def compile_baseline(self) -> Step:
        profile = self.baseline_profile
        if self.region.target is None:
            profile = in_float32(profile)
        if self.node in self.placement.keep_fp32 or self.placement.widens_on_host(self.node):
            profile = profile.keeping_fp32(Select())
        return self.natively(profile) or self._placed(replace(self.region, target=None))

    @cached_property
    def tested(self) -> Step:
        return self._placed(self.region)

    @cached_property
    def baseline(self) -> Step:
        return self.compile_baseline()

    @cached_property
    def kept(self) -> Step:
        """What keep_fp32 makes of the stage, in a run whose baseline is float32."""
        if not self.profile.legacy:
            return self.baseline
        return self.natively(in_float32(self.profile)) or self.baseline

    def release(self) -> None:
        """Frees the compiled steps, with their packed weights."""
        for name in "tested", "baseline", "kept":
            vars(self).pop(name, None)
