import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decompositions

import fakelowp as fl
from fakelowp.errors import Unsupported
from fakelowp.testing import assert_same_bits
from fakelowp.torch import compiled_graphs, emulate, resample
from fakelowp.torch.testing import assert_relatively_close

from support.processes import run_python
from support.pytorch import (
    FORWARD_ONLY,
    PROGRAMS,
    assert_all_same_bits,
    assert_one_onnxifi,
    compiled,
)

LAYOUTS = [torch.contiguous_format, torch.channels_last]


def test_it_works_without_importing_anything():
    code = """
        import torch
        f = torch.compile(lambda x: x + 1, backend="fakelowp", options={"profile": "bf16-acc32"})
        print(f(torch.tensor(256.0)).item())
    """
    assert run_python(code) == "256.0"


@pytest.mark.parametrize("name", PROGRAMS | FORWARD_ONLY)
def test_results_and_gradients_match_eager(name):
    program = (PROGRAMS | FORWARD_ONLY)[name]
    x = torch.randn(2, 4, 6, 6, requires_grad=name in PROGRAMS)
    actual, expected = compiled(program)(x), program(x)
    assert_relatively_close(actual, expected, 1e-5)
    assert actual.stride() == expected.stride()
    assert_one_onnxifi()
    if x.requires_grad:
        weights = torch.randn_like(expected)
        assert_relatively_close(
            *(torch.autograd.grad(y, x, weights)[0] for y in (actual, expected)), 1e-4
        )
        assert compiled_graphs()[-1].kind == "backward"


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_shapes_and_changed_parameters(dynamic, backend):
    layer = torch.nn.Linear(20, 3)
    run = compiled(
        lambda x: layer(x.view(x.shape[0] * 2, -1)), "h100-bf16", dynamic, backend=backend
    )
    for rows in 2, 5, 7, 5:
        x = torch.randn(rows, 40)
        assert_same_bits(
            run(x), fl.ops.linear(x.view(-1, 20), layer.weight, layer.bias, profile="h100-bf16")
        )
        run(x).sum().backward()
        layer.weight.data -= layer.weight.grad


def test_dtypes_aliases_and_mutated_inputs():
    def program(x, half):
        x.add_(1)
        return x.t()[1:], (half * 2).expand(3, 2), x.sum() > 0

    x, half = torch.zeros(2, 2), torch.ones(2, dtype=torch.bfloat16)
    view, doubled, positive = compiled(program)(x, half)
    view.fill_(5)
    assert x.tolist() == [[1, 5], [1, 5]]
    assert (doubled.dtype, doubled.stride(), positive.dtype) == (torch.bfloat16, (0, 1), torch.bool)


class Norm(torch.nn.Module):
    def forward(self, x):
        return x * x.pow(2).mean().rsqrt()


@pytest.mark.parametrize(
    ("keep_fp32", "expected"), [([], 0), (["0"], 1), (["pow", "ReduceMean", "aten.rsqrt"], 1)]
)
def test_keep_fp32(keep_fp32, expected):
    model = compiled(
        torch.nn.Sequential(Norm(), torch.nn.ReLU()), "fp16-acc32", keep_fp32=keep_fp32
    )
    assert model(torch.tensor([512.0])) == expected


def test_what_is_not_emulated_is_listed_or_refused():
    def program(x):
        return (x + 1).lgamma() * 2

    with pytest.warns(fl.HostFallbackWarning, match="lgamma"):
        assert_relatively_close(
            compiled(program, strict=False)(torch.tensor([3.0])), program(torch.tensor([3.0]))
        )
    assert str(compiled_graphs()[0]).startswith("forward: 2 Onnxifi; on the host: 'lgamma'")
    with pytest.raises(ValueError, match=r"strict=True.*lgamma"):
        compiled(program)(torch.ones(1))
    with pytest.raises(Exception, match="unknown option 'porfile'"):
        compiled(program, porfile="fp32")(torch.ones(1))


def public_warp(x, theta, mode, align):
    return F.grid_sample(
        x,
        F.affine_grid(theta, x.shape, align),
        ("bilinear", "nearest", "bicubic")[mode],
        align_corners=align,
    )


def decomposed_warp(x, theta, mode, align):
    grid = decompositions._affine_grid_generator_4d(theta, x.shape, align)
    return decompositions._grid_sampler_2d(x, grid, mode, 0, align)


@pytest.mark.parametrize("warp", [public_warp, decomposed_warp])
@pytest.mark.parametrize("mode", [0, 1, 2], ids=["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_affine_warps(warp, mode, align, layout):
    x = torch.randint(0, 256, (8, 3, 345, 456)).float().contiguous(memory_format=layout)
    theta = torch.tensor([[1.02, 0.31, 0.05], [-0.29, 0.9, -0.1]]).expand(8, 2, 3)
    actual, expected = compiled(warp)(x, theta, mode, align), warp(x, theta, mode, align)
    assert_one_onnxifi()
    assert actual.stride() == expected.stride()
    # The nearest pixel is a step function of a coordinate whose last bit may differ.
    assert ((actual - expected).abs() > 0.05).float().mean() <= (1e-3 if mode == 1 else 0)


@pytest.mark.parametrize("size", [(271, 272), (567, 678)])
@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize(
    ("batch", "layout"), [(1, LAYOUTS[0]), (1, LAYOUTS[1]), (4, LAYOUTS[0]), (4, LAYOUTS[1])]
)
def test_antialiased_resize(size, align, dtype, batch, layout):
    def resize(x):
        return F.interpolate(x, size, mode="bilinear", antialias=True, align_corners=align)

    x = (torch.rand(batch, 3, 345, 456) * 255).to(dtype, memory_format=layout)
    expected = resize(x)
    for profile, tolerance in ("fp32", 5e-3), ("fp16-acc32", 0.3):
        actual = compiled(resize, profile)(x)
        assert (actual.dtype, actual.stride()) == (dtype, expected.stride())
        assert (actual.float() - expected.float()).abs().max() <= (
            1 if dtype == torch.uint8 else tolerance
        )


@pytest.mark.parametrize("size", [(9, 11), (4, 5), (20, 30)])
@pytest.mark.parametrize("reach", [12, 1e4])
def test_resample(size, reach, backend):
    data, warp = torch.rand(2, 9, 11, 3) * 100, torch.rand(2, *size, 2) * 14 - 2
    warp[1, ::2] = (torch.rand(size[1], 2) * 2 - 1) * reach
    grid = (2 * warp.double() + 1) / torch.tensor([11, 9]) - 1
    expected = (
        F.grid_sample(data.double().permute(0, 3, 1, 2), grid, align_corners=False)
        .permute(0, 2, 3, 1)
        .float()
    )
    assert_relatively_close(resample(data, warp, profile="fp32", backend=backend), expected, 1e-6)
    assert_relatively_close(resample(data, warp, backend=backend), expected, 1e-3)


def test_corners_of_pytorchs_semantics():
    def program(x, half, small):
        return (
            x // x.new_tensor([0.1, 0.2]),
            (x / 0 * 0).sign(),
            half * 1e5,
            small.any(),
            small.any(dim=()),
        )

    inputs = (
        torch.tensor([1.0, 6.0]),
        torch.tensor([1e-3]).half(),
        torch.tensor([3, 7], dtype=torch.uint8),
    )
    for actual, expected in zip(compiled(program)(*inputs), program(*inputs), strict=True):
        assert_relatively_close(actual, expected, 0)


class Recurrent(torch.nn.Module):
    """Dynamo leaves the LSTM to eager PyTorch."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(4, 4), torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def with_graph_breaks(function, **options):
    return torch.compile(function, backend="fakelowp", options={"strict": True} | options)


def test_what_runs_between_graphs_is_emulated_also_when_backward_comes_later():
    model, x = Recurrent(), torch.randn(3, 2, 4)
    results = []
    for wrap, block in (with_graph_breaks, nullcontext), (lambda f, **_: f, emulate):
        model.zero_grad()
        with block("h100-bf16"):
            y = wrap(model, profile="h100-bf16")(x)
            y.backward(torch.ones_like(y))
        results.append([y, *(parameter.grad for parameter in model.parameters())])
    assert_all_same_bits(*results)
    assert compiled_graphs() == []  # Dynamo has not compiled our steps of the LSTM either.
    assert not y.equal(model(x))


def test_views_and_functions_between_graphs_have_emulated_gradients():
    def program(x):
        return F.rms_norm(x.expand(3, 8) * torch.arange(24.0).view(3, 8).sin(), (8,))

    x, gradient = torch.randn(8, requires_grad=True), torch.randn(3, 8)
    hidden = torch.compiler.disable(program)
    y = with_graph_breaks(lambda x: hidden(x), profile="h100-bf16")(x)
    with emulate("h100-bf16"):
        expected = torch.autograd.grad(program(x), x, gradient)
    assert_all_same_bits(torch.autograd.grad(y, x, gradient), expected)


def test_strict_covers_what_runs_between_graphs():
    hidden = torch.compiler.disable(torch.lgamma)
    with pytest.raises(Unsupported, match=r"strict=True.*lgamma"):
        with_graph_breaks(lambda x: hidden(x + 1))(torch.ones(2))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_compiled_module_can_be_copied(duplicate):
    model, x = with_graph_breaks(Recurrent(), profile="h100-bf16"), torch.randn(3, 2, 4)
    expected, twin = model(x), duplicate(model)
    model.head.weight.data.zero_()
    assert_same_bits(twin(x), expected)


def test_other_backends_are_unaffected():
    model, x = Recurrent(), torch.randn(3, 2, 4)
    expected = model(x)
    assert not with_graph_breaks(model, profile="h100-bf16")(x).equal(expected)
    assert_same_bits(torch.compile(model, backend="aot_eager")(x), expected)
    assert torch._dynamo.config.enable_dynamo_decompositions
