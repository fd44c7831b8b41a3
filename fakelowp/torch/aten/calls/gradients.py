"""Tells apart the two products that make the gradients of `a @ b`.

Autograd writes each in one of two ways, so that a gradient is laid out like its tensor:

    gradient of   stored by rows   stored by columns
    a             g @ b.t()        (b @ g.t()).t()
    b             a.t() @ g        (g.t() @ a).t()

So the operand that has just been transposed says which gradient it is, and the strides of `a` or
`b` then say on which side `g` is. Neither shapes nor values are needed, which may well be equal.

A frozen layer whose input is not contiguous becomes a `bmm` with its weight repeated for the batch.
That has the input's gradient alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fakelowp.arithmetic.per_node.selectors import Phase
from fakelowp.torch._private import autograd_engine, fx, tensor_internals

aten = torch.ops.aten

_ROLE = "fakelowp.role"
# The position of a product's left operand.
_LEFT: dict[Any, int] = {aten.mm.default: 0, aten.addmm.default: 1}


class Role(NamedTuple):
    """`weight` is the side of the operand that is not the incoming gradient."""

    phase: Phase
    weight: Literal[0, 1] | None = None


def _role(left_is_transposed: bool, sizes: Sequence[Any], strides: Sequence[Any]) -> Role:
    """`sizes` and `strides` are those of the tensor whose gradient it is."""
    if fx.is_known(strides[0] == 1) and fx.is_known(strides[1] == sizes[0]):
        return Role("grad_weight", 1) if left_is_transposed else Role("grad_input", 0)
    return Role("grad_weight", 0) if left_is_transposed else Role("grad_input", 1)


def _role_in_batch(right: torch.Tensor) -> Role | None:
    return Role("grad_input", 1) if fx.is_known(right.stride(0) == 0) else None


def eager_role(op: Any, args: Sequence[Any], transposed: int | None) -> Role | None:
    """The role of an operator in a backward pass. `transposed` is the last result of `t`."""
    if op is aten.bmm.default and autograd_engine.is_bmm_with_constant_right():
        return _role_in_batch(args[1])
    if op is not aten.mm.default:
        return None
    sides = tensor_internals.identity(args[0]), tensor_internals.identity(args[1])
    if transposed not in sides:
        return None
    layout = autograd_engine.layout_saved_by_product(1 if transposed == sides[0] else 0)
    return layout and _role(transposed == sides[0], *layout)


def _traced_role(node: Node, forward: Node, order: dict[Any, int]) -> Role:
    left_is_transposed = order[node.args[0]] > order[node.args[1]]
    operand: Any = forward.args[_LEFT[forward.target] + left_is_transposed]
    example = operand.meta["val"]
    return _role(left_is_transposed, example.shape, example.stride())


def mark_roles(joint: GraphModule) -> None:
    """Marks the gradients' products in a joint graph. What a checkpoint repeats is forward."""
    order = {node: index for index, node in enumerate(joint.graph.nodes)}
    forward: dict[int | None, Node] = {}
    batched: dict[int | None, list[Any]] = defaultdict(list)
    for node in joint.graph.nodes:
        number, role = fx.gradient_number(node), None
        if not fx.is_backward_node(node):
            forward.setdefault(number, node)
            role = Role("forward") if node.target in _LEFT else None
        elif node.target is aten.mm.default and (product := forward.get(number)):
            role = _traced_role(node, product, order) if product.target in _LEFT else None
        elif node.target is aten.bmm.default:
            batched[number].append(node)
        _mark(node, role)
    for number, (node, *others) in batched.items():
        is_of_bmm = number in forward and forward[number].target is aten.bmm.default
        if is_of_bmm and not others and order[node.args[1]] > order[node.args[0]]:
            _mark(node, _role_in_batch(node.args[1].meta["val"]))


def _mark(node: Node, role: Role | None) -> None:
    if role:  # PyTorch keeps this entry when it traces a graph again.
        node.meta["custom"] = {**node.meta.get("custom", {}), _ROLE: role}


def role_of(node: Node, phase: Phase) -> Role:
    role: Role = node.meta.get("custom", {}).get(_ROLE) or Role(phase)
    return role
