"""Every row of the GPU table against MMA-Sim, which needs no recordings."""

import ml_dtypes
import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp.arithmetic.devices.gpus import ROWS
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.samples import KINDS, cancelling_operands, sample

SIZE = 12
NVIDIA = {
    "volta": "Volta",
    "turing": "Turing",
    "ampere": "Ampere",
    "ada": "Ada Lovelace",
    "hopper": "Hopper",
    "blackwell": "Blackwell",
    "rtx-blackwell": "RTX Blackwell",
}
MFMA_SUFFIXES = {
    ("cdna1", "fp16", None): "f32_32x32x4f16",
    ("cdna1", "bf16", None): "f32_32x32x2bf16",
    ("cdna1", "fp32", None): "f32_32x32x2f32",
    ("cdna2", "fp16", None): "f32_32x32x4f16",
    ("cdna2", "bf16", None): "f32_32x32x4bf16_1k",
    ("cdna2", "bf16", "legacy-bf16"): "f32_32x32x2bf16",
    ("cdna2", "fp32", None): "f32_32x32x2f32",
    ("cdna3", "fp16", None): "f32_16x16x16_f16",
    ("cdna3", "bf16", None): "f32_16x16x16_bf16",
    ("cdna3", "tf32", None): "f32_16x16x8_xf32",
    ("cdna3", "e4m3fnuz", None): "f32_16x16x32_fp8_fp8",
    ("cdna3", "e5m2fnuz", None): "f32_16x16x32_bf8_bf8",
    ("cdna3", "fp32", None): "f32_32x32x2_f32",
}
# MMA-Sim takes these as codes in bytes, shifted left by so many bits.
CODED = {
    "e3m2": (ml_dtypes.float6_e3m2fn, 0),
    "e2m3": (ml_dtypes.float6_e2m3fn, 0),
    "e2m1": (ml_dtypes.float4_e2m1fn, 2),
}


def instruction_for(arch, input, output, variant=None, scaling=None):
    from mmasim import amd, nv_ptx  # Importing it compiles an extension.

    if arch not in NVIDIA:
        return amd.MFMA(arch.upper(), MFMA_SUFFIXES[arch, input, variant])
    name, a, d = NVIDIA[arch], input.replace("fp", "f"), output.replace("fp", "f")
    k = {"tf32": 8, "fp16": 16, "bf16": 16}.get(input, 32)
    if scaling:
        k, kind = (64, "mxf4nvf4") if variant else (32, "mxf8f6f4")
        middle = f"k{k}.kind::{kind}.block{scaling.block}.f32.{a}.{a}"
        if arch == "blackwell":
            return nv_ptx.TCGen05MMABlockScale(name, f"m128n8{middle}.{scaling.scale}")
        return nv_ptx.MMABlockScale(name, f"m16n8{middle}.f32.{scaling.scale}")
    if arch == "hopper":
        return nv_ptx.WGMMA(name, f"m64n8k{k}.{d}.{a}.{a}")
    if arch == "blackwell" and k == 32:
        return nv_ptx.TCGen05MMA(name, f"m64n8k32.kind::f8f6f4.{d}.{a}.{a}")
    if arch == "volta" or variant == "m8n8k4":
        shape = "m8n8k4"
    elif arch == "rtx-blackwell" and k == 32:
        shape = "m16n8k32.kind::f8f6f4"
    else:
        shape = "m16n8k8" if arch == "turing" else f"m16n8k{k}"
    return nv_ptx.MMA(name, f"{shape}.{d}.{a}.{a}.{d}")


def encoded(x, input, instruction):
    if input not in CODED:
        return torch.from_numpy(x.copy()).to(instruction.a_type)
    dtype, shift = CODED[input]
    codes = np.ascontiguousarray(x.astype(dtype)).view(np.uint8)
    if getattr(instruction, "packing", 1) == 2:
        return torch.from_numpy(codes[..., 0::2] << 4 | codes[..., 1::2])
    return torch.from_numpy(codes << shift)


def simulate(instruction, input, a, b, c, scale_a=None, scale_b=None):
    """Runs one instruction after another along k, with one dot product per element of c."""

    def crossed(left, right):
        return np.broadcast_arrays(left[:, None], right.T[None])

    d = torch.from_numpy(c).to(instruction.c_type)
    for k in range(0, len(b), instruction.k):
        part = slice(k, k + instruction.k)
        operands = [encoded(x, input, instruction) for x in crossed(a[:, part], b[part])]
        scales = []
        if scale_a is not None:
            runs = slice(part.start // instruction.block_size, part.stop // instruction.block_size)
            scales = crossed(scale_a[:, runs], scale_b[runs])
        d = instruction.dpa(*operands, d, *(torch.tensor(s).to(instruction.s_type) for s in scales))
    return d.float().numpy()


def operands_for(unit, rng):
    """Yields a, b and c of every kind, two blocks deep or more, and exact in their formats."""
    depth = max(32, 2 * unit.block)
    left, right = (SIZE, depth), (depth, SIZE)
    zeros = np.zeros((SIZE, SIZE), np.float32)
    yield *cancelling_operands(rng, left, right, unit.input), zeros
    for kind in KINDS:
        if kind == "special" and unit.input.specials != "ieee":
            continue
        drawn = [sample(rng, kind, shape, unit.input) for shape in (left, right)]
        a, b = (fl.round(x, unit.input, saturate=kind != "special") for x in drawn)
        for c in zeros, sample(rng, kind, zeros.shape, unit.output):
            yield a, b, fl.round(c, unit.output)

    # Sums near the smallest result, where the exponent floor decides.
    half = (unit.output.min_exponent - unit.output.mantissa_bits) // 2
    for spread in 2, 8:
        exponents = [half + rng.integers(-spread, 2, shape) for shape in (left, right)]
        tiny = (np.ldexp(rng.standard_normal(e.shape), e) for e in exponents)
        yield *(fl.round(x, unit.input) for x in tiny), zeros


def scales_for(scaling, rng, depth):
    if not scaling:
        return {}
    shape = 2, SIZE, depth // scaling.block
    if scaling.scale == "ue8m0":
        scales = np.ldexp(np.float32(1), rng.choice([0, -70]) + rng.integers(-9, 9, shape, "i4"))
    else:
        scales = fl.round(rng.exponential(0.5, shape), "e4m3")
    return {"scale_a": scales[0], "scale_b": scales[1].T}


def label(row, arch, input):
    parts = arch, input, row.output, row.variant, *(row.scaling or ())
    return "-".join(str(part) for part in parts if part)


def cases(in_mmasim):
    return [
        pytest.param(row, arch, input, id=label(row, arch, input))
        for row in ROWS
        if row.source.in_mmasim == in_mmasim
        for arch in row.architectures
        for input in row.inputs
    ]


def check(unit, operands, expected, **scales):
    for backend in "reference", "native":
        assert_same_bits(fl.mma(*operands, unit, **scales, backend=backend), expected)


@pytest.mark.parametrize(("row", "arch", "input"), cases(in_mmasim=True))
def test_rows_that_mmasim_has(row, arch, input, rng):
    scale, block = row.scaling or (None, None)
    unit = fl.matrix_unit(
        arch, input, row.output, variant=row.variant, scale=scale, scale_block=block
    )
    instruction = instruction_for(arch, input, row.output, row.variant, row.scaling)
    for a, b, c in operands_for(unit, rng):
        scales = scales_for(row.scaling, rng, len(b))
        check(unit, (a, b, c), simulate(instruction, input, a, b, c, **scales), **scales)


@pytest.mark.parametrize(("row", "arch", "input"), cases(in_mmasim=False))
def test_widened_rows_are_two_of_its_fp16_steps_and_an_addition(row, arch, input, rng):
    unit = fl.matrix_unit(arch, input, row.output, variant=row.variant)
    instruction = instruction_for(arch, "fp16", row.output)
    dtype = np.float16 if row.output == "fp16" else np.float32
    order = np.argsort(np.arange(32) % 4 // 2, kind="stable")
    for a, b, c in operands_for(unit, rng):
        expected = c.astype(dtype)
        for k in range(0, len(b), 32):
            products = simulate(
                instruction, "fp16", a[:, k + order], b[k + order], np.zeros_like(c)
            )
            with np.errstate(all="ignore"):
                expected = products.astype(dtype) + expected
        check(unit, (a, b, c), expected)
