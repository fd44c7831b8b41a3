"""Tenstorrent's unit: against ttsim's results, and on cases worked out from its documentation."""

from dataclasses import replace

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.testing import assert_same_bits, assert_within, matmul_bound
from fakelowp.testing.generate.samples import KINDS, cancelling_operands, sample

from support.models import f32, normal
from support.vectors import recorded

FULL = fl.matrix_unit("tensix", "tf32")
LOFI = fl.matrix_unit("tensix", "tf32", variant="lofi")
NARROW = fl.matrix_unit("tensix", "tf32", "bf16", variant="lofi")
HALF = fl.matrix_unit("tensix", "fp16")
WORMHOLE = fl.matrix_unit("wormhole", "tf32", variant="lofi")


def replay(path, backend):
    data = dict(np.load(path))
    for phase in range(4):
        for output in "fp32", "bf16":
            rows = (data["phase"] == phase) & (data["fp32"] == (output == "fp32"))
            assert rows.sum() > 100
            a, b, c, d = (data[name][rows] for name in ("src_b", "src_a", "dst", "out"))
            unit = fl.PhasedSum("tf32", output=output, phases=[phase])
            found = fl.mma(a[:, None], b[..., None], c[:, None, None], unit, backend=backend)
            assert_same_bits(found.ravel(), d)


@pytest.mark.parametrize("path", recorded("tenstorrent/*.npz"))
def test_recordings_on_the_reference(path):
    replay(path, "reference")


@pytest.mark.parametrize("path", recorded("tenstorrent/*.npz"))
def test_recordings_natively(path, isa):
    replay(path, "native")


def in_second_group(*values):
    return [0] * 8 + list(values)


ONES = 2 - 2**-10


@pytest.mark.parametrize(
    ("unit", "a", "b", "c", "d"),
    [
        # The pieces: 7 and 4 bits on the left; 5 and 5 on the right, whose last bit is never used.
        (LOFI, [ONES], [1], 0, 2 - 2**-6),
        (LOFI, [1], [ONES], 0, 2 - 2**-4),
        (FULL, [ONES], [1], 0, ONES),
        (FULL, [1], [ONES], 0, 2 - 2**-9),
        (replace(FULL, phases=[3]), [ONES], [ONES], 0, 15 * 2**-10 * 31 * 2**-9),
        # A group keeps 10 bits, with ties away; the next group has an exponent of its own.
        (LOFI, [1, 2**-11], [1, 1], 0, 1 + 2**-10),
        (LOFI, [1, 2**-11], [1, -1], 0, 1 - 2**-10),
        (LOFI, [1, 2**-12], [1, 1], 0, 1),
        (LOFI, in_second_group(2**-12), in_second_group(1), 1, 1 + 2**-12),
        # Ties: a group's sum goes upward, but c and the result go away from zero.
        (LOFI, [2**-24], [1], 1, 1 + 2**-23),
        (LOFI, [2**-24], [-1], 1, 1),
        (LOFI, [1], [1], -(2**-24), 1 - 2**-23),
        (LOFI, [1], [-1], -1 - 2**-23, -2 - 2**-22),
        (NARROW, [2**-8], [1], 1, 1 + 2**-7),
        (NARROW, [1, 2**-10], [2**-8, -(2**-1)], 1, 1 + 2**-7),
        # No subnormals and no -0.
        (FULL, [2**-127], [2**100], -0.0, 0),
        (FULL, [1], [0], -(2**-127), 0),
        (FULL, [2**-63], [-(2**-63)], 1.5 * 2**-126, 0),
        (LOFI, [1.5 * 2**-64], [1.5 * 2**-63], 0, 0),
        (HALF, [2**-15], [1], 0, 0),
        (HALF, [0], [0], 2**-60, 0),
        # Infinities and NaN are numbers.
        (FULL, [2**127], [-2], 0, -np.inf),
        (FULL, [np.inf], [0], 1, 1),
        (FULL, [np.inf], [0.25], 0, 2**126),
        (FULL, [np.nan], [0.25], 0, 1.5 * 2**126),
        (FULL, [2**127], [-1], np.inf, 2**127),
        (HALF, [-np.inf], [1], 0, -65536),
        # Wormhole's erratum.
        (LOFI, [1], [1], -1 - 2**-23, -(2**-23)),
        (WORMHOLE, [1], [1], -1 - 2**-23, -16),
        (WORMHOLE, [1], [-1], 1 + 2**-23, 2**-23),
    ],
)
def test_known_results(unit, a, b, c, d, backend):
    assert_same_bits(fl.mma(f32(a), f32(b).T, f32(c), unit, backend=backend), f32([d]))


@pytest.mark.parametrize("output", ["fp32", "bf16"])
@pytest.mark.parametrize("block", [16, 32])
@pytest.mark.parametrize("variant", ["lofi", "hifi2", "hifi3", "hifi4"])
def test_a_fidelity_is_its_phases_in_turn(variant, block, output, backend):
    unit = replace(fl.matrix_unit("tensix", "bf16", output, variant=variant), block=block)
    a, b, c = normal(3, 64), normal(64, 9), None
    for first in range(0, 64, block):
        for phase in range(1 if variant == "lofi" else int(variant[-1])):
            for k in range(first, first + block, 16):
                single = fl.PhasedSum("bf16", output=output, phases=[phase])
                c = fl.mma(a[:, k : k + 16], b[k : k + 16], c, single)
    assert_same_bits(fl.mma(a, b, None, unit, backend=backend), c)


@pytest.mark.parametrize("unit", [FULL, LOFI, NARROW, WORMHOLE, HALF])
def test_native_matches_reference_near_ties(unit, rng, isa):
    """Sparse powers of two often sum to a tie at one of the three roundings, or to -1."""
    a, b = (
        np.ldexp(rng.choice([-1.0, 0, 0, 0, 0, 1, 1.5], x), rng.integers(-13, 2, x))
        for x in ((100, 16), (16, 70))
    )
    c = rng.choice([-1, 1, 1 - 2.0**-24, -1 - 2.0**-23, 1 + 2.0**-7], (100, 70))
    for exponent in -20, -3, 0, 4, 12:
        operands = a, b, np.ldexp(c, exponent), unit
        assert_same_bits(fl.mma(*operands), fl.mma(*operands, backend="reference"))


@pytest.mark.parametrize("unit", [FULL, LOFI, NARROW, HALF, replace(FULL, phases=[1, 2])])
def test_any_order_stays_inside_the_bound(unit, rng):
    profile, format = fl.Profile("tensix", "fp32", unit), unit.input
    for depth in 1, 2, 8, 40:
        shapes = (30, depth), (depth, 30)
        pairs = [[sample(rng, kind, shape, format) for shape in shapes] for kind in KINDS]
        faint = [sample(rng, "normal", shape, format) * np.float32(2**-62) for shape in shapes]
        for a, b in [*pairs, faint, cancelling_operands(rng, *shapes, format)]:
            order = rng.permutation(depth)
            found = fl.matmul(a[:, order], b[order], profile=profile)
            assert_within(found, matmul_bound(a, b, profile=profile))


def test_the_bound_tells_fidelities_apart():
    a, b = abs(normal(4, 64)), abs(normal(64, 4))
    full, low = (fl.Profile("tensix", "fp32", unit) for unit in (FULL, LOFI))
    for ran, claimed in (full, low), (low, full):
        assert not matmul_bound(a, b, profile=claimed).check(fl.matmul(a, b, profile=ran)).ok


def test_every_field_survives_a_file():
    unit = fl.PhasedSum(
        "tf32", input_b="bf16", output="bf16", block=32, phases=[0, 2], wormhole=True
    )
    profile = fl.Profile("card", "bf16", unit)
    assert profile_from_toml(profile_to_toml(profile)) == profile


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"phases": []}, "phases must have one or more entries"),
        ({"phases": [1, 0]}, "ascending"),
        ({"phases": [4]}, "phases must be from 0 to 3, not 4"),
        ({"phases": 2}, r"phases must be a list, such as \[0, 1\]"),
        ({"block": 8}, "block must be 16 or 32"),
        ({"input": "e4m3"}, "must each be bf16 or tf32, or both be fp16"),
        ({"input": "fp16", "output": "bf16"}, "output must be fp32"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replace(FULL, **fields)
