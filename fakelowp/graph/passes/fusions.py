"""Finds the chains of nodes that a profile's `fusions` name."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.nodes import attributes_of, constant_of, operator_of
from fakelowp.graph.passes.marks.rounding_marks import unrounded_of
from fakelowp.ops.core.binding import ROUNDS_EVERYWHERE
from fakelowp.ops.core.implementations.fusions import FusedNode, Fusion, registered_fusion


class Fused(NamedTuple):
    """`chain` begins with the nodes that need only precede the fusion."""

    fusion: Fusion
    chain: list[ir.Node]

    @property
    def replaced(self) -> list[ir.Node]:
        return self.chain[len(self.fusion.after) :]

    @property
    def inputs(self) -> list[ir.Value]:
        """Those that come from outside."""
        first, *later = self.replaced
        values = [*first.inputs, *(value for node in later for value in node.inputs[1:])]
        return [value for value in values if value is not None]


def find_fusions(profiles: Mapping[ir.Node, Profile]) -> dict[ir.Node, Fused]:
    """The fusions by their last nodes. Of two that want a node, the one named first has it."""
    found, taken = {}, set[ir.Node]()
    for name in dict.fromkeys(name for profile in profiles.values() for name in profile.fusions):
        fusion = registered_fusion(name)
        willing = {node for node, profile in profiles.items() if name in profile.fusions} - taken
        for node in profiles:
            if not (chain := _chain_ending_at(node, (*fusion.after, *fusion.chain), willing)):
                continue
            fused = Fused(fusion, chain)
            if fusion.when is None or fusion.when(*map(as_fused_node, fused.replaced)):
                found[node] = fused
                taken.update(chain)
                willing.difference_update(chain)
    return found


def as_fused_node(node: ir.Node) -> FusedNode:
    """The node as a fusion sees it before any run: only its constant inputs have values."""
    operator = operator_of(node)
    assert operator is not None
    inputs = [
        None if value is None else ... if value.const_value is None else constant_of(value)
        for value in node.inputs
    ]
    return FusedNode(node.op_type, tuple(inputs), operator.defaults | dict(attributes_of(node)))


def _chain_ending_at(
    node: ir.Node | None, op_types: Sequence[Collection[str]], willing: Collection[ir.Node]
) -> list[ir.Node]:
    """The chain of these operators that ends at `node`, or []. A kernel's step is in none."""
    chain = []
    for choices in reversed(op_types):
        if node is None or node not in willing or (operator := operator_of(node)) is None:
            return []
        if operator.name not in choices or unrounded_of(node) != ROUNDS_EVERYWHERE:
            return []
        chain.append(node)
        node = _exclusive_producer(node)
    return chain[::-1]


def _exclusive_producer(reader: ir.Node) -> ir.Node | None:
    """The node whose first output is the reader's first input, if it gives nothing else."""
    value = reader.inputs[0] if reader.inputs else None
    producer = None if value is None else value.producer()
    if producer is None or producer.outputs[0] is not value:
        return None
    readers = sum(len(y.uses()) + y.is_graph_output() for y in producer.outputs)
    return producer if readers == 1 else None
