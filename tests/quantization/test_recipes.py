"""Products under a recipe: against the bare instruction, and on every route."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import fakelowp as fl
from fakelowp.arithmetic.profile_files import profile_from_toml, profile_to_toml
from fakelowp.arithmetic.quantization.recipes import MAIN_RECIPES
from fakelowp.ops import fake_quantize, quantize_blocks, quantize_tensor
from fakelowp.testing import Golden, assert_same_bits
from fakelowp.torch import emulate, to_onnx

from support.models import mlp, normal, parse, run

X, W = normal(9, 300), normal(40, 300)


def linear(profile, backend="native", x=X, w=W):
    model = parse("(float[m, k] x) => (y) { y = Gemm<transB = 1>(x, w) }", w=w)
    session = fl.Session(model, profile=profile, backend=backend, strict=True)
    first, _, planned = (session.run(None, {"x": x})[0] for _ in range(3))
    assert_same_bits(planned, first)
    return first


def promoted(a, b, unit):
    return sum(fl.mma(a[:, k : k + 128], b[k : k + 128], None, unit) for k in range(0, len(b), 128))


def by_rows(x):
    rows = [quantize_tensor(row) for row in x]
    return np.stack([row.elements for row in rows]), np.stack([row.scales for row in rows])[:, None]


def test_fp8_is_scaled_in_the_epilogue(backend):
    a, w, unit = quantize_tensor(X), quantize_tensor(W), fl.matrix_unit("h100", "e4m3")
    scale = a.scales * w.scales
    expected = promoted(a.elements, w.elements.T, unit) * scale
    assert_same_bits(linear("h100+fp8-tensor", backend), expected)
    fast = fl.get_profile("h100").quantized(
        replace(fl.get_recipe("fp8-tensor"), promotion_interval=0)
    )
    assert_same_bits(linear(fast, backend), fl.mma(a.elements, w.elements.T, None, unit) * scale)
    (a, of_rows), (w, of_columns) = by_rows(X), by_rows(W)
    expected = promoted(a, w.T, unit) * of_rows * of_columns.T
    assert_same_bits(linear("h100+fp8-row", backend), expected)


def test_fp8_blocks_are_scaled_at_promotion(backend):
    total = 0
    for k in range(0, 300, 128):
        (a, of_rows), w = by_rows(X[:, k : k + 128]), quantize_tensor(W[:, k : k + 128])
        total += fl.mma(a, w.elements.T, None, fl.matrix_unit("h100", "e4m3")) * of_rows * w.scales
    assert_same_bits(linear("h100+fp8-block", backend), total)


@pytest.mark.parametrize(
    ("recipe", "format", "element", "variant"),
    [
        ("mxfp8", "mxfp8", "e4m3", None),
        ("mxfp6", "mxfp6-e2m3", "e2m3", None),
        ("mxfp4", "mxfp4", "e2m1", "fp4-grouped"),
        ("nvfp4", "nvfp4", "e2m1", "fp4-grouped"),
    ],
)
def test_block_scales_go_into_the_unit(recipe, format, element, variant, backend):
    is_nvfp4 = recipe == "nvfp4"
    a, w = (
        quantize_blocks(
            x,
            format,
            scale_rule="nearest" if is_nvfp4 else "floor",
            tensor_scale=abs(x).max() / 2688 if is_nvfp4 else 1,
        )
        for x in (X, W)
    )
    unit = fl.matrix_unit("b200", element, variant=variant, scale="ue4m3" if is_nvfp4 else "ue8m0")
    sums = fl.mma(a.elements, w.elements.T, None, unit, scale_a=a.scales, scale_b=w.scales.T)
    expected = sums * (np.float32(a.tensor_scale) * np.float32(w.tensor_scale))
    assert_same_bits(linear(f"b200+{recipe}", backend), expected)


def test_int8_sums_are_exact(backend):
    x, w = 1 + normal(3, 5000) / 9, 1 + normal(4, 5000) / 9  # The sums pass 2^24.
    of_x, of_w = (abs(v).max(1, keepdims=True) / np.float32(127.5) for v in (x, w))
    a, b = (np.rint(v * (1 / s)).clip(-128, 127).astype(int) for v, s in [(x, of_x), (w, of_w)])
    assert_same_bits(linear("ieee+int8", backend, x, w), np.float32(a @ b.T) * of_x * of_w.T)


def test_weights_alone_are_dequantised_for_the_usual_unit():
    stored = fake_quantize(W.astype(bfloat16), "int4-g32")
    assert_same_bits(linear("a100-bf16+int4-g32"), linear("a100-bf16", w=stored))


@pytest.mark.parametrize("name", ["a100+fp8-row", "h100+nvfp4", "ieee+mxfp8"])
def test_a_device_without_the_unit_dequantises_and_says_so(name):
    device, recipe = name.split("+")
    with pytest.warns(fl.DequantizedRecipeWarning, match=f"no unit for {recipe}"):
        y = linear(name)
    assert_same_bits(y, linear(device, x=fake_quantize(X, recipe), w=fake_quantize(W, recipe)))


@pytest.mark.parametrize("name", ["b200+mxfp8", "h100+fp8-block"])
def test_an_order_is_refused_where_scales_change_along_k(name):
    with pytest.raises(ValueError, match="products and split_k cannot reorder"):
        linear(replace(fl.get_profile(name), products=fl.orders.Parts(2)))


def test_a_scale_that_overflows_gives_nan():
    assert np.isnan(fake_quantize(np.float16([4e4, -4e4, 9e3]), "int4-g32-asymmetric")).all()


def test_only_products_with_a_weight_are_quantised():
    nodes = "t = Transpose(w) a = MatMul(x, t) u = Transpose(x) b = MatMul(x, u) c = MatMul(w, u)"
    model = parse(f"(float[9, 300] x) => (a, b, c) {{ {nodes} }}", w=W)
    a, b, c = fl.Session(model, profile="b200+mxfp4").run(None, {"x": X})
    assert_same_bits(a, linear("b200+mxfp4"))
    assert_same_bits(b, fl.matmul(X, X.T, profile="b200"))
    assert_same_bits(c, a.T)
    assert_same_bits(fl.matmul(X, W.T, profile="b200+mxfp4"), a)


def test_a_convolution_is_the_product_of_its_windows():
    x, w = normal(1, 20, 9), normal(6, 20, 3)
    model = parse("(float[1, 20, 9] x) => (y) { y = Conv(x, w) }", w=w)
    windows = np.stack([x[0, :, i : i + 3].ravel() for i in range(7)])
    expected = linear("b200+nvfp4", x=windows, w=w.reshape(6, -1))
    assert_same_bits(run(model, {"x": x}, profile="b200+nvfp4")[0].T, expected)


def test_attention_takes_a_recipe_by_a_rule():
    q, k, v = (normal(1, 1, 200, size) for size in (32, 32, 8))
    inputs = "float[1, 1, 200, 32] q, float[1, 1, 200, 32] k, float[1, 1, 200, 8] v"
    model = parse(f"({inputs}) => (y) {{ y = Attention<scale = 0.5>(q, k, v) }}", opset=23)
    profile = fl.get_profile("h100").with_rules(fl.Rule("op=Attention", recipe="fp8-tensor"))
    scores = linear("h100+fp8-tensor", x=q[0, 0], w=k[0, 0]) / 2
    expected = linear("h100+fp8-tensor", x=fl.ops.softmax(scores, profile="h100"), w=v[0, 0].T)
    assert_same_bits(run(model, {"q": q, "k": k, "v": v}, profile=profile)[0, 0], expected)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(160, 64), torch.nn.Linear(64, 70, bias=False)

    def forward(self, x):
        y = self.body(x)
        return self.head(y @ y.mT @ y)


@pytest.mark.parametrize("recipe", MAIN_RECIPES)
@torch.no_grad()
def test_the_routes_agree(recipe):
    net, x = Net().bfloat16(), torch.tensor(normal(2, 5, 160)).bfloat16()
    profile = fl.get_profile("b200").quantized(recipe)
    with emulate(profile, strict=True):
        eager, _, planned = (net(x) for _ in range(3))
    assert_same_bits(planned, eager)
    feeds = {"x": x.float().numpy().astype(bfloat16)}
    assert_same_bits(run(to_onnx(net, (x,)), feeds, profile=profile, backend="reference"), eager)
    if recipe == "nvfp4":
        compiled = torch.compile(net, backend="fakelowp", options={"profile": "b200+nvfp4"})
        assert_same_bits(compiled(x), eager)


def test_skipped_modules_and_gradients_are_not_quantised():
    net, x = Net(), torch.tensor(normal(1, 5, 160))
    with emulate(fl.get_profile("b200").quantized("mxfp4", skip=["head"]), strict=True):
        y = net(x)
        hidden = net.body(x)
        (gradient,) = torch.autograd.grad(hidden, net.body.weight, hidden)
    with emulate("b200"):
        assert (hidden != net.body(x)).any()
        assert_same_bits(y, net.head(hidden @ hidden.mT @ hidden))
        assert_same_bits(gradient, hidden[0].T @ x[0])


def test_a_recipe_travels_in_files(tmp_path):
    own = fl.Recipe("own", weights=fl.Scaling("uint3", (2, 8), ["scale = amax / 3", "zero = 4"]))
    model, feeds = mlp(), {"x": normal(3, 24)}
    for profile in fl.get_profile("b200+nvfp4"), fl.get_profile("ieee").quantized(own, skip="y"):
        assert profile_from_toml(profile_to_toml(profile)) == profile
        expected = run(model, feeds, profile=profile)
        assert_same_bits(run(fl.offload(model, profile=profile), feeds), expected)
        Golden.record(model, feeds, profile=profile).save(tmp_path / "a.golden")
        assert Golden.load(tmp_path / "a.golden").check().ok


def test_verify_takes_a_recipe():
    assert fl.verify(mlp(), {"x": normal(3, 24)}, profile="b200+mxfp4").status == "passed"


def static_scales(profile):
    scalings = {str(rule.where): rule.recipe.activations for rule in profile.rules[1:]}
    return {where: scaling.amax for where, scaling in scalings.items()}


def test_calibration_of_a_graph():
    model, batches = mlp(), [{"x": normal(3, 24)}, {"x": 2 * normal(4, 24)}]
    static = fl.calibrate(model, batches, profile="h100+fp8-tensor")
    assert static_scales(static)["name=h"] == abs(batches[1]["x"]).max()
    # A row's result no longer depends on the others.
    x = batches[0]["x"]
    for profile, is_independent in (static, True), ("h100+fp8-tensor", False):
        alone, together = (run(model, {"x": rows}, profile=profile)[0] for rows in (x[:1], x))
        assert np.array_equal(alone, together) == is_independent
    with pytest.raises(ValueError, match="nothing to calibrate"):
        fl.calibrate(model, batches, profile="b200+mxfp8")


@torch.no_grad()
def test_calibration_of_a_module():
    net, x = Net(), torch.tensor(normal(1, 5, 160))
    dynamic = fl.get_profile("b200").quantized("nvfp4", skip="head")
    static = fl.calibrate(net, [x, {"x": x / 2}], profile=dynamic)
    assert [rule.recipe.activations.amax for rule in static.rules[2:]] == [x.abs().max().item()]
    for inputs, is_same in (x, True), (x * 0.7, False):
        with emulate(dynamic):
            expected = net(inputs)
        with emulate(static):
            assert torch.equal(net(inputs), expected) == is_same
