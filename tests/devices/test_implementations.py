"""Users' own operators and functions, through the public door."""

from dataclasses import replace

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.errors import UnknownNameError, Unsupported
from fakelowp.testing import assert_same_bits

from support.models import f32, normal, parse, run
from support.processes import run_python

calls = []


@fl.ops.implementation("tests@1", "Softmax")
def shares(ctx, x, *, axis):
    calls.append(axis)
    if x.shape[axis] == 1:
        return NotImplemented
    return ctx.write(ctx.read(x) / ctx.read(x).sum([axis], fl.orders.Halves()))


@fl.ops.implementation("tests@1", "LeakyRelu")
def unaware_of_alpha(ctx, x):
    return ctx.write(-ctx.read(x))


@fl.ops.implementation("tests@1", "MatMul")
def largest_product(ctx, a, b):
    products = ctx.read(a[:, None, :]) * ctx.read(b.T[None])
    return ctx.write(products.reduce("max", [2]))[..., 0]


@fl.ops.implementation("tests@1", "*")
def others(ctx):
    ctx.undescribed(f"{ctx.node.op_type} is secret")


@fl.ops.function("tests.twice")
def twice(x):
    return x + x


OURS = replace(fl.get_profile("fp32"), name="ours", operators="tests@1")


def model_of(nodes, opset=21, **constants):
    return parse(f"(float[n, m] x) => (y) {{ {nodes} }}", opset=opset, **constants)


@pytest.mark.parametrize("opset", [11, 21])
def test_one_function_runs_on_both_kernels_and_opsets(opset, backend):
    x = normal(9, 4)
    y = run(model_of("y = Softmax(x)", opset), {"x": x}, profile=OURS, backend=backend)
    assert_same_bits(y, x / ((x[:, 0] + x[:, 2]) + (x[:, 1] + x[:, 3]))[:, None])


def test_it_joins_the_plan():
    session, feeds = fl.Session(model_of("y = Softmax(x)"), profile=OURS), {"x": normal(9, 4)}
    first = session.run(None, feeds)[0]
    session.run(None, feeds)
    calls.clear()
    assert_same_bits(session.run(None, feeds)[0], first)
    assert calls == []


def test_not_implemented_gives_the_general_rule():
    assert run(model_of("y = Softmax(x)"), {"x": f32([0])}, profile=OURS) == 1


def test_a_product_gets_plain_weights_on_every_route():
    x, w = normal(3, 80), normal(80, 70)
    expected = (x[:, :, None] * w).max(1)
    assert_same_bits(run(model_of("y = MatMul(x, w)", w=w), {"x": x}, profile=OURS), expected)
    assert_same_bits(fl.matmul(x, w, profile=OURS), expected)


def test_an_attribute_is_never_ignored():
    assert run(model_of("y = LeakyRelu(x)"), {"x": f32([2])}, profile=OURS) == -2
    with pytest.raises(Unsupported, match=r"'tests@1' of LeakyRelu does not take alpha=0\.5"):
        fl.Session(model_of("y = LeakyRelu<alpha = 0.5>(x)"), profile=OURS)


def test_a_rule_names_them_for_some_nodes():
    rule = fl.Rule("name=y", operators="tests@1", functions={"exp": "tests.twice"})
    profile = fl.get_profile("fp32").with_rules(rule)
    assert (
        run(model_of("a = LeakyRelu(x) y = LeakyRelu(a)"), {"x": f32([2])}, profile=profile) == -2
    )
    with pytest.warns(fl.UndescribedKernelWarning):
        assert run(model_of("a = Exp(x) y = Exp(a)"), {"x": f32([0])}, profile=profile) == 2


def test_what_is_undescribed_is_said_once_and_listed():
    session = fl.Session(model_of("a = Abs(x) t = Transpose(a) y = Abs(t)"), profile=OURS)
    with pytest.warns(fl.UndescribedKernelWarning, match="Abs is secret") as seen:
        [session.run(None, {"x": normal(2, 2)}) for _ in range(3)]
    assert ([w.filename for w in seen], session.undescribed) == ([__file__], ["Abs is secret"])


@pytest.mark.parametrize(
    "fields", [{"operators": "os"}, {"operators": "this"}, {"functions": {"erf": "this.s"}}]
)
def test_a_name_is_never_imported_as_a_path(fields, capsys):
    with pytest.raises(UnknownNameError, match="nothing has registered"):
        fl.Session(model_of("y = Abs(x)"), profile=replace(OURS, **fields))
    assert capsys.readouterr().out == ""  # Importing `this` prints.


def test_mistakes_in_registering_are_named():
    with pytest.raises(UnknownNameError, match="did you mean 'Softmax'"):
        fl.ops.implementation("acme", "SoftMax")
    with pytest.raises(ValueError, match="has a dot"):
        fl.ops.function("exp")
    with pytest.raises(ValueError, match="needs storage fp16, not bf16"):
        fl.ops.relu([1], profile=replace(fl.get_profile("bf16-acc32"), operators="nnpi"))


def test_an_entry_point_is_loaded_by_name(tmp_path):
    (tmp_path / "chip-1.0.dist-info").mkdir()
    (tmp_path / "chip-1.0.dist-info/METADATA").write_text("Name: chip\nVersion: 1.0\n")
    (tmp_path / "chip-1.0.dist-info/entry_points.txt").write_text(
        "[fakelowp.implementations]\nchip = chip_kernels\n"
    )
    (tmp_path / "chip_kernels.py").write_text(
        "import fakelowp as fl\n"
        "fl.ops.implementation('chip@2', 'Tanh')(lambda ctx, x: ctx.write(ctx.read(x) + 1))"
    )
    program = f"""
        import sys, fakelowp as fl
        sys.path.append({str(tmp_path)!r})
        chip = fl.Profile("p", "fp32", fl.Chain("fp32"), operators="chip@2")
        print(fl.ops.tanh([2], profile=chip))
    """
    assert run_python(program) == "[3.]"


def test_a_term_cannot_be_taken_for_a_truth():
    fl.ops.function("tests.branching")(lambda x: x if x > 0 else -x)
    with pytest.raises(TypeError, match="choose with"):
        fl.ops.tanh(
            np.ones(2),
            profile=replace(OURS, operators="general", functions={"tanh": "tests.branching"}),
        )
