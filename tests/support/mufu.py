"""Tables for NVIDIA's special-function unit: the real one, and one that is always at hand."""

import json
import os
from functools import cache

import numpy as np
import pytest

from fakelowp.arithmetic.devices.mufu import files
from fakelowp.arithmetic.devices.mufu.table import QUADRATICS, MufuTable, true_values
from fakelowp.kernels import get_kernels
from fakelowp.kernels.formulas import Formula, Instruction

from support.vectors import ROOT

REAL_TABLE = ROOT / "mufu" / "tables.json" if ROOT else os.environ.get(files.VARIABLE)


@cache
def synthetic_table():
    """Least-squares quadratics of the true functions. They are about as accurate as NVIDIA's,
    and as exact at the start of a row, but their results are no GPU's."""
    rows, along = {}, np.linspace(0, 1, 33)
    for op, (count, offset_bits, (w0, w1, w2), bias, fraction_bits) in QUADRATICS.items():
        wanted = true_values(op, np.arange(count)[:, None] + along) * 2.0**fraction_bits - bias
        linear, square = w1 * along * 2**offset_bits, w2 * along**2 * 2**15
        c0 = np.maximum(np.ceil(wanted[:, :1] / w0), 0)
        rest = wanted - c0 * w0
        c1 = np.rint(rest @ np.linalg.pinv([linear, square])[:, :1])
        c2 = np.rint((rest - c1 * linear) @ np.linalg.pinv([square]))
        rows[op] = np.hstack([c0, c1, c2]).astype(int).tolist()
    return MufuTable(rows)


def run(backend, table, op, x):
    formula = Formula((Instruction("load", 0), Instruction("mufu", table.function(op), (0,))), (1,))
    return get_kernels(backend).evaluate(formula, [x])[0]


def floats(bits):
    return np.asarray(bits, np.uint32).view(np.float32)


def in_turns(radians):
    """PTX multiplies by 1 / 2π, toward zero, before the instruction."""
    with np.errstate(invalid="ignore"):
        exact = radians.astype(np.float64) * floats(0x3E22F983)
    nearest = exact.astype(np.float32)
    return floats(nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact)))


def simulated_unit(table):
    """The PTX instructions of a GPU that has this table."""
    return lambda op, x: run("native", table, op, in_turns(x) if op == "sin" else x)


@pytest.fixture(scope="session")
def _synthetic_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("mufu") / "synthetic.json"
    path.write_text(json.dumps(synthetic_table().as_lists()))
    return path


@pytest.fixture
def synthetic_mufu(monkeypatch, _synthetic_file):
    """Makes FAKELOWP_MUFU name the synthetic table, for subprocesses too, and gives the table."""
    monkeypatch.setenv(files.VARIABLE, str(_synthetic_file))
    return files.current_table()


@pytest.fixture
def real_mufu(monkeypatch):
    """Likewise for NVIDIA's table, without which the test is skipped."""
    if not REAL_TABLE:
        pytest.skip("neither FAKELOWP_VECTORS nor FAKELOWP_MUFU gives NVIDIA's MUFU table")
    monkeypatch.setenv(files.VARIABLE, str(REAL_TABLE))
    return files.current_table()


@pytest.fixture(autouse=True)
def _no_users_table(monkeypatch, tmp_path_factory):
    """A test sees only the table that it asks for. One that writes the cache takes `mufu_cache`."""
    monkeypatch.delenv(files.VARIABLE, raising=False)
    monkeypatch.setattr(files, "cache_path", lambda: tmp_path_factory.getbasetemp() / "no.json")


@pytest.fixture
def mufu_cache(monkeypatch, tmp_path):
    """The path of an empty cache, in a folder that does not exist yet."""
    path = tmp_path / "cache" / "mufu.json"
    monkeypatch.setattr(files, "cache_path", lambda: path)
    return path
