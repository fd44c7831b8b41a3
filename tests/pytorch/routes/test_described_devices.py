"""A device's own stores, functions and implementations, under `emulate` and `torch.compile`."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fakelowp as fl
from fakelowp.testing import assert_same_bits
from fakelowp.torch import emulate, to_onnx

NPU = Path(__file__).parents[3] / "examples/npu.toml"


def test_every_cast_stores_in_the_devices_mode():
    x = torch.tensor([1 + 0.75 * 2**-10])
    with emulate(replace(fl.get_profile("ieee"), store_rounding="toward_zero"), strict=True):
        assigned = torch.zeros(1, dtype=torch.half)
        assigned[:] = x
        results = x.half(), torch.empty_like(assigned).copy_(x), assigned, assigned * x.item()
    assert [y.item() for y in results] == [1, 1, 1, 1]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(24), torch.nn.Linear(24, 24)

    def forward(self, x):
        y = self.linear(self.norm(x))
        heard = torch.nn.functional.scaled_dot_product_attention(y, y, x, is_causal=True)
        return torch.nn.functional.silu(heard) * (heard * heard).mean(-1, keepdim=True).rsqrt()


@torch.no_grad()
def test_the_routes_agree_on_the_npu():
    block, x = Block(), torch.randn(1, 2, 50, 24)
    with emulate(NPU, strict=True):
        eager = block(x)
    with emulate("fp16-acc32"):
        assert (block(x) != eager).any()
    session = fl.Session(to_onnx(block, (x,)), profile=NPU, strict=True)
    assert_same_bits(session.run(None, {session.input_names[0]: x.numpy()})[0], eager)
    compiled = torch.compile(block, backend="fakelowp", options={"profile": str(NPU)})
    assert_same_bits(compiled(x), eager)


def test_what_is_undescribed_is_listed():
    fl.ops.implementation("secretive", "*")(lambda ctx: ctx.undescribed(ctx.node.aten))
    profile = replace(fl.get_profile("ieee"), operators="secretive")
    with pytest.warns(fl.UndescribedKernelWarning), emulate(profile, strict=True) as run:
        torch.ones(2).exp().exp()
    assert run.undescribed == ["aten.exp.default"]
    assert "not described: aten.exp.default" in str(run)
