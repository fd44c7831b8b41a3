"""The array functions, and the nnpi profile on ONNX, against the fake operators."""

import dataclasses

import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp import ops
from fakelowp.caffe2.python.workspace import Int8Tensor
from fakelowp.testing import assert_same_bits

from support.caffe2 import run
from support.models import normal, parse

X, W, V, U = 3 * normal(40, 6), normal(6, 6), normal(6), abs(normal(6, seed=1))
CODES = ops.quantize(X, 0.1, 99)
BAGS = np.array([3, 0, 3, 7]), np.int32([3, 0, 1])
TABLE = ops.quantize_rowwise(X)
Q = {"Y_scale": 0.1, "Y_zero_point": 99}


def data(result):
    return (
        result.data
        if isinstance(result, Int8Tensor)
        else result[0]
        if isinstance(result, list)
        else result
    )


@pytest.mark.parametrize(
    ("function", "inputs", "options", "fake"),
    [
        (ops.linear, (X, W, V), {}, lambda: run("Fp16FCAcc32NNPI", X, W, V)),
        (ops.linear, (X, W, V), {"profile": "nnpi-acc16"}, lambda: run("Fp16FCAcc16NNPI", X, W, V)),
        (ops.div, (X, V), {}, lambda: run("DivFakeFp16", X, V)),
        (ops.swish, (X,), {}, lambda: run("SwishFakeFp16NNPI", X)),
        (ops.logit, (X,), {"eps": 0.01}, lambda: run("LogitFakeFp16NNPI", X, eps=0.01)),
        (ops.layer_norm, (X, V, U), {}, lambda: run("LayerNormFakeFP16NNPI", X, V, U, outputs=3)),
        (
            ops.batch_norm,
            (X, V, U, -V, -U),
            {},
            lambda: run("SpatialBNFakeFp16NNPI", X, -V, -U, V, U, is_test=1),
        ),
        (
            ops.embedding_bag,
            (TABLE, *BAGS),
            {"bits": 8},
            lambda: run("SparseLengthsSumFused8BitRowwiseFakeFP16NNPI", TABLE, *BAGS),
        ),
        (
            ops.embedding_bag,
            (X, *BAGS),
            {"mode": "mean", "arithmetic": "fp32_sum"},
            lambda: run("SparseLengthsMeanFakeFP16", X, *BAGS),
        ),
        (ops.quantize, (X, 0.1, 99), {}, lambda: run("Int8QuantizeNNPI", X, **Q)),
        (
            ops.dequantize,
            (CODES, 0.1, 99),
            {},
            lambda: run("Int8DequantizeNNPI", Int8Tensor(CODES, 0.1, 99)),
        ),
        (
            ops.quantized_linear,
            ((CODES, 0.1, 99), (CODES[:6], 0.01, 99), V, 0.1, 99),
            {},
            lambda: run(
                "Int8FCFakeAcc32NNPI",
                Int8Tensor(CODES, 0.1, 99),
                Int8Tensor(CODES[:6], 0.01, 99),
                V,
                **Q,
            ),
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_array_functions(function, inputs, options, fake, backend):
    assert_same_bits(
        function(*inputs, **{"profile": "nnpi", "backend": backend} | options), data(fake())
    )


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


@pytest.mark.parametrize(
    ("body", "fake"),
    [
        ("y = Gemm<transB = 1>(x, w, v)", lambda: run("Fp16FCAcc32NNPI", X, W, V)),
        ("y = Sigmoid(x)", lambda: run("SigmoidFakeFp16NNPI", X)),
        ("y = Sum(x, x, x)", lambda: run("SumFakeFp16", X, X, X)),
        (
            "y = LayerNormalization(x, v, u)",
            lambda: run("LayerNormFakeFP16NNPI", X, V, U, outputs=3),
        ),
        (
            "y = BatchNormalization(x, v, v, v, u)",
            lambda: run("SpatialBNFakeFp16NNPI", X, V, V, V, U, is_test=1),
        ),
        ("y = QuantizeLinear(x, s, z)", lambda: run("Int8QuantizeNNPI", X, **Q)),
        (TANH_QUANTIZED, lambda: run("TanhQuantFakeFp16NNPI", X, Y_scale=0.004, Y_zero_point=99)),
        (
            "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s,"
            " z) h = Swish(d) y = QuantizeLinear(h, fine, z)",
            lambda: run(
                "SwishFakeInt8NNPI", run("Int8QuantizeNNPI", X, **Q), Y_scale=0.004, Y_zero_point=99
            ),
        ),
    ],
)
def test_the_profile_on_onnx(body, fake, backend):
    assert_same_bits(
        fl.Session(model(body), profile="nnpi", backend=backend).run(None, {"x": X})[0],
        data(fake()),
    )


def test_a_fusion_needs_the_profile_to_name_it_and_a_private_intermediate():
    def codes(graph, profile):
        return fl.Session(graph, profile=profile).run(["y"], {"x": X})[0]

    apart = codes(model(TANH_QUANTIZED), dataclasses.replace(fl.get_profile("nnpi"), fusions=()))
    assert_same_bits(codes(model(TANH_QUANTIZED, "y, t"), "nnpi"), apart)
    assert (codes(model(TANH_QUANTIZED), "nnpi") != apart).any()
