"""The torch.compile backend."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta

from fakelowp._messages import unknown
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, get_profile
from fakelowp.arithmetic.per_node.selectors import Phase, get_selects
from fakelowp.graph.backends import get_backend
from fakelowp.ops.core.training import Run, checked_state, running
from fakelowp.torch._private import autograd_engine, dynamo, fx, mode_stack, tree_leaves
from fakelowp.torch.aten.calls.gradients import mark_roles
from fakelowp.torch.aten.control_flow import nodes_within
from fakelowp.torch.aten.decompositions import before_translation
from fakelowp.torch.compile.between_graphs import BetweenGraphs
from fakelowp.torch.compile.module_paths import resolve_module_paths
from fakelowp.torch.compile.pieces import SHAPES_KEPT, has_control_flow, in_pieces
from fakelowp.torch.compile.plans import Plan
from fakelowp.torch.compile.regions import Settings
from fakelowp.torch.eager.device.memory import as_host, on_device
from fakelowp.torch.eager.dispatch import Dispatcher
from fakelowp.torch.eager.mode import EmulatingMode, replacing_composites
from fakelowp.torch.tensors import HALVES, is_plain

_DEFAULTS: dict[str, Any] = {
    "profile": DEFAULT_PROFILE,
    "backend": "native",
    "keep_fp32": (),
    "strict": False,
    "state": None,
}


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    settings = _settings(options, mode)
    selects = [*settings.keep_fp32, *(rule.where for rule in settings.profile.rules)]
    resolve_module_paths(module, any(select.may_name_modules for select in selects))
    if not has_control_flow(module):
        return _straight(settings, module, example_inputs)
    examples = [node.meta.get("example_value") for node in nodes_within(module.graph)]
    if any(getattr(x, "dtype", None) in HALVES for x in examples):
        settings = settings._replace(profile=settings.profile.for_graph(True))
    return in_pieces(module, partial(_straight, settings)).forward


def _straight(settings: Settings, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
    """Compiles a graph without control flow."""
    # The backward graph follows the forward one, even where it has no 16-bit tensor itself.
    settled = [settings]
    callers: list[Dispatcher] = []

    def forward(graph: GraphModule, examples: Sequence[Any]) -> Any:
        halves = (getattr(x, "dtype", None) in HALVES for x in _described(graph))
        settled[0] = settings._replace(profile=settings.profile.for_graph(any(halves)))
        return _compile("forward", settled[0], graph, callers)

    def backward(graph: GraphModule, examples: Sequence[Any]) -> Any:
        return _compile("backward", settled[0], graph, callers)

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        mark_roles(joint)
        return dynamo.partition(joint, *args, **kwargs)

    compiler = dynamo.aot_backend(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=partition,
        decompositions=before_translation(),
    )
    with replacing_composites():
        return compiler(module, example_inputs)


def _settings(options: Mapping[str, Any] | None = None, mode: str | None = None) -> Settings:
    if mode not in (None, "default"):
        raise ValueError(f"the fakelowp backend has no mode {mode!r}; use options=")
    for name in options or ():
        if name not in _DEFAULTS:
            raise unknown("option", name, _DEFAULTS)
    given = _DEFAULTS | dict(options or {})
    return Settings(
        get_profile(given["profile"]),
        get_backend(given["backend"]),
        get_selects(given["keep_fp32"]),
        given["strict"],
        checked_state(given["state"]),
    )


def _caller(**arguments: Any) -> Callable[..., Any]:
    mode = cache(lambda: BetweenGraphs(_settings(**arguments)))

    def call(function: Callable[[], Any]) -> Any:
        with dynamo.noting_methods():
            # Under a mode of `emulate`, Dynamo would give up on the function for good.
            return mode_stack.call_without_modes(EmulatingMode, mode().call, function)

    return call


dynamo.around_compiled_calls(backend, _caller)


def _described(module: GraphModule) -> list[Any]:
    return tree_leaves([node.meta.get("val") for node in module.graph.nodes])


def _has_symbols(x: Any) -> bool:
    numbers = (*x.shape, *x.stride()) if isinstance(x, torch.Tensor) and is_plain(x) else [x]
    return any(isinstance(n, torch.SymInt | torch.SymFloat | torch.SymBool) for n in numbers)


def _compile(
    phase: Phase, settings: Settings, module: GraphModule, callers: list[Dispatcher]
) -> Any:
    """Plans are made on the first call, since tensors are fake now.

    `callers` holds the compiled function that ran the graph last, which has returned by the time
    that the backward graph runs.
    """
    is_dynamic = any(map(_has_symbols, _described(module)))
    plans: dict[tuple[Any, ...], Plan] = {}

    def planned(inputs: Sequence[Any]) -> tuple[Plan, Sequence[Any]]:
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)] if is_dynamic else inputs
        shadows = callers[0].shadows if callers else None
        hosts = (as_host(x) if on_device(x) else x for x in tensors)
        shadowed = [shadows.has(x) for x in hosts] if shadows else []
        layouts = tuple(
            (x.shape, x.stride(), x.storage_offset()) if isinstance(x, torch.Tensor) else x
            for x in (inputs if is_dynamic else ())
        )
        key = layouts, shadows, tuple(i for i, has in enumerate(shadowed) if has)
        if key not in plans:
            if len(plans) == SHAPES_KEPT:
                del plans[next(iter(plans))]
            graph = _specialised(module, inputs, tensors) if is_dynamic else module
            plans[key] = Plan(phase, settings, graph, shadows, shadowed)
        return plans[key], tensors

    def run_plan(inputs: Sequence[Any]) -> Any:
        plan, given = planned(inputs)
        for emulation in (dispatcher.emulation for dispatcher in callers):
            emulation.note_emulated(0, plan.matched)
            if (
                phase == "backward"
                and emulation.has_unreported
                and autograd_engine.is_in_backward()
            ):
                autograd_engine.after_backward(emulation.report_unmatched)
        state = callers[0].emulation.state if callers else checked_state(settings.state)
        with running(Run(state, is_pytorch=True)):
            return plan(given)

    def run(*inputs: Any) -> Any:
        if modes := [mode for mode in mode_stack.active_modes() if isinstance(mode, BetweenGraphs)]:
            callers[:] = [modes[-1].dispatcher]
        return mode_stack.call_without_modes(EmulatingMode, run_plan, inputs)

    return dynamo.boxed(run)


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
        traced: GraphModule = fx.trace(with_sizes, "fake")(*(x.detach() for x in tensors))
    return traced
