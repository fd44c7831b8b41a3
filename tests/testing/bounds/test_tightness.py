"""Kernels with one small fault fall outside the bounds, and the same kernels without it do not."""

from dataclasses import replace

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.testing import (
    assert_within,
    attention_bound,
    function_bound,
    layer_norm_bound,
    rms_norm_bound,
    softmax_bound,
)

from support.models import f32

PROFILES = {"fp32": "fp32", "fp16": "fp16-acc32", "bf16": "bf16-acc32"}
FORMATS = pytest.mark.parametrize("format", PROFILES)


def drawn(format, rng, *shape):
    return fl.round(rng.standard_normal(shape), format)


def stored(y, format, fault):
    return fl.round(y, format, rounding="toward_zero" if fault == "truncates" else "nearest_even")


def softmax(x, fault):
    powers = np.exp(x - x.max(-1, keepdims=True))
    powers = fl.round(powers, "bf16") if fault == "bf16 powers" else powers
    total = powers[..., fault == "drops a term" :].sum(-1, keepdims=True)
    return powers / (fl.round(total, "bf16") if fault == "bf16 sum" else total)


def layer_norm(x, fault, centres=True):
    mean = x.mean(-1, keepdims=True) * centres
    centred = x - (fl.round(mean, "bf16") if fault == "bf16 mean" else mean)
    variance = (centred**2).sum(-1, keepdims=True) / (x.shape[-1] - (fault == "n - 1"))
    if fault == "one pass":
        variance = np.maximum((x**2).mean(-1, keepdims=True) - mean**2, 0)
    deviation = np.sqrt(variance) + 1e-5 if fault == "eps outside" else np.sqrt(variance + 1e-5)
    inverse = 1 / deviation
    return centred * (fl.round(inverse, "bf16") if fault == "bf16 rsqrt" else inverse)


def attention(q, k, v, fault):
    scores = q @ k.T * np.float32((q.shape[-1] + (fault == "wrong scale")) ** -0.5)
    scores = fl.round(scores, "bf16") if fault == "bf16 scores" else scores
    weights = softmax(
        np.where(np.tri(*scores.shape, fault == "sees ahead"), scores, -np.inf), fault
    )
    return (fl.round(weights, "e4m3") if fault == "fp8 weights" else weights) @ v


def assert_catches(faults, kernel, bound, format):
    statuses = {f: bound.check(stored(kernel(f), format, f)).status for f in (None, *faults)}
    assert statuses == {None: "passed"} | dict.fromkeys(faults, "failed")


@FORMATS
@pytest.mark.parametrize(("length", "depth"), [(16, None), (4096, None), (50000, 64)])
def test_softmax(format, length, depth, rng):
    x = drawn(format, rng, 8, length)
    x[:, 0] = 4
    bound = softmax_bound(x, profile=PROFILES[format], depth=depth)
    faults = ["bf16 powers", "bf16 sum", "drops a term"] + ["truncates"] * (format != "fp32")
    assert_catches(faults, lambda fault: softmax(x, fault), bound, format)


@FORMATS
@pytest.mark.parametrize(("length", "depth"), [(16, None), (2048, None), (16384, 32)])
@pytest.mark.parametrize("centres", [True, False])
def test_normalisations(format, length, depth, centres, rng):
    x = drawn(format, rng, 16, length)
    x[-1] = fl.round(x[-1] / 64, format)
    bound = (layer_norm_bound if centres else rms_norm_bound)(
        x, profile=PROFILES[format], depth=depth
    )
    faults = ["n - 1", "eps outside", "bf16 rsqrt"]
    assert_catches(faults, lambda fault: layer_norm(x, fault, centres), bound, format)


@pytest.mark.parametrize(("length", "offset"), [(16, 1000), (768, 3000)])
def test_statistics_that_an_offset_ruins(length, offset, rng):
    x = drawn("fp32", rng, 16, length) + offset
    bound = layer_norm_bound(x, profile="fp32")
    assert_catches(["one pass", "bf16 mean"], lambda fault: layer_norm(x, fault), bound, "fp32")


@FORMATS
@pytest.mark.parametrize("keys", [16, 512])
def test_attention(format, keys, rng):
    q, k, v = (drawn(format, rng, keys, 64) for _ in range(3))
    q *= 2
    bound = attention_bound(q, k, v, is_causal=True, profile=PROFILES[format])
    faults = ["wrong scale", "sees ahead", "fp8 weights"]
    faults += ["bf16 scores", "bf16 powers", "bf16 sum"] * (format != "bf16")
    assert_catches(faults, lambda fault: attention(q, k, v, fault), bound, format)


def test_a_masked_score_must_give_zero():
    bound = softmax_bound(f32(0, -np.inf), profile="fp32")
    assert (bound.check(f32(1, 0)).ok, bound.check(f32(1, 1e-44)).ok) == (True, False)


def test_a_kernel_in_fp16_has_to_say_so(rng):
    x = drawn("fp16", rng, 8, 16)
    y = softmax(x.astype(np.float16), None)
    assert softmax_bound(x).check(y).status == "failed"
    assert softmax_bound(x, inner="fp16").check(y).status == "passed"


def test_functions_by_default():
    x = np.linspace(-4, 4, 999).astype(np.float16)
    tanh_form = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x.astype(float) ** 3))) / 2
    assert function_bound("gelu_tanh", x).check(tanh_form.astype(np.float16)).ok
    assert not function_bound("gelu", x).check(tanh_form.astype(np.float16)).ok
    assert not function_bound("exp", x).check(np.nextafter(np.exp(x), np.float16(0))).ok


def test_nan_must_stay_nan():
    bound = function_bound("log", f32(-1, np.nan, 1))
    assert bound.check(f32(np.nan, np.nan, 0)).status == "passed"
    assert bound.check(f32(0, 0, 0)).mismatches == 2


@pytest.mark.parametrize(
    ("limits", "name", "format", "operands", "low", "high"),
    [
        ("tosa", "reciprocal", "fp16", [0.75], 1365 / 1024, 1366 / 1024),
        ("tosa", "exp", "fp32", [0], 1 - 3 * 2**-23, 1 + 3 * 2**-23),
        ("tosa", "exp", "bf16", [0], 1 - 2**-7, 1 + 2**-7),
        ("tosa", "log", "fp16", [1], -(2**-11), 2**-11),
        ("tosa", "cos", "fp16", [0], 1 - 2**-5, 1 + 2**-5),
        ("tosa", "add", "fp16", [1, 2**-12], 1, 1),
        ("tosa", "mul", "fp16", [2**-10, 2**-10], 0, 2**-20),
        ("wgsl", "add", "fp16", [1, 2**-12], 1, 1 + 2**-10),
        ("wgsl", "div", "fp32", [3, 2], 1.5 - 2 * 2**-23, 1.5 + 2 * 2**-23),
        ("wgsl", "sin", "fp32", [0], -(2**-11), 2**-11),
        ("wgsl", "sin", "fp32", [4], np.nan, np.nan),
        ("webnn", "softplus", "fp32", [48], 48 - 18 * 2**-18, 48 + 18 * 2**-18),
        ("cuda", "sqrt", "fp32", [2.25], 1.5, 1.5),
        ("cuda", "exp2", "bf16", [3], 8, 8),
        ("cuda-fast", "sqrt", "fp32", [2.25], 1.5 - 2**-23, 1.5 + 2**-23),
    ],
)
def test_the_standards(limits, name, format, operands, low, high):
    bound = function_bound(name, *map(f32, operands), profile=PROFILES[format], limits=limits)
    np.testing.assert_array_equal([*bound.low, *bound.high], [low, high])


def test_webnn_has_a_limit_for_softmax():
    bound = softmax_bound(f32(0, 0, 0), limits="webnn")
    assert (bound.high - bound.low).tolist() == [24 * 2**-12] * 3


def test_a_bound_that_zeros_meet_is_inconclusive():
    bound = layer_norm_bound(f32(1e7, 1e7 + 1, 1e7 - 1), profile="fp32")
    found = bound.check(f32(0, 0, 0))
    assert (found.status, bound.judged.any()) == ("inconclusive", False)
    with pytest.raises(AssertionError, match="inconclusive: the bound is too wide"):
        assert_within(f32(0, 0, 0), bound, strict=True)


X = np.ones((2, 3), np.float32)
QUANTIZED = replace(fl.get_profile("h100"), recipe="fp8-row")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: function_bound("expo", X), "did you mean 'exp"),
        (lambda: function_bound("div", X), "two operands"),
        (lambda: function_bound("exp", X, limits="vulkan"), "use one of: tosa"),
        (lambda: function_bound("erf", X, limits="wgsl"), "WGSL states no limit for erf"),
        (
            lambda: function_bound("exp", X, limits="wgsl", profile="bf16-acc32"),
            "no limits in bf16",
        ),
        (lambda: softmax_bound(X, 2), "axis 2 is out of bounds"),
        (lambda: softmax_bound(X.astype(int)), "must be floating-point"),
        (lambda: softmax_bound(X, depth=0), "depth must be from 1"),
        (lambda: layer_norm_bound(X, f32(1, 2)), "weight has shape"),
        (lambda: layer_norm_bound(X[:, :0]), "must not be empty"),
        (lambda: attention_bound(X, X.T, X), "q, k and v have shapes"),
        (lambda: attention_bound(X, X, X, X), "mask has shape"),
        (lambda: attention_bound(X, X, X, profile=QUANTIZED), "under a recipe"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_gelu_may_overflow_only_where_twice_its_input_does():
    x = np.float32([2.0**126, 2.0**127])
    bound = function_bound("gelu", x, profile="fp32")
    assert bound.check(x).ok
    assert bound.check(np.float32([x[0], np.inf])).ok
    assert not bound.check(np.float32([np.inf, x[1]])).ok
    assert not bound.check(x * np.float32([1, 0.5])).ok
