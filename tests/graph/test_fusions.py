"""A user's own fusions, through the public door."""

from dataclasses import replace

import numpy as np
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import f32, normal, parse, run

A, B, C = (normal(30, 20, seed=seed).astype("f2").astype("f4") for seed in range(3))
ONCE = (A.astype("f8") * B + C).astype("f2").astype("f4")
TWICE = ((A * B).astype("f2") + C.astype("f2")).astype("f4")
MUL_ADD = "p = Mul(a, b) y = Add(p, c)"


@fl.ops.fusion("fusing.mul-add", ["Mul", "Add"])
def multiply_add(ctx, mul, add):
    a, b, c = map(ctx.read, (*mul.inputs, add.inputs[1]))
    return a.fma(b, c, to=ctx.numerics.storage).values


def has_constant_factor(mul, add, leaky):
    return isinstance(mul.inputs[1], np.ndarray) and leaky.attributes["alpha"] < 0.5


@fl.ops.fusion("fusing.three", ["Mul", ["Add", "Sub"], "LeakyRelu"], when=has_constant_factor)
def three(ctx, mul, add, leaky):
    assert add.inputs[0] is leaky.inputs[0] is ...
    a, b, c = map(ctx.read, (*mul.inputs, add.inputs[1]))
    total = a * b + (c if add.op_type == "Add" else -c)
    return ctx.write(total.maximum(total * leaky.attributes["alpha"]))


fl.ops.fusion("fusing.after-abs", ["Mul", "Add"], after=["Abs"])(multiply_add)
fl.ops.fusion("fusing.forgetful", ["Mul", "Add"])(lambda ctx, mul, add: ctx.read(mul.inputs[0]))


def fusing(*names):
    return replace(fl.get_profile("fp16-acc32"), fusions=[f"fusing.{name}" for name in names])


def model(body, outputs="y", dtype="float", **constants):
    inputs = ", ".join(f"{dtype}[30, 20] {name}" for name in "abc" if name not in constants)
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", **constants)


def result(body, profile, outputs="y", **constants):
    feeds = {name: x for name, x in zip("abc", (A, B, C), strict=True) if name not in constants}
    return fl.Session(model(body, outputs, **constants), profile=profile).run(["y"], feeds)[0]


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_it_runs_on_both_backends_and_in_plans(name, dtype, backend):
    assert (ONCE != TWICE).any()
    session = fl.Session(model(MUL_ADD, dtype=name), profile=fusing("mul-add"), backend=backend)
    feeds = {"a": A.astype(dtype), "b": B.astype(dtype), "c": C.astype(dtype)}
    for _ in range(3):
        (y,) = session.run(None, feeds)
        assert y.dtype == dtype
        assert_same_bits(y, ONCE.astype(dtype))


def test_where_it_does_not_apply():
    profile = fusing("mul-add")
    assert_same_bits(result(MUL_ADD, "fp16-acc32"), TWICE)
    assert_same_bits(result(MUL_ADD, profile, "y, p"), TWICE)
    assert_same_bits(result(f"{MUL_ADD} n = Neg(p)", profile, "y, n"), TWICE)
    assert_same_bits(result("p = Mul(a, b) y = Add(c, p)", profile), TWICE)
    assert_same_bits(result(MUL_ADD, profile.keeping_fp32(["p"])), TWICE)


def test_what_must_come_before_runs_as_usual():
    assert_same_bits(result(MUL_ADD, fusing("after-abs")), TWICE)
    found = result("m = Abs(a) p = Mul(m, b) y = Add(p, c)", fusing("after-abs"))
    assert_same_bits(found, (abs(A).astype("f8") * B + C).astype("f2").astype("f4"))


@pytest.mark.parametrize(("op_type", "sign"), [("Add", 1), ("Sub", -1)])
def test_a_condition_sees_constants_and_attributes(op_type, sign):
    def body(attributes=""):
        return f"p = Mul(a, b) s = {op_type}(p, c) y = LeakyRelu{attributes}(s)"

    total = A * B + sign * C
    expected = np.maximum(total, total * np.float32(0.01)).astype("f2").astype("f4")
    assert_same_bits(result(body(), fusing("three"), b=B), expected)
    assert (result(body(), "fp16-acc32") != expected).any()
    assert_same_bits(result(body(), fusing("three")), result(body(), "fp16-acc32"))
    steep = body("<alpha = 0.7>")
    assert_same_bits(result(steep, fusing("three"), b=B), result(steep, "fp16-acc32"))


def test_the_fusion_named_first_has_a_node():
    body = "p = Mul(a, b) s = Add(p, c) y = LeakyRelu(s)"
    short, long = (result(body, fusing(name), b=B) for name in ("mul-add", "three"))
    assert (short != long).any()
    assert_same_bits(result(body, fusing("mul-add", "three"), b=B), short)
    assert_same_bits(result(body, fusing("three", "mul-add"), b=B), long)


def test_a_constant_saturates_as_in_any_node():
    graph = parse(f"(float[1] a) => (y) {{ {MUL_ADD} }}", b=f32(1e9), c=f32(0))
    assert run(graph, {"a": f32(0.5)}, profile=fusing("mul-add")).tolist() == [32752]


def test_an_entry_point_registers_it(tmp_path, monkeypatch):
    (tmp_path / "installed_fusions.py").write_text(
        "import fakelowp as fl\n"
        "fl.ops.fusion('installed.c', ['Mul', 'Add'])(lambda ctx, _, add: add.inputs[1] + 0)\n"
    )
    (info := tmp_path / "installed-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: installed\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[fakelowp.implementations]\ninstalled = installed_fusions\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert_same_bits(result(MUL_ADD, replace(fusing(), fusions=["installed.c"])), C)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"the fusion 'fusing\.nothing'.*tanh-quantize"):
        fl.Session(model("y = Neg(a)"), profile=fusing("nothing"))
    with pytest.raises(TypeError, match=r"'fusing\.forgetful' must return 1 array.*not Term"):
        result(MUL_ADD, fusing("forgetful"))
    with pytest.raises(TypeError, match="fusions must be a list of names"):
        replace(fusing(), fusions="fusing.mul-add")
    for arguments, message in [
        (("plain", ["Mul", "Add"]), "has a dot"),
        (("fusing.x", ["Mul"]), "two operators or more"),
        (("fusing.x", "Mul"), "must be a list"),
        (("fusing.x", ["Mul", ["Add", "Plus"]]), "unknown operator 'Plus'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fl.ops.fusion(*arguments)
