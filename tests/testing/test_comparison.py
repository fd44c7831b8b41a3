import ml_dtypes
import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp.testing import assert_close, assert_same_bits

from support.models import f32

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("actual", "expected", "options", "mismatches", "max_ulp"),
    [
        (f32(NAN, INF, -INF), f32(-NAN, INF, -INF), {}, 0, 0),
        (f32(NAN, 1), f32(1, NAN), {"max_ulp": 1e30}, 2, INF),
        (f32(INF, INF), f32(-INF, 65504), {"format": "fp16", "max_ulp": 5}, 2, INF),
        (f32(0), f32(-0.0), {}, 1, 0),
        (f32(0), f32(-0.0), {"max_ulp": 1}, 0, 0),
        (f32(1), f32(1 + 2**-10), {}, 1, 2**13),
        (f32(1), f32(1 + 2**-10), {"format": "fp16", "max_ulp": 1}, 0, 1),
        (f32(1), f32(1 + 2**-12), {"format": "fp16"}, 1, 0.25),
        (np.float16([1]), f32(1 + 2**-9), {"max_ulp": 1}, 1, 2),
        (np.array([1.0]), np.array([1 + 2**-52]), {}, 1, 1),
        (np.array([2**62]), np.array([2**62 + 1]), {}, 1, 1),
        (np.array([True]), np.array([False]), {}, 1, 1),
        (torch.ones(2, dtype=torch.bfloat16), torch.tensor([1, 1 + 2**-7]), {}, 1, 1),
        (f32(), f32(), {}, 0, 0),
    ],
)
def test_counts_and_distances(actual, expected, options, mismatches, max_ulp):
    result = fl.compare(actual, expected, **options)
    assert (result.ok, result.mismatches, result.max_ulp) == (not mismatches, mismatches, max_ulp)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz])
def test_distance_is_the_number_of_values_between(dtype, rng):
    size = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        values = np.arange(256**size).astype(f"u{size}").view(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    for i, j in rng.integers(0, len(values), (100, 2)):
        assert fl.compare(values[i], values[j], format=dtype).max_ulp == abs(i - j)


def test_shapes_never_broadcast():
    with pytest.raises(ValueError, match=r"\(1,\) and expected has shape \(2,\)"):
        fl.compare(f32(1), f32(1, 1))
    with pytest.raises(AssertionError, match="shape"):
        assert_same_bits(f32(1), f32(1, 1))


def test_a_failure_shows_the_worst_first():
    with pytest.raises(AssertionError) as failure:
        assert_close(f32([1, 1.001953125], [2, 0]), f32([1, 1], [1, 0]), format="fp16")
    assert str(failure.value).splitlines() == [
        "2 of 4 elements differ by more than 1 ulp; the largest distance is 1024 ulp of fp16",
        "  at [1, 0]: actual 2.0 (0x4000), expected 1.0 (0x3c00), distance 1024",
        "  at [0, 1]: actual 1.001953125 (0x3c02), expected 1.0 (0x3c00), distance 2",
        "  distances: ≤2: 1, more: 1",
    ]


def test_all_nan_is_pointed_out():
    assert "proves nothing" in str(fl.compare(f32(NAN), f32(NAN)))
