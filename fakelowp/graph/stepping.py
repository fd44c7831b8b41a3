"""Runs a model one node at a time, for tools that look at every value."""

from collections import Counter
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from fakelowp.graph.nodes import name_of, reads
from fakelowp.graph.partition import Region
from fakelowp.graph.placement import Placement
from fakelowp.graph.session import region_step
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Array


def step_through(
    model: ir.Model, placement: Placement, feeds: Mapping[str, Array]
) -> Iterator[tuple[Region, dict[str, Array], dict[str, Array]]]:
    """Yields each node as a region, with its inputs and results. No fusion applies."""
    values = dict(feeds)
    readers = Counter(name_of(value) for node in placement.targets for value in reads(node))
    for node, target in placement.targets.items():
        region = Region(target, [node], reads(node), [v for v in node.outputs if v.name])
        inputs = {name: values[name] for name in map(name_of, region.feeds)}
        results = ieee_defaults(region_step(region, model, placement, "reference").execute)(inputs)
        yield region, inputs, results
        values |= results
        readers.subtract(inputs.keys())
        for name in (*inputs, *results):
            if not readers[name]:
                del values[name]
