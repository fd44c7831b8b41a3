"""Scales and elements: against torchao, against formulas in NumPy, and at the edges."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn
from torchao import quantization as ao
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import fakelowp as fl
from fakelowp.arithmetic.quantization.recipes import RECIPES
from fakelowp.ops import fake_quantize
from fakelowp.testing import assert_same_bits

from support.models import f32, normal

# Rows of very different sizes. In bf16 they often land on ties.
WEIGHT = normal(192, 256) * np.float32(2) ** np.arange(-12, 12, 0.125, np.float32)[:, None]
BF16_VALUES = WEIGHT.astype(bfloat16).astype(np.float32)


@pytest.fixture(params=["float32", "bf16 values", "bf16"])
def weight(request):
    x = torch.tensor(WEIGHT if request.param == "float32" else BF16_VALUES)
    return x.bfloat16() if request.param == "bf16" else x


MX = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
    "mxfp6": "fp6_e2m3",
    "mxfp6-e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


@pytest.mark.parametrize(
    ("suffix", "mode"), [("", "floor"), ("-rceil", "rceil"), ("-even", "even")]
)
@pytest.mark.parametrize("name", MX)
def test_mx_is_torchaos(name, suffix, mode, weight):
    theirs = MXTensor.to_mx(weight, MX[name], 32, ScaleCalculationMode(mode))
    assert_same_bits(fake_quantize(weight, name + suffix), theirs.dequantize(torch.float32))


def test_nvfp4_is_torchaos(weight, backend):
    theirs = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=weight.abs().max().float() / 2688)
    ours = fake_quantize(weight, "nvfp4", backend=backend)
    assert_same_bits(ours, theirs.dequantize(torch.float32))


def by_torchao(weight, config):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    layer.weight.data = weight.clone()
    ao.quantize_(layer, config)
    blocks = layer.weight.scale.numel() // len(weight) or 1
    steps = layer.weight.qdata.float().reshape(len(weight), blocks, -1)
    if (zero := getattr(layer.weight, "zero_point", None)) is not None:
        steps = steps - zero.reshape(-1, blocks, 1)
    return (steps * layer.weight.scale.float().reshape(-1, blocks, 1)).reshape(weight.shape)


CONFIGS = {
    "fp8-tensor-torchao": ao.Float8WeightOnlyConfig(granularity=ao.PerTensor()),
    "fp8-row-torchao": ao.Float8WeightOnlyConfig(),
    "int8": ao.Int8WeightOnlyConfig(),
    "int4-g32": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int4-g128": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(128)),
    "int4-g32-asymmetric": ao.IntxWeightOnlyConfig(
        torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_layers_are_torchaos(name, weight):
    assert_same_bits(fake_quantize(weight, name), by_torchao(weight, CONFIGS[name]))


def cast(x, dtype, largest):
    return x.clip(-largest, largest).astype(dtype).astype(np.float32)


def e4m3(x):
    return cast(x, float8_e4m3fn, 448)


def e2m1(x):
    return cast(x, float4_e2m1fn, 6)


def nvfp4_te(x, a, whole):
    gain = 2688 / whole
    s = e4m3(a * (gain * np.float32(1 / 6)))
    return e2m1(x * np.where(s > 0, 1 / (s * (1 / gain)), 1)) * (s * (1 / gain))


def nvfp4_modelopt(x, a, whole):
    g = whole / 2688
    s = e4m3(np.maximum(a / (6 * g), 2**-9))
    return e2m1(x / (s * g)) * (s * g)


def nvfp4_compressed_tensors(x, a, whole):
    gain = 2688 / whole
    s = e4m3(gain * (a / 6))
    s = np.where(s == 0, np.float32(0.125), s)
    return e2m1(x / (s / gain)) * (s * (1 / gain))


def mx(element, exponents):
    scale = np.float32(2.0**exponents)
    return lambda x: element(x / scale) * scale


# By recipe: the values along k that share a scale, and the formula.
FORMULAS = {
    "fp8-tensor": (256, lambda x, a, whole: e4m3(x / (whole / 448)) * (whole / 448)),
    "fp8-row": (256, lambda x, a, whole: e4m3(x / (a / 448)) * (a / 448)),
    "fp8-row-te": (256, lambda x, a, whole: e4m3(x * (448 / a)) * (1 / (448 / a))),
    "fp8-row-power-of-two": (256, lambda x, a, whole: mx(e4m3, -np.floor(np.log2(448 / a)))(x)),
    "mxfp8-te": (
        32,
        lambda x, a, whole: mx(e4m3, np.ceil(np.log2(np.float64(a * f32(1 / 448)))))(x),
    ),
    "mxfp8-compressed-tensors": (
        32,
        lambda x, a, whole: mx(e4m3, np.frexp(a)[1] - 9 + (np.frexp(a)[0] >= 0.875))(x),
    ),
    "nvfp4-te": (16, nvfp4_te),
    "nvfp4-modelopt": (16, nvfp4_modelopt),
    "nvfp4-compressed-tensors": (16, nvfp4_compressed_tensors),
    "int4-g32-compressed-tensors": (
        32,
        lambda x, a, whole: (np.rint(x / (a / 7.5)).clip(-8, 7) + 0) * (a / 7.5),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_other_libraries_formulas(name):
    block, formula = FORMULAS[name]
    x = BF16_VALUES.reshape(-1, block)
    with np.errstate(divide="ignore"):
        expected = formula(x, abs(x).max(1, keepdims=True), abs(x).max())
    assert_same_bits(fake_quantize(BF16_VALUES, name), expected.reshape(WEIGHT.shape))


def test_square_blocks_with_tails():
    x, expected = BF16_VALUES[:150, :200], np.empty((150, 200), np.float32)
    for block in np.s_[:128, :128], np.s_[:128, 128:], np.s_[128:, :128], np.s_[128:, 128:]:
        expected[block] = fake_quantize(x[block], "fp8-tensor")
    assert_same_bits(fake_quantize(x, "fp8-block"), expected)
    by_rows = fake_quantize(x, "fp8-block", role="activations")
    assert_same_bits(by_rows[:, 128:], fake_quantize(x[:, 128:], "fp8-row"))


@pytest.mark.parametrize("name", RECIPES)
def test_zero_tiny_and_tail_blocks_on_both_kernels(name):
    x = normal(5, 141)
    x[1], x[2], x[3, :32] = 0, x[2] * 1e-42, 0
    y = fake_quantize(x, name)
    assert_same_bits(y, fake_quantize(x, name, backend="reference"))
    assert abs(y - x).max() < 0.3 * abs(x).max()
    assert not y[x == 0].any()
    assert not fake_quantize(np.zeros((2, 40), np.float32), name).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("name", "spoiled"),
    [
        ("mxfp4", np.s_[1, 32:64]),
        ("int4-g32-asymmetric", np.s_[1, 32:64]),
        ("int8", np.s_[1]),
        ("fp8-tensor", np.s_[:]),
        ("nvfp4", np.s_[:]),
    ],
)
def test_what_shares_a_scale_with_a_non_finite_value_is_nan(name, spoiled, bad, backend):
    x, expected = normal(3, 80), np.zeros((3, 80), bool)
    x[1, 40], expected[spoiled] = bad, True
    assert np.array_equal(np.isnan(fake_quantize(x, name, backend=backend)), expected)


@pytest.mark.parametrize("shape", [(), (7,), (0, 5), (3, 0), (2, 3, 40)])
def test_any_shape_is_rows_along_the_last_axis(shape):
    x = np.asarray(normal(*shape), np.float32)
    y = fake_quantize(x, "mxfp8")
    assert (y.shape, y.dtype) == (shape, np.float32)
    np.testing.assert_allclose(y, x, rtol=0.13, atol=1e-3)


def test_a_static_scale_saturates():
    static = replace(fl.get_recipe("fp8-tensor").weights, amax=448)
    y = fake_quantize(f32(0.3, 1000, -np.inf), fl.Recipe("static", weights=static))
    assert y.tolist() == [0.3125, 448, -448]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fake_quantize(f32(1), "nvfp5"), "did you mean 'nvfp4'.*fp8-tensor, fp8-row"),
        (lambda: fl.get_profile("b200+fp7"), "unknown recipe 'fp7'.*int4-g32"),
        (lambda: fl.Scaling("int9", 32, ["scale = 1"]), "element"),
        (lambda: fl.Scaling("e4m3", "column", ["scale = 1"]), "unknown block"),
        (lambda: fl.Scaling("e4m3", 0, ["scale = 1"]), "block must be from 1"),
        (lambda: fl.Scaling("e4m3", 32, ["s = amax"]), "must name the scale"),
        (lambda: fl.Scaling("e4m3", 32, ["scale = x"]), "unknown name 'x'"),
        (lambda: fl.Scaling("e4m3", 32, ["scale = 1", "tensor_scale = amax"]), "on no block"),
        (lambda: fl.Scaling("e4m3", 32, ["scale = amax"], amax=1), "whole tensor"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_array_functions_divide_in_float32():
    scaled = fl.ops.quantize_tensor(f32(3.75, -0.3515625), "e4m3")
    assert_same_bits(scaled.elements, e4m3(f32(3.75, -0.3515625) / scaled.scales))
    x = np.zeros((1, 32), np.float32)
    x[0, [0, 16]] = 7, 4.75  # The second block's ideal scale is 304, a tie.
    blocks = fl.ops.quantize_blocks(x, "nvfp4", scale_rule="nearest", tensor_scale=7 / 2688)
    assert blocks.scales.tolist() == [[448, 320]]
