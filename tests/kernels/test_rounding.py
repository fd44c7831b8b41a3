import gfloat
import gmpy2
import numpy as np
import pytest
from gfloat import formats as known

import fakelowp as fl
from fakelowp.arithmetic.conversions import ROUNDINGS
from fakelowp.arithmetic.formats import DTYPE_FORMATS, FORMATS
from fakelowp.kernels.reference.rounding import random_bits
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.samples import KINDS, sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:(?!fakelowp)")

CUSTOM = [fl.Format(2, 1), fl.Format(3, 23), fl.Format(6, 9), fl.Format(8, 1), fl.Format(8, 22)]
ALL_FORMATS = [*FORMATS.values(), *CUSTOM, fl.Format(7, 4, specials="fnuz")]

GFLOAT_FORMATS = {
    "fp32": known.format_info_binary32,
    "fp16": known.format_info_binary16,
    "bf16": known.format_info_bfloat16,
    "e5m2": known.format_info_ocp_e5m2,
    "e4m3": known.format_info_ocp_e4m3,
    "e3m2": known.format_info_ocp_e3m2,
    "e2m3": known.format_info_ocp_e2m3,
    "e2m1": known.format_info_ocp_e2m1,
}
GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
    "stochastic": gfloat.RoundMode.StochasticFastest,
}
MPFR_MODES = {
    "nearest_even": gmpy2.RoundToNearest,
    "toward_zero": gmpy2.RoundToZero,
    "up": gmpy2.RoundUp,
    "down": gmpy2.RoundDown,
}


def stress(format, dtype=np.float32, size=300):
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [
            *(sample(rng, kind, (size,), fl.get_format(format)) for kind in KINDS),
            rng.integers(0, 2**32, 4 * size, np.uint32).view(np.float32),
            np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 3.4028235e38]),
        ]
    ).astype(dtype)
    if dtype == np.float64:
        x = np.concatenate([x, x * (1 + 2.0**-50), x * (1 - 2.0**-50), [1e300, -1e300, 5e-324]])
    return x


def test_values_that_other_libraries_get_wrong(backend):
    assert fl.round(np.float64(1 + 2**-11 + 2**-30), "fp16", backend=backend) == 1.0009765625
    assert fl.round(1 + 2**-11, "fp16", backend=backend) == 1
    assert fl.round(9, "e5m2", backend=backend) == 8
    assert_same_bits(fl.round([464, 465, 3e10], "e4m3", backend=backend), [448, np.nan, np.nan])
    assert_same_bits(
        fl.round([464, 465, 3e10], "e4m3", saturate=True, backend=backend), [448.0] * 3
    )


@pytest.mark.parametrize("dtype", DTYPE_FORMATS, ids=str)
def test_reference_matches_numpy_and_ml_dtypes(dtype):
    x = stress(dtype)
    if fl.get_format(dtype).specials == "none":  # They have no NaN to give.
        x = x[~np.isnan(x)]
    assert_same_bits(fl.round(x, dtype, backend="reference"), x.astype(dtype))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("mode", GFLOAT_MODES)
@pytest.mark.parametrize("name", GFLOAT_FORMATS)
def test_reference_matches_gfloat(name, mode, saturate):
    x = stress(name, np.float64, 40)
    ours = fl.round(x, name, rounding=mode, saturate=saturate, seed=5, backend="reference")
    always = saturate or FORMATS[name].specials == "none"
    numbers = ~np.isnan(x)
    theirs = [
        gfloat.round_float(GFLOAT_FORMATS[name], float(v), GFLOAT_MODES[mode], always, int(r), 32)
        for v, r in zip(x[numbers], random_bits(5, x.shape)[numbers], strict=True)
    ]
    assert_same_bits(ours[numbers], theirs)
    assert np.isnan(ours[~numbers]).all()


def mpfr_round(x, format, mode):
    precision = format.mantissa_bits + 1
    context = gmpy2.context(
        precision=precision,
        emin=format.min_exponent - precision + 2,
        emax=format.max_exponent + 1,
        subnormalize=True,
        round=MPFR_MODES[mode],
    )
    return np.array([float(context.mul(gmpy2.mpfr(v), 1)) for v in x.tolist()])


@pytest.mark.parametrize("format", [*CUSTOM, FORMATS["tf32"]], ids=str)
def test_reference_matches_mpfr_on_custom_formats(format):
    x = stress(format, np.float64, 40)
    for mode in MPFR_MODES:
        assert_same_bits(
            fl.round(x, format, rounding=mode, backend="reference"), mpfr_round(x, format, mode)
        )


@pytest.mark.parametrize("dtype", [np.float16, "bfloat16", "float8_e5m2"])
def test_odd_picks_the_neighbour_with_an_odd_encoding(dtype):
    format = fl.get_format(dtype)
    x = stress(format, np.float64, 40)
    below, above = (mpfr_round(x, format, mode).astype(dtype) for mode in ("down", "up"))
    odd = np.where(below.view(f"u{below.itemsize}") & 1, below, above)
    assert_same_bits(fl.round(x, format, rounding="odd", backend="reference"), odd)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("format", ALL_FORMATS, ids=str)
def test_native_matches_reference(format, dtype, isa):
    x = stress(format, dtype)
    for mode in ROUNDINGS:
        for saturate in False, True:
            how = {"rounding": mode, "saturate": saturate, "seed": 2**64 - 3}
            assert_same_bits(
                fl.round(x, format, **how), fl.round(x, format, **how, backend="reference")
            )


@pytest.mark.parametrize("mode", ["nearest_even", "stochastic"])
def test_large_arrays_on_any_number_of_threads(mode, rng, threads):
    x = rng.standard_normal(2**22 + 37, np.float32)
    expected = fl.round(x, "e4m3", rounding=mode, seed=1, backend="reference")
    for count in 1, 2, 5:
        threads(count)
        out = np.empty(x.size + count, np.float32)[count:]
        assert_same_bits(fl.round(x, "e4m3", rounding=mode, seed=1, out=out), expected)


def test_stochastic_rounding_is_unbiased_and_seeded():
    x = np.full(1_000_000, 1 + 0.3 * 2**-10, np.float32)
    first, second, unseeded, again = (
        fl.round(x, "fp16", rounding="stochastic", seed=seed) > 1 for seed in (0, 1, None, None)
    )
    assert first.mean() == pytest.approx(0.3, abs=0.002)
    for a, b in (first, second), (unseeded, again), (first[1:], first[:-1]):
        assert (a & b).mean() == pytest.approx(0.09, abs=0.002)
