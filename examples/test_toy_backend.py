"""Finds the bug in toy_backend.py: `pytest examples/test_toy_backend.py` fails, and shows why."""

import numpy as np
from hypothesis import given
from onnx.parser import parse_model
from toy_backend import ToyChip

import fakelowp as fl
from fakelowp.testing import assert_same_bits, strategies

NET = parse_model('<opset_import: ["":21]> g (float[m,k] a, float[k,n] b) => (y) {y = MatMul(a,b)}')
CHIP = fl.Session(NET, backend=ToyChip())


@given(a=strategies.tensors((1, 1), "fp16"))
def test_multiplying_by_one_only_rounds(a):
    b = np.ones((1, 1), np.float32)
    (actual,) = CHIP.run(None, {"a": a, "b": b})
    assert_same_bits(actual, fl.matmul(a, b, backend="reference"), format="fp16")
