import ml_dtypes
import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp.arithmetic.formats import DTYPE_FORMATS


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
