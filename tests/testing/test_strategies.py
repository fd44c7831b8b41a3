import math
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.arithmetic.formats import FORMATS
from fakelowp.testing import assert_same_bits, strategies

from support.models import op_types

PATIENT = settings(max_examples=3000)


@pytest.mark.parametrize("format", [*FORMATS.values(), fl.Format(3, 9)], ids=str)
@settings(max_examples=25)
@given(st.data())
def test_values_belong_to_their_format(format, data):
    options = {"allow_nan": True, "allow_infinity": True}
    for x in (
        data.draw(strategies.values(format, **options)),
        data.draw(strategies.tensors(30, format, representable=True, **options)),
    ):
        assert_same_bits(fl.round(x, format), x)
    hard = data.draw(strategies.rounding_cases(format))
    assert math.isfinite(hard)
    assert float(np.float32(hard)) == hard


def test_every_value_of_a_small_format_comes_up():
    seen = set()
    settings(max_examples=300)(given(strategies.values("e2m1"))(lambda x: seen.add(str(x))))()
    assert len(seen) == 16


@pytest.mark.parametrize(
    ("condition", "simplest"),
    [
        (
            lambda x: fl.round(x, "fp16") != fl.round(x, "fp16", rounding="nearest_away") and x > 1,
            1 + 2**-11,
        ),
        (lambda x: np.isinf(fl.round(x, "fp16")), 65520),
        (lambda x: x and not fl.round(x, "fp16"), 2**-25),
        (lambda x: math.copysign(1, x) < 0, 0),
    ],
)
def test_hard_cases_are_found_and_shrink_to_the_simplest(condition, simplest):
    assert find(strategies.rounding_cases("fp16"), condition, settings=PATIENT) == simplest


def test_a_failing_tensor_shrinks_to_a_few_readable_elements():
    shapes = st.tuples(st.integers(1, 300), st.integers(1, 300))
    x = find(strategies.tensors(shapes, "fp16"), lambda x: (x < -2).any(), settings=PATIENT)
    assert x.size <= 4
    assert (x == np.rint(x)).all()


RANGES = [(0, 1), (-10, 10), (0.1, 0.3), (-3e4, -250.3), (None, -0.0), (1e-7, None), (2, 2)]


@pytest.mark.parametrize("format", ["fp16", "fp32"])
@pytest.mark.parametrize(("low", "high"), RANGES)
@settings(max_examples=4)
@given(data=st.data())
def test_a_range_holds_and_leaves_values_in_their_format(format, low, high, data):
    bounds = {"min_value": low, "max_value": high}
    own = data.draw(strategies.tensors(50, format, representable=True, **bounds))
    own = np.append(own, np.float32(data.draw(strategies.values(format, **bounds))))
    assert_same_bits(fl.round(own, format), own)
    any_value = data.draw(strategies.tensors(50, format, **bounds))
    a, b = data.draw(strategies.matmul_operands(format, max_depth=4, **bounds))
    for x in own, any_value, a, b:
        assert low is None or (x.astype(np.float64) >= low).all()
        assert high is None or (x.astype(np.float64) <= high).all()
        assert low != 0 or not np.signbit(x).any()


@given(strategies.tensors(3, "e2m1", max_value=0.0), strategies.tensors(3, "e2m1", max_value=-0.0))
def test_ranges_that_differ_in_the_sign_of_zero_stay_apart(up_to_zero, up_to_minus_zero):
    assert (up_to_zero <= 0).all()
    assert np.signbit(up_to_minus_zero).all()


def test_a_narrow_range_still_has_its_ends_and_its_ties():
    between = strategies.rounding_cases("fp16", min_value=99.99, max_value=101)
    assert find(between, lambda x: True) == 100
    assert find(between, lambda x: x == 101) == 101
    assert 100 < find(between, lambda x: x % 2**-4 == 2**-5) < 101
    assert find(strategies.values("fp16", min_value=0, allow_infinity=True), np.isinf) > 0


@pytest.mark.parametrize(("low", "high"), [(2, 1), (1.0001, 1.0002), (7e4, None)])
def test_an_empty_range_is_refused(low, high):
    with pytest.raises(ValueError, match="fp16 has no finite value from"):
        strategies.values("fp16", min_value=low, max_value=high)


def test_matmul_operands_expose_the_order():
    a, _ = find(
        strategies.matmul_operands(),
        lambda ab: not fl.compare(fl.matmul(*ab), fl.matmul(ab[0][:, ::-1], ab[1][::-1])),
        settings=settings(max_examples=10),
    )
    assert a.size < 200


@given(strategies.graphs() | strategies.operator_cases())
def test_cases_are_valid_and_native_equals_reference(case):
    offloaded = fl.offload(case.model, strict=True)
    onnx.checker.check_model(offloaded)
    assert op_types(offloaded) == ["Onnxifi"]
    results = (
        fl.Session(offloaded, backend=name).run(None, case.feeds)
        for name in ("native", "reference")
    )
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("op_type", ["Logit", "LayerNorm", "EmbeddingBag", "Int8Gemm"])
@settings(max_examples=5)
@given(data=st.data())
def test_cases_of_our_own_operators_are_valid_onnx(op_type, data):
    onnx.checker.check_model(data.draw(strategies.operator_cases(op_type)).model)


def test_the_tutorial_finds_the_planted_bug_and_passes_once_it_is_mended(pytester):
    for name in "toy_backend.py", "test_toy_backend.py":
        shutil.copy(Path(__file__).parents[2] / "examples" / name, pytester.path)
    command, chip = [sys.executable, "-m", "fakelowp"], "--backend=toy_backend:ToyChip"
    pytester.runpytest_subprocess("--hypothesis-seed=0").stdout.fnmatch_lines(
        ["*1 of 1 elements differ*1 ulp of fp16*"]
    )
    assert pytester.run(*command, "verify", "--op=MatMul", chip, "--save=tie.golden").ret == 1
    toy = pytester.path / "toy_backend.py"
    toy.write_text(toy.read_text().replace("np.where(is_tie, beyond, nearest)", "nearest"))
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    assert pytester.run(*command, "golden", "check", "tie.golden", chip).ret == 0
