"""Operators that write into their arguments, and weights that change after they were packed."""

import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fakelowp as fl
from fakelowp.torch import emulate
from fakelowp.torch.eager.planning.weights import packed_weights

from support.pytorch import TORCH, assert_all_same_bits


def writes(x):
    """On small whole numbers, so every arithmetic gives the same."""
    out, half = x.new_empty(0), x.half()
    torch.add(x, x, out=out)
    x.t()[::2].mul_(3)
    x[0].add_(x[1], alpha=2)
    x.add_(x)
    half.add_(x)
    torch.mm(x.clone(), x.t(), out=x.new_empty(4, 4).t())
    values, places = x.new_empty(0), x.new_empty(0, dtype=torch.long)
    torch.max(x, 1, out=(values, places))
    x.index_put_((places,), values, accumulate=True)
    grown = (x * 2).resize_(5, 4)
    grown[4] = 1
    out.resize_(5, 4)[4] = 2
    return x, out, half, values, places, grown, (x + 1).view(-1).resize_(20)[:16]


def test_in_place_and_out(eager_route):
    x = torch.arange(16.0).view(4, 4)
    assert_all_same_bits(*(r.run("h100", writes, x) for r in (eager_route, TORCH)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x[1:].add_(x[:-1]), "single memory location"),
        (lambda x: x[:1].expand(4).mul_(2), "single memory location"),
        (lambda x: x[:1].add_(x.clone()), "broadcast shape"),
        (lambda x: x.long().mul_(0.5), "can't be cast"),
        (lambda x: x[None] @ x[None], "cannot be multiplied"),
        (lambda x: x[None] @ x[:, None].half(), "same dtype"),
        (lambda x: F.conv1d(x.half()[None], x.half().view(1, 2, 2)), "channels"),
        (lambda x: [x.scatter_add(0, x.long() * i, x) for i in (1, -1)], "out of bounds"),
    ],
)
def test_mistakes_raise_what_pytorch_does(eager_route, mistake, message):
    for route in eager_route, TORCH:
        with pytest.raises(RuntimeError, match=message):
            route.run("h100", mistake, torch.ones(4))


def test_autograd_notices_a_write(eager_route):
    with eager_route.using("h100"):
        y = torch.ones(2, device=eager_route.device, requires_grad=True).exp()
        y.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def in_another_block(weight):
    with emulate("ieee"):
        weight.data[1, 1] = 5


def by_an_optimizer(weight):
    weight.grad = torch.zeros_like(weight)
    weight.grad[1, 1] = 50
    torch.optim.SGD([weight], 0.1, fused=True).step()


CHANGES = {
    "in place": lambda weight: weight[1, 1].add_(5),
    "data": lambda weight: weight.data[1, 1].fill_(5),
    "out": lambda weight: torch.neg(weight[1].clone(), out=weight.data[1]),
    "new data": lambda weight: setattr(weight, "data", weight.data * 2),
    "transposed": lambda weight: setattr(weight, "data", weight.data.t()),
    "thread": lambda weight: in_a_thread(lambda: weight.detach()[1, 1].fill_(5)),
    "thread and data": lambda weight: in_a_thread(lambda: weight.data.neg_()),
    "block": in_another_block,
    "optimizer": by_an_optimizer,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_packed_weights_follow_changes(eager_route, change):
    layer, x = nn.Linear(64, 64).bfloat16(), torch.randn(2, 64).bfloat16()
    results = []
    with eager_route.using("h100") as prepare:
        layer = prepare(layer)
        for _ in range(2):
            state = [p.cpu().float() for p in layer.parameters()]
            results += [(layer(x.to(eager_route.device)).cpu(), state) for _ in range(3)]
            assert len(packed_weights) > 0
            CHANGES[change](layer.weight)
    for y, state in results:
        assert y.float().equal(fl.ops.linear(x.float(), *state, profile="h100-bf16"))
    assert not results[0][0].equal(results[-1][0])


def test_packed_weights_die_with_their_tensor(eager_route):
    with eager_route.using("h100") as prepare, torch.inference_mode():
        layer = prepare(nn.Linear(64, 64))
        for _ in range(2):
            layer(torch.ones(1, 1, 64, device=eager_route.device))
        assert len(packed_weights) == 1
        del layer
        gc.collect()
        assert len(packed_weights) == 0
