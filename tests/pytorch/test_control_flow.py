"""torch.cond, while_loop, scan and map give the bits of the same model written in plain Python."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import fakelowp as fl
from fakelowp.errors import Unsupported
from fakelowp.torch import emulate, to_onnx

from support.control_flow_modules import Branches, Loops, Model, Scans, inputs, plain
from support.pytorch import EMULATE, TORCH, Route, assert_all_same_bits, differ


def in_session(graph, x, **options):
    session = fl.Session(graph, strict=True, **options)
    return list(map(torch.from_numpy, session.run(None, {session.input_names[0]: x})))


def emulated(model, x, profile, **options):
    with emulate(profile, strict=True, **options), torch.no_grad():
        y = model(x)
    return list(y) if isinstance(y, tuple) else [y]


MODELS = Branches, Loops, Scans


@pytest.mark.parametrize("kind", MODELS)
def test_emulate_rounds_inside(kind):
    model = kind()
    for x in inputs():
        actual = emulated(model, x, "h100-bf16")
        assert_all_same_bits(actual, emulated(plain(model), x, "h100-bf16"))
        assert differ(actual, TORCH.run("", plain(model), x))


def test_gradients_are_pytorchs_also_for_the_branch_not_taken():
    model, x = Branches(), inputs()[0].requires_grad_()
    actual, expected = (r.run("h100", model, x, backward=True) for r in (EMULATE, TORCH))
    torch.testing.assert_close(actual, expected)
    with emulate("h100"):
        assert not torch.autograd.grad(model(x).sum(), model.b.weight)[0].any()


def test_compile_takes_a_size_and_a_number_that_depend_on_the_path():
    def f(x):
        y = torch.cond(x.sum() > 0, lambda x: x[:2] * 1.1, lambda x: x * 1.2, (x,)).sum(0)
        return torch.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * 1.1 + i), (0, y))[1]

    x = inputs()[0]
    assert_all_same_bits(Route("compile").run("h100-bf16", f, x), EMULATE.run("h100-bf16", f, x))


@pytest.mark.filterwarnings("ignore::fakelowp.UnmatchedRuleWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_to_onnx_keeps_the_control_flow(kind):
    model, examples = kind(), inputs()
    graph = to_onnx(model, examples[0])
    onnx.checker.check_model(graph, full_check=True)
    assert {Branches: "If", Loops: "Loop", Scans: "Scan"}[kind] in {
        node.op_type for node in graph.graph.node
    }
    for x in examples:
        for options in {}, {"keep_fp32": ["a"]}:
            actual = in_session(graph, x, profile="fp16-acc32", **options)
            assert_all_same_bits(actual, emulated(plain(model), x, "fp16-acc32", **options))


class BySize(Model):
    def forward(self, x):
        return self.cond(x.shape[0] > 4, lambda x: self.a(x).mean(0), lambda x: self.b(x)[0] * 1, x)


def test_a_saved_program_branches_on_a_dynamic_size(tmp_path):
    model, free = BySize(), [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, inputs()[:1], dynamic_shapes=free)
    torch.export.save(program, tmp_path / "model.pt2")
    graph = to_onnx(tmp_path / "model.pt2")
    for x in inputs(rows=2)[0], inputs(rows=7)[0]:
        expected = emulated(plain(model), x, "h100-bf16")
        assert_all_same_bits(in_session(graph, x, profile="h100-bf16"), expected)
        assert_all_same_bits(emulated(program.module(), x, "h100-bf16"), expected)
        kept = in_session(graph, x, profile="h100-bf16", keep_fp32=["a"])
        assert differ(kept, expected) == (len(x) > 4)


@pytest.mark.filterwarnings("ignore::fakelowp.UnmatchedRuleWarning")
def test_compile_takes_dynamic_shapes_and_selectors():
    model, kept = BySize(), {"keep_fp32": ["a"]}
    options = {"profile": "h100-bf16", "strict": True, **kept}
    compiled = torch.compile(
        model, backend="fakelowp", options=options, dynamic=True, fullgraph=True
    )
    for x in inputs(rows=2)[0], inputs(rows=7)[0]:
        with torch.no_grad():
            actual = [compiled(x)]
        assert_all_same_bits(actual, emulated(plain(model), x, "h100-bf16", **kept))
    assert differ(actual, emulated(model, x, "h100-bf16"))


def test_strict_refuses_an_operator_inside_a_branch():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: torch.linalg.det(x), lambda x: x.sum(), (x,))

    with pytest.raises(Unsupported, match="det"), emulate("h100", strict=True):
        f(torch.eye(2))
    with pytest.raises(Unsupported, match="det"):
        torch.compile(f, backend="fakelowp", options={"strict": True})(torch.eye(2))


class Norm(nn.Module):
    def forward(self, x):
        return x * x.square().mean().rsqrt()


class Overflows(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def forward(self, x):
        return torch.cond(x.max() > 1, self.norm, lambda x: x + 1, (x,))


def test_diff_and_tune_find_a_module_inside_a_branch():
    model, x = Overflows(), torch.tensor([300.0, -400.0])
    found = fl.diff(model, x, profile="fp16-acc32")
    assert found.findings[0].node.startswith("norm/")
    tuning = fl.tune(model, x, profile="fp16-acc32")
    assert tuning.modules == ["norm"]
    np.testing.assert_allclose(emulated(model, x, tuning.profile)[0], model.norm(x), rtol=2e-3)
    np.testing.assert_allclose(tuning.apply(Overflows())(x.half()), model.norm(x), rtol=2e-3)
