"""The array functions on tensors that require grad."""

import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp.testing import assert_same_bits

ROUNDINGS = {
    "round": lambda x: fl.round(x, "e2m1"),
    "fake_quantize": lambda x: fl.ops.fake_quantize(x, "mxfp4"),
    "no scaling": lambda x: fl.ops.fake_quantize(x, "int4-g32", role="activations"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("rounded", ROUNDINGS.values(), ids=ROUNDINGS)
def test_a_gradient_passes_straight_through_a_rounding(rounded, dtype):
    x, seed = torch.randn(3, 32, dtype=dtype, requires_grad=True), torch.randn(3, 32)
    y = rounded(x)
    assert_same_bits(y.detach(), rounded(x.detach()))
    y.mul_(2).backward(seed)
    assert x.grad.equal((2 * seed).to(dtype))
    with torch.no_grad():
        assert not rounded(x).requires_grad


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shapes", [((4, 9), (9, 5)), ((2, 1, 4, 9), (3, 9, 5)), ((9,), (9, 5)), ((9,), (9,))]
)
def test_a_product_has_the_gradients_of_its_rounded_operands(shapes, transposed):
    def flipped(x):
        return x.mT if transposed and x.ndim > 1 else x

    a, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
    options = {"profile": "bf16-acc32", "trans_a": transposed, "trans_b": transposed}
    y = fl.matmul(flipped(a), flipped(b), **options)
    assert_same_bits(y.detach(), fl.matmul(a.detach(), b.detach(), profile="bf16-acc32"))

    left, right = (x.detach().bfloat16().float().requires_grad_() for x in (a, b))
    seed = torch.randn(y.shape)
    expected = torch.autograd.grad(left @ right, [left, right], seed)
    torch.testing.assert_close(torch.autograd.grad(y, [a, b], seed), expected)


def test_a_product_under_a_recipe_has_the_gradients_of_its_quantised_operands():
    x, w = torch.randn(32, 64, requires_grad=True), torch.randn(32, 64)
    fl.matmul(x, w, trans_b=True, profile="b200+mxfp4").backward(torch.eye(32))
    assert x.grad.equal(fl.ops.fake_quantize(w, "mxfp4"))


def test_the_other_operand_may_be_an_array():
    w = torch.ones(3, 2, requires_grad=True)
    fl.matmul(np.float32([[1, 2, 3]]), w).sum().backward()
    assert w.grad.tolist() == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w[::2]], ids=["whole", "strided"])
def test_rounding_into_a_saved_tensor_makes_backward_fail(view):
    a, w = torch.ones(4, requires_grad=True), torch.full((4,), 0.1)
    y = (a * w).sum()
    fl.round(view(w), "e2m1", out=view(w))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_out_says_that_it_drops_the_gradient():
    with pytest.warns(UserWarning, match="no gradient flows through out=") as caught:
        fl.round(torch.ones(2, requires_grad=True), "fp16", out=torch.empty(2))
    assert caught[0].filename == __file__
    with torch.inference_mode():
        assert fl.round(torch.tensor([0.9]), "e2m1", out=torch.empty(1)) == 1
