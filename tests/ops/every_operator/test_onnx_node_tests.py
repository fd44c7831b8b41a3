"""All of ONNX's node tests under `fp32`, without `strict`, so that the host is judged too.

`pytest -s` prints the count that docs/operators.md gives.
"""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import fakelowp as fl
from fakelowp.errors import HostFallbackWarning, ModelError, Unsupported

# By a pattern of names, why our result differs from the test's.
MISSES = {
    "cast(like)?_FLOAT(16)?_to_U?INT[24]": (
        "Out of range, which ONNX leaves open. We keep the low bits, like onnxruntime."
    ),
    "small_log_probability.*expanded": "Spelled out, it needs 1 + 3e-8 to be a float32.",
    "test_bernoulli": "It expects the draws of NumPy's generator.",
    "attention_4d_causal_fp16": "A few results differ by one ulp of fp16, and it allows less.",
    "dft_inverse": "It expects 2e-7 of its own rounding noise, where the result is 0.",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts what hangs over the end in the divisor; onnxruntime and PyTorch do not."
    ),
    "log1p_near_negative_one_float64": "`fp32` stores float64 as float32, where the input is -1.",
}
REFUSALS = {
    "test_(adagrad|adam|(nesterov_)?momentum|flexattention)": "ONNX's preview domains.",
    "image_decoder": "onnxruntime lacks it.",
    "test_scan_sum$": "onnx cannot convert the Scan of opset 8.",
    "strnormalizer": "onnxruntime needs the locale en_US, which a machine may lack.",
}
TWO_ULPS_OF_BF16 = 2**-6  # What ONNX's own runner allows.


def as_value(given):
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    return list(map(as_value, given)) if isinstance(given, list) else given


def assert_agrees(found, wanted, case):
    if wanted is None or isinstance(wanted, list):
        assert type(found) is type(wanted)
        for pair in zip(found or (), wanted or (), strict=True):
            assert_agrees(*pair, case)
        return
    found, wanted = np.asarray(found), np.asarray(wanted)
    if wanted.dtype.kind in "OU":
        np.testing.assert_array_equal(found.astype(object), wanted.astype(object), strict=True)
        return
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind in "biuc" or "int" in wanted.dtype.name:
        np.testing.assert_array_equal(found, wanted)
    else:
        rtol = max(case.rtol, TWO_ULPS_OF_BF16) if wanted.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol, case.atol)


def outcome(case):
    """What became of it, and any message. Only a Session that does not open has refused."""
    try:
        with warnings.catch_warnings(action="ignore", category=HostFallbackWarning):
            session = fl.Session(case.model, profile="fp32")
    except (Unsupported, ModelError) as error:
        return "refused", str(error)
    try:
        for inputs, outputs in case.data_sets:
            feeds = dict(zip(session.input_names, map(as_value, inputs), strict=True))
            assert_agrees(session.run(None, feeds), as_value(list(outputs)), case)
    except (AssertionError, ValueError, TypeError) as error:
        return "missed", f"{type(error).__name__}: {error}"
    return "on the host" if session.host_nodes else "emulated", ""


@pytest.fixture(scope="module")
def outcomes():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = {case.name: outcome(case) for case in cases}
    print(len(found), Counter(kind for kind, _ in found.values()))
    return found


@pytest.mark.parametrize(("kind", "listed"), [("missed", MISSES), ("refused", REFUSALS)])
def test_whatever_does_not_pass_is_listed_with_its_reason(outcomes, kind, listed):
    found = {name: message for name, (its, message) in outcomes.items() if its == kind}
    unlisted = [name for name in found if not re.search("|".join(listed), name)]
    assert {name: found[name][:300] for name in unlisted} == {}


def test_each_listed_miss_is_one(outcomes):
    missed = " ".join(name for name, (kind, _) in outcomes.items() if kind == "missed")
    assert [pattern for pattern in MISSES if not re.search(pattern, missed)] == []


def test_only_strings_classical_models_and_float64_need_the_host(outcomes):
    expected = "tfidf|string|strnormalizer|regex|ai_onnx_ml|float16_large_sum_expanded"
    on_host = [name for name, (kind, _) in outcomes.items() if kind == "on the host"]
    assert [name for name in on_host if not re.search(expected, name)] == []
    assert len(outcomes) > 2200
