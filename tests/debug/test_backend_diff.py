"""diff of a backend against the profile, or against another backend."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.debug.device_diff.narrowing import smallest_group
from fakelowp.testing import Golden

from support.backends import Delegating, Toy
from support.models import f32, mlp, normal, parse

NATIVE = fl.get_backend("native")
X = {"x": normal(9, 24)}
CHAIN = parse(
    """(float[n, 24] x) => (y) {
        a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, w)  d = Mul(c, b)  e = Add(d, a)
        f = MatMul(e, w)  g = Mul(f, f)  y = Sub(g, e) }""",
    w=normal(24, 24) / 5,
)


@dataclass
class Chip:
    """Right, but for the rules that it adds to the profile. Like any dataclass, it has no hash."""

    rules: tuple = ()
    lacks: tuple = ()
    name: str = "chip"

    def supports(self, node, profile):
        return node.op_type not in self.lacks

    def compile(self, model, profile):
        return NATIVE.compile(model, profile.with_rules(*self.rules))


def truncating(*names, **options):
    return Chip((fl.Rule(fl.Select(name=names), store_rounding="toward_zero"),), **options)


class Contracting(Chip):
    """Keeps a Mul's result in float32 if an Add or a Sub of the same region reads it."""

    def compile(self, model, profile):
        made = {node.output[0]: node for node in model.graph.node if node.op_type == "Mul"}
        for node in model.graph.node:
            if node.op_type in ("Add", "Sub") and node.input[0] in made:
                made[node.input[0]].metadata_props.add(key="fakelowp.unrounded_outputs", value="1")
                node.metadata_props.add(key="fakelowp.unrounded_inputs", value="0")
        return super().compile(model, profile)


class Spoiling(Delegating):
    def __init__(self, spoil, *op_types):
        super().__init__(*op_types or ["Neg"])
        self.spoil = spoil

    def compile(self, model, profile):
        run = super().compile(model, profile)
        return lambda feeds: list(map(self.spoil, run(feeds)))


def blamed(result):
    return [finding.group or finding.node for finding in result.findings]


def test_a_faithful_backend_passes():
    result = fl.diff(CHAIN, X, backend=Chip())
    assert (result.status, result.excess, len(result.nodes)) == ("passed", 0, 8)
    assert (
        result.verdict
        == "no findings: chip against the reference under fp16-acc32 has the same bits"
    )


@pytest.mark.parametrize("lacks", [(), ("Tanh", "Add")])
def test_exactly_the_faulty_nodes_are_named(lacks):
    result = fl.diff(CHAIN, X, backend=truncating("c", "g", lacks=lacks))
    assert (result.status, blamed(result)) == ("failed", ["c", "g"])
    assert all("every difference is truncation on store" in str(f) for f in result.findings)
    assert [row.node for row in result.nodes if row.own] == ["c", "g"]
    assert [row.node for row in result.nodes if row.accumulated] == list("cdefgy")
    assert "truncation" in json.loads(result.to_json())["findings"][0]["fits"][0]


def test_a_fault_that_the_outputs_hide_is_named():
    model = parse("(float[n, 24] x) => (y) { s = Mul(x, x)  y = Sign(s) }")
    assert blamed(fl.diff(model, X, backend=truncating("s"))) == ["s"]


NEG, ZERO_ONE = parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), {"x": f32(0, 1)}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda y: y + 0, "only the signs of zeros differ"),
        (np.float64, "the dtype float64 instead of float32"),
        (lambda y: y[None], "the shape (1, 2) instead of (2,)"),
    ],
)
def test_bits_dtypes_and_shapes_count(spoil, words):
    (finding,) = fl.diff(NEG, ZERO_ONE, backend=Spoiling(spoil)).findings
    assert words in finding.values


@pytest.mark.parametrize("against", [None, "fp32", Chip()])
def test_no_evidence_is_inconclusive(against):
    idle = fl.diff(NEG, ZERO_ONE, backend=Chip(lacks=["Neg"]), against=against)
    blind = fl.diff(NEG, {"x": f32(np.nan, np.nan)}, backend=Chip(), against=against)
    assert [(x.status, x.ok) for x in (idle, blind)] == [("inconclusive", False)] * 2
    assert "no node is offloaded" in idle.verdict


def test_nodes_that_differ_only_together_are_narrowed_down(tmp_path):
    result = fl.diff(CHAIN, X, backend=Contracting())
    assert blamed(result) == [("d", "e"), ("g", "y")]
    assert "a skipped rounding between the nodes" in result.findings[0].values
    result.findings[1].save(tmp_path / "pair.golden")
    case = Golden.load(tmp_path / "pair.golden")
    assert (case.check(Chip()).ok, case.check(Contracting()).ok) == (True, False)


def test_a_faulty_node_does_not_hide_a_fusion():
    backend = Contracting(truncating("b").rules)
    assert blamed(fl.diff(CHAIN, X, backend=backend)) == ["b", ("d", "e"), ("g", "y")]


def test_a_comparison_of_arithmetics_does_not_vouch_for_a_fusion():
    assert fl.diff(CHAIN, X, backend=Chip(), against="fp32").ok
    assert fl.diff(CHAIN, X, backend=Contracting(), against="fp32").status == "inconclusive"


@pytest.mark.parametrize("group", [[0, 1], [5, 900], [10, 11, 999], [998, 999]])
def test_narrowing_takes_few_trials(group):
    sizes = []

    def differs(nodes):
        sizes.append(len(nodes))
        return set(group) <= set(nodes)

    assert sorted(smallest_group(range(1000), differs)) == group
    assert len(sizes) <= 22 * len(group)


def test_a_backend_that_keeps_old_inputs():
    class Stale(Chip):
        def compile(self, model, profile):
            run, first = super().compile(model, profile), {}
            return lambda feeds: run({k: first.setdefault(k, x) for k, x in feeds.items()})

    (finding,) = fl.diff(CHAIN, [X, {"x": -X["x"]}], backend=Stale()).findings
    assert "depends on more than its inputs" in finding.values


def test_against_the_users_own_model(tmp_path):
    c_model, rtl = truncating("a", "c", name="c"), truncating("a", "f", name="rtl")
    assert fl.diff(CHAIN, X, backend=truncating("a", "c"), against=c_model).ok
    result = fl.diff(CHAIN, X, backend=rtl, against=c_model)
    assert blamed(result) == ["c", "f"]
    assert "rtl has the profile's bits; c, against the profile: every" in result.findings[0].values
    result.findings[0].save(tmp_path / "c.golden")
    case = Golden.load(tmp_path / "c.golden")
    assert (case.check(c_model).ok, case.check(rtl).ok) == (True, False)


def test_two_backends_that_fuse_alike_agree():
    assert fl.diff(CHAIN, X, backend=Contracting(), against=Contracting()).ok
    assert blamed(fl.diff(CHAIN, X, against=Contracting())) == [("d", "e"), ("g", "y")]


def test_what_the_reference_lacks_is_not_judged():
    result = fl.diff(CHAIN, X, backend=truncating("b"), against=Chip(lacks=["Tanh"]))
    assert (result.status, result.verdict.endswith("lacks them: 'b'")) == ("inconclusive", True)


def test_a_tolerance_is_for_the_outputs():
    loose = fl.diff(CHAIN, X, backend=truncating("c"), rtol=0.05)
    assert (loose.ok, [note.node for note in loose.notes]) == (True, ["c"])
    assert blamed(fl.diff(CHAIN, X, backend=truncating("c"), rtol=1e-6)) == ["c"]


def test_batches_on_an_executor():
    batches = [{"x": np.zeros((2, 24), np.float32)}, X]
    with ThreadPoolExecutor(1) as pool:
        assert blamed(fl.diff(CHAIN, batches, backend=truncating("f"), executor=pool)) == ["f"]


def test_our_two_sets_of_kernels():
    assert fl.diff(mlp(), X, against="reference", keep_fp32=["h"]).ok
    with pytest.raises(ValueError, match="against itself proves nothing"):
        fl.diff(mlp(), X, against="native")


def test_products_that_differ_only_when_long():
    model = parse(
        "(float[n, 24] x) => (y) { a = MatMul(x, w)  b = MatMul(a, v)  c = MatMul(b, w)"
        "  y = MatMul(c, v) }",
        w=normal(24, 200),
        v=normal(200, 24),
    )
    backend = Chip((fl.Rule(fl.Select(length="100.."), split_k=2),))
    result = fl.diff(model, {"x": normal(300, 24)}, backend=backend)
    assert blamed(result) == ["b", "y"]
    assert "equal with split_k = 2; only beyond k = 64" in result.findings[0].values
    assert result.remarks[0].startswith("products differ only beyond k = 24")


RTL, C_MODEL = Toy("truncate"), Toy()


def test_the_command(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chips", sys.modules[__name__])
    onnx.save(mlp(), path := tmp_path / "m.onnx")
    status, output, _ = cli(
        "diff", path, "--backend=chips:RTL", "--against=chips:C_MODEL", "--json"
    )
    assert (status, [f["node"] for f in json.loads(output)["findings"]]) == (1, ["h"])
    assert cli("diff", path, "--backend=chips:RTL", "--against=chips:RTL")[0] == 0
    onnx.save(NEG, path)
    status, output, _ = cli("diff", path, "--backend=chips:RTL")
    assert (status, output.startswith("inconclusive")) == (1, True)


LOOP = parse(
    """(float[9, 24] x) => (y) { y = Loop<body = b (int64 i, bool c, float[9, 24] v) => (d, u) {
        d = Identity(c)  [p] p = MatMul(v, w)  [t] t = Tanh(p)  [u] u = Mul(t, t) }>(n, "", x) }""",
    w=normal(24, 24),
    n=np.int64(3),
)


def test_a_fault_inside_a_loop():
    assert fl.diff(LOOP, X, backend=Chip(lacks=["Loop"])).ok
    (opened,) = fl.diff(LOOP, X, backend=truncating("t", lacks=["Loop"])).findings
    (whole,) = fl.diff(LOOP, X, backend=truncating("t")).findings
    assert (opened.node, whole.node) == ("t", "y")
    assert opened.explanation.fits[0].nodes == whole.explanation.fits[0].nodes == ("t",)
    (y,) = fl.Session(LOOP, backend=truncating("t")).run(None, X)
    assert blamed(fl.diff(LOOP, X, dumps={"y": y})) == ["t"]
