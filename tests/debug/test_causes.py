"""Failures beyond the classic ones: who is blamed, and for what."""

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.testing import Golden

from support.backends import Toy
from support.fragile_models import FAILURES
from support.models import f32, mlp, normal, parse

pytestmark = pytest.mark.filterwarnings("ignore::fakelowp.HostFallbackWarning")

RMS, LARGE = FAILURES["rms"].body, FAILURES["rms"].x
RAMP = np.arange(400, dtype=np.float32)
CONSTANTS = {"k": f32(0.7), "last": f32(2999), "table": np.arange(3000, dtype=np.float32) % 7}
LOOK_UP = "at = Mul(x, last) i = Cast<to = 7>(at) y = Gather(table, i)"


def model_of(body, dtype="float"):
    return parse(f"({dtype}[n] x) => (y) {{ {body} }}", **CONSTANTS)


def blamed(result):
    return [(finding.node, finding.cause) for finding in result.findings]


@pytest.mark.parametrize(
    ("body", "x", "options", "expected"),
    [
        (RMS, f32(1e-4, 1e-4, 2e-4, 0), {}, ("square", "underflow")),
        (RMS, f32(1e-4, 1e-4, 2e-4, 1e-7), {}, ("square", "underflow")),
        (RMS, LARGE, {"keep_fp32": ["square", "mean"]}, ("mean", "overflow")),
        ("s = ReduceSumSquare(x) r = Sqrt(s) y = Div(x, r)", LARGE, {}, ("s", "overflow")),
        (
            "s = Shape(x) e = ConstantOfShape<value = float[1] {1e-12}>(s) y = Div(x, e)",
            f32(0, 0),
            {},
            ("e", "underflow"),
        ),
        ("a = Mul(x, k) b = Relu(a) c = Neg(b) y = Sin(c)", RAMP, {}, ("a", "rounding")),
        ("a = Relu(x) y = Sin(a)", RAMP * f32(0.7), {}, ("x", "rounding")),
        (LOOK_UP, f32(0, 0.5, 1), {}, ("at", "rounding")),
        (
            "y = MatMul(x, table)",
            np.full(3000, 1e-4, "f4"),
            {"profile": "h100-e4m3"},
            ("y", "underflow"),
        ),
    ],
)
def test_the_only_finding(body, x, options, expected):
    assert blamed(fl.diff(model_of(body), {"x": x}, **options)) == [expected]


def test_an_index_that_rounding_sends_out_of_range_is_repaired():
    model, feeds = model_of(LOOK_UP), {"x": f32(0, 0.5, 1)}
    assert "index 3000 is out of bounds" in str(fl.diff(model, feeds))
    assert fl.tune(model, feeds).keep_fp32 == ["at", "i"]


def test_a_model_that_declares_float16_has_a_float32_baseline(tmp_path):
    model, feeds = model_of(RMS, "float16"), {"x": LARGE.astype(np.float16)}
    result = fl.diff(model, feeds)
    assert blamed(result) == [("square", "overflow")]
    result.findings[0].save(tmp_path / "square.golden")
    assert np.isinf(Golden.load(tmp_path / "square.golden").outputs["square"]).all()
    assert fl.tune(model, feeds).keep_fp32 == ["square", "mean", "root"]
    assert fl.diff(model, {"x": np.float16([1, 2, 3])}).ok


def test_a_baseline_that_overflows_is_pointed_out():
    result = fl.diff(model_of(RMS), {"x": LARGE}, profile="bf16-acc32", against="fp16-acc32")
    assert "itself overflows at node 'square'" in result.remarks[0]


def test_tune_does_not_lean_on_what_an_offloaded_model_keeps():
    offloaded = fl.offload(model_of(RMS), keep_fp32=["square"])
    assert fl.tune(offloaded, {"x": LARGE}).keep_fp32 == ["square", "mean", "root"]


def test_a_backend_that_returns_the_wrong_shape():
    class Clipping(Toy):
        def compile(self, model, profile):
            run = super().compile(model, profile)
            return lambda feeds: [y[:, 1:] for y in run(feeds)]

    first = fl.diff(mlp(), {"x": normal(3, 24)}, backend=Clipping()).findings[0]
    assert (first.cause, "the shape" in first.values) == ("mismatch", True)


def test_a_pool_that_stalls_is_an_accumulation():
    stalling = fl.Profile(
        "p", "fp16", fl.Chain("fp16"), sums=fl.orders.Sequential(accumulator="fp16")
    )
    model = parse("(float[1, 1, 64, 64] x) => (y) { p = GlobalAveragePool(x) y = Mul(p, p) }")
    (finding,) = fl.diff(
        model, {"x": np.ones((1, 1, 64, 64), np.float32)}, profile=stalling
    ).findings
    assert (finding.node, finding.cause) == ("p", "accumulation")


def test_overflows_that_mask_each_other():
    model = parse(
        """(float[4] x) => (y) {
        s1 = Mul(x, x) m1 = ReduceMean(s1) r1 = Sqrt(m1) n = Div(x, r1) u = Mul(n, gain)
        h = Add(x, u) s2 = Mul(h, h) m2 = ReduceMean(s2) r2 = Sqrt(m2) y = Div(h, r2) }""",
        gain=f32(15000),
    )
    assert blamed(fl.diff(model, {"x": f32(40000, 1, 2, 3)})) == [("h", "overflow")]


@pytest.mark.parametrize(
    ("dtype", "to", "profile"), [("float", 1, "bf16-acc32"), ("bfloat16", 16, "h100")]
)
def test_a_cast_of_positions_from_a_shape(dtype, to, profile):
    model = parse(
        f"""({dtype}[n] x) => (y) {{
        shape = Shape(x) length = Squeeze(shape) counted = Range(zero, length, one)
        positions = Cast<to = {to}>(counted) angles = Mul(positions, x) y = Cos(angles) }}""",
        opset=22,
        zero=np.int64(0),
        one=np.int64(1),
    )
    feeds = {"x": np.full(3000, 0.75, dtype.replace("float", "float32") if to == 1 else dtype)}
    result = fl.diff(model, feeds, profile=profile)
    assert blamed(result) == [("positions", "rounding")]
    assert "only up to 256" in result.findings[0].values
    assert fl.diff(model, feeds, profile=profile, keep_fp32=result.keep_fp32).ok


def test_a_row_that_underflows_is_charged_to_the_first_node_that_loses_it():
    model = parse(
        "(float[2, 8] x) => (y) { square = Mul(x, x) total = ReduceSum(square, last)"
        " root = Sqrt(total) y = Div(x, root) }",
        last=np.int64([-1]),
    )
    x = normal(2, 8) * f32(1, 1e-4)[:, None]
    assert blamed(fl.diff(model, {"x": x})) == [("square", "underflow")]


def test_digits_lost_among_the_subnormals_are_an_underflow():
    x = f32(1.03, 1.07, 0.91, 0.97) * f32(8e-4)  # The squares are about ten of the least steps.
    assert blamed(fl.diff(model_of(RMS), {"x": x}, rtol=1e-3)) == [("square", "underflow")]


def test_two_faults_are_both_named():
    model = parse(
        f"(float[4] x, float[400] t) => (y, z) {{ {RMS} a = Mul(t, k) z = Sin(a) }}", k=f32(0.7)
    )
    result = fl.diff(model, {"x": LARGE, "t": RAMP})
    assert blamed(result) == [("square", "overflow"), ("a", "rounding")]


def test_the_search_is_short_when_every_node_adds_a_little(monkeypatch):
    from fakelowp.debug.analysis.paired_run import PairedRun

    runs, outputs = [], PairedRun.outputs
    monkeypatch.setattr(PairedRun, "outputs", lambda *given: runs.append(1) or outputs(*given))
    steps = " ".join(f"v{i + 1} = Add(v{i}, little)" for i in range(256))
    model = parse(f"(float[64] v0) => (v256) {{ {steps} }}", little=f32(0.0013))
    result = fl.diff(model, {"v0": 2 + normal(64) / 10})
    assert {finding.cause for finding in result.findings} == {"rounding"}
    assert "is not enough" in str(result)
    assert len(runs) < 120
