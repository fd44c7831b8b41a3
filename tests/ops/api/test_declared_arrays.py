"""The array functions give the bits of the graph's operators, in the arrays' own dtypes."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import fakelowp as fl
from fakelowp import ops
from fakelowp.testing import assert_same_bits, assert_within, matmul_bound

from support.models import normal, parse, run

DTYPES = {"float": np.float32, "float16": np.float16, "bfloat16": bfloat16}
A, B = normal(5, 70), normal(70, 7)
SAME_AS = {
    "LayerNormalization(x, w, b)": lambda x, w, b, **how: ops.layer_norm(x, w, b, **how),
    "LayerNormalization(x, w)": lambda x, w, b, **how: ops.layer_norm(x, w, **how),
    "LayerNormalization(x, ones, b)": lambda x, w, b, **how: ops.layer_norm(x, None, b, **how),
    "LayerNormalization(x, ones)": lambda x, w, b, **how: ops.layer_norm(x, **how),
    "BatchNormalization(x, w, b, b, ones)": lambda x, w, b, **how: ops.batch_norm(
        x, b, np.ones_like(b), w, b, **how
    ),
    "Gemm<transB = 1>(x, x, b)": lambda x, w, b, **how: ops.linear(x, x, b, **how),
    "MatMul(x, x)": lambda x, w, b, **how: fl.matmul(x, x, **how),
    "Softmax(x)": lambda x, w, b, **how: ops.softmax(x, **how),
    "Sigmoid(x)": lambda x, w, b, **how: ops.sigmoid(x, **how),
    "Tanh(x)": lambda x, w, b, **how: ops.tanh(x, **how),
    "Add(x, b)": lambda x, w, b, **how: ops.add(x, b, **how),
    "Div(x, w)": lambda x, w, b, **how: ops.div(x, w, **how),
}


@pytest.mark.parametrize(
    ("profile", "dtype"),
    [("fp32", "float"), ("fp16-acc32", "float"), *(("h100", dtype) for dtype in DTYPES)],
)
@pytest.mark.parametrize("node", SAME_AS)
def test_a_function_is_its_operator(node, profile, dtype):
    x, w, b = (v.astype(DTYPES[dtype]) for v in (normal(96, 96), *normal(2, 96)))
    model = parse(f"({dtype}[n, k] x) => (y) {{ y = {node} }}", w=w, b=b, ones=np.ones_like(w))
    y = SAME_AS[node](x, w, b, profile=profile)
    assert y.dtype == np.float32
    assert_same_bits(y, run(model, {"x": x}, profile=profile).astype(np.float32))


@pytest.mark.parametrize(
    ("left", "right", "unit", "result"),
    [
        (np.float16, np.float16, fl.matrix_unit("h100", "fp16"), "fp16"),
        (bfloat16, bfloat16, fl.matrix_unit("h100", "bf16"), "bf16"),
        (float8_e4m3fn, float8_e4m3fn, fl.matrix_unit("h100", "e4m3"), "fp32"),
        (float8_e4m3fn, float8_e5m2, fl.matrix_unit("h100", "e4m3", input_b="e5m2"), "fp32"),
        (np.float16, bfloat16, fl.Chain("fp32"), "fp32"),
        (np.float16, np.float32, fl.Chain("fp32"), "fp32"),
        (np.float64, np.float64, fl.Chain("fp32"), "fp32"),
    ],
)
def test_the_operands_dtypes_choose_the_unit(left, right, unit, result, backend):
    a, b = A.astype(left), B.astype(right)
    y = fl.matmul(a, b, profile="h100", backend=backend)
    assert_same_bits(y, fl.round(fl.mma(a, b, None, unit), result))
    assert fl.explain(a, b, (1, 2), profile="h100").result == y[1, 2]
    assert_within(y, matmul_bound(a, b, profile="h100"))


@pytest.mark.parametrize(
    ("rounding", "steps"),
    [("nearest_even", [0, 2]), ("nearest_away", [1, 2]), ("toward_zero", [0, 1])],
)
def test_how_operands_become_tf32(rounding, steps):
    profile = replace(fl.get_profile("h100+tf32"), tf32_rounding=rounding)
    ties = np.float32([[1 + 2**-11], [1 + 3 * 2**-11]])
    y = fl.matmul(ties, np.ones(1, np.float32), profile=profile)
    assert y.tolist() == [1 + n * 2**-10 for n in steps]
    assert fl.explain(ties, np.ones(1), [0], profile=profile).result == y[0]


def test_arrays_of_two_dtypes_give_float32_in_either_order():
    half, single = np.float16([2048]), np.float32([1])
    assert ops.add(half, single, profile="h100") == ops.add(single, half, profile="h100") == 2049


def test_a_number_is_not_narrowed_and_widens_nothing():
    half, third = np.float16([512]), np.float32(1) / np.float32(3)
    assert ops.div(half, 160000, profile="h100").tolist() == [np.float16(512 / 160000).item()]
    assert ops.div(third, half, profile="h100").tolist() == [np.float16(third / 512).item()]


def test_a_profile_that_casts_does_so_whatever_the_arrays_dtype():
    x = np.float16([257])
    assert ops.relu(x, profile="h100-bf16") == 256
    assert ops.relu(x, profile="h100") == 257
    # float64 is rounded straight to storage. By way of float32 this would be a tie.
    assert ops.mul(np.float32([1]), 1 + 2**-11 + 2**-40, profile="h100-fp16") == 1 + 2**-10
