"""Files that fakelowp 0.1.0 wrote keep their meaning."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from released.write_files import CASES, FOLDER, HOST_CASES, run_caffe2, wave

import fakelowp as fl
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import core
from fakelowp.testing import Golden, assert_same_bits
from fakelowp.testing.golden.fixture import GoldenFixture

from support.backends import Delegating
from support.models import parse, run

each_case = pytest.mark.parametrize("name", CASES)
on_the_host = pytest.mark.filterwarnings("ignore::fakelowp.HostFallbackWarning")

LEGACY_FP32 = replace(fl.get_profile("fp32"), legacy=True)
LSTM_INPUTS = {"x": wave(3, 5, 4), "w": wave(1, 8, 4), "r": wave(1, 8, 2)}


def recorded(name):
    return Golden.load(FOLDER / f"{name}.golden").outputs["y"]


@each_case
def test_the_files_are_of_version_1_and_version_2_means_something_else(name):
    case = CASES[name]
    for suffix in ".golden", ".onnx":
        assert b"format_version = 1" in (FOLDER / name).with_suffix(suffix).read_bytes()
    today = run(case.model, case.feeds, profile=case.profile, keep_fp32=case.keep_fp32)
    assert not fl.compare(today, recorded(name)).ok


@pytest.mark.parametrize("name", [*CASES, *HOST_CASES, "chip"])
def test_a_golden_file_replays_also_when_saved_again(name, backend, tmp_path):
    golden = Golden.load(FOLDER / f"{name}.golden")
    golden.save(tmp_path / "again.golden")
    again = Golden.load(tmp_path / "again.golden")
    assert again.to_bytes() == golden.to_bytes()
    assert [file.check(backend).status for file in (golden, again)] == ["passed"] * 2


@each_case
def test_a_golden_file_replays_on_anothers_backend_and_when_exported(name, tmp_path):
    golden = Golden.load(FOLDER / f"{name}.golden")
    assert golden.check(Delegating(*(node.op_type for node in golden.model.graph.node))).ok
    golden.export(tmp_path)
    y = run(tmp_path / "model.onnx", golden.inputs, profile=tmp_path / "profile.toml")
    assert_same_bits(y, recorded(name))


@each_case
def test_an_offloaded_model_replays(name, backend, tmp_path):
    path, feeds = FOLDER / f"{name}.onnx", CASES[name].feeds
    onnx.save(onnx.load(path), tmp_path / "again.onnx")
    assert_same_bits(run(tmp_path / "again.onnx", feeds, backend=backend), recorded(name))
    Golden.record(path, feeds).save(tmp_path / "new.golden")
    golden = Golden.load(tmp_path / "new.golden")
    assert_same_bits(golden.outputs["y"], recorded(name))
    assert golden.check(backend).ok
    assert fl.verify(path, feeds).ok


@on_the_host
@pytest.mark.parametrize("name", HOST_CASES)
def test_the_host_nodes_of_an_offloaded_model_keep_their_bits(name, backend):
    session = fl.Session(FOLDER / f"{name}.onnx", backend=backend)
    assert_same_bits(session.run(["y"], HOST_CASES[name].feeds)[0], recorded(name))


# No file can stand for these: their bits depend on the CPU.
@on_the_host
@pytest.mark.parametrize(
    "call", ["LSTM<hidden_size = 2>(x, w, r)", "LRN<size = 3, alpha = 0.5>(image)", "DFT(image)"]
)
def test_a_legacy_profile_gives_the_evaluators_bits(call):
    model = parse(f"() => (y) {{ y = {call} }}", image=wave(1, 7, 9, 1), **LSTM_INPUTS)
    (wanted,) = ReferenceEvaluator(model).run(None, {})
    assert_same_bits(run(model, {}, profile=LEGACY_FP32), wanted)


@on_the_host
@pytest.mark.parametrize(
    ("call", "opset"),
    [
        ("LSTM<hidden_size = 2, clip = 0.1>(x, w, r)", 21),
        ("LSTM<hidden_size = 2, input_forget = 1>(x, w, r)", 21),
        ('LSTM<hidden_size = 2, activations = ["Tanh", "Relu", "Relu"]>(x, w, r)', 21),
        ('LSTM<hidden_size = 2>(x, w, r, "", lengths)', 21),
        ("Hardmax(x)", 11),
        ("RoiAlign(image, box, first)", 13),
        ("QLinearConv(codes, one, zero, filters, scales, zero, one, zero)", 21),
    ],
)
def test_a_legacy_profile_does_not_keep_the_evaluators_mistakes(call, opset):
    constants = {
        **LSTM_INPUTS,
        "lengths": np.int32([1, 2, 3, 1, 2]),
        "image": wave(1, 1, 4, 4),
        "box": np.float32([[0, 0, 2, 3]]),
        "first": np.array([0]),
        "codes": np.uint8([[[1, 2, 3]]]),
        "filters": np.uint8([[[4]], [[5]]]),
        "scales": np.float32([1, 2]),
        "one": np.array(1, np.float32),
        "zero": np.array(0, np.uint8),
    }
    model = parse(f"() => (y) {{ y = {call} }}", opset=opset, **constants)
    assert_same_bits(run(model, {}, profile=LEGACY_FP32), run(model, {}, profile="fp32"))


def test_an_offloaded_caffe2_net_replays():
    core.GlobalInit(["caffe2", "--glow_global_fp16=1"])
    net = caffe2_pb2.NetDef.FromString((FOLDER / "caffe2.pb").read_bytes())
    assert [op.type for op in net.op] == ["Onnxifi"]
    assert_same_bits(run_caffe2(net), np.load(FOLDER / "caffe2.npy"))


@each_case
def test_the_fixture_passes_with_the_profiles_name_and_can_upgrade(name, tmp_path):
    case, path = CASES[name], tmp_path / f"{name}.golden"
    shutil.copy(FOLDER / path.name, path)

    def golden(update, profile=case.profile):
        fixture = GoldenFixture(tmp_path / name, update)
        return fixture(case.model, case.feeds, profile=profile, keep_fp32=case.keep_fp32)[0]

    assert_same_bits(golden(update=False), recorded(name))
    assert path.read_bytes() == (FOLDER / path.name).read_bytes()
    with pytest.raises(AssertionError, match="differs in its profile"):
        golden(update=False, profile="fp16-acc16")
    today = run(case.model, case.feeds, profile=case.profile, keep_fp32=case.keep_fp32)
    for update in True, False:
        assert_same_bits(golden(update), today)


def test_the_fixture_tells_a_file_of_version_2_from_a_profile_of_version_1(tmp_path):
    case, profile = CASES["epilogue"], fl.get_profile("fp16-acc32")
    GoldenFixture(tmp_path / "a", True)(case.model, case.feeds, profile=profile)
    with pytest.raises(AssertionError, match="differs in its profile"):
        GoldenFixture(tmp_path / "a", False)(
            case.model, case.feeds, profile=replace(profile, legacy=True)
        )


@pytest.mark.parametrize(
    ("file", "name", "result"), [("h100-fp16", "island", "island"), ("chip", "product", "chip")]
)
def test_a_profile_file_keeps_its_meaning_also_when_printed_again(
    file, name, result, cli, tmp_path
):
    (tmp_path / "again.toml").write_text(cli("profiles", FOLDER / f"{file}.toml")[1])
    case = CASES[name]
    for path in FOLDER / f"{file}.toml", tmp_path / "again.toml":
        assert_same_bits(run(case.model, case.feeds, profile=path), recorded(result))
        assert_same_bits(run(fl.offload(case.model, profile=path), case.feeds), recorded(result))


def test_a_new_format_version_upgrades_a_profile_file(tmp_path):
    text = (FOLDER / "h100-fp16.toml").read_text()
    (tmp_path / "new.toml").write_text(text.replace("format_version = 1", "format_version = 2"))
    case = CASES["island"]
    assert_same_bits(
        run(case.model, case.feeds, profile=tmp_path / "new.toml"),
        run(case.model, case.feeds, profile="h100"),
    )


def test_the_command_line_checks_them(cli):
    assert cli("golden", "check", FOLDER)[0] == 0
