"""examples/npu.toml equals the NumPy model beside it, and each of its lines counts."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

import fakelowp as fl
from fakelowp.testing import Golden, assert_same_bits

EXAMPLES = Path(__file__).parents[2] / "examples"
NPU = fl.get_profile(EXAMPLES / "npu.toml")


@pytest.fixture(scope="module")
def block():
    example = runpy.run_path(str(EXAMPLES / "npu.py"))
    model, weights, x = example["random_block"](seed=1)
    return model, {"x": x}, example["block_in_numpy"](x, weights)


def test_the_block_is_equal_planned_or_not(block, backend):
    model, feeds, expected = block
    session = fl.Session(model, profile=NPU, backend=backend, strict=True)
    for _ in range(3):
        assert_same_bits(session.run(None, feeds)[0], expected)


def without(function):
    return {"functions": {name: f for name, f in NPU.functions if name != function}}


@pytest.mark.parametrize(
    "change",
    [
        {"store_rounding": "nearest_even"},
        {"store_flush": "none"},
        {"products": "chain"},
        {"sums": "chain"},
        {"variance": "two_pass"},
        {"divide": "exact"},
        {"attention": replace(NPU.attention, key_tile=16)},
        *map(without, ["exp", "rsqrt", "sigmoid"]),
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_field_changes_the_result(block, change):
    model, feeds, expected = block
    (y,) = fl.Session(model, profile=replace(NPU, **change)).run(None, feeds)
    assert (y != expected).any()


def test_the_profile_travels_in_files(block, tmp_path):
    model, feeds, expected = block
    assert_same_bits(fl.Session(fl.offload(model, profile=NPU)).run(None, feeds)[0], expected)
    Golden.record(model, feeds, profile=NPU).save(tmp_path / "block.golden")
    assert Golden.load(tmp_path / "block.golden").profile == NPU


def test_verify_passes_on_it():
    operators = ["Softmax", "LogSoftmax", "LayerNormalization", "Attention", "Conv", "AveragePool"]
    assert fl.verify(profile=NPU, operators=[*operators, "Cast"], examples=10).status == "passed"
