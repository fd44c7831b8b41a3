import mpmath
import numpy as np
import pytest

from fakelowp.arithmetic.conversions import TO_FP16, Conversion
from fakelowp.arithmetic.formats import FP16
from fakelowp.kernels import native, reference
from fakelowp.kernels.formulas import Formula, Instruction
from fakelowp.kernels.protocol import Bags
from fakelowp.ops.custom.embedding import POOLINGS
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.samples import KINDS, sample

CLAMPS = TO_FP16, Conversion(FP16, saturate=True)


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def test_tanh_of_every_half_is_correctly_rounded_to_float32():
    x = np.arange(18000, dtype=np.uint16).view(np.float16).astype(np.float32)
    tanh = Formula((Instruction("load", 0), Instruction("unary", "tanh", (0,))), (1,))
    assert_same_bits(
        reference.evaluate(tanh, [x])[0],
        np.float32([mpmath.tanh(v) for v in x.tolist()]),
    )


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
def test_fused_embedding_sums_round_once(bits, columns, rng, isa):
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
        assert_same_bits(*(k.pool_rows(bags, "fused", half, False) for k in (native, reference)))


def test_integer_dot_is_exact(rng, isa):
    a, b = rng.integers(250, 256, (3, 2000), np.uint8), rng.integers(250, 256, (2000, 5), np.uint8)
    for kernels in reference, native:
        assert_same_bits(kernels.integer_dot(a, b), a.astype(np.int64) @ b)
