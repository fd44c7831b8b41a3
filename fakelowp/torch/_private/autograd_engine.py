"""The backward pass that is running, and autograd's nodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad

from fakelowp.torch._private import extension
from fakelowp.torch._private.tensor_internals import base_of

BACKWARD_ENTRY = "_engine_run_backward"


@contextmanager
def autograd_in_kernel() -> Iterator[None]:
    """A kernel runs below autograd, which this brings back, without the caller's hooks."""
    included = extension._dispatch_tls_local_include_set()
    excluded = extension._dispatch_tls_local_exclude_set()
    for key in extension.DispatchKey.AutogradFunctionality, extension.DispatchKey.ADInplaceOrView:
        excluded = excluded.remove(key)
    with (
        extension._ForceDispatchKeyGuard(included, excluded),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        yield


def is_in_backward() -> bool:
    return bool(extension._current_graph_task_id() >= 0)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it at the end of the backward pass that is running."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def in_forward_ad_or_functorch() -> bool:
    return bool(extension._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def running_gradient_node() -> int | None:
    """The number of the autograd node that a backward pass is running."""
    node = extension._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def layout_saved_by_product(side: int) -> tuple[Any, Any] | None:
    """The sizes and strides of an operand, if the running autograd node is that of mm or addmm."""
    node = extension._current_autograd_node()
    left = {"MmBackward0": "self", "AddmmBackward0": "mat1"}.get(type(node).__name__)
    if left is None:
        return None
    saved = f"_saved_{'mat2' if side else left}_sym"
    return getattr(node, f"{saved}_sizes"), getattr(node, f"{saved}_strides")


def is_bmm_with_constant_right() -> bool:
    """Whether the running autograd node is that of a bmm whose right operand needs no gradient."""
    node = extension._current_autograd_node()
    return type(node).__name__ == "BmmBackward0" and node.next_functions[1][0] is None


def newest_gradient_node() -> int:
    return int(extension._autograd._get_sequence_nr()) - 1


def number_of(node: Any) -> int:
    """Autograd numbers its nodes as it makes them."""
    return int(node._sequence_nr())


def gradient_node(x: torch.Tensor, is_new_view: bool) -> Any:
    """Where an operator has written into a view, its gradient is that of the base."""
    return (x if is_new_view else base_of(x)).grad_fn
