"""The torch.compile backend."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta

from fakelowp._messages import unknown
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, get_profile
from fakelowp.graph.backends import get_backend
from fakelowp.torch import _private
from fakelowp.torch.aten import decompositions
from fakelowp.torch.compile.plans import Plan
from fakelowp.torch.tensors import is_plain

_DEFAULTS: dict[str, Any] = {
    "profile": DEFAULT_PROFILE,
    "backend": "native",
    "keep_fp32": (),
    "strict": False,
}
_SHAPES_KEPT = 32


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    if mode not in (None, "default"):
        raise ValueError(f"the fakelowp backend has no mode {mode!r}; use options=")
    for name in options or ():
        if name not in _DEFAULTS:
            raise unknown("option", name, _DEFAULTS)
    settings = _DEFAULTS | dict(options or {})
    settings |= {
        "profile": get_profile(settings["profile"]),
        "backend": get_backend(settings["backend"]),
    }
    compilers = {
        f"{short}_compiler": partial(_compile, kind, settings)
        for short, kind in (("fw", "forward"), ("bw", "backward"))
    }
    return _private.aot_backend(**compilers, decompositions=decompositions())(
        module, example_inputs
    )


def _compile(
    kind: str, settings: Mapping[str, Any], module: GraphModule, examples: Sequence[Any]
) -> Any:
    described = _private.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    extents = (
        n
        for x in described
        for n in ((*x.shape, *x.stride()) if isinstance(x, torch.Tensor) and is_plain(x) else [x])
    )
    if not any(isinstance(n, torch.SymInt | torch.SymFloat | torch.SymBool) for n in extents):
        plan = cache(partial(Plan, kind, settings, module))  # Not now, while tensors are fake.
        return _private.boxed(lambda *inputs: plan()(inputs))
    plans: dict[tuple[Any, ...], Plan] = {}

    def run(*inputs: Any) -> Any:
        key = tuple(
            (x.shape, x.stride(), x.storage_offset()) if isinstance(x, torch.Tensor) else x
            for x in inputs
        )
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        if key not in plans:
            if len(plans) == _SHAPES_KEPT:
                del plans[next(iter(plans))]
            plans[key] = Plan(kind, settings, _specialised(module, inputs, tensors))
        return plans[key](tensors)

    return _private.boxed(run)


def _specialised(
    module: GraphModule, inputs: Sequence[Any], tensors: Sequence[torch.Tensor]
) -> GraphModule:
    """The same graph, traced again with these sizes."""

    def with_sizes(*given: torch.Tensor) -> Any:
        rest = iter(given)
        return Interpreter(module).run(
            *(next(rest) if isinstance(x, torch.Tensor) else x for x in inputs)
        )

    with preserve_node_meta(), torch.no_grad():
        traced: GraphModule = _private.trace(with_sizes, "fake")(*(x.detach() for x in tensors))
    return traced
