"""What the oracles of tests/spec do not reach in CumSum and the reducing scatters."""

import itertools

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.errors import NodeError
from fakelowp.testing import assert_same_bits

from support.models import f32, normal, parse


def scatter(reduction, x, indices, updates, backend="native"):
    text = f'(x, i, u) => (y) {{ y = ScatterElements<reduction = "{reduction}">(x, i, u) }}'
    session = fl.Session(parse(text), profile="fp32", backend=backend)
    return session.run(None, {"x": x, "i": np.asarray(indices), "u": updates})[0]


@pytest.mark.parametrize(("reduction", "extreme"), [("max", max), ("min", min)])
def test_extremes_of_zeros_and_nan_in_every_order(reduction, extreme, backend):
    values = np.array(list(itertools.product([0.0, -0.0, 1, -1, np.nan], repeat=3)), np.float32)
    expected = [
        np.nan if np.isnan(row).any() else extreme(row, key=lambda x: (x, not np.signbit(x)))
        for row in values
    ]
    places = np.arange(len(values)).repeat(2)
    found = scatter(reduction, values[:, 0], places, values[:, 1:].ravel(), backend)
    assert_same_bits(found, f32(*expected))


def test_long_sums_go_in_order():
    terms, total, sums = normal(20_000), np.float32(0), []
    for term in terms:
        sums.append(total := total + term)
    session = fl.Session(parse("(x) => (y) { y = CumSum(x, axis) }", axis=0), profile="fp32")
    assert_same_bits(session.run(None, {"x": terms})[0], f32(*sums))
    assert_same_bits(scatter("add", f32(0), np.zeros(len(terms), int), terms), f32(total))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint64])
@pytest.mark.parametrize("bins", [3, 100])
def test_a_mean_divides_only_what_was_updated(bins, dtype, backend):
    x, expected = np.full(bins, 6, dtype), np.full(bins, 6, dtype)
    expected[[0, -1]] = 4, 3
    found = scatter("mean", x, [-1, 0, bins - 1], np.array([1, 2, 2], dtype), backend)
    assert_same_bits(found, expected)
    assert (x == 6).all()


@pytest.mark.parametrize("index", [2, -3])
def test_an_index_out_of_range(index):
    with pytest.raises(NodeError, match=f"index {index} is out of bounds for axis 0 with size 2"):
        scatter("add", normal(2, 2), [[0, index]], normal(1, 2))
