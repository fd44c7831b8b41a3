"""Every route to a GPU's operators says the same when there is no MUFU table."""

import re

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.arithmetic.devices.mufu import files
from fakelowp.arithmetic.devices.mufu.table import MufuTable
from fakelowp.errors import MufuTableError

from support.models import parse
from support.mufu import synthetic_table

MESSAGE = "^(error: )?this profile needs the table .* Run `fakelowp mufu download`.*wrote$"
X = np.linspace(-3, 3, 50, dtype=np.float32)


def model(op):
    return parse(f"(float[50] x) => (y) {{ y = {op}(x) }}")


def run(op, backend="native"):
    return fl.Session(model(op), profile="torch-h100", backend=backend).run(None, {"x": X})[0]


def test_only_an_operator_that_uses_the_unit_needs_it(backend):
    np.testing.assert_allclose(run("Sin", backend), np.sin(X), atol=1e-6)
    with pytest.raises(MufuTableError, match=MESSAGE):
        run("Exp", backend)


def test_a_session_that_failed_works_once_there_is_a_table(mufu_cache):
    session = fl.Session(model("Exp"), profile="torch-a100")
    for _ in range(3):  # Later runs are planned.
        with pytest.raises(MufuTableError, match=MESSAGE):
            session.run(None, {"x": X})
    files.write_table(synthetic_table(), mufu_cache)
    np.testing.assert_allclose(session.run(None, {"x": X})[0], np.exp(X), rtol=1e-6)


@pytest.mark.parametrize(
    "command",
    [["run"], ["verify"], ["diff"], ["tune"], ["golden", "record", "-o", "case.golden"]],
    ids=lambda command: command[0],
)
def test_commands_exit_with_2(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    onnx.save(model("Tanh"), "model.onnx")
    status, _, errors = cli(*command, "model.onnx", "--profile", "torch-h100")
    assert status == 2
    assert re.search(MESSAGE, errors, re.M)


@pytest.fixture(params=["session", "emulate", "compile"])
def exp(request):
    if request.param == "session":
        return lambda: run("Exp")
    torch = pytest.importorskip("torch")
    from fakelowp.torch import emulate

    def eager():
        with emulate("torch-h100"):
            return torch.from_numpy(X).exp().numpy()

    compiled = torch.compile(
        lambda x: x.exp(), backend="fakelowp", options={"profile": "torch-h100"}
    )
    return eager if request.param == "emulate" else lambda: compiled(torch.from_numpy(X)).numpy()


def test_a_changed_variable_counts_in_the_same_process(exp, monkeypatch, tmp_path):
    with pytest.raises(MufuTableError, match=MESSAGE):
        exp()
    rows = synthetic_table().as_lists()
    rows["ex2"] = [[c0 + 8, c1, c2] for c0, c1, c2 in rows["ex2"]]
    results = []
    for name, table in ("first", synthetic_table()), ("higher", MufuTable(rows)):
        files.write_table(table, tmp_path / name)
        monkeypatch.setenv("FAKELOWP_MUFU", str(tmp_path / name))
        results.append([exp() for _ in range(3)][-1])
    assert (results[1] > results[0]).all()
