import dataclasses

import pytest

import fakelowp as fl
from fakelowp import ops
from fakelowp.arithmetic.catalog import PROFILES
from fakelowp.arithmetic.devices.matrix_units import DEVICES
from fakelowp.testing import assert_same_bits, assert_within, matmul_bound
from fakelowp.testing.generate.samples import KINDS, sample

from support.models import normal, parse

GPU_PROFILES = [name for name in PROFILES if name.rpartition("-")[0] in DEVICES]
A, B = normal(5, 300), normal(300, 7)
FP8 = dataclasses.replace(fl.get_profile("h100-e4m3"), storage="fp32")


@pytest.mark.parametrize("name", GPU_PROFILES)
def test_a_profile_is_its_instruction_and_one_rounding(name, backend):
    profile = fl.get_profile(name.upper())
    a, b = (fl.round(100 * x, profile.unit.input, saturate=True) for x in (A, B))
    expected = fl.round(fl.mma(a, b, None, fl.matrix_unit(*name.rsplit("-", 1))), profile.storage)
    session = fl.Session(
        parse("(float[m, k] a) => (y) { y = MatMul(a, b) }", b=100 * B),
        profile=name,
        backend=backend,
    )
    assert_same_bits(session.run(None, {"a": 100 * A})[0], expected)


@pytest.mark.parametrize("name", GPU_PROFILES)
def test_any_order_stays_inside_the_derived_bound(name, rng):
    for kind in KINDS:
        a, b = (sample(rng, kind, shape, PROFILES[name].unit.input) for shape in ((4, 40), (40, 4)))
        assert_within(
            fl.matmul(a[:, ::-1], b[::-1], profile=name), matmul_bound(a, b, profile=name)
        )


def piece(first, end):
    return fl.mma(A[:, first:end], B[first:end], None, FP8.unit)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"promotion_interval": 128}, lambda: piece(0, 128) + piece(128, 256) + piece(256, 300)),
        ({"split_k": 2}, lambda: piece(0, 160) + piece(160, 300)),
        ({"split_k": 2, "split_k_tile": 128}, lambda: piece(0, 256) + piece(256, 300)),
        (
            {"split_k": 2, "promotion_interval": 96},
            lambda: (piece(0, 96) + piece(96, 160)) + (piece(160, 256) + piece(256, 300)),
        ),
    ],
)
def test_what_a_library_adds(fields, expected, backend):
    model = parse("(float[m, k] a) => (y) { y = MatMul(a, b) }", b=B)
    (result,) = fl.Session(model, profile=dataclasses.replace(FP8, **fields), backend=backend).run(
        None, {"a": A}
    )
    assert_same_bits(result, expected())
    assert not fl.compare(result, piece(0, 300)).ok


def test_where_the_bias_enters():
    bias, first = normal(7), dataclasses.replace(FP8, bias="accumulator")
    assert_same_bits(ops.linear(A, B.T, bias, profile=FP8), piece(0, 300) + bias)
    assert_same_bits(ops.linear(A, B.T, bias, profile=first), fl.mma(A, B, bias, FP8.unit))
    conv = parse("(float[1, 300, 5] x) => (y) { y = Conv(x, w, b) }", w=B.T[..., None], b=bias)
    assert_same_bits(
        fl.Session(conv, profile=first).run(None, {"x": A.T[None]})[0][0].T,
        fl.mma(A, B, bias, FP8.unit),
    )


def test_the_list_of_profiles_has_both_kinds(cli):
    lines = {line.split()[0]: line.split()[1:] for line in cli("profiles")[1].splitlines() if line}
    casting = [word for words in lines.values() for word in words]
    for name, profile in PROFILES.items():
        assert name in (lines if profile.dtypes == "declared" else casting)
    assert lines["v100"] == ["measured", "units", "v100-fp16"]
    assert lines["t4"][0] == "MMA-Sim"
    assert lines["torch-h100"] == ["interpreted"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("h100", ["products in e4m3", "measured", "definition"]),
        ("mi100-fp16", ["MMA-Sim", "emulator"]),
        ("torch-h100", ["Softmax", "interpreted", "undescribed"]),
    ],
)
def test_evidence_is_given_by_operator(name, words, cli):
    status, text, _ = cli("profiles", name, "--evidence")
    assert status == 0
    assert [word for word in words if word not in text] == []
    assert ("measured:" in text) == (name == "h100")


@pytest.mark.parametrize(
    "name", ["h100", "h100+tf32", "mi300x-e4m3fnuz", "arm-bfmmla", "power10", "tensix+tf32"]
)
def test_a_printed_profile_is_the_profile(name, cli, tmp_path):
    (tmp_path / "my.toml").write_text(cli("profiles", name)[1])
    assert fl.get_profile(tmp_path / "my.toml") == fl.get_profile(name)


def test_a_printed_profile_can_be_edited_and_passed_back(cli, tmp_path):
    assert all(name in cli("profiles")[1] for name in ("mi300x-e4m3fnuz", "MMA-Sim"))
    text, path = cli("profiles", "h100-e4m3")[1], tmp_path / "my.toml"
    path.write_text(text.replace("promotion_interval = 0", "promotion_interval = 128"))
    assert fl.get_profile(path).promotion_interval == 128
    assert cli("verify", "--op", "Gemm", "--examples", "8", "--profile", path)[0] == 0
    path.write_text(text.replace("promotion_interval = 0", "promotion_interval = 100"))
    status, _, errors = cli("verify", "--profile", path)
    assert (status, "promotion_interval must be a multiple of the unit's block, 32" in errors) == (
        2,
        True,
    )
