import ml_dtypes
import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp.arithmetic.conversions import ROUNDINGS
from fakelowp.arithmetic.formats import DTYPE_FORMATS
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.samples import KINDS, sample


@pytest.mark.parametrize("dtype", DTYPE_FORMATS, ids=str)
def test_limits_match_ml_dtypes(dtype):
    format, info = fl.get_format(dtype), ml_dtypes.finfo(dtype)
    for limit in "bits", "max", "eps", "smallest_normal", "smallest_subnormal":
        assert getattr(format, limit) == float(getattr(info, limit)), limit


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("FP16", "fp16"),
        (np.float16, "fp16"),
        (fl.Format(8, 10), "tf32"),
        (torch.bfloat16, "bf16"),
        (torch.float8_e4m3fn, "e4m3"),
        (ml_dtypes.float8_e4m3fn, "e4m3"),
        (ml_dtypes.float8_e4m3, "Format(4, 3)"),
    ],
)
def test_spellings(spelling, name):
    assert fl.get_format(spelling).name == name


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fl.Format(9, 3), "exponent_bits must be from 2 to 8, not 9"),
        (lambda: fl.Format(5, 24), "mantissa_bits must be from 1 to 23"),
        (lambda: fl.Format(8, 7, specials="fn"), "within float32's"),
        (lambda: fl.get_format("fp61"), "unknown format 'fp61'.*fp16"),
        (lambda: fl.get_format(np.int8), "unknown format 'int8'"),
    ],
)
def test_impossible_formats(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("format", "largest", "smallest"),
    [
        (fl.Format(2, 1, specials="none", bias=0), 12, 1),
        (fl.Format(4, 3, specials="fn", bias=0), 1.75 * 2**15, 0.25),
        (fl.Format(3, 4, specials="fnuz", bias=0), 248, 0.125),
        (fl.Format(5, 10, bias=0), (2 - 2**-10) * 2**30, 2**-9),
    ],
    ids=str,
)
@pytest.mark.usefixtures("isa")
def test_a_bias_of_zero_is_zero(format, largest, smallest, rng):
    assert (format.bias, format.max, format.smallest_subnormal) == (0, largest, smallest)
    assert fl.round([np.inf, 0.6 * smallest], format, saturate=True).tolist() == [largest, smallest]
    x = np.concatenate([sample(rng, kind, (200,), format) for kind in KINDS])
    for rounding in ROUNDINGS:
        native, reference = (
            fl.round(x, format, rounding=rounding, seed=1, backend=backend)
            for backend in ("native", "reference")
        )
        assert_same_bits(native, reference)
    profile = fl.Profile("unbiased", format, fl.Chain(format, product=format, accumulator=format))
    assert profile_from_toml(profile_to_toml(profile)) == profile
    assert fl.verify(profile=profile, operators=["Add", "Gemm", "Softmax"], examples=4).ok
