"""Files that fakelowp 0.1.0 wrote keep their meaning."""

import shutil
from dataclasses import replace

import onnx
import pytest
from released.write_files import CASES, FOLDER

import fakelowp as fl
from fakelowp.testing import Golden, assert_same_bits
from fakelowp.testing.golden.fixture import GoldenFixture

from support.backends import Delegating
from support.models import run

each_case = pytest.mark.parametrize("name", CASES)


def recorded(name):
    return Golden.load(FOLDER / f"{name}.golden").outputs["y"]


@each_case
def test_the_files_are_of_version_1_and_version_2_means_something_else(name):
    case = CASES[name]
    for suffix in ".golden", ".onnx":
        assert b"format_version = 1" in (FOLDER / name).with_suffix(suffix).read_bytes()
    today = run(case.model, case.feeds, profile=case.profile, keep_fp32=case.keep_fp32)
    assert not fl.compare(today, recorded(name)).ok


@pytest.mark.parametrize("name", [*CASES, "chip"])
def test_a_golden_file_replays_also_when_saved_again(name, backend, tmp_path):
    golden = Golden.load(FOLDER / f"{name}.golden")
    golden.save(tmp_path / "again.golden")
    again = Golden.load(tmp_path / "again.golden")
    assert again.to_bytes() == golden.to_bytes()
    assert [str(file.check(backend)) for file in (golden, again)] == ["the outputs match"] * 2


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
