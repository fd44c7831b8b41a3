"""Goals, recipes, the budget, Ctrl-C and progress; and the patterns of an answer."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.arithmetic.per_node.selectors import NodeLabels, get_select
from fakelowp.debug.tune import goals, trials
from fakelowp.debug.tune.layerwise.patterns import ModulePatterns, as_text
from fakelowp.errors import Unsupported
from fakelowp.torch import emulate

from support import fragile
from support.models import f32, normal, parse, rms_norm, run

RMS = rms_norm("float"), {"x": f32(301, -512, 1000, 7)[None]}


both_searches = pytest.mark.parametrize(
    "subject", [lambda: RMS, fragile.residual], ids=["by node", "by module"]
)


def meets_the_tolerance(model, inputs, profile):
    return fl.diff(model, inputs, profile=profile).ok


@both_searches
def test_progress_counts_runs_up_to_its_total(subject):
    seen = []
    fl.tune(*subject(), progress=lambda *step: seen.append(step))
    assert [done for _, done, _ in seen] == list(range(len(seen)))
    assert all(done < total for _, done, total in seen[:-1])
    assert seen[-1][1] == seen[-1][2] > 3


@both_searches
def test_ctrl_c_gives_the_best_so_far(subject):
    model, inputs = subject()

    def interrupted_at(step):
        def progress(label, done, total):
            if done >= step:
                raise KeyboardInterrupt

        return fl.tune(model, inputs, progress=progress)

    at_once, early, later = map(interrupted_at, (0, 2, 5))
    assert (at_once.ok, at_once.finished, "interrupted" in str(at_once)) == (False, False, True)
    for result in early, later:
        assert (result.ok, result.finished, "interrupted" in str(result)) == (True, False, True)
        assert meets_the_tolerance(model, inputs, result.profile)
    assert early.keep_fp32 != later.keep_fp32 or model is RMS[0]


def test_the_budget_begins_no_run_that_would_end_too_late(monkeypatch):
    now = [0]
    monkeypatch.setattr(trials, "monotonic", lambda: now[0])
    model, x = fragile.residual()
    model.register_forward_hook(lambda *_: now.__setitem__(0, now[0] + 10))
    result = fl.tune(model, x, budget=55)
    assert (now, result.runs, result.ok, result.finished) == ([50], 5, True, False)
    assert "the budget of 55 s ran out" in str(result)
    assert result.modules != ["*"]
    assert fl.tune(model, x, budget=0).modules == ["*"]
    repaired = result.apply(fragile.residual()[0])
    assert torch.allclose(repaired(x)["logits"].float(), model(x)["logits"], atol=0.03)


def test_an_own_metric_sees_what_the_model_returns():
    def agreement(outputs, baseline):
        return (outputs["logits"].argmax(-1) == baseline["logits"].argmax(-1)).float().mean()

    model, x = fragile.residual()
    result = fl.tune(model, [x[:6], x[6:]], metric=agreement, at_least=1)
    assert (result.score, "agreement at least 1" in str(result)) == (1, True)
    assert result.modules != []
    assert fl.tune(model, x, metric=agreement, at_least=0).modules == []


def test_bounds_and_their_defaults():
    def gap(outputs, baseline):
        return np.abs(outputs["y"] - baseline["y"]).max()

    repair = ["s", "m", "r"]
    assert fl.tune(*RMS, metric=gap).keep_fp32 == repair
    assert fl.tune(*RMS, metric=lambda *both: gap(*both) < 0.01).keep_fp32 == repair
    assert fl.tune(*RMS, metric=lambda *both: 1 - gap(*both)).keep_fp32 == repair
    assert fl.tune(*RMS, metric=gap, at_most=2).keep_fp32 == []
    for result in fl.tune(*RMS, metric=gap, at_least=9), fl.tune(*RMS, metric=lambda *_: math.nan):
        assert (result.ok, str(result).startswith("no set can meet")) == (False, True)
    labelled = fl.tune(*RMS, metric=lambda y, label: y["y"].argmax() == label, expected=[2])
    assert (labelled.ok, labelled.score, labelled.keep_fp32) == (True, 1, repair)


def test_the_named_metrics():
    x, y = normal(5, 7), normal(5, 7, seed=1)
    p, q = (torch.from_numpy(z).double().log_softmax(-1).numpy() for z in (x, y))
    assert goals.kl({"y": y}, {"y": x}) == pytest.approx((np.exp(p) * (p - q)).sum() / 5)
    cosines = torch.cosine_similarity(torch.from_numpy(x), torch.from_numpy(y))
    assert goals.cosine([y], [x]) == pytest.approx(float(cosines.mean()), rel=1e-5)
    wanted = np.float32([[2, 1], [2, 1], [2, 1], [2, 2], [2, 1]])
    found = np.float32([[9, 1], [np.nan, 1], [0, 0], [1, 2], [1, 2]])
    assert goals.top1(found, wanted) == 2 / 5  # The first row, and the one that was tied.
    assert goals.top1(np.array([1, 2]), np.array([1, 3])) == 1 / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "layer"}, "use one of: module, node"),
        ({"by": "module"}, "name no PyTorch modules"),
        ({"metric": "top-1"}, "did you mean 'top1'"),
        ({"metric": lambda y, x: y["y"]}, "returns one number"),
        ({"metric": "kl", "atol": 1}, "leave out rtol and atol"),
        ({"at_least": 1}, "bound a metric"),
        ({"budget": -1}, "number of seconds"),
        ({"budget": math.nan}, "number of seconds"),
        ({"recipes": "nvfp4"}, "must be a list"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.tune(*RMS, **options)


# Three products side by side. Each adds to the output, and so to its error, by its gain.
GAINS = {"quiet": 0.01, "middle": 0.2, "loud": 1}
CHOSEN = {"middle": "fp8-row", "loud": "none"}
RECIPES = {"recipes": ["nvfp4", "fp8-row"], "metric": "relative_error", "at_most": 0.015}


def test_recipes_are_chosen_for_each_node(tmp_path):
    weights = {f"w_{name}": normal(64, 32, seed=len(name)) * x for name, x in GAINS.items()}
    products = " ".join(f"{name} = MatMul(x, w_{name})" for name in GAINS)
    body = f"{products} y = Sum(quiet, middle, loud)"
    model = parse(f"(float[8, 64] x) => (float[8, 32] y) {{ {body} }}", **weights)
    feeds = {"x": normal(8, 64)}
    with ThreadPoolExecutor(1) as executor:
        result = fl.tune(model, feeds, profile="b200", executor=executor, **RECIPES)
    assert (result.recipes, result.keep_fp32) == (CHOSEN, [])
    result.save(tmp_path / "p.toml")
    found, wanted = (
        run(model, feeds, profile=tmp_path / "p.toml"),
        run(model, feeds, profile="ieee"),
    )
    assert np.linalg.norm(found - wanted) / np.linalg.norm(wanted) == pytest.approx(result.score)
    assert 0.003 < result.score <= 0.015
    with pytest.raises(Unsupported, match=r"'quiet' .* quantised by the recipe nvfp4.*fl\.offload"):
        result.to_onnx()
    assert np.array_equal(run(fl.offload(model, profile=result.profile), feeds), found)

    # Where no recipe is left, it is an ordinary model.
    mixed = fl.tune(model, feeds, profile="b200+nvfp4", rtol=1e-5).to_onnx()
    onnx.checker.check_model(mixed, full_check=True)
    assert np.allclose(run(mixed, feeds, profile="b200"), wanted, atol=1e-4)


def test_recipes_are_chosen_for_each_module():
    class Three(torch.nn.ModuleDict):
        def __init__(self):
            super().__init__({name: torch.nn.Linear(64, 32, bias=False) for name in GAINS})
            for name, gain in GAINS.items():
                self[name].weight.data *= gain

        def forward(self, x):
            return sum(layer(x) for layer in self.values())

    model, x = fragile.built(Three).bfloat16(), torch.from_numpy(normal(8, 64)).bfloat16()
    result = fl.tune(model, x, profile="b200", **RECIPES)
    assert (result.recipes, result.modules) == (CHOSEN, list(CHOSEN))
    with emulate(result.profile):
        found = model(x)
    with pytest.raises(Unsupported, match="no kernels for quantised products"):
        result.apply(model)
    unquantized = fl.tune(model, x, profile="b200+nvfp4", metric="relative_error", at_most=0.0035)
    assert (set(unquantized.recipes.values()), unquantized.keep_fp32) == ({"none"}, [])
    assert "cannot" not in str(result) + str(unquantized)
    wanted = model.float()(x.float())
    assert 0.003 < (found - wanted).norm() / wanted.norm() <= 0.015


PATHS = [
    "",
    *(
        f"{stack}.block.{i}{rest}"
        for stack in ("enc", "dec")
        for i in (0, 1, 10)
        for rest in ("", ".relu", ".mlp", ".mlp.0", ".mlp.2", ".attention.mlp")
    ),
]


@settings(max_examples=25)
@given(st.sets(st.sampled_from(PATHS)))
def test_patterns_select_just_the_chosen_layers(chosen):
    texts = [as_text(pattern, ["relu"]) for pattern in ModulePatterns(PATHS).cover(chosen)]
    selects = list(map(get_select, texts))
    labels = [NodeLabels("Relu", module=path, aten="aten.relu.default") for path in PATHS]
    assert {x.module for x in labels if any(s.matches(x) for s in selects)} == chosen
    assert len(texts) <= len(chosen)


@pytest.mark.parametrize(
    ("selector", "paths"),
    [
        ("own=.", [""]),
        ("own=a.#", ["a.0", "a.12"]),
        ("own=a.*", ["a.0", "a.0.b", "a.12", "a.x"]),
        ("a.#", ["a.0", "a.0.b", "a.12"]),
        ("module=*.#.b", ["a.0.b"]),
        ("a#", ["a#"]),
    ],
)
def test_own_operators_and_indices(selector, paths):
    every = "", "a", "a.0", "a.0.b", "a.12", "a.x", "a#", "a1"
    select = get_select(selector)
    assert [path for path in every if select.matches(NodeLabels(module=path))] == paths
    assert get_select(str(select)) == select


@pytest.mark.filterwarnings("error::fakelowp.UnmatchedRuleWarning")
def test_an_optional_rule_may_select_nothing():
    rules = fl.Rule("own=a", storage="bf16", optional=True), fl.Rule("own=b", storage="bf16")
    profile = fl.get_profile("h100").with_rules(*rules)
    with pytest.warns(fl.UnmatchedRuleWarning, match=r"model: 'own=b'$"):
        fl.Session(RMS[0], profile=profile)
    with pytest.warns(fl.UnmatchedRuleWarning, match=r"model: 'own=b'$"), emulate(profile):
        torch.ones(2).exp()
