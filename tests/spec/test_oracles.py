"""Every operator gives its oracle's bits."""

import numpy as np
import pytest

from spec.arithmetic import ARITHMETICS
from spec.cases import ORACLES, Case
from spec.checking import bit_difference, compare, disagreements
from spec.normalization import BATCH
from spec.scalars import f32, fma


@pytest.mark.parametrize("arithmetic", ARITHMETICS, ids=str)
@pytest.mark.parametrize("operator", sorted(ORACLES))
def test_operator_matches_its_oracle(operator, arithmetic):
    found = list(disagreements(operator, arithmetic))
    assert not found, "\n".join(found)


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="the operator departs from the manual"
)
@pytest.mark.parametrize(
    ("operator", "case"),
    [
        pytest.param(
            "AntialiasedResize",
            Case([0, 0, 0, 0, np.inf, 0, 0], sizes=[3], steps=[7 / 3], mode="linear"),
            id="an infinity outside a window does not reach it",
        ),
        pytest.param(
            "BatchNormalization",
            Case(*BATCH, training_mode=1, outputs=3),
            id="the default momentum is 0.9 in float32",
        ),
        pytest.param(
            "EmbeddingBag",
            Case([[7e4]], [0], [1], None, bits=0, mode="sum"),
            id="a constant table saturates",
        ),
    ],
)
def test_known_departures(operator, case):
    """Once an operator is fixed, move its case to its oracle."""
    (oracle,) = ORACLES[operator]
    assert not [found for arithmetic in ARITHMETICS for found in compare(oracle, case, arithmetic)]


def test_the_comparison_is_by_bits():
    assert bit_difference(f32([np.nan, 1]), f32([-np.nan, 1])) is None
    assert bit_difference(f32([0.0]), f32([-0.0]))
    assert bit_difference(f32([np.nan]), f32([np.inf]))
    assert bit_difference(f32([1]), f32([1 + 2**-23]))
    assert bit_difference(f32([1]), f32([[1]]))
    assert bit_difference(f32([0]), np.int32([0]))


def test_the_oracles_fma_rounds_once():
    # The product is halfway between two float32 values, and float64 loses the addend.
    a = f32(1 + 2**-12)
    assert fma(a, a, f32(2**-80)) == f32(1 + 2**-11 + 2**-23)
    assert fma(a, a, f32(-(2**-80))) == f32(1 + 2**-11)
