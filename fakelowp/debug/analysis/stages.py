"""One node of a model, compiled in each of the ways that diff and tune run it.

A stage has up to three steps, each compiled on first use: `tested`, under the profile; `baseline`;
and `kept`, which is what `keep_fp32` would make of it. They all take and give the same values.
So a run can choose among them node by node, with nothing compiled again. That is how `diff` puts
one node's error into a clean run, and how `tune` tries a set of nodes.

No step is planned or fused with its neighbours, so every intermediate value can be seen.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias, cast

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.catalog import in_float32
from fakelowp.arithmetic.formats import DTYPE_FORMATS, FP32, Format, is_float
from fakelowp.arithmetic.orders import WITHOUT_DRIFT
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.backends import is_built_in
from fakelowp.graph.nodes import (
    attributes_of,
    constant_of,
    dtype_of,
    input_dtypes,
    is_16_bits,
    is_random,
    moves_data,
    name_of,
    operator_objection,
    operator_of,
    outside_reads,
)
from fakelowp.graph.passes.marks.rounding_marks import unrounded_of
from fakelowp.graph.passes.marks.shape_arithmetic import is_shape_arithmetic
from fakelowp.graph.passes.partition import Region
from fakelowp.graph.passes.placement import Placement
from fakelowp.graph.passes.selection import profile_for
from fakelowp.graph.runtime.program import Step
from fakelowp.graph.runtime.regions import kernel_step, region_step
from fakelowp.graph.runtime.widening import as_declared
from fakelowp.kernels import get_kernels
from fakelowp.ops.core.binding import node_numerics
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import Operator

Values: TypeAlias = dict[str, Array]

# A float32 chain of so many terms drifts by at most a quarter of fp16's step.
LONG_SUM = 1 << 13
STEADY_SUMS = Rule(Select(length=f"{LONG_SUM + 1}.."), sums=WITHOUT_DRIFT, products=WITHOUT_DRIFT)


@dataclass(eq=False)
class Stage:
    """A node, or the nodes that the profile fuses, which cannot be observed apart.

    Its steps take 16-bit values widened too, since the baseline has them so. A `steady`
    baseline adds long sums in blocks, so that it does not drift along with the run under test.
    """

    model: ir.Model
    placement: Placement
    baseline_profile: Profile
    nodes: list[ir.Node]
    steady: bool = False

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

    @cached_property
    def reads(self) -> list[str]:
        return list(map(name_of, self.region.feeds))

    @property
    def results(self) -> list[str]:
        return list(map(name_of, self.region.outputs))

    def execute(self, values: Mapping[str, Any]) -> Values:
        return self.tested.execute(values)

    def value_of(self, value: ir.Value, values: Values) -> Array:
        constant = constant_of(value)
        return values[name_of(value)] if constant is None else constant

    @cached_property
    def moves(self) -> bool:
        return moves_data(self.node)

    @property
    def multiplies(self) -> bool:
        """Whether it goes through the dot-product unit."""
        return bool(self.operator and self.operator.operands)

    @property
    def exact(self) -> bool:
        """Whether it adds no rounding of its own."""
        return self.moves or bool(self.operator and self.operator.selects)

    @cached_property
    def foreign(self) -> bool:
        return self.region.target is not None and not is_built_in(self.region.target.backend)

    @cached_property
    def emulated(self) -> bool:
        """What is computed from shapes alone is rounded only if it is declared in 16 bits."""
        if self.region.target is None or self.node in self.placement.keep_fp32:
            return False
        if not is_shape_arithmetic(self.node):
            return True
        return self.profile.dtypes == "declared" and any(map(is_16_bits, self.node.outputs))

    @cached_property
    def same_in_both(self) -> bool:
        """Whether one step serves both runs, since no profile could change what it does."""
        node, values = self.node, (*self.region.inputs, *self.region.outputs)
        if self.foreign or not self.region.target or not (self.moves or is_shape_arithmetic(node)):
            return False
        floats = [v for v in values if v.dtype is None or v.dtype.is_floating_point()]
        if not self.moves or node.op_type in ("ConstantOfShape", "Dropout"):
            return not floats
        return all(v.dtype == ir.DataType.FLOAT and v.const_value is None for v in floats)

    @cached_property
    def steadies(self) -> bool:
        """Whether its baseline may add in another order than plain float32 does."""
        operator = self.operator
        if not self.steady or operator is None or operator.order == "none":
            return False
        if self.node.op_type.startswith("Conv") and (filters := self.node.inputs[1]):
            # A rule by sizes takes a convolution off its quickest paths.
            shape = filters.const_value.shape.numpy() if filters.const_value else None
            return shape is None or math.prod(shape[1:]) > LONG_SUM
        return True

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
        """The format of its first result, or if that is no float, of its first input."""
        result = self.node.outputs[0]
        floating = result.dtype is None or result.dtype.is_floating_point()
        return self.format_of(result if floating else next(iter(self.node.inputs), None))

    @cached_property
    def _runs_natively(self) -> bool:
        placed = self.region.target and not self.foreign
        return bool(placed) or not any(operator_objection(n, self.profile) for n in self.nodes)

    def _placed(self, region: Region) -> Step:
        if (target := region.target) and not self.foreign:  # One node has nothing to fuse with.
            name = target.backend.name
            return kernel_step(region, name, target.profile, open_edges=True, planned=False)
        fresh = partial(region_step, region, self.model, self.placement, "native", open_edges=True)
        if not is_random(self.node):
            return fresh()
        # A runtime's generator moves on with each run, so every run gets a new one.
        return replace(fresh(), run=lambda *arguments: fresh().run(*arguments))

    def natively(self, profile: Profile) -> Step | None:
        if not self._runs_natively:
            return None
        if self.foreign and profile_for(self.node, profile) == self.profile:
            # To give the bits of another's backend, it needs that one's edges.
            step = kernel_step(self.region, "native", profile, open_edges=False)
            return as_declared(step, self.region.feeds)
        return kernel_step(self.region, "native", profile, open_edges=True, planned=False)

    def compile_baseline(self, steady: bool = True) -> Step:
        profile = self.baseline_profile
        if self.region.target is None:
            profile = in_float32(profile)
        if self.node in self.placement.keep_fp32 or self.placement.widens_on_host(self.node):
            profile = profile.keeping_fp32(Select())
        steady = steady and self.steadies
        step = self.natively(_with_steady_sums(profile) if steady else profile)
        step = step or self._placed(replace(self.region, target=None))
        return self._steady_scan(step) if steady and self.node.op_type == "CumSum" else step

    def _steady_scan(self, step: Step) -> Step:
        """A running sum has only one order, so a long one is taken in float64."""
        operator, (terms, axis) = cast(Operator, self.operator), filter(None, self.node.inputs)
        ctx = Context(get_kernels("native"), self.baseline_profile.resolve())

        def run(*arguments: Array) -> list[Array]:
            values = dict(zip(step.arguments, arguments, strict=True))
            (sums,), x = step.run(*arguments), self.value_of(terms, values)
            along = self.value_of(axis, values)
            if sums.dtype != np.float32 or x.shape[along.item()] <= LONG_SUM:
                return [sums]
            exact = operator.function(ctx, x.astype(np.float64), along, **attributes_of(self.node))
            return [exact.astype(np.float32)]

        return replace(step, run=run)

    @cached_property
    def tested(self) -> Step:
        return self._placed(self.region)

    @cached_property
    def baseline(self) -> Step:
        return self.tested if self.same_in_both else self.compile_baseline()

    @cached_property
    def kept(self) -> Step:
        """What keep_fp32 makes of the stage, in a run whose baseline is float32."""
        if not self.profile.legacy:
            return self.compile_baseline(steady=False) if self.steadies else self.baseline
        return self.natively(in_float32(self.profile)) or self.baseline

    def release(self) -> None:
        """Frees the compiled steps, with their packed weights."""
        for name in "tested", "baseline", "kept":
            vars(self).pop(name, None)


@lru_cache(maxsize=16)
def _with_steady_sums(profile: Profile) -> Profile:
    """The same object for every stage, since a profile remembers what it has resolved."""
    return profile.with_rules(STEADY_SUMS)
