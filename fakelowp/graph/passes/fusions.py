"""The fusions that a profile names because they change results."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.arithmetic.profiles import Fusion, Profile
from fakelowp.graph.nodes import attributes_of, constant_of
from fakelowp.ops.devices.nnpi import int8

_QUANTIZERS = "QuantizeLinear", "Int8Quantize"

# The chain that must precede a quantiser, and what replaces its last node and the quantiser.
_FUSIONS: dict[Fusion, tuple[Sequence[str], Callable[..., Array]]] = {
    "tanh-quantize": (["Tanh"], int8.tanh_and_quantize),
    "dequantize-swish-quantize": (["DequantizeLinear", "Swish"], int8.swish_and_quantize),
}


class Fused(NamedTuple):
    chain: list[ir.Node]
    function: Callable[..., Array]
    scale: Array
    zero_point: Array

    @property
    def activation(self) -> ir.Node:
        return self.chain[-1]


def find_fusions(profiles: Mapping[ir.Node, Profile]) -> dict[ir.Node, Fused]:
    """By quantiser. Each node of a chain has a profile that names it, and has no other reader."""
    found = {}
    for fusion, (chain, function) in _FUSIONS.items():
        willing = {node: None for node, profile in profiles.items() if fusion in profile.fusions}
        for node in willing:
            parameters = node.op_type in _QUANTIZERS and _parameters(node)
            if parameters and (nodes := _chain_before(node, chain, willing)):
                found[node] = Fused(nodes, function, *parameters)
    return found


def _parameters(quantizer: ir.Node) -> tuple[Array, Array] | None:
    """Only a quantiser to uint8 with one constant scale and zero point is fused."""
    given = [constant_of(value) for value in quantizer.inputs[1:] if value is not None]
    scale, zero_point = [*given, np.zeros((), np.uint8)][:2]
    if scale is None or zero_point is None or scale.size != 1 or zero_point.size != 1:
        return None
    unsigned = zero_point.dtype in (np.uint8, np.int32) and attributes_of(quantizer).get(
        "output_dtype", 0
    ) in (0, 2)
    usable = unsigned and scale.item() > 0 and zero_point.item() in int8.TANH_ZERO_POINTS
    return (scale.reshape(()), zero_point.reshape(())) if usable else None


def _chain_before(
    reader: ir.Node, chain: Sequence[str], emulated: Collection[ir.Node]
) -> list[ir.Node] | None:
    nodes = []
    for op_type in reversed(chain):
        value = reader.inputs[0]
        producer = None if value is None else value.producer()
        if value is None or producer is None or producer not in emulated:
            return None
        if producer.op_type != op_type or attributes_of(producer).get("alpha", 1) != 1:
            return None
        if len(value.uses()) != 1 or value.is_graph_output():
            return None
        nodes.append(reader := producer)
    return nodes[::-1]
