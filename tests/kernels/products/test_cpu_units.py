"""Arm's and POWER10's units against QEMU."""

import ml_dtypes
import numpy as np
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import f32
from support.qemu.record import ARM, POWER10, RECORDING, record
from support.vectors import recorded

BFMMLA = fl.matrix_unit("arm-bfmmla", "bf16")
BFDOT = fl.matrix_unit("arm-bfmmla", "bf16", variant="bfdot")
GER = fl.matrix_unit("power10", "bf16")


def replay(data, backend):
    def check(unit, a, b, c, d):
        dtype = np.float16 if unit.input.name == "fp16" else ml_dtypes.bfloat16
        a, b = (x.view(dtype).astype(np.float32) for x in (a, b))
        assert_same_bits(fl.mma(a, b.mT, c, unit, backend=backend), d)

    arm, power = ([data[f"{machine}_{x}"] for x in "abc"] for machine in ("arm", "ppc"))
    check(BFMMLA, *arm, data["arm_d"])
    check(GER, *power, data["ppc_d"])
    if "bfdot_d" in data:
        check(fl.matrix_unit("power10", "fp16"), *power, data["ppc_fp16_d"])
        # Each of BFDOT's four lanes is a product by itself.
        a, b = (x.reshape(-1, 1, 2) for x in arm[:2])
        check(BFDOT, a, b, *(x.reshape(-1, 1, 1) for x in (arm[2], data["bfdot_d"])))


@pytest.mark.parametrize("path", [RECORDING, *recorded("cpu-matrix/*.npz")])
def test_recordings_on_the_reference(path):
    replay(np.load(path), "reference")


@pytest.mark.parametrize("path", [RECORDING, *recorded("cpu-matrix/*.npz")])
def test_recordings_natively(path, isa):
    replay(np.load(path), "native")


def test_the_recording_has_every_kind_of_result():
    data = np.load(RECORDING)
    for name in "arm_d", "bfdot_d", "ppc_d":
        d = data[name]
        kinds = np.isnan(d), d == np.inf, d == -np.inf, (d == 0) & np.signbit(d), abs(d) > 2.0**127
        assert min(kind.sum() for kind in kinds) >= 20
        assert ((d != 0) & (abs(d) < 2.0**-126)).any() == (name == "ppc_d")


@pytest.mark.skipif(
    not (ARM.is_installed and POWER10.is_installed), reason="needs QEMU and two cross assemblers"
)
def test_qemu_itself(backend):
    replay(record(30000, seed=1), backend)


@pytest.mark.parametrize(
    ("unit", "a", "b", "c", "d"),
    [
        (BFMMLA, [1, 2**-20], [1, 2**-20], 0, 1 + 2**-23),
        (BFMMLA, [1], [1], -(2**-40), 1 - 2**-24),
        (BFMMLA, [2**-127], [2**100], 0, 0),
        (BFMMLA, [2**64, 2**64], [2**64, -(2**63)], 0, np.inf),
        (BFMMLA, [2**52], [2**51], 2**128 - 2**104, 2**128 - 2**104),
        (BFMMLA, [2**52], [2**52], 2**128 - 2**104, np.inf),
        (BFMMLA, [0, 0], [-1, -1], -0.0, 0.0),
        (BFDOT, [0, 0], [-1, -1], -0.0, -0.0),
        (GER, [1, 2**-20], [1, 2**-20], -1, 0),
        (GER, [2**-127], [2**100], 0, 2**-27),
        (GER, [2**64, 2**64], [2**64, -(2**63)], 0, 2**127),
        (GER, [2**-75, 2**-120], [2**-75, 2**-120], 0, 2**-149),
    ],
)
def test_known_results(unit, a, b, c, d, backend):
    assert_same_bits(fl.mma(f32(a), f32(b).T, f32(c), unit, backend=backend), f32([d]))


@pytest.mark.parametrize("unit", [BFMMLA, GER], ids=["arm", "power10"])
def test_products_and_sums_on_either_side_of_the_quick_steps_limits(unit, rng, isa):
    """Few distinct values, so that sums cancel into the subnormals, and reach overflow."""
    significands = [-1, 1, -1 - 2**-7, 1 + 2**-7, 2 - 2**-7]
    for exponent in *range(-140, -96, 2), *range(104, 130, 2):
        a, b = (np.ldexp(rng.choice(significands, x), exponent // 2) for x in ((5, 9), (9, 40)))
        for start in exponent, -126, -102, 109, 127:
            c = np.ldexp(rng.choice([-1 - 2**-23, 1, 2 - 2**-23], (5, 40)), start)
            assert_same_bits(fl.mma(a, b, c, unit), fl.mma(a, b, c, unit, backend="reference"))


def test_pairs_need_an_even_block():
    with pytest.raises(ValueError, match="block must be even, not 3"):
        fl.OddPairSum("bf16", block=3)
