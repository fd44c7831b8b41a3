"""Models that arrive quantised, on every route."""

import csv
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.pytorch import EMULATE, TORCH, assert_all_same_bits
from support.vectors import recorded

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = {
    "e4m3": E4M3,
    "e5m2": E5M2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def scaled_mm(a, w, *scales_and_bias, **options):
    return torch._scaled_mm(a, w.T, *scales_and_bias, **options)


def operands(right=E4M3):
    return (40 * torch.randn(16, 384)).to(E4M3), (40 * torch.randn(32, 384)).to(right)


def hopper_sums(a, w, interval):
    unit = fl.matrix_unit("h100", a.dtype, input_b=w.dtype)
    pieces = zip(a.split(interval, 1), w.split(interval, 1), strict=True)
    return sum(fl.mma(left, right.T, None, unit) for left, right in pieces)


@pytest.mark.parametrize("path", recorded("h100-scaled-mm/small_jobs.npz"))
def test_the_calls_of_a_real_h100(path, route):
    data = np.load(path)
    with path.with_name("jobs.tsv").open() as file:
        jobs = [job for job in csv.DictReader(file, delimiter="\t") if f"{job['id']}.y" in data]
    assert jobs
    for job in jobs:
        a, w, expected = (
            torch.from_numpy(data[f"{job['id']}.{name}"].view(np.uint8)).view(DTYPES[job[format]])
            for name, format in (("a", "fa"), ("b", "fb"), ("y", "out"))
        )
        split = replace(fl.get_profile("h100"), split_k=int(job["S"]), split_k_tile=128)
        f = partial(scaled_mm, out_dtype=expected.dtype, use_fast_accum=job["fast"] == "1")
        scales = (torch.tensor(float(job[name])) for name in ("scale_a", "scale_b"))
        found = route.run("h100" if job["S"] == "1" else split, f, a, w, *scales)
        assert_all_same_bits(found, [expected])


@pytest.mark.parametrize("fast", [False, True])
def test_hopper_promotes_its_sums_unless_they_are_fast(route, fast):
    (a, w), scales = operands(E5M2), torch.rand(2)
    f = partial(scaled_mm, out_dtype=torch.float32, use_fast_accum=fast)
    expected = hopper_sums(a, w, 384 if fast else 128) * scales.prod()
    assert_all_same_bits(route.run("h100", f, a, w, *scales), [expected])


def test_a_unit_with_a_whole_float32_sum_is_not_promoted():
    (a, w), one = operands(), torch.ones(())
    found = EMULATE.run("b200", partial(scaled_mm, out_dtype=torch.float32), a, w, one, one)
    assert_all_same_bits(found, [fl.mma(a, w.T, None, fl.matrix_unit("b200", E4M3))])


def by_recipe(a, w, of_rows, of_columns, bias, out_dtype):
    row_wise = F.ScalingType.RowWise
    return F.scaled_mm(
        a, w.T, of_rows, row_wise, of_columns, row_wise, bias=bias, output_dtype=out_dtype
    )


@pytest.mark.parametrize("f", [scaled_mm, by_recipe])
def test_scales_by_rows_and_a_bias(route, f):
    a, w = operands()
    inputs = a, w, torch.rand(16, 1) / 99, torch.rand(1, 32) / 99, torch.randn(32).bfloat16()
    expected = (hopper_sums(a, w, 128) * inputs[2] * inputs[3] + inputs[4]).bfloat16()
    f = partial(f, out_dtype=torch.bfloat16)
    assert_all_same_bits(route.run("h100", f, *inputs), [expected])
    torch.testing.assert_close(expected, f(*inputs), atol=0.02, rtol=0.01)


def test_an_fp8_result_is_multiplied_by_its_scale_and_saturates(route):
    (a, w), scale = operands(), torch.tensor(0.25)
    (found,) = route.run("h100", scaled_mm, a, w, scale, scale, None, scale)
    expected = (hopper_sums(a, w, 128) / 64).clamp(-448, 448).to(E4M3).float()
    assert (found.dtype, expected.max()) == (E4M3, 448)
    assert_same_bits(found.float(), expected)


def test_an_int8_product_is_exact(route):
    a, b = (torch.randint(100, 128, shape, dtype=torch.int8) for shape in [(17, 2048), (2048, 8)])
    (found,) = route.run("h100", torch._int_mm, a, b)
    assert found.equal(a.int() @ b.int())


def test_int8_weights_take_the_activations_unit(route):
    x, w = torch.randn(5, 64).half(), torch.randint(-128, 128, (8, 64), dtype=torch.int8)
    scales = torch.rand(8).half()
    sums = fl.mma(x, w.T.float(), None, fl.matrix_unit("h100", "fp16"))
    found = route.run("h100", torch._weight_int8pack_mm, x, w, scales)
    assert_all_same_bits(found, [(sums * scales).half()])


@pytest.mark.parametrize("columns", [16, 64, 144])
def test_int4_weights_are_unpacked_as_pytorch_packs_them(route, columns):
    codes = torch.randint(0, 16, (columns, 64), dtype=torch.int32)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    x, parameters = torch.randn(5, 64).bfloat16(), torch.randn(2, columns, 2).bfloat16()
    scales, offsets = parameters.float().repeat_interleave(32, 0).unbind(2)
    expected = fl.matmul(x, ((codes.T - 8) * scales + offsets).bfloat16(), profile="h100")
    found = route.run("h100", torch._weight_int4pack_mm_for_cpu, x, packed, 32, parameters)
    assert_all_same_bits(found, [expected.bfloat16()])


@pytest.mark.parametrize("profile", ["fp32", "h100"])
def test_casts_to_eight_bits_are_pytorchs(route, profile):
    edges = [0, 1.5, -3, 470, 6.2e4, -1e6, 3e38, np.inf, np.nan, 1e-40, 2.0**-127, 1.4 * 2.0**-127]
    x = torch.tensor([*edges, 1 + 2**-4 + 2**-40, 1 + 2**-3 + 2**-40], dtype=torch.float64)
    targets = E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu

    def f(*sources):
        cast = [x.to(dtype) for x in sources for dtype in targets]
        return [y.float() for y in (*cast, torch.empty_like(cast[1]).copy_(sources[0]))]

    sources = x.float(), x, x.bfloat16(), torch.tensor([3, 1000, 10**6])
    assert_all_same_bits(route.run(profile, f, *sources), TORCH.run(profile, f, *sources))


def test_the_steps_of_a_power_of_two_scale_are_exact(route):
    exponents = torch.arange(-149.0, 128)
    powers = torch.from_numpy(np.ldexp(np.float32(1), np.arange(-149, 128)))
    found = route.run("h100", lambda x, e: (x.log2(), e.exp2()), powers, exponents)
    assert_all_same_bits(found, [exponents, powers])

    x = torch.cat([torch.tensor([0, -1, np.inf, np.nan, 3e38]), (9 * torch.randn(999)).exp()])
    (found,) = route.run("h100", torch.log2, x)
    torch.testing.assert_close(found, x.log2(), atol=0, rtol=2**-22, equal_nan=True)
