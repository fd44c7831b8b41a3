"""Groups placed nodes into as few regions as their dependencies allow."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from fakelowp.graph.nodes import IR_VERSION, outside_reads, reads, with_nested
from fakelowp.graph.passes.placement import Target
from fakelowp.graph.passes.scheduling import waves


@dataclass
class Region:
    target: Target | None
    nodes: list[ir.Node]
    inputs: list[ir.Value]  # Constants included.
    outputs: list[ir.Value]

    @classmethod
    def of_node(cls, target: Target | None, node: ir.Node) -> "Region":
        """The node by itself, with all its named results."""
        return cls(target, [node], reads(node), [value for value in node.outputs if value.name])

    @property
    def feeds(self) -> list[ir.Value]:
        return [value for value in self.inputs if value.const_value is None]

    def to_model(self, opsets: Mapping[str, int]) -> onnx.ModelProto:
        """The region as a model of its own."""
        constants = [value for value in self.inputs if value.const_value is not None]
        graph = ir.GraphView(
            self.feeds, self.outputs, nodes=self.nodes, initializers=constants, name="region"
        )
        domains = {""} | {node.domain for node in with_nested(self.nodes)}
        imports = [onnx.helper.make_opsetid(d, v) for d, v in opsets.items() if d in domains]
        model = onnx.ModelProto(ir_version=oldest_ir_version(imports), opset_import=imports)
        ir.serde.serialize_graph_into(model.graph, graph)  # type: ignore[arg-type]
        return model


def oldest_ir_version(opsets: Sequence[onnx.OperatorSetIdProto]) -> int:
    return max(IR_VERSION, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))


def partition(
    targets: Mapping[ir.Node, Target | None], wanted: Collection[ir.Value] = ()
) -> list[Region]:
    """Regions in an order in which they can run; a host node is a region by itself.

    Their outputs are what other regions read, the graph's outputs, and the `wanted` values.
    """
    nodes = list(targets)
    numbers: dict[ir.Node | None, int] = {node: index for index, node in enumerate(nodes)}
    needs = [
        {numbers[v.producer()] for v in reads(node) if v.producer() in numbers} for node in nodes
    ]
    groups: list[tuple[Target | None, list[ir.Node]]] = []
    for target, members in waves(list(targets.values()), needs):
        wave = [nodes[index] for index in members]
        groups += [(target, wave)] if target else [(None, [node]) for node in wave]

    inputs = [outside_reads(wave) for _, wave in groups]
    crossing = {value for values in (*inputs, wanted) for value in values}
    return [
        Region(
            target,
            wave,
            read,
            [v for n in wave for v in n.outputs if v in crossing or v.is_graph_output()],
        )
        for (target, wave), read in zip(groups, inputs, strict=True)
    ]
