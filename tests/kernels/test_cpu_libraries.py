"""The primitives that stand for glibc's and MKL's float32 functions."""

import ctypes
import platform

import numpy as np
import pytest

from fakelowp.kernels import get_kernels
from fakelowp.kernels.formulas import Formula, Instruction
from fakelowp.testing import assert_same_bits

SPECIALS = [0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 3e38, -3e38]


@np.errstate(all="ignore")
def applied(backend, op, x):
    formula = Formula((Instruction("load", 0), Instruction("unary", op, (0,))), (1,))
    return get_kernels(backend).evaluate(formula, [x])[0]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")
def test_glibc_exp_is_the_hosts(backend, rng):
    expf = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(("expf", ctypes.CDLL("libm.so.6")))
    x = np.float32([*rng.uniform(-105, 90, 30_000), *SPECIALS])
    expected = np.float32([expf(value) for value in x.tolist()])
    assert_same_bits(applied(backend, "glibc_exp", x), expected)
    assert not np.array_equal(applied(backend, "exp", x), expected, equal_nan=True)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_mkl_is_within_its_error_and_accurate_for_large_angles(backend, rng, name):
    x = np.float32(rng.uniform(-10_000, 10_000, 30_000))
    y, true = applied(backend, f"mkl_{name}", x), getattr(np, name)(x.astype(np.float64))
    assert 0.55 < np.abs((y - true) / np.spacing(y)).max() < 0.61
    others = np.float32([*rng.uniform(10_001, 1e6, 1000), *SPECIALS])
    assert_same_bits(applied(backend, f"mkl_{name}", others), applied(backend, name, others))
