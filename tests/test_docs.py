"""The code in the README and the docs runs, and prints what they say."""

import re
import runpy
import shlex
from dataclasses import fields
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.testing import Golden
from fakelowp.testing.golden.fixture import GoldenFixture

from support.caffe2 import net, op
from support.models import normal, parse
from support.processes import run_python

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def with_marks(page):
    marks = [pytest.mark.download] if page.name == "tutorial.md" else []
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", [with_marks(p) for p in PAGES if "python" in dict(blocks(p))])
def test_examples_print_what_is_shown(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, found = {}, blocks(page)
    for (language, code), (next_language, shown) in zip(found, [*found[1:], ("", "")], strict=True):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            assert capsys.readouterr().out == (shown if next_language == "text" else "")


COMMANDS = {
    page.name: [
        shlex.split(line, comments=True)[1:]
        for language, code in blocks(page)
        for line in code.splitlines()
        if language == "sh" and line.startswith("fakelowp ")
    ]
    for page in PAGES
}


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """What the docs take the reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    model = parse(
        "(float[batch_size, sequence_length] x) => (y) { y = MatMul(x, w) }", w=normal(16, 3)
    )
    onnx.save(model, "model.onnx")
    np.savez("in.npz", x=normal(2, 16))
    Path("my_package.py").write_text(
        "from support.backends import Faithful\nMyChip = MyCModel = Faithful"
    )
    Path("my_model.py").write_text(
        "import torch\nbuild = lambda: (torch.nn.Tanh(), torch.linspace(-1, 1, 8))"
    )
    Golden.record(model, {"x": normal(2, 16)}).save("cases/one.golden")
    fills = [
        op("GivenTensorFill", [], name, shape=shape, values=normal(*shape))
        for name, shape in [("w", [3, 16]), ("b", [3])]
    ]
    Path("init_net.pb").write_bytes(net(*fills, outputs=()).SerializeToString())
    Path("predict_net.pb").write_bytes(net(op("FC", ["x", "w", "b"], "Y")).SerializeToString())


@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize("page", [page for page in COMMANDS if COMMANDS[page]])
def test_commands_succeed(page, cli):
    for arguments in COMMANDS[page]:
        status, output, errors = cli(*arguments)
        assert status == 0, (arguments, output, errors)


def snippet(page):
    """A `py` block is one that cannot run with the others of its page."""
    (code,) = (code for language, code in blocks(ROOT / "docs" / page) if language == "py")
    return code


def test_the_tutorial_quotes_its_example():
    assert snippet("testing.md") in (ROOT / "examples/test_toy_backend.py").read_text()


@pytest.mark.usefixtures("users_files")
def test_the_golden_fixtures_example():
    names = {}
    exec(snippet("golden.md"), names)
    for update in True, False:
        names["test_encoder"](GoldenFixture(Path("encoder"), update))
    assert Path("encoder.golden").exists()


def test_the_readmes_repair(capsys):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.RMSNorm(1))
    torch.nn.init.constant_(model[0].weight, 300)
    inputs = torch.tensor([[300.0]])
    exec(snippet("../README.md"), {"model": model, "inputs": inputs})
    assert "overflow" in capsys.readouterr().out
    assert model(inputs).item() == 1


def test_the_devices_example():
    assert run_python(snippet("pytorch.md")) == "fakelowp:0"


def test_toml_examples_are_profiles(tmp_path):
    examples = [code for page in PAGES for language, code in blocks(page) if language == "toml"]
    assert examples
    for code in examples:
        (tmp_path / "p.toml").write_text(code)
        assert f'"{fl.get_profile(tmp_path / "p.toml").name}"' in code


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_operator_table_is_current():
    script = runpy.run_path(str(ROOT / "docs/operator_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def test_the_table_has_every_field_of_a_profile():
    page = (ROOT / "docs/profile-fields.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`.*?) \|", page, re.M)
    listed = re.findall(r"`(\w+)`", " ".join(first_cells))
    assert sorted(listed) == sorted(field.name for field in fields(fl.Profile))


@pytest.fixture(scope="module")
def pseudocode():
    names = {}
    for language, code in blocks(ROOT / "docs/unit-algorithms.md"):
        if language == "python":
            exec(code, names)
    return names


def fractions(x):
    return [Fraction(value) for value in x.ravel().tolist()]


def spread_out(rng, size, format, top):
    """Values below 2**top, with zeros. Some sets span a few binades, and some the subnormals."""
    exponents = top - rng.uniform(0, rng.choice([2, 12, 40]), size)
    return fl.round(rng.choice([-1, -1, 0, 1, 1], size) * 2**exponents, format, saturate=True)


@pytest.mark.parametrize(
    ("family", "unit"),
    [
        ("chain", fl.Chain("bf16")),
        ("chain", fl.Chain("fp16", product="fp16", accumulator="fp16")),
        ("aligned", fl.matrix_unit("v100", "fp16", "fp16")),
        ("aligned", fl.matrix_unit("h100", "bf16")),
        ("aligned", fl.matrix_unit("h100", "e4m3", input_b="e5m2")),
        ("widened", fl.matrix_unit("h100", "e5m2", variant="widened")),
        ("widened", fl.matrix_unit("h100", "e4m3", "fp16", variant="widened")),
        ("lanes", fl.matrix_unit("mi300x", "bf16")),
        ("lanes", fl.matrix_unit("mi300x", "e5m2fnuz")),
        ("exact", fl.matrix_unit("mi100", "fp16")),
        ("pairwise", fl.matrix_unit("mi250x", "fp16")),
        ("pairwise", fl.matrix_unit("mi250x", "bf16")),
        ("odd_pairs", fl.matrix_unit("arm-bfmmla", "bf16")),
        ("fused_pairs", fl.matrix_unit("power10", "bf16")),
        ("phased", fl.PhasedSum("tf32", phases=[0, 3])),
        ("phased", fl.matrix_unit("tensix", "bf16", "bf16", variant="hifi2")),
    ],
)
def test_the_pseudocode_gives_the_kernels_values(family, unit, pseudocode, rng):
    for _ in range(100):
        top = rng.choice([4, max(unit.input.min_exponent + 2, -62)])
        depth = rng.integers(1, 2 * unit.block + 2)
        a, b = (spread_out(rng, (1, depth), format, top) for format in unit.inputs)
        c = spread_out(rng, (1, 1), unit.output, 2 * top)
        wanted = fl.mma(a, b.T, c, unit, backend="reference").item()
        operands = fractions(a), fractions(b), *fractions(c)
        assert pseudocode["dot"](pseudocode[family], unit, *operands) == wanted


@pytest.mark.parametrize(
    "unit",
    [
        fl.matrix_unit("b200", "e4m3", scale="ue8m0"),
        fl.matrix_unit("b200", "e2m1", scale="ue8m0", variant="fp4-grouped"),
        fl.matrix_unit("b200", "e2m1", scale="ue4m3", variant="fp4-grouped"),
    ],
)
def test_the_pseudocode_of_a_scaled_unit(unit, pseudocode, rng):
    for _ in range(50):
        a, b = (spread_out(rng, (1, unit.block), unit.input, 3) for _ in "ab")
        c = spread_out(rng, (1, 1), "fp32", 6)
        scales = abs(spread_out(rng, (2, 1, unit.block // unit.scale_block), "e4m3", 8))
        if unit.scale == "ue8m0":
            scales = 2.0 ** rng.integers(-20, 20, scales.shape)
        wanted = fl.mma(a, b.T, c, unit, scale_a=scales[0], scale_b=scales[1].T).item()
        per_k = [fractions(x.repeat(unit.scale_block)) for x in scales]
        operands = fractions(a), fractions(b), *fractions(c)
        assert pseudocode["scaled"](unit, *operands, *per_k) == wanted
