"""Tensors whose positions do not fit 32 bits. Untouched zeros take no memory."""

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import f32, normal, parse

ROWS, COLUMNS = (1 << 16) + 3, 1 << 15


@pytest.fixture
def x():
    matrix = np.zeros((ROWS, COLUMNS), np.float32)
    matrix[-2:] = normal(2, COLUMNS)
    return matrix


def test_strides_beyond_32_bits(x):
    far_apart = x[:: ROWS - 1]
    expected = fl.matmul(far_apart.copy(), far_apart.T.copy())
    assert expected[1, 1]
    assert_same_bits(fl.matmul(far_apart, far_apart.T), expected)
    assert_same_bits(fl.ops.add(far_apart, f32(1))[1], fl.ops.add(x[-1], f32(1)))


@pytest.mark.huge
@pytest.mark.parametrize(
    "function",
    [
        lambda x: fl.round(x, "e4m3"),
        lambda x: fl.ops.mul(x, f32(3)),
        lambda x: fl.ops.tanh(x),
        lambda x: fl.ops.softmax(x),
        lambda x: fl.matmul(x, normal(COLUMNS, 2)),
        lambda x: fl.matmul(normal(1, COLUMNS), x.T).T,
        lambda x: fl.matmul(x[:, :2], normal(2, COLUMNS)),
        lambda x: fl.matmul(x[:, :2], normal(2, COLUMNS), profile="h100-fp16"),
        lambda x: fl.Session(parse("(float[m, n] x) => (y) { y = ReduceSum(x, a) }", a=[1])).run(
            None, {"x": x}
        )[0],
    ],
)
def test_the_last_rows_are_what_they_are_alone(function, x):
    assert_same_bits(function(x)[-3:], function(x[-3:].copy()))


@pytest.mark.huge
def test_a_sum_of_that_many_terms(x):
    assert_same_bits(
        fl.matmul(x.ravel(), x.ravel(), profile="fp32"),
        fl.matmul(x[-2:].ravel(), x[-2:].ravel(), profile="fp32"),
    )
