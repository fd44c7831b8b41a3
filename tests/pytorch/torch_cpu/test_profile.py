"""What holds for `torch-cpu` on any machine."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fakelowp as fl
from fakelowp.testing import Golden, assert_same_bits
from fakelowp.torch import emulate, to_onnx
from fakelowp.torch.eager.planning.weights import packed_weights

from support.pytorch import EMULATE, assert_all_same_bits, differ
from support.torch_cpu import models
from support.torch_cpu.operators import CASES, normal

PROFILE = "torch-cpu"


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_native_equals_reference_and_its_own_plans(name):
    draw, dtypes = CASES[name]
    for seed, dtype in enumerate(dtypes, 2):
        program = draw(np.random.default_rng(seed), dtype)
        with emulate(PROFILE, strict=True, backend="reference"):
            expected = tree_leaves(program())
        with emulate(PROFILE, strict=True):
            for _ in "node by node", "planning", "planned":
                assert_all_same_bits(tree_leaves(program()), expected)


class Logits(torch.nn.Module):
    """The mask is ready made, so that the model takes the same branches on every route."""

    def __init__(self, kind):
        super().__init__()
        self.model = models.tiny(kind, torch.float16, num_hidden_layers=1, use_cache=False)

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask)[0]


def tokens(length=21):
    return torch.randint(3, 100, (1, length)), torch.full([1, 1, length, length], -6e4).triu(
        1
    ).half()


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_routes_agree(other_route, kind):
    model, inputs = Logits(kind), tokens()
    expected = EMULATE.run(PROFILE, model, *inputs)
    assert_all_same_bits(other_route.run(PROFILE, model, *inputs), expected)
    assert differ(EMULATE.run("ieee", model, *inputs), expected)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_an_exported_model_and_its_golden_file_agree(kind, tmp_path):
    model, (ids, mask) = Logits(kind), tokens()
    (expected,) = EMULATE.run(PROFILE, model, ids, mask)
    feeds = {"ids": ids.numpy(), "mask": mask.numpy()}
    session = fl.Session(exported := to_onnx(model, (ids, mask)), profile=PROFILE, strict=True)
    for _ in range(3):
        assert_same_bits(session.run(None, feeds)[0], expected)
    assert not session.undescribed

    Golden.record(exported, feeds, profile=PROFILE).save(tmp_path / "model.golden")
    stored = Golden.load(tmp_path / "model.golden")
    assert_same_bits(stored.outputs["output"], expected)
    assert stored.check("reference").ok


def test_an_exported_table_of_constants_takes_the_profiles_functions():
    def rotated(x):
        return x.float() * (torch.arange(1000) * 0.7).sin()

    x = torch.ones(1000).half()
    session = fl.Session(to_onnx(rotated, x), profile=PROFILE)
    expected = EMULATE.run(PROFILE, rotated, x)
    assert_same_bits(session.run(None, {"x": x.numpy()})[0], expected[0])
    assert differ(EMULATE.run("ieee", rotated, x), expected)


@torch.no_grad()
def test_weights_stay_packed():
    layer = torch.nn.Linear(96, 80).bfloat16()
    with emulate(PROFILE):
        layer(torch.ones(1, 96).bfloat16())
        assert len(packed_weights) == 1


def attention(q, keys=16, size=16):
    k = q.new_ones(1, 1, keys, size)
    return F.scaled_dot_product_attention(q[None, None, :, :size], k, k)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: x.float() @ x.float().T, "mm in float32"),
        (lambda x: F.linear(x.float(), x.float(), x[:, 0].float()), "addmm in float32"),
        (lambda x: x.float().tanh(), "tanh in float32"),
        (lambda x: F.gelu(x.float()), "gelu in float32"),
        (lambda x: (x.float() * 1e5).cos(), "cos of float32 angles beyond 10,000"),
        (lambda x: x**1.7, "pow but for"),
        (lambda x: x.norm(dim=0), "norm but along"),
        (lambda x: x.sign().topk(3).values, "topk in its choice"),
        (lambda x: x.var(), "describe var"),
        (lambda x: x.cumsum(0), "describe cumsum"),
        (lambda x: x.float().add(x, alpha=0.3), "add with alpha in float32"),
        (lambda x: x.add(x[0], alpha=0.3), "add with alpha, on operands"),
        (lambda x: torch.addmm(x[0], x.T, x, alpha=2), "addmm with alpha"),
        (lambda x: torch.baddbmm(x[0], x[None], x[None, :16], beta=3), "baddbmm with beta"),
        (lambda x: F.conv1d(x, x[None, :, :3]), "describe convolution"),
        (lambda x: attention(x[:3]), "fewer than 4 queries"),
        (lambda x: attention(x[:33]), "fewer than 4 queries"),
        (lambda x: attention(x, keys=515), "fewer than 12 keys"),
        (lambda x: attention(x, size=8), "smaller heads"),
        (lambda x: attention(x.T.contiguous().T), "fused kernel does not take"),
        (lambda x: attention(x.float()), "attention in float32"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "scaled_dot_product_attention"),
    ],
)
def test_an_undescribed_kernel_is_named_once_and_still_close(f, reason, rng):
    x = normal(rng, torch.float16, 40, 16)
    with pytest.warns(fl.UndescribedKernelWarning) as warned, emulate(PROFILE) as run:
        actual, _ = f(x), f(x)
    assert [reason in text for text in run.undescribed] == [True] * len(warned) == [True]
    torch.testing.assert_close(actual, f(x), atol=0.01, rtol=0.01, equal_nan=True)


def test_exact_operators_are_not_called_undescribed(rng):
    x = normal(rng, torch.float16, 40, 16)
    with emulate(PROFILE, strict=True) as run:
        x.relu().abs().clamp(0, 1).amax(), -x.float(), x.argmax(), x[0].topk(3), (x > 0).cumsum(0)
        x.masked_fill(x < 0, 0), x.float()[:, :1] @ x.float()[:1], x.long() * 2, x.double() + 1
    assert not run.undescribed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("divisor_shape", [(4096,), ()])
def test_truncating_division_rounds_a_quotient_of_tensors_first(dtype, divisor_shape):
    a, b = (300 * torch.rand(4096)).to(dtype), (0.1 + torch.rand(divisor_shape)).to(dtype)
    expected = torch.div(a, b, rounding_mode="trunc")
    with emulate(PROFILE, strict=True):
        assert torch.equal(torch.div(a, b, rounding_mode="trunc"), expected)
