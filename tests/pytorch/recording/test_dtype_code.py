"""A model whose own code acts on its 16-bit dtype must not pass by spoiling the baseline too."""

import pytest
import torch
from torch import nn

import fakelowp as fl
from fakelowp.torch import to_onnx

SMALL, LARGE = (torch.tensor([[1.0, -4, 5, 2]]).half() * scale for scale in (1, 100))


class Clamping(nn.Module):
    """As a block of T5."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 4, bias=False)
        self.out.weight.data = 512 * torch.eye(4)

    def forward(self, x):
        y = self.out(x)
        if y.dtype == torch.float16:
            y = y.clamp(-64504, 64504)
        return {"y": (y.float() / 1024).to(x.dtype)}


@pytest.mark.parametrize("inputs", [LARGE, [SMALL, LARGE]], ids=["one batch", "two"])
def test_an_overflow_that_the_code_clamps_is_a_finding(inputs):
    result = fl.diff(Clamping().half(), inputs, profile="h100")
    assert [(f.module, f.cause) for f in result.findings] == [("out", "overflow")]
    assert result.excess > 1
    assert "something else in 16 bits than in float32, such as clamping" in str(result)


def test_following_the_advice_passes():
    model = Clamping().half()
    assert fl.diff(model, SMALL, profile="h100").ok
    assert not fl.diff(model, LARGE, profile="h100", keep_fp32="out").ok
    assert not fl.tune(model, LARGE, profile="h100", by="node").ok
    assert fl.diff(Clamping().bfloat16(), LARGE.bfloat16(), profile="h100").ok
    result = fl.diff(fl.tune(model, LARGE, profile="h100").apply(model), LARGE, profile="h100")
    assert (result.ok, result.remarks) == (True, [])


def test_under_autocast():
    with torch.autocast("cpu", torch.float16):
        assert fl.diff(Clamping(), LARGE.float(), profile="h100").status == "failed"


def test_an_epsilon_from_finfo_leaves_a_doubt():
    class Normalising(nn.Module):
        def forward(self, x):
            return x / (x.abs().sum() + torch.finfo(x.dtype).eps)

    assert fl.diff(Normalising(), SMALL, profile="h100").ok
    assert fl.diff(Normalising(), SMALL / 4096, profile="h100").status == "inconclusive"


def test_an_exported_clamp_leaves_a_doubt():
    graph = to_onnx(Clamping().half(), LARGE)
    assert fl.diff(graph, {"x": SMALL}, profile="h100").ok
    assert "clamps what overflows" in fl.diff(graph, {"x": LARGE}, profile="h100").doubt
    assert "clamps what overflows" in str(fl.tune(graph, {"x": LARGE}, profile="h100"))


def test_the_run_in_float32_draws_alike_and_changes_nothing():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(8), torch.zeros(())
            self.attention = nn.MultiheadAttention(8, 2, dropout=0.5)

        def forward(self, x):
            self.calls += 1
            x = nn.functional.dropout(self.norm(x)) * self.calls
            return self.attention(x, x, x, need_weights=False)[0]

    torch.manual_seed(0)
    model, x = Stateful().half(), torch.randn(6, 8).half()
    before = torch.get_rng_state()
    result = fl.diff(model, x, profile="h100")
    assert (result.ok, result.remarks) == (True, [])
    assert (model.calls, model.norm.num_batches_tracked) == (0, 0)
    assert model.norm.weight.dtype == torch.float16
    assert torch.get_rng_state().equal(before)


def test_noise_that_depends_on_the_dtype_is_not_compared():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    result = fl.diff(Noisy(), SMALL, profile="h100")
    assert (result.ok, "other random numbers" in str(result)) == (True, True)
