"""A product between DequantizeLinear nodes runs on the codes, where the model runs as declared."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import normal, parse

E4M3 = ml_dtypes.float8_e4m3fn
SCALE = np.float32(0.0173)


def model_of(product, x, w, w_scale, zero, axis=1, outputs="y", **more):
    return parse(
        f"""(float{list(x.shape)} x) => ({outputs}) {{
            q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
            b = DequantizeLinear<axis = {axis}>(w, t)  y = {product} }}""",
        **{"s": SCALE, "z": zero, "w": w, "t": w_scale} | more,
    )


def run(model, x, profile="h100", **options):
    """The second run is planned."""
    session = fl.Session(model, profile=profile, strict=True, **options)
    first, second = (session.run(None, {"x": x}) for _ in range(2))
    assert_same_bits(first[0], second[0])
    return first


def int8(*shape):
    return (40 * normal(*shape)).clip(-127, 127).astype(np.int8)


def scales(count):
    return np.linspace(0.01, 0.02, count, dtype=np.float32)


def test_int8_sums_are_exact_and_then_scaled(backend):
    x, w = normal(2, 3, 200), int8(200, 5)
    model = model_of("MatMul(a, b)", x, w, scales(5), np.uint8(131), outputs="y, a")
    steps = (np.rint(x / SCALE) + 131).clip(0, 255) - 131
    y, a = run(model, x, backend=backend)
    assert_same_bits(y, np.float32(steps.astype(int) @ w) * (SCALE * scales(5)))
    assert_same_bits(a, steps * SCALE)
    assert_same_bits(run(fl.offload(model, profile="h100"), x)[0], y)

    as_written = fl.matmul(a, w * scales(5), profile="fp32")
    assert_same_bits(run(model, x, "fp32")[0], as_written)
    assert_same_bits(run(model, x, keep_fp32=["y"])[0], run(model, x, keep_fp32=["y", "a", "b"])[0])
    assert not np.array_equal(y, as_written)


def test_fp8_takes_the_unit_where_there_is_one(backend):
    x, w = normal(3, 256), (40 * normal(256, 5)).astype(E4M3)
    model, codes = model_of("MatMul(a, b)", x, w, SCALE, E4M3(0)), (x / SCALE).astype(E4M3)
    unit = fl.matrix_unit("h100", "e4m3")
    sums = sum(fl.mma(codes[:, k : k + 128], w[k : k + 128], None, unit) for k in (0, 128))
    assert_same_bits(run(model, x, backend=backend)[0], sums * (SCALE * SCALE))
    assert_same_bits(run(model, x, "a100")[0], run(model, x, "fp32")[0])


def test_scales_along_k_are_applied_first():
    x = normal(3, 8)
    model = model_of("MatMul(a, b)", x, int8(8, 8), scales(8), np.int8(0), axis=0)
    assert_same_bits(run(model, x)[0], run(model, x, "fp32")[0])


@pytest.mark.parametrize("dtype", [np.int8, E4M3])
@pytest.mark.parametrize(
    ("product", "x", "w"),
    [
        (
            "Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0>(a, b, c)",
            normal(40, 3),
            int8(4, 40),
        ),
        ("Conv<pads = [1, 0, 1, 2], group = 2>(a, b, c)", normal(2, 6, 5, 4), int8(4, 3, 3, 2)),
    ],
    ids=["Gemm", "Conv"],
)
def test_layers_keep_their_meaning(product, x, w, dtype):
    zero = dtype(5 if dtype is np.int8 else 0)
    model = model_of(product, x, w.astype(dtype), scales(4), zero, axis=0, c=normal(4))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(
        None, {"x": x}
    )
    (y,) = run(model, x, "b200")
    np.testing.assert_allclose(y, expected, atol=2e-5)
    assert not np.array_equal(y, run(model, x, "fp32")[0])
