import math
import re

import numpy as np
import pytest

import fakelowp as fl

from support.backends import FAULTS, Toy
from support.models import f32, mlp, normal, parse

PRODUCT = "(float[m, 300] a, float[300, n] b) => (y) { y = MatMul(a, b) }"


def test_a_correct_third_party_backend_passes_what_it_supports():
    result = fl.verify(backend=Toy(), operators=["MatMul", "Relu"])
    assert [row.status for row in result.rows] == ["passed", "unsupported"], result
    assert result.ok


@pytest.mark.parametrize("fault", FAULTS)
def test_the_sweep_catches_and_shrinks_a_planted_fault(fault):
    result = fl.verify(backend=Toy(fault), operators=["MatMul"])
    assert not result.ok
    shapes = re.findall(r"float32\[(.*?)\] =", str(result))
    assert len(shapes) == 2
    assert all(math.prod(map(int, shape.split(","))) <= 8 for shape in shapes), result
    assert (
        f"replay: fakelowp verify --op MatMul --seed 0 --examples 12"
        f" --profile fp16-acc32 --backend toy-{fault}" in str(result)
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_run_catches_a_planted_fault(fault):
    result = fl.verify(parse(PRODUCT), backend=Toy(fault), sizes={"m": 64, "n": 64})
    assert result.status == "failed"
    assert "a: float32[1, 300]" in str(result)


def test_a_model_defaults_to_three_examples_and_lists_host_nodes():
    result = fl.verify(mlp(), backend=Toy())
    assert (result.ok, len(result.rows)) == (True, 3)
    assert "on the host: 'r' (Relu)" in str(result)


def test_all_nan_is_inconclusive():
    result = fl.verify(
        parse("(float[1] x) => (y, i) { y = Sqrt(x) i = ArgMax(y) }"), {"x": f32(-1)}
    )
    assert not result.ok
    assert str(result).startswith("inconclusive")


def test_nothing_offloaded_is_inconclusive():
    assert fl.verify(backend=Toy(), operators=["Relu"]).status == "inconclusive"
    assert (
        fl.verify(parse("(float[1] x) => (y) { y = Relu(x) }"), backend=Toy()).status
        == "inconclusive"
    )


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        (lambda feeds: 1 / 0, "raised ZeroDivisionError"),
        (lambda feeds: [np.zeros((1, 1))], "float64[1, 1] instead of float32[1, 1]"),
    ],
)
def test_a_broken_backend_is_a_failure(runner, message):
    toy = Toy()
    toy.compile = lambda model, profile: runner
    result = fl.verify(parse(PRODUCT), {"a": normal(1, 300), "b": normal(300, 1)}, backend=toy)
    assert (result.status, message in str(result)) == ("failed", True)


def test_the_tolerance_for_backends_that_ignore_the_profile_can_fail():
    toy = Toy("fp16-sum")
    toy.ignores_profile = True
    assert fl.verify(parse(PRODUCT), backend=toy).status == "failed"
    assert fl.verify(parse(PRODUCT), backend="onnxruntime").ok


def test_generated_indices_fit_their_table():
    text = "(int64[n] i) => (y) { f = Identity(i) y = Gather(table, f) }"
    assert fl.verify(parse(text, table=normal(1, 3)), sizes={"n": 50}).ok
