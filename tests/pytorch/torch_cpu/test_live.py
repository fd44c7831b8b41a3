"""`torch-cpu` equals the installed PyTorch in every bit."""

import platform
from pathlib import Path

import pytest
import torch

from support.processes import run_python
from support.torch_cpu import live, models
from support.torch_cpu.operators import CASES, HALVES

pytestmark = [
    pytest.mark.skipif(
        torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
        reason="PyTorch has no AVX2 kernels for this CPU",
    ),
    pytest.mark.skipif(
        platform.libc_ver()[0] != "glibc" or not torch.__version__.startswith("2.13."),
        reason="the profile describes PyTorch 2.13 as it is built for Linux",
    ),
]

SEEDS = range(6)
MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
# Of PyTorch's own outputs, on the CPU whose MKL kernels the profile describes.
FINGERPRINTS = {"angles": "757cb8882fcd159e", "attention": "c61fdb7c43295da7"}
WITHOUT_ROTARY = {*models.ENCODERS, "gpt2", "t5", MINILM} - {"modernbert"}
# They put distances into buckets with a float32 logarithm.
WITH_LOGARITHM = {"mpnet", "t5"}


@pytest.fixture(scope="module")
def in_avx2():
    with live.avx2_process() as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def needs_mkl(in_avx2, case):
    if case in FINGERPRINTS and in_avx2(live.fingerprint, case) != FINGERPRINTS[case]:
        pytest.skip(f"on this CPU, MKL has other kernels for {case}")


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in CASES for dtype in CASES[name][1]], ids=str
)
def test_operators(in_avx2, name, dtype):
    needs_mkl(in_avx2, name)
    outcomes = in_avx2(live.compare_operator, name, dtype, SEEDS)
    assert {seed: o for seed, o in outcomes.items() if o.differing or o.undescribed} == {}


@pytest.mark.parametrize("name", ["mm", "addmm", "sum", "softmax", "layer_norm", "tails"])
def test_the_cases_tell_other_arithmetic_apart(in_avx2, name):
    outcomes = in_avx2(live.compare_operator, name, CASES[name][1][-1], SEEDS, "ieee")
    assert any(outcome.differing for outcome in outcomes.values())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_functions_on_every_value(in_avx2, dtype):
    differing, total, undescribed = in_avx2(live.compare_every_value, dtype)
    assert (differing, undescribed) == (0, ())
    assert total > 4_000_000


def assert_model_is_equal(in_avx2, name, dtype, attention, shapes):
    needs_mkl(in_avx2, "angles" if name not in WITHOUT_ROTARY else None)
    needs_mkl(in_avx2, "attention" if attention == "sdpa" else None)
    differing, total, undescribed = in_avx2(live.compare_model, name, dtype, attention, shapes)
    assert differing == 0, f"of {total}"
    assert len(undescribed) == (name in WITH_LOGARITHM)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, HALVES[i % 2]) for i, kind in enumerate([*models.ENCODERS, *models.DECODERS])],
    ids=str,
)
def test_tiny_models(in_avx2, kind, dtype):
    assert_model_is_equal(in_avx2, kind, dtype, "eager", [(1, 7), (2, 21)])


@pytest.mark.download
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("name", "attention", "shapes"),
    [
        (MINILM, "eager", [(1, 3), (1, 301), (3, 37)]),
        (MINILM, "sdpa", [(1, 13), (1, 301), (3, 37)]),
        (SMOLLM2, "eager", [(1, 35), (2, 9)]),
    ],
    ids=["minilm", "minilm-sdpa", "smollm2"],
)
def test_real_models(in_avx2, name, dtype, attention, shapes):
    assert_model_is_equal(in_avx2, name, dtype, attention, shapes)


@pytest.mark.download
def test_the_example():
    example = Path(__file__).parents[3] / "examples/torch_cpu.py"
    lines = run_python(f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')", 600)
    assert [": 0 of " in line for line in lines.splitlines()] == [True, False, True, False]
