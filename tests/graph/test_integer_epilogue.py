"""The cast and the scales after an integer product stay float32."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.backends import Delegating
from support.models import f32, normal, parse, run

A, B = np.full((2, 8), 127, np.int8), np.arange(104, 128, dtype=np.int8).reshape(8, 3)
SUMS = (A.astype(int) @ B).astype(np.float32)  # Beyond fp16's range.
S, T = np.float32(1.1e-4), f32(1.3e-4, 1.7e-4, 1.9e-4)  # Their products are below it.
FEEDS = {"a": A, "s": S}


def product(epilogue, outputs="float[2, 3] y"):
    return parse(
        f"(int8[2, 8] a, float s) => ({outputs}) {{ i = MatMulInteger(a, b) {epilogue} }}",
        b=B,
        t=T,
        big=1 / T,
        offset=np.int32([1, 2, 3]),
        shape=[2, 3],
        gate=np.full((2, 3), 1.0003, np.float32),
    )


EPILOGUES = {
    "one scale": ("f = Cast<to = 1>(i)  y = Mul(f, s)", SUMS * S),
    "the scale first": ("f = Cast<to = 1>(i)  y = Mul(t, f)", SUMS * T),
    "a division": ("f = Cast<to = 1>(i)  y = Div(f, big)", SUMS / (1 / T)),
    "CastLike": ("f = CastLike(i, t)  y = Mul(f, s)", SUMS * S),
    "two in turn": ("f = Cast<to = 1>(i)  g = Mul(f, s)  y = Mul(g, t)", SUMS * S * T),
    "two as one": ("u = Mul(s, t)  f = Cast<to = 1>(i)  y = Mul(f, u)", SUMS * (S * T)),
    "an integer bias": (
        "j = Add(i, offset)  f = Cast<to = 1>(j)  y = Mul(f, s)",
        (SUMS + f32(1, 2, 3)) * S,
    ),
    "moves": (
        "j = Reshape(i, shape)  f = Cast<to = 1>(j)  g = Reshape(f, shape)  y = Mul(g, s)",
        SUMS * S,
    ),
}


@pytest.mark.parametrize("profile", ["fp16-acc32", "h100-bf16", "nnpi", "ieee"])
@pytest.mark.parametrize("kind", EPILOGUES)
def test_it_rounds_once_at_its_end(kind, profile, backend):
    text, exact = EPILOGUES[kind]
    expected = fl.round(exact, fl.get_profile(profile).storage)
    assert_same_bits(run(product(text), FEEDS, profile=profile, backend=backend), expected)


@pytest.mark.parametrize("kind", EPILOGUES)
def test_every_route_knows_of_it(kind):
    model, expected = product(EPILOGUES[kind][0]), fl.round(EPILOGUES[kind][1], "fp16")
    assert_same_bits(run(fl.offload(model, block_list=["MatMulInteger"]), FEEDS), expected)
    with pytest.warns(fl.HostFallbackWarning):
        y = run(model, FEEDS, backend=Delegating("Cast", "CastLike", "Mul", "Div"))
    assert_same_bits(y, expected)
    report, tuning = fl.diff(model, FEEDS), fl.tune(model, FEEDS)
    assert (report.ok, report.notes, tuning.keep_fp32) == (True, [], [])
    mixed = tuning.to_onnx()
    onnx.checker.check_model(mixed, full_check=True)
    assert_same_bits(run(mixed, FEEDS), expected)


def test_what_follows_it_is_rounded_as_usual():
    scaled = fl.round(SUMS * S, "fp16")
    start = "f = Cast<to = 1>(i)  g = Mul(f, s)"
    assert_same_bits(run(product(f"{start}  y = Mul(g, gate)"), FEEDS), scaled)
    assert_same_bits(
        run(product(f"{start}  y = Add(g, big)"), FEEDS),
        fl.round(scaled + fl.round(1 / T, "fp16"), "fp16"),
    )


def test_a_cast_without_a_scale_is_no_epilogue():
    assert np.isinf(run(product("y = Cast<to = 1>(i)"), FEEDS)).all()


def test_another_reader_of_the_cast_still_rounds_it():
    model = product("f = Cast<to = 1>(i)  y = Mul(f, s)  z = Neg(f)", "y, z")
    y, z = fl.Session(model).run(None, FEEDS)
    assert_same_bits(y, fl.round(SUMS * S, "fp16"))
    assert (z == -np.inf).all()


def test_a_profile_of_format_version_1_has_none():
    profile = replace(fl.get_profile("fp16-acc32"), legacy=True)
    model = product(EPILOGUES["one scale"][0])
    assert np.isinf(run(model, FEEDS, profile=profile)).all()


def test_a_dynamically_quantised_layer_is_as_good_as_in_float32():
    model = parse(
        """(float[2, 8] x) => (y) {
            q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, b, z)
            u = Mul(s, t)  f = Cast<to = 1>(i)  y = Mul(f, u) }""",
        b=B,
        t=T,
    )
    feeds = {"x": fl.round(abs(normal(2, 8)) / 99, "fp16")}
    assert_same_bits(run(model, feeds), fl.round(run(model, feeds, profile="fp32"), "fp16"))
