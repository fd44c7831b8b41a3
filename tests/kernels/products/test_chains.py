import dataclasses

import gmpy2
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.samples import KINDS, cancelling_operands, sample

from support.models import normal, parse

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:(?!fakelowp)")

BUILT_IN = "fp32", "fp16-acc32", "fp16-acc16", "bf16-acc32", "bf16-acc16"
CUSTOM = [
    fl.Profile(name, "fp32", unit)
    for name, unit in {
        "half-fma": fl.Chain("fp16", accumulator="fp16"),
        "half-products": fl.Chain("fp16", product="fp16"),
        "unfused": fl.Chain("fp32", product="fp32"),
        "narrow-sum": fl.Chain("fp32", accumulator=fl.Format(8, 20)),
        "fp8": fl.Chain("e4m3", product="e5m2", accumulator="bf16"),
        "flush-products": fl.Chain("fp16", product="fp16", accumulator="fp16", flush_products=True),
        "flush-all": fl.Chain(
            "fp16", product="fp16", accumulator="fp16", flush_products=True, flush_sums=True
        ),
    }.items()
]


def operand_pairs(format, m, k, n):
    rng = np.random.default_rng([m, k, n])
    yield cancelling_operands(rng, (m, k), (k, n), format)
    for kind in KINDS:
        yield sample(rng, kind, (m, k), format), sample(rng, "mixed", (k, n), format)


def test_a_sum_of_ones_stalls_in_fp16(backend):
    ones = np.ones(4096, np.float32)
    assert fl.matmul(ones, ones, profile="fp16-acc32", backend=backend) == 4096
    assert fl.matmul(ones, ones, profile="fp16-acc16", backend=backend) == 2048


def test_reference_acc32_matches_numpy_float16():
    for a, b in operand_pairs(fl.get_format("fp16"), 9, 300, 11):
        assert_same_bits(
            fl.matmul(a, b, backend="reference"), a.astype(np.float16) @ b.astype(np.float16)
        )


@pytest.mark.parametrize(
    ("profile", "dtype"), [("fp16-acc16", np.float16), ("bf16-acc16", ml_dtypes.bfloat16)]
)
def test_reference_acc16_matches_arithmetic_in_the_dtype(profile, dtype):
    for a, b in operand_pairs(fl.get_format(dtype), 9, 70, 11):
        total = np.zeros((9, 11), dtype)
        for column, row in zip(a.T.astype(dtype), b.astype(dtype), strict=True):
            total += np.outer(column, row)
        assert_same_bits(fl.matmul(a, b, profile=profile, backend="reference"), total)


@pytest.mark.parametrize(
    ("profile", "dtype"), [("fp32", np.float32), ("bf16-acc32", ml_dtypes.bfloat16)]
)
def test_reference_is_a_chain_of_mpfr_fused_multiply_adds(profile, dtype):
    single = gmpy2.ieee(32)
    for a, b in operand_pairs(fl.get_format(dtype), 4, 30, 5):
        expected = np.zeros((4, 5), np.float32)
        for i, j, k in np.ndindex(4, 5, 30):
            terms = a.astype(dtype)[i, k], b.astype(dtype)[k, j], expected[i, j]
            expected[i, j] = single.fma(*map(float, terms))
        assert_same_bits(
            fl.matmul(a, b, profile=profile, backend="reference"), expected.astype(dtype)
        )


def test_a_fused_multiply_add_is_not_rounded_through_float64(backend):
    a, b = np.float32([1 + 2**-23, 1 + 2**-23]), np.float32([1, 2**-24 - 2**-47])
    assert fl.matmul(a, b, profile="fp32", backend=backend) == 1 + 2**-23


@pytest.mark.parametrize("profile", [*BUILT_IN, *CUSTOM], ids=str)
def test_native_matches_reference(profile, isa):
    for a, b in operand_pairs(fl.get_profile(profile).unit.input, 13, 41, 70):
        assert_same_bits(
            fl.matmul(a, b, profile=profile), fl.matmul(a, b, profile=profile, backend="reference")
        )


@settings(max_examples=60)
@given(
    st.integers(0, 55),
    st.sampled_from([0, 1, 15, 17, 40]),
    st.integers(0, 140),
    st.booleans(),
    st.booleans(),
)
def test_every_tile_edge_and_transpose(isa, m, k, n, trans_a, trans_b):
    a, b = normal(k, m) if trans_a else normal(m, k), normal(n, k) if trans_b else normal(k, n)
    expected = (a.T if trans_a else a).astype(np.float16) @ (b.T if trans_b else b).astype(
        np.float16
    )
    assert_same_bits(fl.matmul(a, b, trans_a=trans_a, trans_b=trans_b), expected)


@pytest.mark.parametrize("profile", ["fp32", "fp16-acc32", "fp16-acc16"])
def test_blocking_packing_and_threads_move_no_bit(profile, isa, threads):
    a, b = normal(101, 1030), normal(1030, 270)
    corners = np.ix_([0, 47, 48, 100], [0, 63, 64, 191, 192, 256, 269])
    expected = fl.matmul(
        a[corners[0].ravel()], b[:, corners[1].ravel()], profile=profile, backend="reference"
    )
    packed = fl.Session(parse("(float[m, k] a) => (y) { y = MatMul(a, b) }", b=b), profile=profile)
    threads(1)
    alone = fl.matmul(a, b, profile=profile)
    assert_same_bits(alone[corners], expected)
    for count in 2, 7:
        threads(count)
        assert_same_bits(fl.matmul(a, b, profile=profile), alone)
        assert_same_bits(packed.run(None, {"a": a})[0], alone)


@pytest.mark.parametrize("profile", ["fp32", "fp16-acc32", "bf16-acc32"])
@pytest.mark.parametrize(("k", "n"), [(8203, 70), (35, 4203), (0, 5), (300, 1)])
def test_a_few_rows_give_the_bits_that_they_have_among_many(profile, k, n, isa, threads):
    a, b = normal(7, k), normal(k, n)
    packed = fl.Session(parse("(float[m, k] a) => (y) { y = MatMul(a, b) }", b=b), profile=profile)
    expected = fl.matmul(a, b, profile=profile)
    for rows in 1, 2, 3, 4:
        threads(rows)
        assert_same_bits(packed.run(None, {"a": a[:rows]})[0], expected[:rows])
        for layout in b, np.asfortranarray(b), np.stack([b, b]):
            found = fl.matmul(a[:rows], layout, profile=profile)
            assert_same_bits(found, np.broadcast_to(expected[:rows], found.shape))


@pytest.mark.parametrize("profile", ["fp16-acc32", "bf16-acc16", "nnpi", "h100-e4m3", "a100-tf32"])
def test_packing_keeps_every_kind_of_value(profile, rng, isa):
    unsaturated = dataclasses.replace(fl.get_profile(profile), saturate_constants=False)
    b = np.hstack([sample(rng, kind, (1, 40), unsaturated.unit.input) for kind in KINDS])
    b = np.hstack([b, np.float32([[np.nan, np.inf, -np.inf]])])
    model = parse("(float[m, k] a) => (y) { y = MatMul(a, b) }", b=b)
    for a in np.ones((1, 1), np.float32), normal(9, 1):
        found = fl.Session(model, profile=unsaturated).run(None, {"a": a})[0]
        assert_same_bits(found, fl.matmul(a, b, profile=profile, backend="reference"))
