"""`torch.cond`, `while_loop`, `scan` and `map` as the Python that they stand for.

PyTorch compiles their functions with Dynamo, even in eager code, which hides the operators and the
running modules from us. Called as they are, the functions are emulated like any other code, and
autograd follows them. One thing that Dynamo does is still needed: it finds the tensors that a
function reads from its closure. A *survey* finds those by running it on tensors without values.

Each function here takes the arguments of PyTorch's higher-order operator of that name. The last is
always a sequence of further inputs for the functions.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode

from fakelowp.torch._private import (
    autograd_engine,
    fx,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

Body: TypeAlias = Callable[..., Any]

is_surveying: ContextVar[bool] = ContextVar("is_surveying", default=False)


class Survey(NamedTuple):
    read: list[Tensor]  # What the functions did not make themselves, their arguments included.
    returned: Any  # By the last function.


class _Reads(TorchFunctionMode):
    def __init__(self, stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.read: dict[int, Tensor] = {}
        self._known: dict[int, Tensor] = {}
        self._stand_in = stand_in

    def given(self, x: Tensor) -> Tensor:
        if id(x) not in self._known:
            self.read[id(x)], self._known[id(x)] = x, self._stand_in(x)
        return self._known[id(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.given, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self._known |= {id(y): y for y in tree_leaves(result) if isinstance(y, Tensor)}
        return result


def survey(
    bodies: Sequence[Body], inputs: Sequence[Any], stand_in: Callable[[Tensor], Tensor]
) -> Survey:
    """Each operator gets `stand_in(x)` for a tensor from outside."""
    reads, token = _Reads(stand_in), is_surveying.set(True)
    try:
        with reads:
            results = [body(*inputs) for body in bodies]
    finally:
        is_surveying.reset(token)
    tree_map_only(Tensor, reads.given, results)
    return Survey(list(reads.read.values()), results[-1])


def _not_run(body: Body, inputs: Sequence[Any]) -> Survey:
    if isinstance(body, GraphModule):  # It has no closure, and returns a flat tuple.
        return Survey([], tuple(inputs))
    with fx.without_values(), torch.no_grad():
        return survey([body], inputs, lambda x: torch.empty(x.shape, dtype=x.dtype, device="cpu"))


class _WithZeroGradients(torch.autograd.Function):
    """Returns the first `count` tensors. The others get gradients of zero."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.others = [(x.shape, x.dtype, x.device) for x in tensors[count:]]
        return tuple(y.clone() for y in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        zeros = (torch.zeros(shape, dtype=dtype, device=at) for shape, dtype, at in ctx.others)
        return None, *gradients, *zeros


def _depending_on(inputs: Sequence[Any], results: Any) -> Any:
    """In PyTorch, what only the path not taken reads gets a gradient too, which is zero."""
    others = {id(x): x for x in inputs if isinstance(x, Tensor) and x.requires_grad}
    floats = [y for y in tree_leaves(results) if isinstance(y, Tensor) and y.is_floating_point()]
    if not others or not floats or not torch.is_grad_enabled():
        return results
    tied = iter(_WithZeroGradients.apply(len(floats), *floats, *others.values()))  # type: ignore[no-untyped-call]
    return tree_map_only(Tensor, lambda y: next(tied) if y.is_floating_point() else y, results)


def _edges_below(results: Any, before: int) -> set[tuple[Any, int]]:
    """Where the results' gradients go, through the autograd nodes that are newer than `before`."""
    tensors = (y for y in tree_leaves(results) if isinstance(y, Tensor) and y.requires_grad)
    pending: list[tuple[Any, int]] = [get_gradient_edge(y)[:2] for y in tensors]
    edges = set[tuple[Any, int]]()
    while pending:
        node, _ = edge = pending.pop()
        if node is not None and edge not in edges:
            edges.add(edge)
            pending += node.next_functions if autograd_engine.number_of(node) > before else ()
    return edges


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    if is_surveying.get():
        if_false(*operands)
        return if_true(*operands)
    taken, other = (if_true, if_false) if predicate else (if_false, if_true)
    before = autograd_engine.newest_gradient_node()
    results = taken(*operands)
    if not torch.is_grad_enabled():
        return results
    # The others must not get a zero too, since adding it rounds a gradient that is kept in float32.
    reached, read = _edges_below(results, before), [*operands, *_not_run(other, operands).read]
    leaves = (x for x in read if isinstance(x, Tensor) and x.requires_grad)
    return _depending_on([x for x in leaves if get_gradient_edge(x)[:2] not in reached], results)


def while_loop(goes_on: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    if is_surveying.get():
        goes_on(*carried, *others)
        return body(*carried, *others)
    state, results = list(carried), None
    while goes_on(*state, *others):
        results = body(*state, *others)
        state = tree_leaves(results)
        if len(state) != len(carried):
            raise ValueError(
                f"a loop carries {len(carried)} values, but its body gives {len(state)}"
            )
    if results is not None:
        return results
    read, like = _not_run(body, carried if isinstance(body, GraphModule) else [*carried, *others])
    copies = tree_map_only(Tensor, torch.clone, state)
    return _depending_on([*others, *read], tree_unflatten(copies, tree_flatten(like)[1]))


def scan(
    body: Body, initial: Sequence[Any], xs: Sequence[Tensor], additional_inputs: Sequence[Any]
) -> Any:
    state, rows = list(initial), []
    for slices in zip(*(x.unbind() for x in xs), strict=True):
        results, structure = tree_flatten(body(*state, *slices, *additional_inputs))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    stacks = (None if ys[0] is None else torch.stack(ys) for ys in zip(*rows, strict=True))
    return tree_unflatten([*state, *stacks], structure)


def map_impl(body: Body, xs: Sequence[Tensor], others: Sequence[Any]) -> Any:
    return scan(body, [], xs, others)


IN_PYTHON: dict[Any, Callable[..., Any]] = {
    getattr(torch.ops.higher_order, function.__name__): function
    for function in (cond, while_loop, scan, map_impl)
}


def bodies_of(node: Node) -> dict[Node, GraphModule]:
    """The graphs that a node of control flow runs, each by the node that fetches it."""
    if node.target not in IN_PYTHON:
        return {}
    owner: Any = node.graph.owning_module
    fetched = (x for x in node.args if isinstance(x, Node) and x.op == "get_attr")
    found = {source: getattr(owner, str(source.target)) for source in fetched}
    return {source: body for source, body in found.items() if isinstance(body, GraphModule)}


def nodes_within(graph: Graph) -> Iterator[Node]:
    """Each node, followed by those in its bodies."""
    for node in graph.nodes:
        yield node
        for body in bodies_of(node).values():
            yield from nodes_within(body.graph)
