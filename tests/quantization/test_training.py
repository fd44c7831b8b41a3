"""Recipes for training, against the three products written out on the bare instruction."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fakelowp as fl
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.arithmetic.quantization.recipes import TRAINING_RECIPES
from fakelowp.ops import fake_quantize, quantize_blocks
from fakelowp.testing import assert_same_bits
from fakelowp.torch import emulate

from support.models import normal

# Square, so that no shape gives a product's role away.
X, W, G = normal(3, 64, 64)
ROUTES = "emulate", "compile"
FP8 = fl.get_recipe("fp8-train")


def linear(x, w):
    return nn.functional.linear(x, w)


def with_bias(x, w):
    return nn.functional.linear(x, w, torch.zeros(len(w)))


def stored_in_by_out(x, w):
    return x @ w.T.contiguous()


def input_by_columns(x, w):
    return linear(x.T.contiguous().T, w)


def checkpointed(x, w):
    return checkpoint(lambda x, w: linear(x, w).clone(), x, w, use_reentrant=False)


def products(profile, route="emulate", function=linear, x=X, g=G, **options):
    """The output, and the gradients of the input and of the weight."""
    x, w = (torch.tensor(a, requires_grad=True) for a in (x, W))
    if route == "emulate":
        with emulate(profile, strict=True, **options):
            (y := function(x, w)).backward(torch.tensor(g))
    else:
        torch.compiler.reset()
        options |= {"profile": profile, "strict": True}
        compiled = torch.compile(
            function, backend="fakelowp", options=options, dynamic=route == "dynamic"
        )
        (y := compiled(x, w)).backward(torch.tensor(g))
    return np.stack([y.detach(), x.grad, w.grad])


def fp8(a, b, format, amax=None):
    """a @ b.T on an H100. `amax` is that of a."""
    scale_a = (amax or abs(a).max()) / np.float32(fl.get_format(format).max)
    scale_b = abs(b).max() / np.float32(448)
    a, b = (
        fl.round(a / scale_a, format, saturate=True),
        fl.round(b / scale_b, "e4m3", saturate=True),
    )
    unit = replace(fl.matrix_unit("h100", format), input_b="e4m3")
    return fl.mma(a, b.T, None, unit) * (scale_a * scale_b)


def in_fp8():
    return np.stack([fp8(X, W, "e4m3"), fp8(G, W.T, "e5m2"), fp8(G.T, X.T, "e5m2")])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "function", [linear, with_bias, stored_in_by_out, input_by_columns, checkpointed]
)
def test_fp8_has_e5m2_for_the_incoming_gradient_alone(route, function):
    assert_same_bits(products("h100+fp8-train", route, function), in_fp8())


@pytest.mark.parametrize("route", ROUTES)
def test_a_frozen_layer_on_a_transposed_batch_quantises_its_gradient(route):
    def frozen(x, w):
        batch = x.view(8, 8, 64).transpose(0, 1)
        return linear(batch, w.detach()).transpose(0, 1).reshape(64, 64) + 0 * w

    assert_same_bits(products("h100+fp8-train", route, frozen)[:2], in_fp8()[:2])


def test_roles_outlast_dynamic_shapes():
    assert_same_bits(products("h100+fp8-train", "dynamic", stored_in_by_out), in_fp8())


def test_a_weight_that_is_used_again_keeps_its_role():
    x, w = torch.tensor(X), torch.tensor(W, requires_grad=True)
    g = torch.tensor(G)
    with emulate("h100+fp8-train"):
        y = stored_in_by_out(x, w)
        gradients = [torch.autograd.grad(y, w, g, retain_graph=True)[0] for _ in range(3)]
    assert_same_bits(gradients[-1].numpy(), in_fp8()[2])


@pytest.mark.parametrize("route", ROUTES)
def test_mx_blocks_run_along_each_products_own_k(route):
    def mx(a, b):
        a, b = (quantize_blocks(x, "mxfp8", scale_rule="floor") for x in (a, b))
        unit = fl.matrix_unit("b200", "e4m3", scale="ue8m0")
        return fl.mma(a.elements, b.elements.T, None, unit, scale_a=a.scales, scale_b=b.scales.T)

    expected = np.stack([mx(X, W), mx(G, W.T), mx(G.T, X.T)])
    assert_same_bits(products("b200+mxfp8-train", route), expected)


def test_nvfp4_has_the_same_bits_on_every_route():
    first = products("b200+nvfp4-train")
    assert_same_bits(products("b200+nvfp4-train", "compile"), first)
    assert_same_bits(products("b200+nvfp4-train", backend="reference"), first)
    assert_same_bits(products("b200+nvfp4-train", function=stored_in_by_out), first)
    seeded = products("b200+nvfp4-train", state=fl.TrainingState(5))
    assert_same_bits(products("b200+nvfp4-train", "compile", state=fl.TrainingState(5)), seeded)
    assert [np.array_equal(a, b) for a, b in zip(first, seeded, strict=True)] == [
        True,
        False,
        False,
    ]


def test_nvfp4_gradients_have_no_bias():
    weights = fake_quantize(W, "nvfp4-train")
    assert_same_bits(fake_quantize(W.T, "nvfp4-train").T, weights)
    state, exact = fl.TrainingState(), G @ weights
    runs = [products("b200+nvfp4-train", state=state)[1] for _ in range(25)]
    errors = [np.linalg.norm(y - exact) for y in (runs[0], np.mean(runs, axis=0))]
    assert errors[1] < errors[0] / 4  # 5 without any bias; a rounded scale clips a few values.


@pytest.mark.parametrize("route", ROUTES)
def test_selectors_tell_the_gradients_apart(route):
    plain, h100 = products("h100"), fl.get_profile("h100")
    for phase, kept in ("grad_input", [1]), ("grad_weight", [2]), ("backward", [1, 2]):
        expected = in_fp8()
        expected[kept] = plain[kept]
        assert_same_bits(products(h100.quantized(FP8, skip=f"phase={phase}"), route), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_skipped_modules_and_attention_are_left_alone(route):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(64, 64, bias=False)
            self.head.weight = nn.Parameter(torch.tensor(W))

        def forward(self, x, w):
            q = self.head(x + w).view(2, 2, 16, 64)
            return (nn.functional.scaled_dot_product_attention(q, q, q) + q @ q.mT @ q).view(64, 64)

    profile = fl.get_profile("h100").quantized(FP8, skip="head")
    assert_same_bits(products(profile, route, Model()), products("h100", route, Model()))


def test_a_recipe_for_inference_leaves_gradients_alone():
    assert_same_bits(products("h100+fp8-tensor")[1:], products("h100")[1:])


@pytest.mark.parametrize("recipe", [*TRAINING_RECIPES, "fp8-train-delayed"])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_gradient_reaches_the_parameters(recipe, bad):
    state, g = fl.TrainingState(), G.copy()
    products(f"b200+{recipe}", state=state)
    state.advance()
    g[3, 5] = bad
    _, of_input, of_weight = products(f"b200+{recipe}", g=g, state=state)
    assert not np.isfinite(of_input[3]).any()
    assert not np.isfinite(of_weight[5]).any()
    state.advance()
    assert np.isfinite(products(f"b200+{recipe}", state=state)).all()


def with_gradients(**changes):
    part = replace(FP8.grad_weight, activations=replace(FP8.grad_weight.activations, **changes))
    return fl.get_profile("h100").quantized(replace(FP8, name="mine", grad_weight=part))


@pytest.mark.parametrize(("saturate", "final"), [(True, 1024), (False, 64)])
def test_grad_scaler_backs_off_when_e5m2_overflows(saturate, final):
    layer, scaler = nn.Linear(4, 4, bias=False), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    with emulate(with_gradients(amax=100, saturate=saturate)):
        for _ in range(6):
            optimizer.zero_grad()
            scaler.scale(layer(torch.ones(2, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == final
    assert layer.weight.isfinite().all()


@pytest.mark.parametrize("route", ROUTES)
def test_delayed_scales_come_from_earlier_steps(route):
    state, profile = fl.TrainingState(), "h100+fp8-train-delayed"
    assert_same_bits(products(profile, route, state=state), in_fp8())
    state.advance()
    assert state.amax_history["/grad_input/activations#0"] == [abs(G).max()]
    restored = fl.TrainingState(**json.loads(json.dumps(state.state_dict())))
    for its in state, restored:
        y, of_input, _ = products(profile, route, x=X / 3, g=G * 3, state=its)
        assert_same_bits(y, fp8(X / 3, W, "e4m3", abs(X).max()))
        assert_same_bits(of_input, fp8(G * 3, W.T, "e5m2", abs(G).max()))


def test_a_history_forgets():
    state = fl.TrainingState()
    for factor in 8, 2, 1:
        products(with_gradients(history=2), g=G * factor, state=state)
        state.advance()
    assert list(state.amax_history.values()) == [[abs(G).max() * 2, abs(G).max()]]


def test_each_layer_has_its_own_history():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    states = fl.TrainingState(), fl.TrainingState()
    with emulate("h100+fp8-train-delayed", state=states[0]):
        model(torch.tensor(X)).backward(torch.tensor(G))
    options = {"profile": "h100+fp8-train-delayed", "state": states[1]}
    torch.compile(model, backend="fakelowp", options=options)(torch.tensor(X)).backward(
        torch.tensor(G)
    )
    for state in states:
        state.advance()
    assert states[0].amax_history["1/forward/weights#0"] == [model[1].weight.abs().max().item()]
    assert states[0].amax_history == states[1].amax_history


def test_the_example_trains_in_fp8_as_well_as_in_float32():
    example = Path(__file__).parents[2] / "examples" / "train_fp8.py"
    losses = runpy.run_path(str(example), run_name="__main__")
    assert losses["in_float32"] < np.log(losses["VOCABULARY"]) / 2
    assert 0 < abs(losses["in_fp8"] / losses["in_float32"] - 1) < 0.05


def test_recipes_for_training_go_into_files():
    for profile in fl.get_profile("b200+nvfp4-train"), with_gradients(history=4, saturate=False):
        assert profile_from_toml(profile_to_toml(profile)) == profile


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replace(FP8, grad_input="fp8-train"), "grad_input is for one product"),
        (lambda: replace(FP8.weights, block="row", history=2), "history is for a scale of the"),
        (lambda: replace(FP8.weights, element="e2m1", saturate=False), "must saturate"),
        (lambda: replace(FP8.weights, element="int8", rounding="stochastic"), "float elements"),
        (lambda: fl.TrainingState(-1), "seed must be from 0"),
        (lambda: fl.TrainingState(amax_history={"a": [np.inf]}), "non-finite"),
        (lambda: products("h100", state=3), "state must be an fl.TrainingState"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.filterwarnings("ignore::fakelowp.UndescribedKernelWarning")
@pytest.mark.parametrize("profile", ["torch-h100+fp8-train", "b200+nvfp4-train"])
def test_the_routes_agree_on_a_model_under_autocast(profile):
    model = nn.Sequential(nn.Linear(64, 40), nn.ReLU(), nn.Linear(40, 40), nn.Linear(40, 1))

    def gradients(function):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(torch.tensor(X).view(4, 16, 64))
        found = torch.autograd.grad(
            y, [*model.parameters()], torch.tensor(G[0]).view_as(y).bfloat16()
        )
        return torch.cat([x.flatten() for x in found]).numpy()

    with emulate(profile, strict=True):
        eager = gradients(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="fakelowp", options={"profile": profile})
    assert_same_bits(gradients(compiled), eager)


def test_rules_that_wait_for_operands_keep_the_gradients_recipes():
    waiting = fl.get_profile("h100").with_rules(fl.Rule("dtype=fp32", divide="reciprocal"))
    assert_same_bits(products(waiting.quantized(FP8)), in_fp8())
