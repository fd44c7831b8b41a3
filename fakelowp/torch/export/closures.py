"""Puts `torch.cond` and its kin into the graph of a module that we export.

PyTorch would have Dynamo trace their functions, after which Python's stack no longer says which
module an operator is in. Here they are traced as they are, with what they read from their closures
as further inputs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from fakelowp.torch._private import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from fakelowp.torch.aten.control_flow import Body, survey
from fakelowp.torch.eager.control_flow import exporter

_ops = torch.ops.higher_order


@contextmanager
def _exporting_with(function: Callable[..., Any] | None) -> Iterator[None]:
    token = exporter.set(function)
    try:
        yield
    finally:
        exporter.reset(token)


@contextmanager
def tracing_bodies(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """`mode` is on in the block, and in the bodies, where PyTorch would have turned it off."""
    with mode, _exporting_with(partial(_traced, mode)):
        yield


def _first_inputs(op: Any, arguments: Sequence[Any]) -> list[Any]:
    """Those of the bodies, when they first run."""
    *leading, others = arguments
    if op is _ops.cond:
        return list(others)
    if op is _ops.while_loop:
        return [*leading[-1], *others]
    initial = leading[1] if op is _ops.scan else []
    return [*initial, *(x[0] for x in leading[-1]), *others]


def _traced(mode: AbstractContextManager[Any], op: Any, *arguments: Any) -> Any:
    *leading, others = arguments
    bodies, inputs = list(filter(callable, leading)), _first_inputs(op, arguments)
    read, returned = survey(bodies, inputs, lambda x: x)  # It leaves only dead code.
    # A loop may also read the first value of what it carries from its closure.
    extra = [
        x for x in read if not any(x is y for y in (others if op is _ops.while_loop else inputs))
    ]
    if op is _ops.while_loop:
        leading[-1] = tree_map_only(torch.Tensor, torch.clone, leading[-1])

    def closed(body: Body) -> Body:
        def run(*given: Any) -> Any:
            with tracing_bodies(mode):
                results = body(*given[: len(inputs)])
            is_condition = op is _ops.while_loop and body is bodies[0]
            # PyTorch wants no result to be an input, or another result.
            copies = tree_map_only(torch.Tensor, torch.clone, results)
            return copies if is_condition else tuple(tree_leaves(copies))

        return run

    with _exporting_with(None):
        results = op(*(closed(x) if callable(x) else x for x in leading), (*others, *extra))
    return tree_unflatten(list(results), tree_flatten(returned)[1])
