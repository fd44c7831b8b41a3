"""Checks a backend on one model, and names the nodes that differ."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np
import onnx_ir as ir

from fakelowp._batches import Progress, each
from fakelowp._messages import listing
from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.per_node.rules import describe_unmatched
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.io.model_files import ModelLike
from fakelowp.graph.io.recorded import needs_pytorch
from fakelowp.graph.nodes import declares_16_bits, describe
from fakelowp.testing.generate.drawing.case import describe_tensors
from fakelowp.testing.generate.feeds import generate_feeds
from fakelowp.testing.generate.samples import Kind
from fakelowp.testing.generate.shrinking import Tensors, shrink
from fakelowp.testing.golden.record import TOO_LARGE
from fakelowp.testing.verify.checker import Checker, describe_failure, fails_like
from fakelowp.testing.verify.retyping import FLOAT32, stressing
from fakelowp.testing.verify.trials import Outcome, Trial
from fakelowp.testing.verify.verdicts import Row, Verification

_KINDS: list[tuple[Kind, ...]] = [("normal",), ("subnormals", "uniform"), ("mixed", "ties")]


def generated_batches(
    checker: Checker, trial: Trial, sizes: Mapping[str, int], count: int
) -> Iterator[Tensors]:
    graph = trial.model.graph
    given = (x.dtype for x in trial.inputs if x.dtype is not None and is_float(x.dtype))
    profile = stressing(checker.profile.for_graph(declares_16_bits(graph)), next(given, FLOAT32))
    for index in range(count):
        kinds = _KINDS[0 if trial.approximate else index % len(_KINDS)]
        rng = np.random.default_rng([checker.seed, index])
        yield generate_feeds(graph, sizes, rng, kinds, profile.storage)


def check_model(
    checker: Checker,
    model: ModelLike,
    trial: Trial,
    batches: Sequence[Tensors],
    executor: Executor | None,
    progress: Progress | None,
) -> Verification:
    work = partial(_run_afresh, checker, model) if executor else partial(checker.run, trial)
    rows, on_host = [], trial.placement.host_nodes
    notes = [f"on the host: {listing(list(map(str, on_host)))}"] if on_host else []
    if trial.placement.unmatched_rules:
        notes.append(describe_unmatched(trial.placement.unmatched_rules))
    for number, outcome in enumerate(each(work, batches, executor, progress, "examples"), 1):
        rows.append(Row(f"example {number}", outcome.status, 1, outcome.compared))
        if outcome.status == "failed":
            break
        if outcome.explanation and outcome.explanation not in notes:
            notes.append(outcome.explanation)
    else:
        return Verification(checker.title, rows, notes, of_a_model=True)

    nodes = {} if outcome.error else _differing_nodes(checker, trial, batches)
    culprits = [x for node, (_, inputs, _) in nodes.items() for x in trial.blamed(node, inputs)]
    if nodes:
        notes.append(f"these differ on the same inputs: {listing(list(map(describe, culprits)))}")
    elif not outcome.error:
        notes.append("no node differs by itself, so look at what lies between nodes or runs")
    axes = {wanted.name: wanted.shape or () for wanted in trial.inputs}
    feeds = shrink(batches[number - 1], axes, fails_like(outcome, partial(checker.run, trial)))
    notes.append(describe_failure(describe_tensors(feeds), checker.run(trial, feeds), outcome))
    if outcome.numerical and nodes:  # One node runs quickly, so far more can be tried on it.
        first = next(iter(nodes))
        notes += [f"{describe(first)}, {line}" for line in checker.explain(*nodes[first])]
    elif outcome.numerical:
        notes += checker.explain(model, batches[number - 1], checker.profile)
    if (failure := checker.golden(model, trial, feeds)) is None:
        why = "only PyTorch runs its host nodes" if needs_pytorch(model) else TOO_LARGE
        notes.append(f"the case cannot be saved: {why}")
    names = tuple(node.name or "" for node in culprits)
    return Verification(
        checker.title, rows, notes, failure, error=outcome.error, differing=names, of_a_model=True
    )


def _run_afresh(checker: Checker, model: ModelLike, feeds: Tensors) -> Outcome:
    return checker.run(checker.trial(model), feeds)


def _differing_nodes(
    checker: Checker, trial: Trial, batches: Iterable[Tensors]
) -> dict[ir.Node, tuple[ModelLike, Tensors, Profile]]:
    """Each node runs alone on the reference's inputs, so one that only inherits a fault passes."""
    found = {}
    for feeds in batches:
        for region, inputs in trial.nodes_alone(feeds):
            (node,), target = region.nodes, region.target
            if not target or node in found:
                continue
            if checker.run(trial.part(region), inputs).status == "failed":
                found[node] = region.to_model(trial.model.opset_imports), inputs, target.profile
    return {node: found[node] for node in trial.placement.targets if node in found}
