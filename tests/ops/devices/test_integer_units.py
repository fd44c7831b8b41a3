"""x86's saturating pairs: against a scalar loop, and against this CPU if it is such a one."""

from dataclasses import replace
from itertools import product

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import fakelowp as fl
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.kernels import native, reference
from fakelowp.testing import assert_same_bits

from support.models import parse

SIGNS = list(product([np.uint8, np.int8], repeat=2))
LARGEST = np.full((1, 2), 255, np.uint8), np.full((2, 1), 127, np.int8)


def codes(rng, dtype, *shape):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


def model_of(a, *constants):
    """MatMulInteger of the input `a`, with the weights and any zero points as constants."""
    tensors = [numpy_helper.from_array(x, f"constant{i}") for i, x in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", *(x.name for x in tensors)], ["y"], "product")],
        "product",
        [helper.make_tensor_value_info("a", helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, [None] * a.ndim)],
        tensors,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def emulated(a, *constants, profile="x86-avx2", **options):
    return fl.Session(model_of(a, *constants), profile=profile, **options).run(None, {"a": a})[0]


def on_this_cpu(a, *constants):
    session = onnxruntime.InferenceSession(model_of(a, *constants).SerializeToString())
    return session.run(None, {"a": a})[0]


def scalar_sum(row, column, a_zero, b_zero):
    products = [x * y for x, y in zip(row, column, strict=True)]
    pairs = [max(-32768, min(32767, sum(products[k : k + 2]))) for k in range(0, len(row), 2)]
    return sum(pairs) - a_zero * sum(column) - b_zero * sum(row) + len(row) * a_zero * b_zero


@pytest.mark.parametrize("depth", [1, 2, 7, 601])
def test_against_a_scalar_loop(depth, rng, backend):
    a, b = codes(rng, np.uint8, 3, depth), codes(rng, np.int8, depth, 5)
    a_zero, b_zero = np.array(200, np.uint8), codes(rng, np.int8, 5)
    columns = list(zip(b.T.tolist(), b_zero.tolist(), strict=True))
    expected = [[scalar_sum(row, x, 200, zero) for x, zero in columns] for row in a.tolist()]
    assert emulated(a, b, a_zero, b_zero, backend=backend).tolist() == expected


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_against_this_cpu(left, right, rng, backend):
    if on_this_cpu(*LARGEST).item() != 32767:
        pytest.skip("this CPU does not saturate")
    for *rows, depth, columns in (1, 64, 40), (1, 7, 3), (5, 901, 33), (2, 9, 130, 17):
        a, b = codes(rng, left, *rows, depth), codes(rng, right, depth, columns)
        a[..., 0, :2], b[:2, 0] = np.iinfo(left).min or 255, np.iinfo(right).min or 255
        a_zero = codes(rng, left)
        for zeros in (), (a_zero, codes(rng, right)), (a_zero, codes(rng, right, columns)):
            assert_same_bits(emulated(a, b, *zeros, backend=backend), on_this_cpu(a, b, *zeros))


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_only_unsigned_by_signed_saturates(left, right, rng, backend):
    a, b = codes(rng, left, 9, 99), codes(rng, right, 99, 9)
    is_exact = np.array_equal(emulated(a, b, backend=backend), a.astype(np.int32) @ b)
    assert is_exact == ((left, right) != (np.uint8, np.int8))


def test_native_matches_reference(rng, isa, threads):
    extremes = np.full((3, 4001), 255, np.uint8), np.tile(np.int8([127, -128, 1]), (4001, 1))
    batched = codes(rng, np.uint8, 2, 51, 515), codes(rng, np.int8, 150, 515).T
    empty = codes(rng, np.uint8, 2, 0), codes(rng, np.int8, 0, 3)
    for count, operands in product((1, 3), (extremes, batched, empty)):
        threads(count)
        expected = reference.integer_dot(*operands, "saturating_pairs")
        assert_same_bits(native.integer_dot(*operands, "saturating_pairs"), expected)


def test_rules_choose_the_unit_and_survive_a_file():
    profile = fl.get_profile("ieee").with_rules(fl.Rule("product", integer_unit="saturating_pairs"))
    assert emulated(*LARGEST, profile="ieee").item() == 2 * 255 * 127
    assert emulated(*LARGEST, profile=profile_from_toml(profile_to_toml(profile))).item() == 32767
    assert emulated(*LARGEST, keep_fp32=["product"]).item() == 2 * 255 * 127


def test_verify_sweeps_the_unit(cli):
    assert (
        cli(
            "verify",
            "--profile",
            "x86-avx2",
            "--op",
            "MatMulInteger",
            "--op",
            "Int8Gemm",
            "--examples",
            "12",
        )[0]
        == 0
    )


def test_an_unknown_unit_is_refused():
    with pytest.raises(ValueError, match="unknown integer_unit 'vnni'"):
        replace(fl.get_profile("ieee"), integer_unit="vnni")


def test_a_quantised_product_takes_unsigned_codes_with_signed_weights():
    text = "(uint8[1, 2] a) => (y) { y = QLinearMatMul(a, one, zero, b, one, b_zero, one, zero) }"
    constants = {"one": np.float32(1), "zero": np.uint8(0), "b_zero": np.int8(0)}
    model = parse(text, b=np.int8([[5], [-2]]), **constants)
    (y,) = fl.Session(model).run(None, {"a": np.uint8([[40, 3]])})
    assert y.tolist() == [[194]]
