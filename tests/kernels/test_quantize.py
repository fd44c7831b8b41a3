"""The two passes of quantising, natively against the reference."""

from itertools import product
from typing import get_args

import numpy as np
import pytest
from ml_dtypes import bfloat16

from fakelowp.arithmetic.conversions import TO_FP32, Conversion, Mode
from fakelowp.arithmetic.formats import get_format
from fakelowp.kernels import native, reference
from fakelowp.kernels.native.plans import Plan
from fakelowp.kernels.native.tape import Tape
from fakelowp.kernels.protocol import Extreme, Quantizer
from fakelowp.testing import assert_same_bits

from support.models import f32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPES = (5, 1, 9, 16), (2, 3, 4, 2, 37), (3, 2, 1, 1), (0, 1, 2, 8), (2, 1, 3, 0)
DTYPES = np.float32, np.float16, bfloat16
READS = [
    TO_FP32,
    Conversion(get_format("bf16")),
    Conversion(get_format("fp16"), True, "up", "positive"),
    Conversion(get_format("e4m3")),
]
FLOATS = map(get_format, ["e4m3", "e5m2", "e2m1", "e3m2", "e4m3fnuz", "bf16", "fp16"])
ELEMENTS = [*FLOATS, range(-8, 8), range(256)]


def values(rng, shape, dtype=np.float32):
    """Many ties, every magnitude, and a few that are zero or not finite."""
    x = np.ldexp(rng.integers(-64, 64, shape), rng.integers(-24, 6, shape))
    odd = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, -3e38], shape)
    return np.where(rng.random(shape) < 0.02, odd, x).astype(dtype)


def per_block(x):
    return *x.shape[:-3], 1, x.shape[-2], 1


def test_known_extremes():
    x = f32([1, -3], [2, 5], [-1, -2], [0, -0.0], [7, np.nan]).reshape(1, 5, 2)
    for kernels in native, reference:
        amax, low, high = kernels.block_extrema(x, TO_FP32, get_args(Extreme))
        assert_same_bits(amax.ravel(), f32(3, 5, 2, 0, np.nan))
        assert_same_bits(low.ravel(), f32(-3, 0, -2, -0.0, np.nan))
        assert_same_bits(high.ravel(), f32(1, 5, 0, 0, np.nan))


def test_extremes(rng, isa):
    for shape, dtype, read in product(SHAPES, DTYPES, READS):
        x = values(rng, shape, dtype)
        found, expected = (k.block_extrema(x, read, get_args(Extreme)) for k in (native, reference))
        assert_same_bits(np.stack(found), np.stack(expected))


@pytest.mark.parametrize("element", ELEMENTS, ids=str)
def test_elements(element, rng, isa):
    modes = [mode for mode in get_args(Mode) if mode != "odd" or not isinstance(element, range)]
    for mode, shape, dtype in product([*modes, *["nearest_even"] * 5], SHAPES, DTYPES):
        x = values(rng, shape, dtype)
        read, scaled = (READS[rng.choice([0, 0, 0, 1, 2, 3])] for _ in range(2))
        how = Quantizer(bool(rng.integers(2)), scaled, element, mode, rng.random() < 0.8)
        factor = rng.choice(f32(1, 0.25, 3, 0.7, 2**-9, 2**12), per_block(x))
        zero = rng.choice(f32(0, -0.0, 3, -2), per_block(x)) if rng.integers(2) else None
        scale = values(rng, per_block(x)[-3:]) if rng.integers(2) else None
        arguments = x, read, how, factor, zero, scale
        assert_same_bits(native.quantize(*arguments), reference.quantize(*arguments))


def test_in_a_plan_of_several_threads(rng, threads):
    threads(3)
    x = rng.standard_normal((50, 7, 3, 301), np.float32).T
    how = Quantizer(True, TO_FP32, get_format("e2m3"), "nearest_even")

    def through(kernels, x):
        (amax,) = kernels.block_extrema(x, TO_FP32, ["amax"])
        return kernels.quantize(x, TO_FP32, how, amax, scale=amax)

    tape = Tape()
    given = tape.given(x)
    plan = Plan(tape, [given], [through(native, given)])
    assert_same_bits(plan.run(x)[0], through(reference, x))
