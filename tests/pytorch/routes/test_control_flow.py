"""Control flow gives the bits of `emulate` on the other routes, forward and backward."""

import pytest
import torch

from support.control_flow_modules import Branches, Loops, Scans, inputs
from support.pytorch import EMULATE, assert_all_same_bits


@pytest.mark.parametrize(
    ("kind", "profile", "dtype"),
    [
        (Branches, "h100", torch.float16),
        (Loops, "fp16-acc32", torch.float32),
        (Scans, "h100", torch.bfloat16),
    ],
)
def test_every_route_has_the_same_bits(other_route, kind, profile, dtype):
    model = kind().to(dtype)
    for x in inputs(dtype)[: 1 if kind is Scans else 2]:
        x = x.detach().requires_grad_()
        actual, expected = (r.run(profile, model, x, backward=True) for r in (other_route, EMULATE))
        assert_all_same_bits(actual, expected)


def test_gradients_that_are_kept_inside_a_branch_stay_float32(other_route):
    model, x = Branches(), inputs()[0]
    kept = {"keep_fp32": ["module=a,phase=backward"], "backward": True}
    actual = other_route.run("h100-bf16", model, x, **kept)
    assert_all_same_bits(actual, EMULATE.run("h100-bf16", model, x, **kept))
    assert not actual[1].equal(actual[1].bfloat16().float())
