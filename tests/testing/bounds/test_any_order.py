"""`verify` judges each node by its bound, and passes nothing that it could not judge."""

from dataclasses import replace

import numpy as np
import pytest

import fakelowp as fl

from support.models import normal, parse

BOUNDED = [
    "Softmax", "LogSoftmax", "LayerNormalization", "LayerNorm", "RMSNormalization", "Attention",
    "InstanceNormalization", "GroupNormalization", "Sum", "AveragePool", "CumSum", "Exp", "Gelu",
    "Pow", "Elu", "Swish", "Selu", "Mish", "Atan", "GlobalLpPool", "LpPool", "LpNormalization",
    "MeanVarianceNormalization", "ReduceLogSum", "ReduceLogSumExp", "NegativeLogLikelihoodLoss",
    "SoftmaxCrossEntropyLoss", "LRN",
]  # fmt: skip
OTHER_ORDERS = {
    "sums": fl.orders.Lanes(4, combine="halves"),
    "variance": "welford",
    "divide": "reciprocal",
    "split_k": 2,
    "attention": fl.Attention(key_tile=16, base="2"),
}


class Chip:
    """The native kernels under a changed profile, with something done to their first output."""

    name = "chip"

    def __init__(self, spoil=lambda y: y, **changes):
        self.spoil, self.changes = spoil, changes

    def supports(self, node, profile):
        return fl.get_backend("native").supports(node, profile)

    def compile(self, model, profile):
        run = fl.get_backend("native").compile(model, replace(profile, **self.changes))

        @np.errstate(all="ignore")
        def spoiled(feeds):
            first, *others = run(feeds)
            return [np.asarray(self.spoil(first), first.dtype), *others]

        return spoiled


@pytest.mark.parametrize("profile", ["fp32", "bf16-acc32"])
def test_other_orders_are_judged_and_pass(profile):
    chip = Chip(**OTHER_ORDERS)
    result = fl.verify(backend=chip, profile=profile, operators=BOUNDED, any_order=True, examples=4)
    assert {row.status for row in result.rows} == {"passed"}, result


def test_results_that_are_a_little_off_fail():
    chip = Chip(lambda y: y * 1.002)
    result = fl.verify(backend=chip, profile="fp32", operators=BOUNDED, any_order=True, examples=4)
    assert {row.status for row in result.rows} == {"failed"}, result


def test_a_node_whose_bound_is_too_wide_is_no_pass():
    model = parse("(float[2, 512] x) => (y, z) { y = MatMul(x, w) z = Relu(x) }", w=normal(512, 2))
    options = {"feeds": {"x": normal(2, 512)}, "profile": "bf16-acc16", "any_order": True}
    result = fl.verify(model, backend=Chip(lambda y: y * (y.size > 4)), **options)
    assert (result.status, "too wide" in str(result)) == ("inconclusive", True)
    assert fl.verify(model, backend=Chip(), **options).ok  # Equal bits need no bound.


def test_a_node_without_a_bound_is_unjudged():
    model = parse("(float[4, 3] x) => (y) { y = ReduceProd<axes = [1]>(x) }", opset=13)
    result = fl.verify(model, {"x": normal(4, 3)}, backend=Chip(np.negative), any_order=True)
    assert (result.status, result.rows[0].status) == ("inconclusive", "unjudged")


def test_a_users_implementation_is_unjudged_even_if_its_name_is_like_a_built_in_one():
    @fl.ops.implementation("torch-of-my-own", "Softmax")
    def softmax(ctx, x, *, axis):
        return ctx.write(ctx.read(x))

    model = parse("(float[4, 3] x) => (y) { y = Softmax(x) }")
    profile = replace(fl.get_profile("fp32"), operators="torch-of-my-own")
    options = {"profile": profile, "backend": Chip(np.negative), "any_order": True}
    assert fl.verify(model, {"x": normal(4, 3)}, **options).rows[0].status == "unjudged"


def test_statistics_are_judged():
    model = parse(
        "(float16[4, 64] x) => (y, mean, inverse) { y, mean, inverse = LayerNormalization(x, w) }",
        w=normal(64).astype(np.float16),
    )
    feeds = {"x": normal(4, 64).astype(np.float16) + 1}
    assert fl.verify(model, feeds, backend=Chip(**OTHER_ORDERS), any_order=True).ok
    narrow = Chip(sums=fl.orders.Lanes(4, accumulator="fp16"))
    assert fl.verify(model, feeds, backend=narrow, any_order=True).status == "failed"


def test_onnxruntime_is_held_to_the_bounds_of_float32():
    pytest.importorskip("onnxruntime")
    model = parse(
        "(float[8, 64] x) => (y) { h = MatMul(x, w) n = LayerNormalization(h, g)"
        " a = Gelu(n) y = Softmax(a) }",
        w=normal(64, 64),
        g=normal(64),
    )
    assert fl.verify(model, {"x": normal(8, 64)}, backend="onnxruntime", any_order=True).ok
