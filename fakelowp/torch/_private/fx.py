"""Tracing into FX graphs: fake tensors, symbolic sizes, decompositions and nodes' metadata."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import _decomp
from torch.fx.experimental.proxy_tensor import make_fx

from fakelowp.torch._private import extension
from fakelowp.torch._private.mode_stack import no_modes


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_decomp._core_aten_decompositions_post_autograd())


def decompositions_of(ops: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    return dict(_decomp.get_decompositions(list(ops)))


def trace(
    function: Callable[..., Any], mode: Literal["real", "fake"], fixes_branches: bool = False
) -> Any:
    return make_fx(
        function,
        tracing_mode=mode,
        _allow_non_fake_inputs=True,
        _error_on_data_dependent_ops=not fixes_branches,
    )


def inlined(module: Any) -> tuple[Callable[..., Any], Any]:
    """A script module's forward without calls or forks, and its graph; the module is unchanged."""
    graph = module.graph.copy()
    extension._jit_pass_inline(graph)
    extension._jit_pass_inline_fork_wait(graph)
    function = extension._create_function_from_graph("forward", graph)
    return lambda *inputs: function(module._c, *inputs), graph


ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
pack_sequences = torch._pack_padded_sequence


@contextmanager
def only_fake_tensors() -> Iterator[None]:
    """New tensors are fake, and the caller's modes and autocast are off."""
    from torch._subclasses import FakeTensorMode

    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with no_modes(), extension._DisableAutocast(), extension.DisableTorchFunction(), fake:
        yield


@contextmanager
def without_values() -> Iterator[None]:
    """New tensors are fake, and a number that is read from one is a symbol."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with no_modes(), FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        yield


def has_unknown_size(node: torch.fx.Node) -> bool:
    """Whether it makes a number or a size that depends on a tensor's values."""
    return bool(node.meta.get("unbacked_bindings"))


def forget_examples(node: torch.fx.Node) -> None:
    """Dynamo's fake tensors and symbols, so that the node can be traced anew."""
    for key in "example_value", "unbacked_bindings", "val":
        node.meta.pop(key, None)


def is_backward_node(node: torch.fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_backward")


def gradient_number(node: torch.fx.Node) -> int | None:
    """The number that an operator of a joint graph shares with the nodes of its gradients."""
    return node.meta.get("seq_nr")


def is_known(condition: Any) -> bool:
    """Whether a comparison of sizes, which may be symbols, holds."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def floor_divided(a: Any, b: Any) -> Any:
    """The floor division of two of SymPy's expressions, as PyTorch writes it."""
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv(a, b)


def true_divided(a: Any, b: Any) -> Any:
    from torch.utils._sympy.functions import IntTrueDiv

    return IntTrueDiv(a, b)
