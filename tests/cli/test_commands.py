import os
import shlex
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import mlp, normal, parse


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "m.onnx")
    np.savez("in.npz", x=normal(3, 24).astype(np.float64))
    np.savez("misnamed.npz", z=normal(3, 24))
    np.savez("huge.npz", x=np.full((1, 24), 1e300))
    np.savez("pickled.npz", x=np.array([{}]))
    (tmp_path / "cut.onnx").write_bytes(mlp().SerializeToString()[:500])


def test_run_saves_what_a_session_computes(cli):
    status, output, _ = cli(
        "run", "m.onnx", "--inputs", "in.npz", "--profile", "bf16-acc32", "-o", "out.npz"
    )
    assert (status, "[3, 5]" in output) == (0, True)
    expected = fl.Session(mlp(), profile="bf16-acc32").run(None, {"x": normal(3, 24)})
    assert_same_bits(np.load("out.npz")["y"], expected[0])


def test_run_generates_inputs_of_a_given_size(cli):
    assert "[7, 5]" in cli("run", "m.onnx", "--dim", "n=7")[1]


def test_names_stay_text(cli):
    model = parse("(float[1, 1] x) => (y) { y = com.microsoft.Inverse(x) }", 21, ["com.microsoft"])
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = (
        "[/b]\x1b[2J"
    )
    onnx.save(model, "odd.onnx")
    _, output, _ = cli("run", "odd.onnx")
    assert r"[/b]\x1b[2J" in output
    assert "\x1b" not in output


def test_a_failure_on_generated_inputs_says_that_they_were(cli):
    onnx.save(parse("(float[n] x) => (y) { y = MatMul(x, w) }", w=normal(5, 5)), "five.onnx")
    assert "the inputs were generated" in cli("run", "five.onnx")[2]


def test_a_narrow_encoding_or_a_closed_pipe_loses_no_file():
    command = [sys.executable, "-m", "fakelowp"]
    done = subprocess.run(
        [*command, "golden", "record", "m.onnx", "-o", "é.golden"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert (done.returncode, done.stdout) == (0, b"recorded \\xe9.golden\n")
    with subprocess.Popen(
        [*command, "run", "m.onnx", "-o", "y.npz"], stdout=subprocess.PIPE
    ) as cut:
        cut.stdout.close()
    assert (cut.returncode, np.load("y.npz").files) == (-signal.SIGPIPE, ["y"])


def test_verify_passes(cli):
    status, output, _ = cli("verify", "--op", "Add", "--op", "Erf", "--examples", "6")
    assert (status, output.count("passed")) == (0, 3)
    assert cli("verify", "m.onnx", "--inputs", "in.npz")[0] == 0


def test_verifys_table_leaves_unsupported_operators_to_the_summary(cli):
    backend = "--backend", "support.backends:Faithful"
    status, output, _ = cli("verify", "--op", "Erf", "--op", "MatMul", "--examples", "2", *backend)
    assert (status, output.count("Erf"), "unsupported: Erf" in output) == (0, 1, True)


def test_a_mismatch_exits_1_and_its_replay_line_works(cli):
    status, output, _ = cli("verify", "--op", "MatMul", "--backend", "support.backends:reversing")
    assert (status, "shrunk case" in output) == (1, True)
    command = shlex.split(output.partition("replay: fakelowp ")[2])
    assert cli(*command)[:2] == (1, output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run cut.onnx", "cut.onnx is truncated"),
        ("run absent.onnx", "absent.onnx: No such file"),
        ("run m.onnx --profile fp8", "unknown profile 'fp8'"),
        ("run m.onnx --profile fp16", "did you mean 'fp16-acc32'"),
        ("run m.onnx -o out.npy", "saved as .npz"),
        ("explain m.onnx --node r --index 0", "unknown MatMul or Gemm node 'r'; use one of: h, y"),
        ("probe support.backends:Toy", "probe needs Gemm"),
        ("run m.onnx --backend tpu", "unknown backend 'tpu'"),
        ("run m.onnx --backend absent:Chip", "No module named 'absent'"),
        ("run m.onnx --inputs misnamed.npz", "unknown input 'z'; use one of: x"),
        ("run m.onnx --inputs huge.npz", "'x' holds 1e+300, which the model's float32 cannot"),
        ("run m.onnx --inputs pickled.npz", "pickled.npz cannot be read"),
        ("run m.onnx --inputs cut.onnx", "cut.onnx cannot be read"),
        ("run m.onnx --dim batch=2", "unknown dynamic axis 'batch'; use one of: n"),
        ("run m.onnx --dim n", "NAME=SIZE"),
        ("run m.onnx -o absent/out.npz", "absent/out.npz: No such file"),
        ("verify --op Matmul", "did you mean 'MatMul'"),
        ("verify --inputs in.npz", "needs a MODEL"),
        ("verify --examples 0", "--examples"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(cli, arguments, message):
    status, _, errors = cli(*arguments.split())
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
