"""NVIDIA's special-function unit: both sets of kernels, the true functions, and real GPUs."""

import csv

import numpy as np
import pytest

from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import BF16
from fakelowp.kernels import native, reference
from fakelowp.kernels.formulas import Formula, Instruction

from support.mufu import floats, in_turns, run
from support.vectors import ROOT, needs_vectors

TRUE = {
    "ex2": np.exp2,
    "rcp": np.reciprocal,
    "rsq": lambda x: x**-0.5,
    "sqrt": np.sqrt,
    "lg2": np.log2,
    "sin": lambda x: np.sin(2 * np.pi * x),
    "cos": lambda x: np.cos(2 * np.pi * x),
}
NAN = 0x7FFFFFFF


def telling_inputs(rng):
    """Every sign and exponent, at the ends of rows, near them, and at random."""
    ends = (np.arange(0, 128, 9)[:, None] << 16) + [-1, 0, 1]
    mantissas = np.concatenate([ends.ravel() % 2**23, [2**22], rng.integers(2**23, size=40)])
    everywhere = floats((np.arange(512)[:, None] << 23) + mantissas).ravel()
    return np.concatenate([everywhere, rng.uniform(-4, 4, 20_001).astype(np.float32)])


@pytest.mark.parametrize("op", TRUE)
@pytest.mark.parametrize("table", ["synthetic_mufu", "real_mufu"])
def test_native_equals_reference(request, isa, rng, table, op):
    table, x = request.getfixturevalue(table), telling_inputs(rng)
    found, wanted = (
        run(backend, table, op, x).view(np.uint32) for backend in ("native", "reference")
    )
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("op", TRUE)
def test_it_is_close_to_the_true_function(synthetic_mufu, backend, rng, op):
    x = rng.uniform(0.01 if op in ("rsq", "sqrt", "lg2") else -20, 20, 5000).astype(np.float32)
    absolute = 2**-20 if op in ("lg2", "sin", "cos") else 0
    found = run(backend, synthetic_mufu, op, x)
    np.testing.assert_allclose(found, TRUE[op](x.astype(np.float64)), 2**-21, absolute)


@pytest.mark.parametrize(
    ("op", "x", "wanted"),
    [
        ("ex2", [0, -1e-40, -126, -126.5, 128, -np.inf], [1, 1, 2**-126, 0, np.inf, 0]),
        ("rcp", [0, -1e-40, -4, 2.0**127, -np.inf], [np.inf, -np.inf, -0.25, 0, -0.0]),
        ("rsq", [0, -1e-40, 4, np.inf, -1], [np.inf, -np.inf, 0.5, 0, np.nan]),
        ("sqrt", [1e-40, -0.0, 4, np.inf, -np.inf], [0, -0.0, 2, np.inf, np.nan]),
        ("lg2", [0, -1e-40, 1, np.inf, -1], [-np.inf, -np.inf, 0, np.inf, np.nan]),
        ("sin", [0, -1e-40, 2.0**30, np.inf], [0, -0.0, 0, np.nan]),
        ("cos", [-np.inf], [np.nan]),
    ],
)
def test_limits(synthetic_mufu, backend, op, x, wanted):
    x, wanted = np.float32([*x, np.nan, -np.nan]), np.float32([*wanted, np.nan, np.nan])
    found = run(backend, synthetic_mufu, op, x).view(np.uint32)
    np.testing.assert_array_equal(found, np.where(np.isnan(wanted), NAN, wanted.view(np.uint32)))


@pytest.mark.parametrize("shape", [(), (0,), (3, 1), (5, 13), (40, 500)])
def test_it_joins_other_instructions(synthetic_mufu, rng, shape):
    """The largest shape is looked up in a table of all bf16 values."""
    steps = [("convert", Conversion(BF16)), *(("mufu", synthetic_mufu.function(op)) for op in TRUE)]
    chain = (Instruction(*step, (number,)) for number, step in enumerate(steps))
    formula = Formula((Instruction("load", 0), *chain), (3, len(steps)))
    x = np.asarray(rng.normal(size=shape), np.float32).T
    np.testing.assert_array_equal(native.evaluate(formula, [x]), reference.evaluate(formula, [x]))


def measured(name):
    with (ROOT / "mufu" / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


@needs_vectors
@pytest.mark.parametrize("op", TRUE)
def test_it_equals_an_a100(real_mufu, backend, op):
    rows = [row for row in measured("a100_measured.tsv") if row["op"] == op]
    x, wanted = ([int(row[column], 16) for row in rows] for column in ("input", "output"))
    x = in_turns(floats(x)) if op in ("sin", "cos") else floats(x)
    assert len(wanted) == 40
    assert run(backend, real_mufu, op, x).view(np.uint32).tolist() == wanted


def splitmix64(first, count):
    z = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> 31


def fnv1a(data):
    digest = 0xCBF29CE484222325
    for byte in data:
        digest = (digest ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return f"{digest:016x}"


def check_hashes(backend, table, kind, inputs):
    rows = [row for row in measured("gb300_hashes.tsv") if row["kind"] == kind]
    assert rows
    for row in rows:
        x = inputs(int(row["index"])).astype(np.uint32).view(np.float32)
        assert fnv1a(run(backend, table, row["op"], x).tobytes()) == row["fnv1a64"], row


@needs_vectors
def test_it_equals_a_gb300_on_random_inputs(real_mufu, backend):
    check_hashes(backend, real_mufu, "random", lambda block: splitmix64(4096 * block, 4096))


@needs_vectors
@pytest.mark.huge
def test_it_equals_a_gb300_on_570_million_inputs(real_mufu):
    check_hashes("native", real_mufu, "chunk", lambda chunk: np.arange(2**24) + (chunk << 24))
