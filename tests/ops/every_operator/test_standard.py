"""Every registered operator: native against the reference, and the reference against others."""

from functools import partial

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.kernels import native
from fakelowp.kernels.protocol import Kernels
from fakelowp.ops.core.catalog import OPERATORS
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.cases import operator_names

from support.models import f32, parse

STANDARD = sorted(name for domain, name in OPERATORS if not domain)
ONNXRUNTIME_OPSET = 28


def test_every_operator_is_in_the_sweep():
    assert set(operator_names()) == {entry.name for entry, *_ in OPERATORS.values()}


@pytest.fixture
def native_calls(monkeypatch):
    """A list that grows with each call of a native kernel."""
    calls = []

    def spy(name, kernel, *arguments, **options):
        calls.append(name)
        return kernel(*arguments, **options)

    for name in vars(Kernels):
        if not name.startswith("_"):
            monkeypatch.setattr(native, name, partial(spy, name, getattr(native, name)))
    return calls


def sweep(name, profile):
    result = fl.verify(profile=profile, operators=[name], examples=8, seed=1)
    assert [row.status for row in result.rows] == ["passed"], result


@pytest.mark.parametrize("name", operator_names())
def test_native_matches_reference(name, native_calls):
    for profile in "fp32", "fp16-acc32", "bf16-acc16", "nnpi":
        sweep(name, profile)
    if not native_calls:
        pytest.skip("it calls no kernel, so both backends run the same code")


def test_kernel_calls_are_observed(native_calls):
    sweep("Transpose", "fp16-acc32")
    assert not native_calls
    sweep("MatMul", "fp16-acc32")
    assert "dot" in native_calls


def test_reference_matches_onnxruntime():
    released = [name for name in STANDARD if onnx.defs.has(name, ONNXRUNTIME_OPSET)]
    result = fl.verify(backend="onnxruntime", operators=released, examples=15)
    others = {row.name: row.status for row in result.rows if row.status != "passed"}
    assert others == {"Bernoulli": "unsupported", "SwiGLU": "unsupported"}, result


def run(text, backend="native", profile="fp16-acc32", **feeds):
    session = fl.Session(parse(text), profile=profile, backend=backend, strict=True)
    return session.run(None, feeds)[0]


@pytest.mark.parametrize(
    ("op", "ufunc"),
    {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}.items(),
)
def test_arithmetic_matches_numpy_float16(op, ufunc, rng, backend):
    a, b = rng.standard_normal((2, 1000), np.float32)
    result = run(f"(float[n] a, float[n] b) => (y) {{ y = {op}(a, b) }}", backend, a=a, b=b)
    assert_same_bits(result, ufunc(a.astype(np.float16), b.astype(np.float16)))


def test_a_composite_operator_rounds_its_result_once(backend):
    text = "(float[1] a, float[1] b) => (y) { y = Sum(a, b, b) }"
    assert run(text, backend, a=f32(2048.5), b=f32(1)) == 2050


def test_gemm_adds_its_bias_in_float32(backend):
    text = "(float[1, 2] a, float[2, 1] b, float[1] c) => (y) { y = Gemm(a, b, c) }"
    assert run(text, backend, a=f32([2048, 1]), b=f32([1], [1]), c=f32(1)) == 2050


def test_moving_data_never_rounds(backend):
    x = f32([1e-30, 1 + 2**-20, 1e30])
    text = "(float[1, 3] x) => (y) { t = Transpose(x) y = Concat<axis = 1>(t, t) }"
    assert_same_bits(run(text, backend, x=x), np.repeat(x.T, 2, axis=1))


def test_integers_are_never_rounded(backend):
    x = np.array([2**40 + 1, -7])
    text = "(int64[2] x) => (y) <int64 two = {2}> { s = Add(x, two) y = Div(s, two) }"
    assert run(text, backend, x=x).tolist() == [2**39 + 1, -2]


def test_other_float_dtypes_keep_their_dtype_and_round_once(backend):
    result = run("(double[1] x) => (y) { y = Relu(x) }", backend, x=np.array([1 + 2**-11 + 2**-30]))
    assert (result.dtype, result[0]) == (np.float64, 1 + 2**-10)


def test_casts_round_once_and_saturate_integers():
    text = "(int64[1] x) => (y) { y = Cast<to = 1>(x) }"
    assert run(text, profile="fp32", x=np.array([2**60 + 2**36 + 1])) == 2**60 + 2**37
    result = run("(float[4] x) => (y) { y = Cast<to = 3>(x) }", x=f32(np.nan, np.inf, -300, -1.9))
    assert result.tolist() == [0, 127, -128, -1]


def test_an_integer_to_a_float_power_is_exact_where_it_can_be(backend):
    x = np.array([3, 7, 3, -3, 3**34, 2, 2, -1, 10, -10, -8])
    y = f32(17, 11, 39, 39, 0.5, 2.5, -1, 101, 30, 31, 0.5)
    result = run("(int64[n] x, float[n] e) => (y) { y = Pow(x, e) }", backend, x=x, e=y)
    whole = [3**17, 7**11, 3**39, -(3**39), 3**17]
    assert result.tolist() == [*whole, 5, 0, -1, 2**63 - 1, -(2**63), 0]
