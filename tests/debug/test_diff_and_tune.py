import dataclasses
import json
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.debug.analysis.paired_run import open_run
from fakelowp.debug.analysis.survey import survey
from fakelowp.testing import Golden, assert_same_bits, strategies

from support.backends import Toy
from support.fragile_models import FAILURES
from support.models import f32, mlp, normal, padded_tokens, parse

RMS = FAILURES["rms"]
every_failure = pytest.mark.parametrize(
    ("name", "buried"), [(n, b) for n in FAILURES for b in (False, True)]
)


@every_failure
def test_the_first_finding(name, buried):
    case = FAILURES[name]
    result = fl.diff(case.model(buried), case.feeds(buried), profile=case.profile)
    first = result.findings[0]
    assert (first.node in case.culprits.split(), first.cause) == (True, case.cause), result
    assert not buried or "huge" in [note.node for note in result.notes]


def assert_repaired(model, feeds, profile, share, drops_checked=12):
    expected = fl.Session(model, profile="fp32").run(None, feeds)[0]
    atol = share * abs(expected).max()

    def meets(kept):
        return np.allclose(
            fl.Session(model, profile=profile, keep_fp32=kept).run(None, feeds)[0],
            expected,
            0,
            atol,
        )

    result = fl.tune(model, feeds, profile=profile, rtol=0, atol=atol)
    print(result)
    assert meets(result.keep_fp32)
    assert not any(
        meets([n for n in result.keep_fp32 if n != name])
        for name in result.keep_fp32[:drops_checked]
    )
    assert result.runs <= 20 + 2 * len(result.keep_fp32)
    return result, expected, atol


@every_failure
def test_tune_repairs_it_and_onnxruntime_runs_the_result(name, buried):
    case = FAILURES[name]
    result, expected, atol = assert_repaired(
        case.model(buried), case.feeds(buried), case.profile, 0.01
    )
    onnx.checker.check_model(mixed := result.to_onnx(), full_check=True)
    assert not buried or onnx.TensorProto.FLOAT16 in [
        tensor.data_type for tensor in mixed.graph.initializer
    ]
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(mixed.SerializeToString()).run(None, case.feeds(buried))[0],
        expected,
        0,
        2 * atol,
    )


def test_a_victim_has_no_error_of_its_own():
    rows = {row.node: row for row in fl.diff(RMS.model(), RMS.feeds()).nodes}
    assert (rows["square"].own, rows["mean"].own, rows["mean"].accumulated) == (np.inf, 0, np.inf)


@given(strategies.graphs(), st.sampled_from(["fp16-acc32", "nnpi", "h100-e4m3"]))
@settings(max_examples=30)
def test_observing_changes_no_bit(case, profile):
    observed = survey(open_run(case.model, profile, None), case.feeds, thorough=True).tested
    assert_same_bits(
        list(observed.values()), fl.Session(case.model, profile=profile).run(None, case.feeds)
    )


def test_observing_keeps_fusions():
    model = parse(
        "(float[999] x) => (y) { t = Tanh(x) y = QuantizeLinear(t, s) }", s=np.float32(0.004)
    )
    observed = survey(open_run(model, "nnpi", None), feeds := {"x": normal(999)}).tested
    assert_same_bits(observed["y"], fl.Session(model, profile="nnpi").run(None, feeds)[0])


def test_a_backend_that_breaks_its_profile(tmp_path):
    feeds = {"x": normal(9, 24)}
    assert fl.diff(mlp(), feeds, backend=Toy()).ok
    (finding,) = fl.diff(mlp(), feeds, backend=Toy("truncate")).findings
    assert (finding.node, finding.cause) == ("h", "mismatch")
    finding.save(tmp_path / "h.golden")
    assert [
        Golden.load(tmp_path / "h.golden").check(Toy(fault)).ok for fault in (None, "truncate")
    ] == [True, False]


def test_tune_says_when_nothing_is_needed_or_nothing_helps():
    assert fl.tune(mlp(), {"x": normal(3, 24)}).keep_fp32 == []
    for result in (
        fl.tune(RMS.model(), {"x": f32(0, 0, 0, 0)}),
        fl.tune(RMS.model(), RMS.feeds(), expected={"y": f32(2, 2, 2, 2)}),
    ):
        assert (result.ok, str(result).startswith("no set can meet")) == (False, True)


def test_memory_does_not_grow_with_the_nodes():
    peaks, x = [], normal(400_009)
    for count in 10, 100:
        model = parse(
            f"(float[n] v0) => (v{count})"
            f" {{ {' '.join(f'v{i + 1} = Neg(v{i})' for i in range(count))} }}"
        )
        tracemalloc.start()
        fl.diff(model, {"v0": x[count:]})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2 * x.nbytes


def test_many_batches_on_a_dask_cluster():
    from distributed import Client

    batches, seen = [{"x": normal(4)}, RMS.feeds(), {"x": -normal(4)}], []
    with Client(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:
        options = {"executor": client.get_executor(), "progress": lambda *step: seen.append(step)}
        assert (
            fl.diff(RMS.model(), batches, **options).findings
            == fl.diff(RMS.model(), batches).findings
            != []
        )
        assert fl.tune(RMS.model(), batches, **options).keep_fp32 == ["square", "mean", "root"]
        assert [row.status for row in fl.verify(RMS.model(), batches, **options).rows] == [
            "passed"
        ] * 3
        assert fl.verify(operators=["Add", "Erf"], examples=6, **options).ok
    assert ("surveying", 2, 3) in seen


def test_a_sum_step_by_step():
    story = fl.explain(np.ones((2, 2050)), np.ones((2050, 3)), (1, 2), profile="fp16-acc16")
    assert (story.result, story.exact, story.steps[-1]) == (2048, 2050, (2049, 1, 2048, 2050, 1))
    a, b = normal(2, 3, 40), normal(40, 5)
    story = fl.explain(a, b, (1, 2, 4), profile="h100-fp16")
    assert ([step.k for step in story.steps], story.result) == (
        [0, 16, 32],
        fl.matmul(a, b, profile="h100-fp16")[1, 2, 4],
    )
    assert sum(step.lost for step in story.steps) == pytest.approx(
        story.exact - story.steps[-1].accumulator, rel=1e-6
    )


def test_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(FAILURES["ones"].model(), "m.onnx")
    np.savez("in.npz", **FAILURES["ones"].feeds())
    common = "m.onnx", "--inputs", "in.npz", "--profile", "fp16-acc16"
    assert cli("diff", *common[:3])[0] == 0
    status, output, _ = cli("diff", *common, "--json", "--save", "f.golden")
    assert (status, json.loads(output)["findings"][0]["cause"]) == (1, "accumulation")
    assert "accumulation" in cli("diff", *common)[1]
    assert cli("golden", "check", "f.golden")[0] == 0
    assert (
        "result 2048.0; exact 4096.0" in cli("explain", *common, "--node", "y", "--index", "0,0")[1]
    )
    assert cli("tune", *common, "-o", "mixed.onnx")[0] == 0
    assert cli("run", "mixed.onnx")[0] == 0


@pytest.mark.download
def test_minilm(minilm):
    healthy = fl.diff(minilm, padded_tokens())
    assert (healthy.findings, {note.cause for note in healthy.notes}) == (
        [],
        {"overflow", "underflow"},
    )
    profile = dataclasses.replace(fl.get_profile("fp16-acc32"), saturate_constants=False)
    first = fl.diff(minilm, padded_tokens(), profile=profile).findings[0]
    assert (first.op_type, first.cause, "-3.40282e+38" in first.values) == (
        "Constant",
        "overflow",
        True,
    )
    assert_repaired(minilm, padded_tokens(), profile, 0.01)


def causal_model(name):
    import torch
    import transformers

    from fakelowp.torch import to_onnx

    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, use_cache=False
    ).eval()
    feeds = {"input_ids": padded_tokens()["input_ids"][:1]}
    return to_onnx(model, feeds), feeds


@pytest.mark.download
def test_distilgpt2s_cube_overflows_harmlessly():
    result = fl.diff(*causal_model("distilbert/distilgpt2"))
    assert (
        result.findings,
        ("Pow", "overflow") in [(note.op_type, note.cause) for note in result.notes],
    ) == ([], True)


@pytest.mark.download
def test_smollm2():
    model, feeds = causal_model("HuggingFaceTB/SmolLM2-135M")
    first = fl.diff(model, feeds).findings[0]
    assert (first.op_type, first.cause, "norm" in first.module) == ("Pow", "overflow", True)
    assert_repaired(model, feeds, "fp16-acc32", 0.02, drops_checked=3)
