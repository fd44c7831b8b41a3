"""Orders of summation: both sets of kernels against sums written out, and against each other."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fakelowp as fl
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import BF16, FP16
from fakelowp.kernels import get_kernels, native, reference
from fakelowp.kernels.formulas import Fold, Formula, Instruction
from fakelowp.kernels.protocol import Gathered
from fakelowp.orders import Blocks, Cascade, Halves, Lanes, Neighbours, Parts, Sequential
from fakelowp.testing import assert_same_bits

from support.orders import random_order

# Python adds from the left, as a chain does. `s` is the starting value, and the letters are terms.
WRITTEN_OUT = [
    (Sequential(), "s + a + b + c + d + e + f + g"),
    (Halves(), "s + (((a + e) + (c + g)) + ((b + f) + d))"),
    (Neighbours(), "s + (((a + b) + (c + d)) + ((e + f) + g))"),
    (Lanes(3), "s + (a + d + g) + (b + e) + (c + f)"),
    (Lanes(3, start_joins="first"), "(s + a + d + g) + (b + e) + (c + f)"),
    (Lanes(2, run=2), "s + (a + b + e + f) + (c + d + g)"),
    (Lanes(4, combine="halves"), "s + (((a + e) + (c + g)) + ((b + f) + d))"),
    (Lanes(2, tail="after"), "s + (a + c + e) + (b + d + f) + g"),
    (Lanes(2, tail="before"), "s + g + (a + c + e) + (b + d + f)"),
    (Lanes(4, tail="first_lane"), "s + (a + e + f + g) + b + c + d"),
    (Lanes(2, tail="after", multiple=4), "s + (a + c) + (b + d) + e + f + g"),
    (Lanes(4, tail="after", rest=Lanes(2)), "s + a + b + c + d + (e + g) + f"),
    (Blocks(3), "s + (a + b + c) + (d + e + f) + g"),
    (Blocks(4, each="halves"), "s + ((a + c) + (b + d)) + ((e + g) + f)"),
    (Blocks(2, combine=Lanes(2)), "s + ((a + b) + (e + f)) + ((c + d) + g)"),
    (Parts(2), "s + (a + b + c + d) + (e + f + g)"),
    (Parts(2, tile=3), "s + (a + b + c + d + e + f) + g"),
    (Parts(2, partial="bf16"), "s + bf16(a + b + c + d) + bf16(e + f + g)"),
    (
        Parts(2, combine=Sequential(accumulator="bf16"), start_joins="first"),
        "bf16(bf16(s + a + b + c + d) + (e + f + g))",
    ),
    (Cascade(2), "s + ((a + b) + (c + d)) + ((e + f) + g)"),
    (Cascade(2, levels=2), "s + (a + b) + (c + d) + (e + f) + g"),
]


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def spread(rng, *shape):
    return np.ldexp(rng.standard_normal(shape), rng.integers(-6, 7, shape)).astype(np.float32)


def written_out(text, x, start):
    names = dict(zip("abcdefg", x.T[:, :, None], strict=True))
    return eval(text, {"s": start, "bf16": lambda v: v.astype(bfloat16).astype("f4"), **names})


def fold(kernels, op, order, *inputs):
    loads = [Instruction("load", i) for i in range(len(inputs))]
    reduction = Instruction("reduce", Fold(op, order), tuple(range(len(inputs))))
    return kernels.evaluate(Formula((*loads, reduction), (len(inputs),)), inputs)[0]


@pytest.mark.parametrize(("order", "text"), WRITTEN_OUT, ids=[text for _, text in WRITTEN_OUT])
def test_an_order_is_the_sum_written_out(order, text, backend, rng):
    kernels, x, start = get_kernels(backend), spread(rng, 300, 7), spread(rng, 300, 1)
    assert_same_bits(fold(kernels, "sum", order, x), written_out(text, x, np.float32(0)))
    how = fl.Chain("fp32"), (TO_FP32, TO_FP32), TO_FP32
    product = kernels.dot(x, np.ones((7, 1), np.float32), start, *how, order=order)
    assert_same_bits(product, written_out(text, x, start))


def test_an_inner_order_inherits_the_accumulator(backend):
    ones = np.ones((3, 10_000), np.float32)
    stalled = fold(get_kernels(backend), "sum", Lanes(2, accumulator="fp16"), ones)
    assert stalled.tolist() == [[4096]] * 3
    wide = Lanes(2, accumulator="fp16", each=Sequential(accumulator="fp32"))
    assert fold(get_kernels(backend), "sum", wide, ones).tolist() == [[10_000]] * 3


def test_running_moments_survive_a_large_mean(backend, rng):
    x = (1000 + rng.standard_normal((9, 333))).astype(np.float32)
    kernels, order, wide = get_kernels(backend), Lanes(16, combine="halves"), x.astype(float)
    np.testing.assert_allclose(fold(kernels, "running_mean", order, x)[:, 0], wide.mean(1), 2e-7)
    variance = fold(kernels, "running_squares", order, x)[:, 0] / 333
    np.testing.assert_allclose(variance, wide.var(1), 1e-4)


@pytest.mark.parametrize("op", ["sum", "dot", "running_mean", "running_squares"])
def test_native_sums_match_the_reference(op, isa, rng):
    for _ in range(60):
        order, shape = random_order(rng), (rng.choice([1, 2, 17, 40]), rng.integers(300))
        inputs = [spread(rng, *shape) for _ in range(1 + (op == "dot"))]
        expected = fold(reference, op, order, *inputs)
        assert_same_bits(fold(native, op, order, *inputs), expected)


@pytest.mark.parametrize("accumulator", ["fp32", "fp16", "bf16", "e5m2", fl.Format(8, 22)], ids=str)
@pytest.mark.parametrize("op", ["sum", "dot"])
def test_lanes_that_fill_vectors(op, accumulator, isa, rng):
    """The native kernels advance these side by side."""
    for lanes, tail in (
        (16, "dealt"),
        (12, "dealt"),
        (21, "dealt"),
        (16, "after"),
        (16, "before"),
        (16, "first_lane"),
    ):
        order = Lanes(lanes, tail=tail, combine="halves", accumulator=accumulator)
        for shape in (1, 70), (3, 16), (19, 21), (33, 133):
            inputs = [spread(rng, *shape) / 8 for _ in range(1 + (op == "dot"))]
            expected = fold(reference, op, order, *inputs)
            assert_same_bits(fold(native, op, order, *inputs), expected)


@pytest.mark.parametrize("lanes", [1, 16])
def test_a_fused_sum_rounds_once(lanes, backend, isa):
    """The second product is a tie in fp16, and float32 cannot keep the first beside it."""
    x, y = np.zeros((2, 2, 2 * lanes), np.float32)
    x[:, 0], y[:, 0], x[:, lanes], y[:, lanes] = [2**-24, -(2**-24)], 1, 1025, 1.5
    found = fold(get_kernels(backend), "dot", Lanes(lanes, accumulator="fp16"), x, y)
    assert found.tolist() == [[1538], [1537]]


UNITS = {
    "fused": fl.Chain("bf16"),
    "half": fl.Chain("fp16", product="fp16", accumulator="fp16"),
    "hopper": fl.matrix_unit("hopper", "bf16"),
    "to-half": fl.matrix_unit("ampere", "fp16", output="fp16"),
    "cdna3": fl.matrix_unit("cdna3", "fp16"),
}


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
def test_native_products_match_the_reference(unit, isa, rng):
    read = (Conversion(unit.input),) * 2
    for case in range(40):
        order, write = random_order(rng, in_product=True), [TO_FP32, Conversion(BF16)][case % 2]
        m, k, n = rng.choice([1, 2, 5, 13]), rng.integers(200), rng.choice([1, 19, 150, 270])
        a, b = spread(rng, m, k) / 16, spread(rng, k, n) / 16
        c = reference.round(spread(rng, m, n), Conversion(FP16)) if case % 3 == 0 else None
        expected = reference.dot(a, b, c, unit, read, write, order=order)
        gathered = Gathered(b.ravel(), np.arange(k) * n, np.arange(n))
        for right in b, np.asfortranarray(b), native.pack(b, read[1]), gathered:
            assert_same_bits(native.dot(a, right, c, unit, read, write, order=order), expected)


@pytest.mark.parametrize("order", [Lanes(8, tail="after"), Parts(2, tile=64, accumulator="bf16")])
@pytest.mark.parametrize("unit", [UNITS["fused"], UNITS["hopper"]], ids=["fused", "hopper"])
def test_bands_batches_and_threads_change_nothing(order, unit, rng, threads):
    a, b = spread(rng, 2, 500, 1100), spread(rng, 2, 1100, 150)
    how = None, unit, (Conversion(BF16),) * 2, TO_FP32
    rows = [0, 383, 384, 499]
    expected = reference.dot(a[:, rows], b[..., -3:], *how, order=order)
    for count in 1, 3:
        threads(count)
        assert_same_bits(native.dot(a, b, *how, order=order)[:, rows, -3:], expected)


@pytest.mark.parametrize("lanes", [2, 3, 4, 6, 12])
def test_lanes_that_end_inside_a_vector_lose_no_term(isa, lanes):
    fold = Instruction("reduce", Fold("sum", Lanes(lanes)), (0,))
    formula = Formula((Instruction("load", 0), fold), (1,))
    for length in range(2, 40):
        x = np.arange(1, 3 * length + 1, dtype=np.float32).reshape(3, length)
        np.testing.assert_array_equal(native.evaluate(formula, [x])[0], x.sum(1, keepdims=True))
