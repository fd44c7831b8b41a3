"""Each way in which the C++ product reads a convolution's windows."""

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import parse

CHANNELS = 3


@pytest.mark.parametrize("profile", ["fp16-acc32", "bf16-acc32"])
@pytest.mark.parametrize("groups", [1, CHANNELS], ids=["dense", "depthwise"])
@pytest.mark.parametrize(("stride", "width"), [(1, 5), (1, 37), (2, 70), (3, 50)])
def test_windows_match_the_reference(profile, groups, stride, width, rng, isa):
    shapes = {"x": [2, CHANNELS, 30, width], "w": [CHANNELS, CHANNELS // groups, 3, 3]}
    shapes["b"] = [CHANNELS]
    inputs = ", ".join(f"float{shape} {name}" for name, shape in shapes.items())
    attributes = f"group = {groups}, strides = [{stride}, {stride}], pads = [1, 1, 1, 1]"
    model = parse(f"({inputs}) => (y) {{ c = Conv<{attributes}>(x, w, b) y = Relu(c) }}")
    native, reference = (
        fl.Session(model, profile=profile, backend=backend, strict=True)
        for backend in ("native", "reference")
    )
    for _ in range(3):  # Node by node, while planning, and by the plan.
        feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        assert_same_bits(native.run(None, feeds)[0], reference.run(None, feeds)[0])
