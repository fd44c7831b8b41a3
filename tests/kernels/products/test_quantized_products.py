"""Integer and scaled products: plain, with packed weights, and in plans."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

import fakelowp as fl
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import BF16
from fakelowp.kernels import native, reference
from fakelowp.kernels.formulas import converting
from fakelowp.kernels.native.plans import Plan
from fakelowp.kernels.native.tape import Tape
from fakelowp.testing import assert_same_bits

TO_BF16 = Conversion(BF16)
SHAPES = (1, 1030, 300), (3, 0, 5), (5, 1, 1), (50, 515, 33), (540, 17, 20), (7, 64, 32)
SCALED = [
    *(fl.matrix_unit("b200", x, scale="ue8m0") for x in ("e4m3", "e5m2", "e2m3", "e2m1")),
    *(fl.matrix_unit("b200", "e2m1", scale=x, variant="fp4-grouped") for x in ("ue8m0", "ue4m3")),
]


def label(unit):
    return f"{unit.input}-{unit.scale}-{unit.group}"


def check_every_route(a, b, c, unit, scales=None):
    read = Conversion(unit.inputs[0]), Conversion(unit.inputs[1])
    with np.errstate(all="ignore"):
        expected = reference.dot(a, b, c, unit, read, TO_FP32, scales)
        shortened = reference.round(expected, TO_BF16)
    for right in b, native.pack(b, read[1]):
        assert_same_bits(native.dot(a, right, c, unit, read, TO_FP32, scales), expected)
        tape, arrays = Tape(), [a, scales[0]] if scales else [a]
        given = list(map(tape.given, arrays))
        sums = native.dot(given[0], right, c, unit, read, TO_FP32, scales and (given[1], scales[1]))
        plan = Plan(tape, given, native.evaluate(converting(TO_BF16), [sums]))
        assert_same_bits(plan.run(*arrays)[0], shortened)


@pytest.mark.parametrize("dtypes", list(product([np.uint8, np.int8], repeat=2)))
def test_products_of_bytes(dtypes, rng, isa, threads):
    threads(3)
    for m, k, n in SHAPES:
        a = rng.integers(0, 256, (2, m, k), np.uint8).view(dtypes[0])
        b = rng.integers(0, 256, (k, n), np.uint8).view(dtypes[1])
        for left, right in (a, b), (b.T, a.mT), (a[:, ::-1], np.asfortranarray(b)):
            assert_same_bits(native.integer_dot(left, right), left.astype(np.int64) @ right)


def test_a_product_of_bytes_does_not_wrap_around(isa):
    a = np.full((1, 40_000), 255, np.uint8)
    assert native.integer_dot(a, a.T).item() == 40_000 * 255**2


def test_the_integer_sum_on_every_route(rng, isa, threads):
    for count, (m, k, n) in product((1, 3), SHAPES):
        threads(count)
        a, b = (rng.integers(-255, 256, x).astype(np.float32) for x in ((2, m, k), (k, n)))
        check_every_route(a, b, None, fl.IntegerSum())
        check_every_route(a, b.T.copy().T, rng.random(n, np.float32), fl.IntegerSum())


def test_the_integer_sum_is_rounded_once_and_wraps_around(backend):
    for depth, expected in (3001, 3001 * 255**2), (40_000, 40_000 * 255**2 - 2**32):
        a = np.full((1, depth), 255, np.float32)
        assert fl.mma(a, a.T, None, fl.IntegerSum(), backend=backend).item() == np.float32(expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.5, -256, 2.0**-130, 2.0**40])
def test_what_is_no_small_integer_gives_nan(value, isa):
    a, b = np.ones((50, 521), np.float32), np.zeros((521, 37), np.float32)
    a[49, 520] = b[3, 20] = b[520, 36] = value
    expected = np.zeros((50, 37), np.float32)
    expected[49] = expected[:, [20, 36]] = np.nan
    assert_same_bits(fl.mma(a, b, None, fl.IntegerSum()), expected)
    check_every_route(a, b, None, fl.IntegerSum())


def test_the_integer_sum_has_no_settings():
    with pytest.raises(ValueError, match="no settings"):
        fl.IntegerSum("fp16")


def scaled_operands(unit, rng, shape, exponents):
    """Zeros, subnormals and large values, and scales within `exponents`."""
    m, k, n = shape
    runs, format = -(-k // unit.scale_block), unit.input

    def elements(*shape):
        x = np.ldexp(rng.uniform(-1, 1, shape), rng.integers(format.min_exponent, 9, shape))
        return fl.round(x.clip(-format.max, format.max) * (rng.random(shape) < 0.6), format)

    def scales(*shape):
        if unit.scale == "ue4m3":
            return fl.round(np.ldexp(rng.random(shape), rng.integers(-9, 8, shape)), "e4m3")
        return np.ldexp(np.float32(1), rng.integers(*exponents, shape))

    return elements(2, m, k), elements(k, n), (scales(2, m, runs), scales(n, runs).T)


@pytest.mark.parametrize("unit", SCALED, ids=label)
def test_scaled_products_on_every_route(unit, rng, isa):
    for shape in (1, 600, 70), (49, 70, 17), (2, 0, 3):
        a, b, scales = scaled_operands(unit, rng, shape, (-12, 3))
        check_every_route(a, b, None, unit, scales)


@pytest.mark.parametrize("unit", SCALED, ids=label)
def test_scales_of_every_magnitude(unit, rng, isa):
    for low in -127, -112, -100, -76, -70, -62, 15, 23, 30, 60:
        a, b, scales = scaled_operands(unit, rng, (2, 130, 40), (low, low + 4))
        c = np.ldexp(rng.standard_normal(40), min(2 * low, 120)).astype(np.float32)
        check_every_route(a, b, c, unit, scales)
        check_every_route(a, b, None, unit, (scales[0], np.ones_like(scales[1])))


@pytest.mark.parametrize("unit", SCALED, ids=label)
def test_zero_full_and_non_finite_blocks(unit, rng, isa):
    least = 2.0**-127 if unit.scale == "ue8m0" else 0
    for element, scale in (0, least), (0, np.nan), (np.nan, 1), (unit.input.max, 1):
        a, b, (left, right) = scaled_operands(unit, rng, (3, 100, 40), (-3, 3))
        b[:32, 35], right[0, 35] = element, scale
        check_every_route(a, b, None, unit, (left, right))
        a[0, 1, :32], left[0, 1, 0] = element, scale
        check_every_route(a, b, np.float32([np.inf, 3e38, -1e-42, 1] * 10), unit, (left, right))


def test_scaled_products_of_16_bit_operands_and_of_batches(rng):
    unit = SCALED[0]
    a, b, (left, right) = scaled_operands(unit, rng, (6, 64, 9), (-3, 3))
    how = None, unit, (Conversion(unit.input),) * 2, TO_FP32, (left, np.stack([right, 2 * right]))
    halves = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
    expected, tape = reference.dot(a, b, *how), Tape()
    assert_same_bits(native.dot(*halves, *how), expected)
    given = list(map(tape.given, halves))
    assert_same_bits(Plan(tape, given, [native.dot(*given, *how)]).run(*halves)[0], expected)
