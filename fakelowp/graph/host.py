"""Runs a node that no backend takes: fakelowp's operator in float32, or else ONNX's evaluator."""

from collections.abc import Mapping

import numpy as np

from fakelowp._messages import one_line
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.graph.compiler import Constants, node_step
from fakelowp.graph.nodes import describe, name_of, operator_objection
from fakelowp.graph.partition import Region
from fakelowp.graph.program import Step
from fakelowp.kernels.protocol import Array, Kernels
from fakelowp.ops.machine import Machine


def host_step(region: Region, opsets: Mapping[str, int], kernels: Kernels) -> Step:
    (node,) = region.nodes
    if operator_objection(node) is None:
        return node_step(node, Machine(kernels, PROFILES["fp32"]), Constants())

    from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

    try:
        evaluator = ReferenceEvaluator(region.to_model(opsets))
    except (RuntimeError, TypeError, ImportError) as error:
        raise ValueError(
            f"{describe(node)} is supported neither by the backend nor by ONNX's evaluator on the"
            f" host: {one_line(error)[:200]}"
        ) from error
    names = list(map(name_of, region.feeds))

    def run(*inputs: Array) -> list[Array]:
        try:
            results = evaluator.run(None, dict(zip(names, inputs, strict=True)))
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"ONNX's evaluator failed: {error}") from error
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]  # type: ignore[misc]

    return Step(run, names, list(map(name_of, region.outputs)), describe(node))
