"""The array functions, and the nnpi profile on ONNX, against independent formulas."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp import ops
from fakelowp.testing import assert_same_bits

from support import nnpi_formulas as nnpi
from support.models import normal, parse

X, W, V, U = 3 * normal(40, 6), normal(6, 6), normal(6), abs(normal(6, seed=1))
CODES = nnpi.quantize(X, 0.1, 99)
BAGS = np.array([3, 0, 3, 7]), np.int32([3, 1])
TABLE = torch.ops.quantized.embedding_bag_byte_prepack(torch.from_numpy(X)).numpy()


@pytest.mark.parametrize(
    ("function", "inputs", "options", "formula"),
    [
        (ops.linear, (X, W, V), {}, nnpi.fc32),
        (ops.linear, (X, W, V), {"profile": "nnpi-acc16"}, nnpi.fc16),
        (ops.div, (X, V), {}, partial(nnpi.binary, np.divide)),
        (ops.swish, (X,), {}, nnpi.swish),
        (ops.logit, (X,), {"eps": 0.01}, partial(nnpi.logit, eps=0.01)),
        (ops.layer_norm, (X, V, U), {}, nnpi.layer_norm),
        (ops.batch_norm, (X, V, U, -V, -U), {}, lambda *_: nnpi.batch_norm(X, -V, -U, V, U)),
        (
            ops.embedding_bag,
            (TABLE, *BAGS),
            {"bits": 8},
            partial(nnpi.look_up, "Sum", 8, "FakeFP16NNPI"),
        ),
        (
            ops.embedding_bag,
            (X, *BAGS),
            {"mode": "mean", "arithmetic": "fp32_sum"},
            partial(nnpi.look_up, "Mean", 32, "FakeFP16"),
        ),
        (ops.quantize, (X, 0.1, 99), {}, nnpi.quantize),
        (ops.dequantize, (CODES, 0.1, 99), {}, lambda *q: nnpi.dequantize(q)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_array_functions(function, inputs, options, formula, backend):
    found = function(*inputs, **{"profile": "nnpi", "backend": backend} | options)
    with np.errstate(all="ignore"):
        assert_same_bits(found, formula(*inputs))


def test_quantized_linear_is_exact_where_the_scales_are_powers_of_two(backend):
    x, w = CODES.astype(int) - 99, CODES[:6].astype(int) - 90
    bias = np.arange(-300, 300, 100)
    inputs = (CODES, 2**-3, 99), (CODES[:6], 2**-5, 90), np.float32(bias / 256)
    found = ops.quantized_linear(*inputs, 2**-2, 120, profile="nnpi", backend=backend)
    sums = x @ w.T + bias
    assert (sums % 64 == 32).any()  # Ties, which go up.
    assert_same_bits(found, np.clip((sums + 32) // 64 + 120, 0, 255))


def test_tensors_and_other_profiles():
    x, w = torch.from_numpy(X), torch.from_numpy(W)
    torch.testing.assert_close(
        ops.softmax(ops.linear(x, w, profile="fp32"), profile="fp32"), (x @ w.T).softmax(-1)
    )
    with pytest.raises(ValueError, match="needs a profile that stores fp16"):
        ops.embedding_bag(X, *BAGS, arithmetic="fp16_sum", profile="fp32")


def model(body, outputs="y"):
    constants = {
        "w": W,
        "v": V,
        "u": U,
        "s": np.float32(0.1),
        "z": np.uint8(99),
        "fine": np.float32(0.004),
    }
    return parse(f"(float[40, 6] x) => ({outputs}) {{ {body} }}", opset=24, **constants)


TANH_QUANTIZED = "t = Tanh(x) y = QuantizeLinear(t, fine, z)"
SWISH_QUANTIZED = """
    q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
    h = Swish(d) y = QuantizeLinear(h, fine, z)
"""


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        ("y = Gemm<transB = 1>(x, w, v)", lambda: nnpi.fc32(X, W, V)),
        ("y = Sigmoid(x)", lambda: nnpi.sigmoid(X)),
        ("y = Sum(x, x, x)", lambda: nnpi.total(X, X, X)),
        ("y = LayerNormalization(x, v, u)", lambda: nnpi.layer_norm(X, V, U)),
        ("y = BatchNormalization(x, v, v, v, u)", lambda: nnpi.batch_norm(X, V, V, V, U)),
        ("y = QuantizeLinear(x, s, z)", lambda: CODES),
        (TANH_QUANTIZED, lambda: nnpi.tanh_int8(X, 0.004, 99)),
        (SWISH_QUANTIZED, lambda: nnpi.swish_int8((CODES, 0.1, 99), 0.004, 99)),
    ],
)
def test_the_profile_on_onnx(body, formula, backend):
    session = fl.Session(model(body), profile="nnpi", backend=backend)
    assert_same_bits(session.run(None, {"x": X})[0], formula())


def test_a_fusion_needs_the_profile_to_name_it_and_a_private_intermediate():
    def codes(graph, profile):
        return fl.Session(graph, profile=profile).run(["y"], {"x": X})[0]

    apart = codes(model(TANH_QUANTIZED), dataclasses.replace(fl.get_profile("nnpi"), fusions=()))
    assert_same_bits(codes(model(TANH_QUANTIZED, "y, t"), "nnpi"), apart)
    assert (codes(model(TANH_QUANTIZED), "nnpi") != apart).any()
