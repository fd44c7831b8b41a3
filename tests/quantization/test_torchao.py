"""torchao's quantised layers, as far as they run on a CPU."""

from dataclasses import replace

import pytest
import torch
from torchao import quantization
from torchao.prototype.mx_formats import inference_workflow as blocks
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.quantize_.common import KernelPreference

import fakelowp as fl
from fakelowp.testing import assert_same_bits
from fakelowp.torch import emulate

from support.pytorch import compiled

CONFIGS = {
    "int8 weights": quantization.Int8WeightOnlyConfig(),
    "int8": quantization.Int8DynamicActivationInt8WeightConfig(),
    "fp8 weights": quantization.Float8WeightOnlyConfig(),
    "int4 weights": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "packed int4 weights": PrototypeInt4WeightOnlyConfig(group_size=32),
    "int8 by int4": quantization.Int8DynamicActivationIntxWeightConfig(torch.int4),
    "mxfp8": blocks.MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED),
    "nvfp4 weights": blocks.NVFP4WeightOnlyConfig(),
}


def quantized_layer(name, bias=True):
    model = torch.nn.Sequential(torch.nn.Linear(128, 32, bias)).bfloat16()
    quantization.quantize_(model, CONFIGS[name])
    return model, torch.randn(3, 128).bfloat16()


@torch.no_grad()
@pytest.mark.parametrize("name", CONFIGS)
def test_a_layer_is_emulated_whole(name):
    model, x = quantized_layer(name)
    with emulate("h100", strict=True) as run:
        y = model(x)
    assert run.coverage == 1
    torch.testing.assert_close(y, model(x), atol=2**-7, rtol=2**-7)


@torch.no_grad()
@pytest.mark.parametrize("name", ["int8", "fp8 weights", "packed int4 weights"])
def test_a_compiled_layer_has_the_same_bits(name):
    model, x = quantized_layer(name)
    with emulate("h100", strict=True):
        expected = model(x)
    assert_same_bits(compiled(model, "h100")(x), expected)


@torch.no_grad()
def test_dequantised_weights_take_the_profiles_unit():
    model, x = quantized_layer("fp8 weights", bias=False)
    profile = replace(fl.get_profile("bf16-acc16"), dtypes="declared")
    with emulate(profile, strict=True):
        y = model(x)
    weights = model[0].weight.dequantize()
    assert_same_bits(y, fl.matmul(x, weights.T, profile=profile).bfloat16())
    assert not y.equal(model(x))
