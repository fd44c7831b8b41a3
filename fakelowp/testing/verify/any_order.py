"""Judges a backend that sums in an order of its own. Bounds do not compose, so it goes by node."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.orders import Sequential
from fakelowp.graph.nodes import describe, operator_objection, operator_of
from fakelowp.graph.passes.partition import Region
from fakelowp.graph.passes.placement import Target
from fakelowp.graph.passes.selection import profile_for
from fakelowp.graph.runtime.compiler import compile_nodes
from fakelowp.graph.runtime.feeds import checked_feeds
from fakelowp.graph.runtime.stepping import step_through
from fakelowp.testing.compare.bounds import Bound
from fakelowp.testing.verify.interval_kernels import IntervalKernels
from fakelowp.testing.verify.trials import Outcome, Trial


def run_in_any_order(trial: Trial, feeds: Mapping[str, ArrayLike]) -> Outcome:
    """Runs each offloaded node alone, on the inputs that the reference gives it."""
    if not trial.targets:
        return trial.run(feeds)
    compared, unjudged = 0, []
    for region, inputs in step_through(
        trial.model, trial.on_reference(), checked_feeds(trial.inputs, feeds)
    ):
        (node,) = region.nodes
        if (target := trial.placement.targets[node]) is None:
            continue
        alone = Trial(region.to_model(trial.model.opset_imports), target.profile, target.backend)
        operator = operator_of(node)
        order = operator.order if operator else "none"
        if order == "monotonic" and profile_for(node, target.profile).recipe:
            order = "other"
        bounded = order == "monotonic" and not operator_objection(node, target.profile)
        outcome = alone.run(inputs, [_bound(region, target, inputs)] if bounded else None)
        if outcome.numerical and order == "other":
            unjudged.append(describe(node))
        elif outcome.status == "failed":
            return Outcome("failed", f"{describe(node)}: {outcome.explanation}")
        compared += outcome.compared
    if unjudged:
        return Outcome(
            "unjudged",
            f"no bound is derived for {', '.join(unjudged)}, whose bits differ",
            compared,
        )
    return Outcome("passed" if compared else "inconclusive", compared=compared)


def _bound(region: Region, target: Target, inputs: Mapping[str, Array]) -> Bound:
    profile = profile_for(region.nodes[0], target.profile)
    # One interval has to hold the whole sum, so it is not cut into blocks.
    profile = replace(profile, sums=Sequential(accumulator=profile.sums.narrowest))
    a, b = (
        compile_nodes(region.nodes, region.outputs, IntervalKernels(end), profile)(inputs)[0]
        for end in (0, 1)
    )
    format = profile.resolve(dtypes=[a.dtype]).storage.format
    a, b = a.astype(np.float32), b.astype(np.float32)
    return Bound(np.minimum(a, b), np.maximum(a, b), format)
