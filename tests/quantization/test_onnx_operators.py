"""ONNX models that arrive quantised, against onnxruntime and ONNX's node tests."""

import re
import warnings

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import fakelowp as fl
from fakelowp.graph.io.loading import load_model
from fakelowp.kernels import reference
from fakelowp.testing import assert_same_bits

NARROW = re.compile(r"test_(cast|(de)?quantizelinear|qlinear|convinteger)", re.IGNORECASE)


def one_node(op_type, x, *constants, domain="", opset=24, **attributes):
    """A model whose only input is `x`."""
    names = ["" if c is None else f"c{i}" for i, c in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], ["y"], domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [
            numpy_helper.from_array(np.asarray(c), n)
            for n, c in zip(names, constants, strict=True)
            if n
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def and_back(model):
    model.graph.node[0].output[0] = "narrow"
    model.graph.node.append(helper.make_node("Cast", ["narrow"], ["y"], to=TensorProto.FLOAT))
    return model


def ours(model, x, profile="fp32", backend="native"):
    return fl.Session(model, profile=profile, backend=backend, strict=True).run(None, {"x": x})[0]


def theirs(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def codes(rng, *shape, dtype=np.uint8):
    return rng.integers(0, 256, shape).astype(dtype)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.03, shape).astype(np.float32)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def test_onnx_node_tests_of_casts_and_quantisers():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [
            c for c in collect_testcases(None) if NARROW.match(c.name) and "STRING" not in c.name
        ]
    failures = {}
    for case in cases:
        session = fl.Session(case.model, profile="ieee", strict=True)
        ((inputs, (wanted,)),) = case.data_sets
        (found,) = session.run(
            None, dict(zip(session.input_names, map(as_array, inputs), strict=True))
        )
        wanted = as_array(wanted)
        values = found.astype(np.float64), wanted.astype(np.float64)
        if re.match(r"test_cast.*_to_U?INT[24]", case.name):  # Beyond the range it is undefined.
            x, limits = as_array(inputs[0]).astype(np.float64), ml_dtypes.iinfo(wanted.dtype)
            values = [y[(limits.min <= x) & (x <= limits.max)] for y in values]
        if found.dtype != wanted.dtype or not np.array_equal(*values, equal_nan=True):
            failures[case.name] = values
    assert len(cases) > 150
    assert failures == {}


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_a_cast_to_e8m0_is_onnxruntimes(mode, saturate, rng):
    edges = [0, 1, 1.5, 3, 2.0**127, np.inf, np.nan]
    x = np.float32([*edges, *2 ** rng.uniform(-126, 127, 200)])
    model = one_node("Cast", x, to=TensorProto.FLOAT8E8M0, saturate=saturate, round_mode=mode)
    model = and_back(model)
    assert_same_bits(ours(model, x), theirs(model, x))


@pytest.mark.parametrize("to", [TensorProto.INT4, TensorProto.UINT4])
def test_a_cast_to_four_bits_wraps_as_onnxruntimes(to):
    x = np.arange(-20, 20, dtype=np.float32)
    model = and_back(one_node("Cast", x, to=to))
    assert_same_bits(ours(model, x), theirs(model, x))


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float6_e2m3fn", "int4"])
def test_blocks_with_e8m0_scales(dtype, rng, backend):
    x, to = rng.standard_normal((3, 70), np.float32), getattr(ml_dtypes, dtype)
    scale = (2.0 ** rng.integers(-2, 2, (3, 3))).astype(ml_dtypes.float8_e8m0fnu)
    wide = scale.astype(np.float32).repeat(32, 1)[:, :70]
    steps = np.rint(x / wide).clip(-8, 7) if dtype == "int4" else x / wide
    blocks = {"block_size": 32, "opset": 28}

    model = one_node("QuantizeLinear", x, scale, np.zeros((3, 3), to), **blocks)
    q = ours(model, x, backend=backend)
    assert q.dtype == to
    assert_same_bits(q.astype(np.float32), steps.astype(to).astype(np.float32))
    model = one_node("DequantizeLinear", q, scale, output_dtype=TensorProto.FLOAT, **blocks)
    assert_same_bits(ours(model, q, backend=backend), q.astype(np.float32) * wide)
    with pytest.raises(TypeError, match="output_dtype"):
        ours(one_node("DequantizeLinear", q, scale, **blocks), q)
    with pytest.raises(ValueError, match=r"must have the shape \(3, 5\)"):
        ours(one_node("QuantizeLinear", x, scale, block_size=16, opset=28), x)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantised_layers_are_onnxruntimes(dtype, rng, backend):
    """Both operands have one sign, so that no CPU saturates."""
    x, w = codes(rng, 2, 6, 7, 5, dtype=dtype), codes(rng, 4, 3, 3, 2, dtype=dtype)
    zero, scale, bias = dtype(3), np.float32(0.02), rng.integers(-9999, 9999, 4, np.int32)
    geometry = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
    given, result = (scale, zero), (np.float32(0.9), dtype(9))
    for model in (
        one_node("QLinearConv", x, *given, w, scales(rng, 4), zero, *result, bias, **geometry),
        one_node("ConvInteger", x, w, zero, dtype(100), **geometry),
        one_node(
            "QLinearMatMul",
            x,
            *given,
            *(codes(rng, 5, 9, dtype=dtype), scales(rng, 9), codes(rng, 9, dtype=dtype)),
            *result,
        ),
    ):
        expected = theirs(model, x)
        assert len(np.unique(expected)) > 20
        np.testing.assert_array_equal(ours(model, x, "h100", backend), expected, strict=True)


def test_a_convolution_saturates_pairs_of_neighbouring_channels():
    x, one = np.full((1, 2, 2), 255, np.uint8), np.float32(1)
    in_channels, in_taps = np.int8([[[127, 0], [127, 0]]]), np.int8([[[127, 127], [0, 0]]])
    for w, code in (in_channels, 128), (in_taps, 253):
        given = one, np.uint8(0), w, one, np.int8(0), np.float32(256), np.uint8(0)
        assert ours(one_node("QLinearConv", x, *given), x, "x86-avx2").item() == code


@pytest.mark.parametrize(("channels", "group"), [(16, 1), (3, 1), (6, 2), (16, 16)])
def test_convolutions_saturate_where_onnxruntimes_do(channels, group, rng):
    full = np.full((1, 2), 255, np.uint8)
    probe = one_node("MatMulInteger", full, np.full((2, 1), 127, np.int8))
    profile = "x86-avx2" if theirs(probe, full).item() == 32767 else "ieee"
    x, w = codes(rng, 1, channels, 6, 6), codes(rng, 16, channels // group, 3, 3, dtype=np.int8)
    scale, zero = np.float32(0.02), np.uint8(128)
    for model in (
        one_node(
            "QLinearConv", x, scale, zero, w, scale, np.int8(0), 45 * scale, zero, group=group
        ),
        one_node("ConvInteger", x, w, zero, group=group),
    ):
        np.testing.assert_array_equal(ours(model, x, profile), theirs(model, x))


def test_a_quantised_product_of_fp8_takes_the_unit(rng):
    e4m3 = ml_dtypes.float8_e4m3fn
    a, b = ((9 * rng.standard_normal(shape)).astype(e4m3) for shape in [(30, 256), (256, 30)])
    one, zero = np.float32(1), e4m3(0)
    model = one_node("QLinearMatMul", a, one, zero, b, one, zero, np.float32(32), np.int8(0))
    expected = np.rint(fl.mma(a, b, None, fl.matrix_unit("h100", "e4m3")) / 32).clip(-128, 127)
    assert ours(model, a, "h100").tolist() == expected.tolist() != ours(model, a).tolist()


def low_bit_model(x, weights, scale, *more, bits=4):
    layout = {"K": x.shape[-1], "N": len(weights), "block_size": 32, "bits": bits}
    return one_node("MatMulNBits", x, weights, scale, *more, domain="com.microsoft", **layout)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, "none"), (4, "packed"), (4, "float"), (8, "packed"), (2, "packed")]
)
def test_low_bit_weights_are_onnxruntimes(bits, zeros, rng, backend):
    """Each row of x picks one weight, so the order of the sum does not matter."""
    x = np.eye(70, dtype=np.float32)[None]
    zero_points = {
        "none": None,
        "packed": codes(rng, 5, -(-3 * bits // 8)),
        "float": rng.integers(0, 16, (5, 3)).astype(np.float32),
    }[zeros]
    weights = codes(rng, 5, 3, 4 * bits), scales(rng, 5, 3), zero_points
    model = low_bit_model(x, *weights, None, scales(rng, 5), bits=bits)
    np.testing.assert_allclose(ours(model, x, backend=backend), theirs(model, x), 1e-6, 1e-7)


def test_low_bit_weights_are_unpacked_once_and_take_the_unit(rng, monkeypatch):
    x = rng.standard_normal((9, 64)).astype(np.float16)
    weights = codes(rng, 50, 2, 16), scales(rng, 50, 2).astype(np.float16)
    identity = np.eye(64, dtype=np.float16)
    plain = ours(low_bit_model(identity, *weights), identity, "ieee")
    packs, pack = [], reference.pack
    monkeypatch.setattr(reference, "pack", lambda *given: packs.append(given) or pack(*given))

    session = fl.Session(low_bit_model(x, *weights), profile="h100", backend="reference")
    for _ in range(2):
        assert_same_bits(session.run(None, {"x": x})[0], fl.matmul(x, plain, profile="h100"))
    assert len(packs) == 1


def test_what_follows_low_bit_weights_has_a_dtype(rng):
    x = np.ones((1, 64), np.float16)
    model = low_bit_model(x, codes(rng, 5, 2, 16), np.ones((5, 2), np.float16))
    assert load_model(model).graph.outputs[0].dtype == TensorProto.FLOAT16


def test_low_bit_weights_of_the_wrong_size_are_named(rng):
    x = np.ones((1, 64), np.float32)
    with pytest.raises(ValueError, match="scales must have 5 rows of 2"):
        ours(low_bit_model(x, codes(rng, 5, 2, 16), scales(rng, 5, 3)), x)
