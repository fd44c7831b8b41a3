"""Cuts a captured graph at its control flow.

Python steers, with the functions that `emulate` uses, and each straight piece is compiled like a
graph of its own. So autograd sees the same operators in the same modules as it does eagerly. Sizes
and numbers that come out of control flow are known only as it runs, so a piece is compiled then.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from fakelowp.torch._private import fx, mode_stack, tree_flatten, tree_leaves, tree_unflatten
from fakelowp.torch.aten.control_flow import IN_PYTHON, bodies_of
from fakelowp.torch.compile.between_graphs import BetweenGraphs
from fakelowp.torch.eager.mode import EmulatingMode

SHAPES_KEPT = 32

_Compile: TypeAlias = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def has_control_flow(module: GraphModule) -> bool:
    return any(node.target in IN_PYTHON for node in module.graph.nodes)


def in_pieces(module: GraphModule, compile_piece: _Compile) -> GraphModule:
    """Pieces with even numbers are compiled, and Python runs the others."""
    module = GraphModule(module, copy.deepcopy(module.graph))
    bodies = {s.target: body for node in module.graph.nodes for s, body in bodies_of(node).items()}
    for name, body in bodies.items():
        setattr(module, str(name), in_pieces(body, compile_piece))
    numbers: dict[Node, int] = {}
    number = 0
    for node in module.graph.nodes:
        number += number % 2 != _stays_in_python(node)
        numbers[node] = number
        fx.forget_examples(node)
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for call in whole.graph.find_nodes(op="call_module"):
        if int(call.target.rpartition("_")[2]) % 2 == 0:
            setattr(whole, call.target, _Piece(getattr(whole, call.target), compile_piece))
    return whole


def _stays_in_python(node: Node) -> bool:
    """Control flow, and whatever takes a number or a size from a tensor's values."""
    if node.target is operator.getitem and isinstance(source := node.args[0], Node):
        return source.target in IN_PYTHON
    is_about_numbers = node.target in ("item", fx.ASSERT_SCALAR)
    return node.target in IN_PYTHON or is_about_numbers or fx.has_unknown_size(node)


class _Piece(torch.nn.Module):
    def __init__(self, graph: GraphModule, compile_piece: _Compile) -> None:
        super().__init__()
        self._graph, self._compile = graph, compile_piece
        self._structure = tree_flatten(graph.graph.output_node().args[0])[1]
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def forward(self, *inputs: Any) -> Any:
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        key = torch.is_grad_enabled(), autocast, *map(_described, inputs)
        if key not in self._compiled:
            if len(self._compiled) == SHAPES_KEPT:
                del self._compiled[next(iter(self._compiled))]
            self._compiled[key] = self._for_inputs(inputs)
        results = self._compiled[key](*inputs)
        modes = [mode for mode in mode_stack.active_modes() if isinstance(mode, BetweenGraphs)]
        for mode in modes[-1:]:  # Autograd adds the pieces' gradients, and those sums round.
            mode.emulate_gradients_of(results)
        return tree_unflatten(results, self._structure)

    def _for_inputs(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = torch.fx.Graph()
        graph.output(tuple(tree_leaves(graph.graph_copy(self._graph.graph, {}))))
        # Tracing would take a tensor that is passed twice for one input.
        examples = [
            x.detach().requires_grad_(x.requires_grad) if _is_repeated(x, inputs[:position]) else x
            for position, x in enumerate(inputs)
        ]
        compiled: Callable[..., Any] = mode_stack.call_without_modes(
            EmulatingMode, self._compile, GraphModule(self._graph, graph), examples
        )
        return compiled


def _is_repeated(x: Any, earlier: Sequence[Any]) -> bool:
    return isinstance(x, Tensor) and any(x is y for y in earlier)


def _described(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return repr(x)
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad
