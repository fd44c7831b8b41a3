"""Compiles nodes for a set of kernels: constants are folded, rounded and packed once."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import Unsupported
from fakelowp.graph.nodes import (
    attributes_of,
    constant_of,
    describe,
    name_of,
    operator_objection,
    operator_of,
)
from fakelowp.graph.passes.fusions import Fused, find_fusions
from fakelowp.graph.passes.shape_arithmetic import is_shape_arithmetic
from fakelowp.graph.runtime.program import Program, Step
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import Operator


@ieee_defaults
def compile_nodes(
    nodes: Iterable[ir.Node],
    outputs: Sequence[ir.Value],
    kernels: Kernels,
    profile: Profile,
    keep_fp32: Collection[ir.Node] = (),
) -> Program[Step]:
    emulated, exact = Context(kernels, profile), Context(kernels, PROFILES["fp32"])
    contexts = {
        node: exact if node in keep_fp32 or is_shape_arithmetic(node) else emulated
        for node in nodes
    }
    fusions = find_fusions(
        {node: None for node, ctx in contexts.items() if ctx is emulated}, profile
    )
    absorbed = {fused.activation for fused in fusions.values()}
    constants = Constants()
    steps = []
    for node, ctx in contexts.items():
        if node in absorbed:
            continue
        step = (
            _fused_step(node, fusions[node], ctx, constants)
            if node in fusions
            else node_step(node, ctx, constants)
        )
        if any(isinstance(argument, str) for argument in step.arguments):
            steps.append(step)
        else:
            constants.fold(step)
    return Program(steps, [constants.get(v) if v in constants else name_of(v) for v in outputs])


class Constants:
    """Initializers and folded values, each in the forms that its readers want."""

    def __init__(self) -> None:
        self._folded: dict[str, Array] = {}
        self._prepared: dict[tuple[Any, ...], Any] = {}

    def __contains__(self, value: ir.Value) -> bool:
        return value.const_value is not None or value.name in self._folded

    def get(self, value: ir.Value) -> Array:
        array = constant_of(value)
        return self._folded[name_of(value)] if array is None else array

    def fold(self, step: Step) -> None:
        self._folded.update({name: _frozen(x) for name, x in step.execute({}).items()})

    def prepared(
        self, value: ir.Value, node: ir.Node, position: int, operator: Operator, ctx: Context
    ) -> Any:
        attributes = attributes_of(node)
        key = value, ctx, node.op_type, position, repr(attributes) if operator.as_matrix else None
        if key not in self._prepared:
            array = self.get(value)
            written_down = value.const_value is not None and position not in operator.control_inputs
            if written_down and is_float(array.dtype):
                formats = dict(zip(operator.operands, ctx.profile.to_operands, strict=False))
                array = ctx.saturated(array, formats.get(position))
            self._prepared[key] = _frozen(operator.constant(ctx, position, array, attributes))
        return self._prepared[key]


def _frozen(constant: Any) -> Any:
    if isinstance(constant, np.ndarray):
        constant.flags.writeable = False
    return constant


def node_step(node: ir.Node, ctx: Context, constants: Constants) -> Step:
    operator, objection = operator_of(node), operator_objection(node)
    if operator is None or objection:
        raise Unsupported(f"{describe(node)} cannot be compiled: {objection}")

    def argument(position: int, value: ir.Value) -> Any:
        if value in constants:
            return constants.prepared(value, node, position, operator, ctx)
        return value.name

    arguments = [None if v is None else argument(i, v) for i, v in enumerate(node.inputs)]
    run = operator.bind(ctx, attributes_of(node), len(node.outputs))
    return Step(run, arguments, [name_of(value) for value in node.outputs], describe(node))


def _fused_step(quantizer: ir.Node, fused: Fused, ctx: Context, constants: Constants) -> Step:
    def run(x: Array) -> list[Array]:
        return [fused.function(ctx, ctx.widen(x), fused.scale, fused.zero_point)]

    arguments = [
        constants.get(v) if v in constants else v.name for v in fused.activation.inputs if v
    ]
    return Step(run, arguments, [name_of(quantizer.outputs[0])], describe(quantizer))
