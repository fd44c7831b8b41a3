from fractions import Fraction

import mpmath
import numpy as np
import pytest

from fakelowp.arithmetic.conversions import TO_FP16, TO_FP32, Conversion
from fakelowp.arithmetic.formats import FP16
from fakelowp.kernels import native, reference
from fakelowp.kernels.protocol import Bags
from fakelowp.ops.custom.embedding import POOLINGS
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.samples import KINDS, sample

CLAMPS = TO_FP16, Conversion(FP16, saturate=True)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def test_mac_against_fractions(rng, isa):
    a, b, c = (sample(rng, "wide", (3000,), FP16) for _ in range(3))
    a[0], b[0], c[0] = 1025 * 32, 1.5 * 2**15, -(2**-24)  # A tie, unless c survives in float64.
    expected = []
    for x, y, z in zip(a.tolist(), b.tolist(), c.tolist(), strict=True):
        t = x * y + z
        step = Fraction(2) ** (max(mpmath.frexp(t)[1] - 1, -14) - 10)
        expected.append(float(round(Fraction(t) / step) * step))
    for kernels in reference, native:
        assert_same_bits(kernels.mac(a, b, c, TO_FP32, TO_FP32), expected)


def test_tanh_of_every_half_is_correctly_rounded_to_float32():
    x = np.arange(18000, dtype=np.uint16).view(np.float16).astype(np.float32)
    assert_same_bits(
        reference.unary("tanh", x, TO_FP32, TO_FP32),
        np.float32([mpmath.tanh(v) for v in x.tolist()]),
    )


@pytest.mark.parametrize("length", [1, 31, 32, 50, 300])
def test_layer_norm(length, rng, isa):
    for kind in KINDS:
        x = sample(rng, kind, (20, length), FP16) * np.float32(2) ** rng.integers(
            -3, 9, (20, 1), np.int8
        )
        affine = tuple(sample(rng, kind, (length,), FP16) for _ in range(2))
        for half in CLAMPS:
            for given in None, affine:
                results = (
                    kernels.nnpi_layer_norm(x, given, 1e-5, half) for kernels in (native, reference)
                )
                for actual, expected in zip(*results, strict=True):
                    assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("bits", "pooling"), [(bits, p) for bits in POOLINGS for p in POOLINGS[bits]]
)
def test_embedding_sums(bits, pooling, rng, isa):
    offsets = np.cumsum([0, 3, 0, 37, 1])
    for kind, columns in zip(KINDS * 2, [2, 18, 32, 50, 96, 98] * 3, strict=False):
        if bits > 8:
            table = sample(rng, kind, (9, columns + 1), FP16).astype(f"f{bits // 8}")
        else:
            ends = sample(rng, kind, (9, 2), FP16).astype(f"<f{bits // 2}").view(np.uint8)
            table = np.hstack([rng.integers(0, 256, (9, columns * bits // 8), np.uint8), ends])
        for weights in None, sample(rng, "mixed", (41,), FP16):
            bags = Bags(table, bits, rng.integers(0, 9, 41), offsets, weights)
            for half, flush in zip(CLAMPS, (False, True), strict=True):
                assert_same_bits(
                    native.pool_rows(bags, pooling, half, flush),
                    reference.pool_rows(bags, pooling, half, flush),
                )


@pytest.mark.parametrize("columns", [44, 108])
@pytest.mark.parametrize("bits", [4, 8])
def test_nnpi_embedding_sums_round_once(bits, columns, rng, isa):
    """Products are ties in fp16, decided by a sum too small for float32 to keep beside them.

    The largest ones take a sum beyond fp16's range and back.
    """
    sizes = 0, 2**-24, 3 * 2**-24, 1025 / 64, 1027 / 64, 1025 * 32
    ends = rng.choice(sizes, (60, 2), p=[0.3, 0.2, 0.2, 0.14, 0.14, 0.02])
    ends = (ends * rng.choice([-1, 1], ends.shape)).astype(f"<f{bits // 2}")
    codes = rng.choice(np.array([0, 1, 3], np.uint8), (60, columns * bits // 8))
    table = np.hstack([codes, ends.view(np.uint8)])
    offsets = np.cumsum([0, *rng.integers(1, 6, 400), 64, 65, 200])
    weights = rng.choice(np.array([1, 1.5, -1.5], np.float32), offsets[-1])
    bags = Bags(table, bits, rng.integers(0, 60, offsets[-1]), offsets, weights)
    for half in CLAMPS:
        assert_same_bits(*(k.pool_rows(bags, "nnpi", half, False) for k in (native, reference)))


def test_integer_dot_is_exact(rng, isa):
    a, b = rng.integers(250, 256, (3, 2000), np.uint8), rng.integers(250, 256, (2000, 5), np.uint8)
    for kernels in reference, native:
        assert_same_bits(kernels.integer_dot(a, b), a.astype(np.int64) @ b)
