"""Each piece of advice is followed, and has to cure the model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pytest

import fakelowp as fl

from support.fragile_models import FAILURES
from support.models import f32, normal, parse

FP16, ACC16, FP8 = map(fl.get_profile, ("fp16-acc32", "fp16-acc16", "h100-e4m3"))
ONES = np.ones((1, 1, 4096, 8), np.float32)
CASCADE = fl.orders.Cascade(1024)


class Setup(NamedTuple):
    body: str
    x: np.ndarray
    profile: Any = FP16
    constants: dict = {}  # noqa: RUF012

    def diff(self, **options):
        text = f"(float{list(self.x.shape)} x) => (y) {{ {self.body} }}"
        model = parse(text, opset=23, **self.constants)
        return fl.diff(model, {"x": self.x}, profile=self.profile, **options)


def classic(name):
    case = FAILURES[name]
    return Setup(case.body, case.x, fl.get_profile(case.profile), case.constants or {})


def product(x, w, profile):
    return Setup("y = MatMul(x, w)", x, profile, {"w": w})


LARGE, VARIANCE, STALL = map(classic, ("rms", "variance", "ones"))
SMALL = LARGE._replace(x=LARGE.x * f32(2e-7))
ATTENTION = Setup("y = Attention(x, k, k)", ONES[..., :1, :] * 0, FP8, {"k": ONES})
FAINT = product(normal(4, 64) * f32(3e-4), normal(64, 16), FP8)
LOUD = product(normal(4, 64) * 2000, normal(64, 16), FP8)
THERE_AND_BACK = product(f32(300, 300, -300, -299)[None], np.full((4, 1), 200, "f4"), ACC16)
OUTLIER = product(
    np.c_[np.full((4, 1), 2000), normal(4, 63)].astype("f4"),
    np.r_[np.zeros((1, 16)), normal(63, 16)].astype("f4"),
    fl.get_profile("h100+int8"),
)
MEAN = Setup("y = ReduceMean(x)", np.full(1 << 22, 0.1, "f4"))
ENERGY = Setup("y = MatMul(x, x)", MEAN.x)
RUNNING = Setup("y = CumSum(x, axis)", MEAN.x, fl.get_profile("ieee"), {"axis": np.int64(0)})
ONE_PASS = Setup(
    "y = LayerNormalization(x, gain)",
    1000 + normal(2, 64),
    replace(fl.get_profile("ieee"), variance="one_pass"),
    {"gain": np.ones(64, "f4")},
)
CENTRED = "m = ReduceMean(x) d = Sub(x, m) s = Mul(d, d) y = ReduceMean(s)"
IN_FLOAT64 = "wide = Cast<to = 11>(x) sums = CumSum(wide, axis) y = Cast<to = 1>(sums)"
DIVIDING_LAST = replace(FP8, attention=fl.Attention(normalize="after"))

# What goes wrong, its cause, words of the advice, and the changes that follow them.
ADVICE = [
    (LARGE, "overflow", "scale the values down", {"x": LARGE.x / 8}),
    (LARGE, "overflow", "use bf16", {"profile": "bf16-acc32"}),
    (SMALL, "underflow", "scale the values up", {"x": SMALL.x * 1024}),
    (SMALL, "underflow", "use bf16", {"profile": "bf16-acc32"}),
    (VARIANCE, "cancellation", "subtract before the values grow", {"body": CENTRED}),
    (ONE_PASS, "cancellation", "in two passes", {"profile": "ieee"}),
    (STALL, "accumulation", "accumulate in float32", {"profile": FP16}),
    (STALL, "accumulation", "split the sum", {"profile": replace(ACC16, split_k=16)}),
    (THERE_AND_BACK, "overflow", "accumulate in float32", {"profile": FP16}),
    (ATTENTION, "underflow", "normalize='after'", {"profile": DIVIDING_LAST}),
    (FAINT, "underflow", "fp8-row", {"profile": FP8.quantized("fp8-row")}),
    (LOUD, "overflow", "fp8-row", {"profile": FP8.quantized("fp8-row")}),
    (
        OUTLIER,
        "quantization",
        "skip it",
        {"profile": fl.get_profile("h100").quantized("int8", "y")},
    ),
    (OUTLIER, "quantization", "wider range", {"profile": "h100+fp8-row"}),
    (MEAN, "accumulation", "sums=Cascade(1024)", {"profile": replace(FP16, sums=CASCADE)}),
    (ENERGY, "accumulation", "products=Cascade", {"profile": replace(FP16, products=CASCADE)}),
    (RUNNING, "accumulation", "in float64", {"body": IN_FLOAT64}),
]


@pytest.mark.filterwarnings("ignore::fakelowp.HostFallbackWarning")
@pytest.mark.parametrize(("setup", "cause", "words", "changes"), ADVICE, ids=[a[2] for a in ADVICE])
def test_following_the_advice_cures_it(setup, cause, words, changes):
    (finding,) = setup.diff().findings
    assert (finding.cause, words in finding.advice) == (cause, True), finding.advice
    assert setup._replace(**changes).diff().ok
    assert ("keep" in finding.advice) == bool(finding.keep_fp32)
    assert not finding.keep_fp32 or setup.diff(keep_fp32=finding.keep_fp32).ok


@pytest.mark.parametrize("buried", [False, True])
@pytest.mark.parametrize("name", FAILURES)
def test_keeping_the_named_nodes_cures_it(name, buried):
    case = FAILURES[name]
    model, feeds = case.model(buried), case.feeds(buried)
    result = fl.diff(model, feeds, profile=case.profile)
    assert len(result.findings) == 1, result
    assert fl.diff(model, feeds, profile=case.profile, keep_fp32=result.keep_fp32).ok
    assert "in float32 is enough" in str(result)


@pytest.mark.parametrize(("scale", "cure", "words"), [(1e-9, 2**24, "up"), (1e6, 2**-12, "down")])
def test_scaling_the_loss_cures_the_gradients(scale, cure, words):
    import torch

    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    result = fl.diff(layer, x, backward=lambda y: y.square().mean() * scale)
    assert any(f"scale the loss {words}" in finding.advice for finding in result.findings)
    assert fl.diff(layer, x, backward=lambda y: y.square().mean() * (scale * cure)).ok
