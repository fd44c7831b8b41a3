"""NNPI's tables, multiply-add and layer normalisation, against independent formulas."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import fakelowp as fl
from fakelowp import ops
from fakelowp.arithmetic.formats import FP16
from fakelowp.kernels import get_kernels
from fakelowp.kernels.native.plans import Plan
from fakelowp.ops.devices.nnpi.rounding import may_lose_addend, multiply_add
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.samples import KINDS, sample

from support import nnpi_formulas as nnpi
from support.models import f32, normal, parse

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "swish"])
def test_a_table_on_every_half(name, backend):
    x = HALVES if name == "tanh" else HALVES[~np.isnan(HALVES)]
    function = getattr(ops, name)
    assert_same_bits(function(x, profile="nnpi", backend=backend), getattr(nnpi, name)(x))
    of_nan = function(f32(np.nan, -np.nan), profile="nnpi", backend=backend)
    assert_same_bits(of_nan, f32(1, -1) if name == "tanh" else f32(np.nan, np.nan))


def test_the_multiply_add(rng, backend):
    a, b, c = (sample(rng, "wide", (3000,), FP16).astype("f2").astype("f4") for _ in range(3))
    # Ties, unless c survives in float64.
    a[:12], b[:12] = 1025 * 32, np.repeat(1.5 * 2.0 ** np.arange(12, 16), 3)
    c[:12] = np.tile(-(2.0 ** np.arange(-24, -21)), 4)
    a[12], b[12], c[12] = -(2**-24), 2**-24, 0
    ctx = ops.Context(get_kernels(backend), fl.get_profile("nnpi").resolve())
    for chosen in b == b, abs(b) < 2**13:
        operands = (ctx.float32(x[chosen]) for x in (a, b, c))
        found = multiply_add(*operands, may_lose_addend(b[chosen])).values
        assert_same_bits(found, nnpi.mac(*(nnpi.f(x[chosen]) for x in (a, b, c))))


@pytest.mark.parametrize("length", [1, 3, 17, 32, 50, 130])
def test_layer_norm(length, rng, isa):
    for kind in KINDS:
        x = sample(rng, kind, (19, length), FP16) * 2 ** rng.integers(0, 9, (19, 1)).astype("f4")
        x[0], x[1] = 65504, -(2**-24)
        affine = [sample(rng, kind, (length,), FP16) for _ in range(2)]
        assert_same_bits(
            ops.layer_norm(x[:5], *affine, profile="nnpi"), nnpi.layer_norm(x[:5], *affine)
        )
        for saturate in True, False:
            profile = replace(fl.get_profile("nnpi"), saturate=saturate)
            for given in [], affine:
                assert_same_bits(
                    ops.layer_norm(x, *given, profile=profile),
                    ops.layer_norm(x, *given, profile=profile, backend="reference"),
                )


def test_one_shape_with_other_values_and_settings(backend):
    """The formula is kept between calls. A large gamma and a tiny beta need another."""
    x = np.tile(f32(1024, 1024, 1024, 1025), (50, 1)) + np.arange(50, dtype="f4")[:, None] * 7
    x[:, 3] += np.arange(50) % 17
    for size, eps in (1, 1e-5), (1.5 * 2**15, 1e-5), (1, 2e-7), (1.5 * 2**15, 2e-7):
        for gamma, beta in (size, 2**-24), (size, -(2**-24)):
            affine = np.full((2, 4), [[gamma], [beta]], np.float32)
            found = ops.layer_norm(x, *affine, eps=eps, profile="nnpi", backend=backend)
            assert_same_bits(found, nnpi.layer_norm(x, *affine, eps))


def test_the_operators_join_one_plan(monkeypatch):
    x, gamma, beta = normal(9, 70), normal(70), normal(70, seed=1)
    body = "n = LayerNormalization(x, g, b) s = Swish(n) t = Tanh(s) y = Sigmoid(t)"
    model = parse(f"(float[9, 70] x) => (y) {{ {body} }}", opset=24, g=gamma, b=beta)
    expected = nnpi.sigmoid(nnpi.tanh(nnpi.swish(nnpi.layer_norm(x, gamma, beta))))
    session = fl.Session(model, profile="nnpi")
    for _ in range(2):
        assert_same_bits(session.run(None, {"x": x})[0], expected)
    monkeypatch.delattr(ops.Term, "values")
    monkeypatch.delattr(Plan, "__init__")
    assert_same_bits(session.run(None, {"x": x})[0], expected)


def test_the_fused_pooling_keeps_its_other_name():
    bags = ops.quantize_rowwise(normal(9, 40)), np.array([3, 0, 3, 7]), np.int32([3, 1])
    for name in "fused", "nnpi":
        found = ops.embedding_bag(*bags, bits=8, arithmetic=name)
        assert_same_bits(found, nnpi.look_up("Sum", 8, "FakeFP16NNPI", *bags))


def test_other_profiles_do_not_import_it():
    script = """
import sys, onnx, numpy, fakelowp as fl
model = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (y) { y = Tanh(x) }')
fl.Session(model).run(None, {"x": numpy.ones(2, "f4")})
assert not [name for name in sys.modules if "devices.nnpi." in name or "nnpi_tables" in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
