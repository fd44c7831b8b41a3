import dataclasses
import json
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.devices.matrix_units import ROWS
from fakelowp.kernels import native, reference
from fakelowp.testing import assert_same_bits, assert_within, matmul_bound
from fakelowp.testing.generate.samples import KINDS, cancelling_operands, sample

from support.models import f32, normal
from support.vectors import recorded

BUILT_IN = [
    fl.matrix_unit(
        row.architectures[0],
        name,
        row.output,
        variant=row.variant,
        **dict(zip(("scale", "scale_block"), row.scaling or (), strict=False)),
    )
    for row in ROWS
    if row.variant not in ("hifi2", "hifi3", "hifi4") and "wormhole" not in row.architectures
    for name in row.inputs[:2]
]
CUSTOM = [
    fl.AlignedSum("bf16", block=5, alignment_bits=30, rounding="nearest_even"),
    fl.AlignedSum("fp16", block=4, alignment_bits=26, exponent_floor=-5, result_bits=20),
    fl.AlignedSum("fp16", block=3, alignment_bits=9, output="fp16", rounding="toward_zero"),
    fl.AlignedSum(
        "e4m3", input_b="bf16", block=16, alignment_bits=20, scale="ue4m3", scale_block=32
    ),
    fl.WidenedSum("e4m3", block=12, alignment_bits=20),
    fl.LaneSum("bf16", block=64, lanes=2),
    fl.ExactSum("tf32", block=7),
    fl.PairwiseSum("e5m2", block=16),
    fl.AlignedSum("bf16", block=16, alignment_bits=25, flush_operands=True),
    fl.WidenedSum("e4m3", input_b="e5m2", block=32, alignment_bits=25, flush_operands=True),
    fl.OddPairSum("fp16", input_b="tf32", block=6),
    fl.OddPairSum("bf16", flush_operands=True),
    fl.FusedPairSum("tf32", input_b="fp16", block=10, flush_operands=True),
    fl.PhasedSum("tf32", input_b="bf16", block=32, phases=(1, 3), wormhole=True),
    fl.PhasedSum("tf32", block=32, output="bf16"),
]


def label(unit):
    return f"{type(unit).__name__}-{unit.input}-{unit.output}-{unit.block}"


def replay(path, backend, matrix_size):
    data = dict(np.load(path))
    meta = json.loads(str(data.pop("meta")))
    unit = fl.matrix_unit(
        **{k: v for k, v in meta.items() if k not in ("gpu", "instruction", "source")}
    )
    for size in 1, matrix_size:  # Each dot product lies on the diagonal of a matrix of this size.
        parts = {k: np.resize(x, (-(-len(x) // size), size, *x.shape[1:])) for k, x in data.items()}
        scales = (
            {"scale_a": parts["scale_a"], "scale_b": parts["scale_b"].mT}
            if "scale_a" in parts
            else {}
        )
        d = fl.mma(
            parts["a"], parts["b"].mT, parts["c"][..., None], unit, **scales, backend=backend
        )
        assert_same_bits(d.diagonal(0, 1, 2), parts["d"])


@pytest.mark.parametrize("path", recorded("matrix-units/**/*.npz"))
def test_recordings_on_the_reference(path):
    replay(path, "reference", 3)


@pytest.mark.parametrize("path", recorded("matrix-units/**/*.npz"))
def test_recordings_natively(path, isa):
    replay(path, "native", 70)


@pytest.mark.parametrize(
    ("arch", "format", "a", "b", "c", "d"),
    [
        ("volta", "fp16", [1, 1, 2**-12], [1, -1, 2**-12], 0, 0),
        ("ampere", "fp16", [1, 1, 2**-12], [1, -1, 2**-12], 0, 2**-24),
        ("hopper", "fp16", [1.5, 1.5, 2**-12], [1.5, -1.5, 2**-13], 0, 2**-25),
        ("hopper", "fp16", [2**-24] * 2, [2**15, -(2**15)], 2**-25, 0),
        ("hopper", "e4m3", [1], [1], 2**-14, 1),
        ("blackwell", "e4m3", [1], [1], 2**-14, 1 + 2**-14),
        ("hopper", "fp16", [1], [1], -(2**-40), 1),
        ("cdna3", "fp16", [1], [1], -(2**-40), 1 - 2**-24),
        ("hopper", "fp16", [2 - 2**-10] * 16, [2 - 2**-10] * 16, 1.5, 16 * (2 - 2**-10) ** 2 + 1.5),
        ("hopper", "bf16", [2**127, 2**127], [2, -1], 0, 2**127),
        ("hopper", "bf16", [2**127], [2], 0, np.inf),
        ("hopper", "tf32", [1 + 2**-10 - 2**-23], [1], 0, 1),
        ("hopper", "e5m2", [-np.inf], [1], 0, -np.inf),
        ("cdna2", "fp16", [2**-15], [1], 0, 0),
    ],
)
def test_known_results(arch, format, a, b, c, d, backend):
    assert_same_bits(
        fl.mma(f32(a), f32(b).T, f32(c), fl.matrix_unit(arch, format), backend=backend), f32([d])
    )


@pytest.mark.parametrize(
    ("arch", "format", "instruction"),
    [("Hopper", "fp16", "m64n8k16.f32.f16.f16"), ("Hopper", "bf16", "m64n8k16.f32.bf16.bf16")],
)
def test_reference_matches_mmasim(arch, format, instruction):
    from mmasim.nv_ptx.sim import WGMMA

    dtype = torch.float16 if format == "fp16" else torch.bfloat16
    a = torch.from_numpy(normal(64, 16)).to(dtype)
    bt = torch.from_numpy(normal(8, 16)).to(dtype)
    c = torch.from_numpy(normal(64, 8))
    expected = WGMMA(arch, instruction).dpa(a[:, None, :], bt[None], c)
    assert_same_bits(
        fl.mma(a, bt.T, c, fl.matrix_unit(arch, format), backend="reference"), expected
    )


def test_the_exact_sum_against_fractions(rng, backend):
    a, b = (
        fl.round(np.ldexp(rng.standard_normal((300, 4)), rng.integers(-40, 40, (300, 4))), "bf16")
        for _ in range(2)
    )
    a[:, 1], b[:, 1] = a[:, 0], -b[:, 0]
    a[:, 2], b[:, 2] = 2**-24, 1  # A tie, which the last product decides.
    d = fl.mma(
        a[:, None], b[..., None], f32(1), fl.ExactSum("bf16", block=4), backend=backend
    ).ravel()
    for x, y, found in zip(a.tolist(), b.tolist(), d, strict=True):
        exact = 1 + sum(Fraction(p) * Fraction(q) for p, q in zip(x, y, strict=True))
        rivals = np.nextafter(found, f32(-np.inf, np.inf)).tolist()
        assert all(abs(Fraction(float(found)) - exact) <= abs(Fraction(r) - exact) for r in rivals)


def with_rows_zeroed(rng, x):
    return np.where(rng.integers(0, 2, (len(x), 1)), x, np.copysign(np.float32(0), x))


def scales_for(unit, rng, m, k, n):
    if not getattr(unit, "scale", None):
        return {}
    runs = -(-k // unit.scale_block)
    draw = {
        "ue8m0": lambda s: 2.0 ** rng.integers(-70, 60, s),
        "ue4m3": lambda s: fl.round(rng.exponential(0.05, s), "e4m3"),
    }[unit.scale]
    return {"scale_a": draw((m, runs)), "scale_b": draw((runs, n))}


@pytest.mark.parametrize("unit", [*BUILT_IN, *CUSTOM], ids=label)
def test_native_matches_reference(unit, rng, isa):
    m, k, n = 5, 70, 67
    pairs = [
        (sample(rng, kind, (m, k), unit.input), sample(rng, other, (k, n), unit.inputs[1]))
        for kind in KINDS
        for other in (kind, "mixed")
    ]
    for a, b in [*pairs, cancelling_operands(rng, (m, k), (k, n), unit.input)]:
        arguments = (
            a,
            b,
            with_rows_zeroed(rng, sample(rng, rng.choice(KINDS), (m, n), unit.output)),
            unit,
        )
        scales = scales_for(unit, rng, m, k, n)
        assert_same_bits(
            fl.mma(*arguments, **scales), fl.mma(*arguments, **scales, backend="reference")
        )


@pytest.mark.parametrize(
    "unit",
    [BUILT_IN[0], *CUSTOM, fl.matrix_unit("b200", "e2m1", scale="ue4m3", variant="fp4-grouped")],
    ids=label,
)
def test_large_products_on_any_number_of_threads(unit, rng, threads):
    a, b, scales = normal(2, 50, 530), normal(530, 270), scales_for(unit, rng, 50, 530, 270)
    corner = {name: x[-3:] if name == "scale_a" else x[:, -20:] for name, x in scales.items()}
    expected = fl.mma(a[1, -3:], b[:, -20:], None, unit, **corner, backend="reference")
    for count in 1, 5:
        threads(count)
        assert_same_bits(fl.mma(a, b, None, unit, **scales)[1, -3:, -20:], expected)


@pytest.mark.parametrize(
    "unit",
    [
        fl.matrix_unit("hopper", "bf16"),
        fl.matrix_unit("ampere", "tf32"),
        fl.AlignedSum("bf16", block=32, alignment_bits=25, exponent_floor=-200, result_bits=13),
        fl.AlignedSum("bf16", block=8, alignment_bits=24, output="fp16"),
        fl.AlignedSum("bf16", block=32, alignment_bits=25, result_bits=13),
        fl.AlignedSum("tf32", block=4, alignment_bits=26),
        fl.AlignedSum("bf16", block=16, alignment_bits=1, result_bits=1),
        fl.matrix_unit("cdna3", "bf16"),
        fl.matrix_unit("cdna3", "tf32"),
        fl.LaneSum("bf16", block=16, lanes=2),
        fl.matrix_unit("arm-bfmmla", "bf16"),
        fl.matrix_unit("power10", "bf16"),
        fl.matrix_unit("tensix", "bf16", "bf16"),
        fl.matrix_unit("tensix", "tf32"),
    ],
    ids=label,
)
def test_sums_of_every_magnitude(unit, rng, isa):
    """Each row and each column has its own scale, so results pass through every exponent."""
    rows, columns = rng.integers(-135, 70, (60, 1)), np.sort(rng.integers(-135, 40, 200))
    a = np.ldexp(rng.standard_normal((60, 64)), rows)
    b = np.ldexp(rng.standard_normal((64, 200)), columns)
    c = np.ldexp(rng.standard_normal((60, 200)), rows + columns + rng.integers(-9, 9, (60, 1)))
    for operands in (a, b, c), (abs(a), abs(b), None), (b.T, a.T, c.T):
        assert_same_bits(fl.mma(*operands, unit), fl.mma(*operands, unit, backend="reference"))


def check_kernels(a, b, c, unit):
    """Natively with plain and with packed weights, against the reference."""
    a, b, c = (None if x is None else np.asarray(x, np.float32) for x in (a, b, c))
    read = Conversion(unit.inputs[0]), Conversion(unit.inputs[1])
    with np.errstate(all="ignore"):
        expected = reference.dot(a, b, c, unit, read, TO_FP32)
    for right in b, native.pack(b, read[1]):
        assert_same_bits(native.dot(a, right, c, unit, read, TO_FP32), expected)


def spread(rng, shape, low, high, zeros=0.0):
    """Exponents from `low` to `high`, and a share of zeros of either sign."""
    x = np.ldexp(rng.uniform(1, 1.9, shape), rng.integers(low, high + 1, shape))
    return x * rng.choice([-1, 1], shape) * (rng.random(shape) >= zeros)


QUICK = [
    *(fl.matrix_unit(arch, x) for arch in ("hopper", "ampere", "cdna3") for x in ("bf16", "fp16")),
    *(fl.matrix_unit(arch, "bf16") for arch in ("arm-bfmmla", "power10", "tensix")),
    fl.matrix_unit("volta", "fp16"),
    fl.matrix_unit("hopper", "e4m3"),
    fl.matrix_unit("blackwell", "e5m2"),
    fl.AlignedSum("fp16", block=4, alignment_bits=26, exponent_floor=-5, result_bits=20),
    fl.AlignedSum("bf16", block=16, alignment_bits=25, flush_operands=True),
]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("unit", QUICK, ids=label)
def test_zeros_and_subnormals_beside_the_largest_product(unit, rows, rng, isa):
    """A zero has no exponent, and a subnormal has the lowest, whatever its bits say."""
    format = unit.input
    lowest, highest = format.min_exponent, min(int(np.log2(format.max)) - 1, 31)
    faint = lowest - format.mantissa_bits
    ranges = (-3, 1), (lowest, highest), (lowest, lowest + 4), (faint, lowest + 1), (faint, highest)
    for left, right, zeros in product(ranges, ranges, (0.05, 0.7)):
        a, b = spread(rng, (rows, 77), *left, zeros), spread(rng, (77, 80), *right, zeros)
        check_kernels(a, b, None, unit)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("unit", QUICK, ids=label)
def test_one_extreme_value_among_ordinary_ones(unit, rows, rng, isa):
    operands = [-(2.0**32), 2.0**32 - 2**24, 2.0**100, 2.0**-52, -(2.0**-53), 2.0**-130]
    sums = [2.0**64, 2.0**40 - 2.0**64, 2.0**76, 3e38, -(2.0**-149), -0.0]
    for which, values in enumerate([operands, operands, sums]):
        for value in *values, np.nan, -np.inf:
            abc = [spread(rng, x, -3, 1, 0.3) for x in ((rows, 70), (70, 70), (rows, 70))]
            abc[which].flat[rng.integers(abc[which].size)] = value
            check_kernels(*abc, unit)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("arch", ["hopper", "ampere", "cdna3"])
def test_the_largest_moderate_values(arch, rows, isa):
    largest = 2.0**32 - 2**24
    a, b = np.full((rows, 1100), largest), np.full((1100, 64), largest) * np.tile([1, -1], 32)
    for gain in 1, 0.75, 2.0**-32:
        check_kernels(a * gain, b, b[:rows] * gain * 2**32, fl.matrix_unit(arch, "bf16"))


@pytest.mark.parametrize("format", ["bf16", "fp16"])
def test_packed_weights_of_any_shape(format, isa, threads):
    shapes = (1, 530, 1100), (1, 1040, 48), (1, 5, 1), (1, 0, 9), (4, 515, 150), (49, 40, 17)
    for count, (m, k, n) in product((1, 3), shapes):
        threads(count)
        check_kernels(normal(m, k), normal(k, n) / 50, None, fl.matrix_unit("hopper", format))


@pytest.mark.parametrize("exponent", [-51, -52, -53, -54, -126])
def test_a_faint_product_is_not_a_zero(exponent, isa):
    """CDNA3 rounds it down, and gives its sign to a result that underflows."""
    a, b = [[-(2.0**-126)], [2.0**-126]], [[2.0**exponent] * 3]
    for c in 0, 1, 2.0**-120, -(2.0**-149):
        check_kernels(a, b, np.full((2, 3), c), fl.matrix_unit("cdna3", "bf16"))


@pytest.mark.parametrize("format", ["fp16", "e5m2fnuz"])
def test_rounding_down_near_ties(format, rng, isa):
    """Sparse powers of two often sum to a tie, give or take bits that CDNA3 drops."""
    a, b = (
        np.ldexp(rng.choice([-1.0, 0, 0, 0, 1], x), rng.integers(-14, 4, x))
        for x in ((150, 16), (16, 128))
    )
    c = rng.choice([-1, 1, 1 - 2.0**-24, -1 - 2.0**-23], (150, 128))
    for exponent in -20, 0, 4, 12:
        check_kernels(a, b, np.ldexp(c, exponent), fl.matrix_unit("cdna3", format))


@pytest.mark.parametrize("output", ["fp32", "fp16"])
def test_a_block_of_the_largest_significands_does_not_wrap_around(output, isa):
    unit = fl.matrix_unit("blackwell", "e4m3", output)
    a, b = np.tri(32, dtype=np.float32) * 1.875, np.full((32, 2), 1.875, np.float32) * f32(1, -1)
    assert_same_bits(fl.mma(a, b, f32(1.5), unit), fl.round(a @ b + 1.5, output))


@pytest.mark.parametrize("arch", ["hopper", "cdna1", "cdna3"])
def test_flushed_operands_count_as_zeros(arch, backend):
    plain = fl.matrix_unit(arch, "fp16")
    flushing = dataclasses.replace(plain, flush_operands=True)
    a, b = (fl.round(x * 2**-13, "fp16") for x in (normal(5, 40), normal(40, 7)))
    zeroed = [np.where(abs(x) < 2**-14, 0, x) for x in (a, b)]
    found = fl.mma(a, b, None, flushing, backend=backend)
    assert_same_bits(found, fl.mma(*zeroed, None, plain))
    assert not fl.compare(found, fl.mma(a, b, None, plain)).ok
    assert_within(found, matmul_bound(a, b, profile=fl.Profile("flushing", "fp32", flushing)))


SCALED = fl.matrix_unit("b200", "e4m3", scale="ue8m0")
A = np.ones((2, 32), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl.matrix_unit("cdna4", "fp16"), "unknown architecture 'cdna4'"),
        (
            lambda: fl.matrix_unit("volta", "bf16"),
            "volta has no unit for bf16 to fp32; it has: fp16 to",
        ),
        (lambda: fl.matrix_unit("hopper", "fp16", input_b="bf16"), "may differ only at 8 bits"),
        (lambda: fl.AlignedSum("fp32", block=4, alignment_bits=24), "at most 11 mantissa bits"),
        (lambda: dataclasses.replace(SCALED, scale_block=48), "must be a multiple"),
        (lambda: fl.Profile("p", "bf16", SCALED), "cannot have a scale"),
        (lambda: fl.mma(A, A.T, None, SCALED), r"needs scale_a, of shape \(2, 1\)"),
        (lambda: fl.mma(A, A.T, None, SCALED, scale_a=3 * A[:, :1]), "3.0, which is not a ue8m0"),
        (lambda: fl.mma(A, A.T, A, BUILT_IN[0]), r"c has shape \(2, 32\)"),
        (lambda: fl.mma(A, A.T, None, BUILT_IN[0], scale_a=A), "takes no scales"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
