"""Runs a model one node at a time, for tools that look at every value."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from fakelowp._types import Array
from fakelowp.graph.nodes import name_of
from fakelowp.graph.passes.partition import Region
from fakelowp.graph.passes.placement import Placement
from fakelowp.graph.runtime.program import Program
from fakelowp.graph.runtime.regions import region_step
from fakelowp.kernels.float_state import ieee_defaults


def step_through(
    model: ir.Model, placement: Placement, feeds: Mapping[str, Array], backend: str = "reference"
) -> Iterator[tuple[Region, dict[str, Array]]]:
    """Yields each node as a region, with its inputs. No fusion applies."""
    return (
        (region, inputs) for region, inputs, _ in with_results(model, placement, feeds, backend)
    )


def with_results(
    model: ir.Model, placement: Placement, feeds: Mapping[str, Array], backend: str
) -> Iterator[tuple[Region, dict[str, Array], dict[str, Array]]]:
    """Like `step_through`, with each node's results too."""
    regions = [Region.of_node(target, node) for node, target in placement.targets.items()]
    program = Program([region_step(region, model, placement, backend) for region in regions], [])
    values = dict(feeds)
    for region, step in zip(regions, program.steps, strict=True):
        results = ieee_defaults(step.execute)(values)
        yield region, {name: values[name] for name in map(name_of, region.feeds)}, results
        program.advance(step, values, results)
