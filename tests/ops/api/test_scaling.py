import gfloat
import numpy as np
import pytest
from gfloat import formats as known

import fakelowp as fl
from fakelowp import ops
from fakelowp.testing import assert_same_bits

from support.models import f32, normal

MX = {
    "mxfp8": known.format_info_mxfp8_e4m3,
    "mxfp8-e5m2": known.format_info_mxfp8_e5m2,
    "mxfp6-e3m2": known.format_info_mxfp6_e3m2,
    "mxfp6-e2m3": known.format_info_mxfp6_e2m3,
    "mxfp4": known.format_info_mxfp4_e2m1,
}
X = normal(12, 32) * f32(0, *2.0 ** np.arange(-140, 125, 26))[:, None]


@pytest.mark.parametrize("format", MX)
def test_the_floor_rule_matches_gfloat(format, backend):
    expected = [
        gfloat.quantize_block(MX[format], row, gfloat.compute_scale_amax) for row in X.astype(float)
    ]
    scaled = ops.quantize_blocks(X.T, format, scale_rule="floor", axis=0, backend=backend)
    assert scaled.scales.shape == (1, 12)
    assert_same_bits(scaled.dequantize().T, np.float32(expected))


@pytest.mark.parametrize("format", MX)
def test_rounding_up_gives_the_smallest_scale_that_fits(format):
    x = normal(200, 32)
    ratios = (
        abs(x).max(1)
        / ops.quantize_blocks(x, format, scale_rule="up").scales[:, 0]
        / MX[format].etype.max
    )
    assert 0.5 < ratios.min() < ratios.max() <= 1


def test_nvfp4_and_ragged_or_infinite_blocks():
    x = f32(13, 3.4, *[0] * 30, np.inf)
    scaled = ops.quantize_blocks(4 * x, "nvfp4", scale_rule="nearest", tensor_scale=4)
    assert_same_bits(scaled.scales, f32(2.25, 0, np.nan))
    assert_same_bits(scaled.dequantize(), 4 * f32(13.5, 3.375, *[0] * 30, np.nan))
    with pytest.raises(ValueError, match="scale_rule 'nearest'; use one of: floor, up"):
        ops.quantize_blocks(x, "mxfp4", scale_rule="nearest")


def test_quantized_operands_go_straight_into_mma():
    a, b = (
        ops.quantize_blocks(normal(64, 64), "mxfp8", scale_rule="up", axis=axis) for axis in (1, 0)
    )
    d = fl.mma(
        a.elements,
        b.elements,
        None,
        fl.matrix_unit("b200", "e4m3", scale="ue8m0"),
        scale_a=a.scales,
        scale_b=b.scales,
    )
    np.testing.assert_allclose(d, a.dequantize() @ b.dequantize(), atol=1e-4)


def test_one_scale_for_the_tensor():
    scaled = ops.quantize_tensor(f32(-896, 35, np.inf))
    assert (scaled.scales, scaled.dequantize().tolist()) == (2, [-896, 36, 896])
