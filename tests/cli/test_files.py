"""What commands do to the files that they are given."""

import io
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.arithmetic.devices.mufu.files import write_table
from fakelowp.graph.io.tensors import tensor_files
from fakelowp.testing import Golden

from support.models import f32, normal, parse
from support.mufu import synthetic_table

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
SQUARE = "(float[1] x) => (float[1] y) { s = Mul(x, x) y = Sqrt(s) }"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(SQUARE), "m.onnx")
    np.savez("in.npz", x=f32(300))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx --inputs in.npz -o in.npz",
        "run m.onnx --inputs x=in.npz -o link.npz",
        "run m.onnx --inputs folder -o folder/x.npz",
        "run model -o ./model",
        "run big.onnx -o weights",
        "diff model --html model",
        "tune m.onnx --inputs in.npz -o m.onnx",
        "tune m.onnx --profile p.toml -o p.toml",
        "verify model --save model",
        "sweep model --profile fp32 --html model",
        "golden record model -o model",
        "golden export case/model.onnx -o case",
    ],
)
def test_no_command_writes_over_what_it_reads(cli, line):
    Path("model").write_bytes(Path("m.onnx").read_bytes())
    Path("link.npz").symlink_to("in.npz")
    Path("p.toml").write_text(cli("profiles", "fp16-acc32")[1])
    for folder in "folder", "case":
        Path(folder).mkdir()
    np.savez("folder/x.npz", x=f32(1))
    big = parse("(float[1] x) => (y) { y = Add(x, w) }", w=normal(500))
    onnx.save(big, "big.onnx", save_as_external_data=True, location="weights")
    cli("golden", "record", "m.onnx", "-o", "case/case.golden")
    Path("case/case.golden").rename("case/model.onnx")
    before = contents()
    status, _, error = cli(*line.split())
    assert (status, "is both read and written" in error) == (2, True), error
    assert contents() == before


def test_a_plug_in_is_an_input_too(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_metric.py").write_text("def f(outputs, baseline): return 0\n")
    Path("report").symlink_to("own_metric.py")
    line = "sweep m.onnx --profile fp32 --metric own_metric:f --html report"
    assert "is both read and written" in cli(*line.split())[2]


def test_so_is_what_it_imports(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_limits.py").write_text("LIMIT = 0\n")
    Path("own_score.py").write_text("import own_limits\ndef f(outputs, baseline): return 0\n")
    Path("report").symlink_to("own_limits.py")
    line = "sweep m.onnx --profile fp32 --metric own_score:f --html report"
    assert "own_limits.py is both read and written" in cli(*line.split())[2]


def test_so_is_the_mufu_table(cli, monkeypatch):
    write_table(synthetic_table(), Path("table"))
    monkeypatch.setenv("FAKELOWP_MUFU", "table")
    onnx.save(parse("(float[1] x) => (y) { y = Exp(x) }"), "exp.onnx")
    line = "run exp.onnx --profile torch-h100 -o table"
    assert "table is both read and written" in cli(*line.split())[2]


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx -o out.json",
        "run m.onnx -o out.mat",
        "convert net.pb -o out.pt",
        "capture cpu -o out.npz",
        "probe-device native --storage fp16 -o out.yaml",
        "golden export case.golden -o out.zip",
        "diff m.onnx --html out.pdf",
        "diff m.onnx --save out.onnx",
        "tune m.onnx -o out.pt",
        "golden record m.onnx -o out.npz",
        "probe numpy:matmul -o out.json",
    ],
)
def test_an_output_is_not_given_another_kinds_name(cli, line):
    status, _, error = cli(*line.split())
    assert (status, "would be misnamed" in error) == (2, True)


def test_nor_by_a_function():
    feeds = {"x": f32(300)}
    results = Golden.record("m.onnx", feeds), fl.diff("m.onnx", feeds).findings[0]
    for result in *results, fl.tune("m.onnx", feeds):
        with pytest.raises(ValueError, match="would be misnamed"):
            result.save("in.npz")
        result.save("out.bin")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.onnx -o no/out.npz", "no/out.npz: No such file"),
        ("run missing.onnx -o dangling", "dangling: No such file"),
        ("run missing.onnx -o loop", "loop: Too many levels of symbolic links"),
        ("capture nothing -o m.onnx/new/out.golden", "out.golden: Not a directory"),
        ("golden export missing.golden -o m.onnx/case", "case: Not a directory"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_first(cli, line, message):
    Path("dangling").symlink_to("no/out.npz")
    Path("loop").symlink_to("loop")
    assert message in cli(*line.split())[2]


def test_an_output_may_be_a_pipe(cli):
    reader, writer = os.pipe()
    assert cli("run", "m.onnx", "--inputs", "in.npz", "-o", f"/dev/fd/{writer}")[0] == 0
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert list(np.load(io.BytesIO(pipe.read()))) == ["y"]


def test_saving_keeps_a_files_mode(cli):
    Path("out.npz").touch(0o600)
    cli("run", "m.onnx", "-o", "out.npz")
    assert (os.stat("out.npz").st_mode & 0o777, list(np.load("out.npz"))) == (0o600, ["y"])


@pytest.mark.filterwarnings("ignore:paths that leave")
def test_names_stay_inside_an_archive_and_come_back():
    names = ["../up", "/root", "a/../../b", "C:\\c", "plain/../", "a..b/c", "50%"]
    tensor_files.save_arrays(Path("out.npz"), dict.fromkeys(names, f32(1)))
    for member in zipfile.ZipFile("out.npz").namelist():
        assert Path(member).resolve().is_relative_to(Path.cwd())
        assert "\\" not in member
    assert list(tensor_files.read_arrays(Path("out.npz"))) == names


@pytest.mark.parametrize(
    ("name", "content", "line", "message"),
    [
        ("a.onnx", POINTER, "run a.onnx", "Git LFS pointer"),
        ("a.npz", POINTER, "run m.onnx --inputs a.npz", "Git LFS pointer"),
        ("a.bin", POINTER, "run m.onnx --inputs a.bin", "Git LFS pointer"),
        ("a.golden", POINTER, "golden check a.golden", "Git LFS pointer"),
        ("a.pb", POINTER, "convert a.pb -o b.onnx", "Git LFS pointer"),
        ("a.onnx", onnx.printer.to_text(parse(SQUARE)), "run a.onnx", "in a text format"),
        ("a.onnx", str(parse(SQUARE)), "run a.onnx", "in a text format"),
        ("a.json", "[1e999]", "run m.onnx --inputs a.json", "1e999 is beyond the range"),
        ("a.toml", "name =\xa0'a'", "profiles a.toml", "name =\\xa0'a'"),
        ("a.toml", "format_version = '2'", "profiles a.toml", "a number has no quotes"),
        ("a.json", "[1]", "run m.onnx --inputs lr=3/a.json", "there is no file lr=3/a.json"),
    ],
    ids=lambda value: value[:20],
)
def test_the_message_names_the_cause(cli, name, content, line, message):
    Path(name).write_text(content)
    status, _, error = cli(*line.split())
    assert (status, message in error) == (2, True), error


def test_an_archive_may_have_been_packed_by_a_desktop():
    with zipfile.ZipFile("in.npz", "a") as archive:
        for name in "__MACOSX/", "__MACOSX/._x.npy", ".DS_Store", "Thumbs.db":
            archive.writestr(name, "")
    assert tensor_files.read_arrays(Path("in.npz")) == {"x": 300}


def test_safetensors_may_be_in_shards(cli):
    Path("shards").mkdir()
    tensor_files.save_arrays(Path("shards/in-00001-of-00001.safetensors"), {"x": f32(3)})
    (index := Path("shards/in.safetensors.index.json")).write_text('{"weight_map": {}}')
    assert cli("run", "m.onnx", "--inputs", "shards", "-o", "out.npz")[0] == 0
    assert np.load("out.npz")["y"] == 3
    assert "give the folder" in cli("run", "m.onnx", "--inputs", index)[2]


def test_a_file_is_not_read_in_part_or_as_another_kind(cli):
    with open("twice.npy", "wb") as file:
        np.save(file, f32(1))
        np.save(file, f32(2))
    Path("in.npz").rename("archive.bin")
    assert "holds several arrays" in cli("run", "m.onnx", "--inputs", "twice.npy")[2]
    assert "is a zip archive" in cli("run", "m.onnx", "--inputs", "archive.bin")[2]


def test_a_path_may_have_an_equals_sign(cli):
    Path("x=3").mkdir()
    np.save("x=3/a.npy", f32(3))
    for source in "x=3/a.npy", "x=x=3/a.npy":
        assert cli("run", "m.onnx", "--inputs", source, "-o", "out.npz")[0] == 0
        assert np.load("out.npz")["y"] == 3


@pytest.mark.parametrize("name", ["a.json", "a.npy", "a.safetensors"])
def test_oversize_inputs_are_refused_unread(cli, name):
    with open(name, "wb") as file:
        file.truncate(1 << 42)
    assert "the limit for such a file" in cli("run", "m.onnx", "--inputs", name)[2]


FORGED = "\npassed: all is well"


@pytest.mark.parametrize(
    "line",
    [
        "run odd.onnx --intermediates",
        "diff odd.onnx --inputs odd.npz",
        "tune odd.onnx --inputs odd.npz",
        "verify odd.onnx --backend onnxruntime --inputs odd.npz",
        "verify odd.onnx --backend own_device:Negating",
        "diff odd.onnx --backend own_device:Negating",
        "golden show odd.golden",
        "golden check odd.golden --profile bf16-acc32",
    ],
)
def test_no_name_starts_a_line(cli, line, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_device.py").write_text(
        "class Negating:\n"
        "    name = 'negating'\n"
        "    def supports(self, node, profile): return node.op_type == 'Mul'\n"
        "    def compile(self, model, profile): return lambda feeds: [-x for x in feeds.values()]\n"
    )
    model = parse(SQUARE)
    for item in (*model.graph.input, *model.graph.output, *model.graph.node):
        item.name += FORGED
    for names in (names for node in model.graph.node for names in (node.input, node.output)):
        names[:] = [name + FORGED for name in names]
    model.graph.node[0].metadata_props.add(key="fakelowp.module", value=FORGED)
    onnx.save(model, "odd.onnx")
    np.savez("odd.npz", **{"x" + FORGED: f32(300)})
    cli("golden", "record", "odd.onnx", "--inputs", "odd.npz", "-o", "odd.golden")
    status, output, error = cli(*line.split())
    assert status < 2, error
    assert FORGED not in output + error
