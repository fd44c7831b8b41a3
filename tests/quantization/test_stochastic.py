"""Stochastic rounding in a profile: without bias, and the same for the same seed and step."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp.testing import assert_same_bits
from fakelowp.torch import emulate

from support.models import normal, parse

BF16 = replace(fl.get_profile("h100-bf16"), store_rounding="stochastic")
IN_OPTIMIZER = fl.Rule("phase=optimizer", store_rounding="stochastic")
X, W = fl.round(normal(64, 32), "bf16"), fl.round(normal(32, 32), "bf16")


def session(body, profile=BF16, **options):
    model = parse(f"(float[64, 32] x) => (y) {{ {body} }}", w=W, s=W[0])
    return fl.Session(model, profile=profile, strict=True, **options)


@pytest.mark.parametrize(
    "call",
    [
        "Mul(x, s)",
        "Exp(x)",
        "MatMul(x, w)",
        "Gemm(x, w, s)",
        "Softmax(x)",
        "LayerNormalization(x, s)",
        "ReduceSum<keepdims = 0>(x)",
    ],
)
def test_results_are_neighbours_of_the_float32_ones_and_right_on_average(call):
    wide = fl.Rule("*", storage="fp32", unit=BF16.unit)
    (exact,) = session(f"y = {call}", BF16.with_rules(wide)).run(None, {"x": X})
    stochastic, state = session(f"y = {call}"), fl.TrainingState()
    runs = np.stack([stochastic.run(None, {"x": X}, state=state)[0] for _ in range(200)])
    down, up = (fl.round(exact, "bf16", rounding=mode) for mode in ("down", "up"))
    assert ((runs == down) | (runs == up)).all()
    # A mean of 200 has a standard deviation of at most 0.035 steps.
    assert (abs(runs.mean(axis=0, dtype=np.float64) - exact) <= 0.2 * (up - down)).all()
    assert (runs != runs[0]).any()


def test_bits_depend_on_the_seed_and_the_step_alone():
    body = "h = MatMul(x, w) a = Tanh(h) y = Mul(a, h)"
    native, reference = session(body), session(body, backend="reference")

    def run(session, *key):
        return session.run(None, {"x": X}, state=fl.TrainingState(*key))[0]

    first = run(native, 1, 2)
    for again in native, native, reference:
        assert_same_bits(run(again, 1, 2), first)
    assert (run(native, 1, 3) != first).any()
    assert (run(native, 2, 2) != first).any()
    assert_same_bits(native.run(None, {"x": X})[0], run(native, 0, 0))


def test_equal_nodes_have_bits_of_their_own():
    assert session("a = Exp(x) b = Exp(x) y = Sub(a, b)").run(None, {"x": X})[0].any()


def descend(profile, steps=range(20), weight=None, **how):
    """Each step is 1/16 of bf16's spacing below 2."""
    weight = torch.nn.Parameter(torch.full((4096,), 2.0).bfloat16() if weight is None else weight)
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 2**-11, **how)
    with emulate(profile, strict=True, state=fl.TrainingState(7, steps[0])) as run:
        for _ in steps:
            optimizer.step()
            run.state.advance()
    return weight.detach()


@pytest.mark.filterwarnings("ignore::fakelowp.UndescribedKernelWarning")
@pytest.mark.parametrize("how", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("device", ["h100", "torch-h100", "torch-cpu"])
def test_small_updates_move_a_weight_on_average(device, how):
    assert (descend(device, **how) == 2).all()
    moved = 2 - descend(fl.get_profile(device).with_rules(IN_OPTIMIZER), **how).double().mean()
    assert moved == pytest.approx(20 * 2**-11, rel=0.05)


def test_a_run_can_be_resumed():
    profile = fl.get_profile("h100").with_rules(IN_OPTIMIZER)
    resumed = descend(profile, range(8, 20), descend(profile, range(8)))
    assert torch.equal(resumed, descend(profile))


def test_calls_differ_within_a_step_and_copies_are_rounded_too():
    master, copies = torch.full((4096,), 1 + 2**-9), torch.empty(2, 4096, dtype=torch.bfloat16)
    with emulate(replace(fl.get_profile("h100"), store_rounding="stochastic")):
        for copy in copies:
            copy.copy_(master)
    assert not torch.equal(*copies)
    assert (copies > 1).double().mean() == pytest.approx(0.25, abs=0.02)


def test_a_closure_is_not_part_of_the_optimizer():
    x, seen = torch.linspace(1, 2, 256).bfloat16(), []
    weight = torch.nn.Parameter(x.clone())
    weight.grad, optimizer = x, torch.optim.SGD([weight], 0.1)
    with emulate(fl.get_profile("h100").with_rules(IN_OPTIMIZER)):
        optimizer.step(lambda: seen.append(x * x))
    assert torch.equal(seen[0], x * x)
