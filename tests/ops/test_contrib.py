"""onnxruntime's operators: against onnxruntime, and as part of graphs and profiles."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fakelowp as fl
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.runtime.onnx_runtime import open_session
from fakelowp.ops.core.catalog import OPERATORS, newest_operator
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.plan import CaseSource

CONTRIB = sorted(first.name for first, *_ in OPERATORS.values() if first.result_types)
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def parse(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{header} graph {text}")


def one_node(op_type, *inputs, outputs=1, **attributes):
    """The model and its feeds. Only the first input is fed."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    x, dtype = inputs[0], helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain="com.microsoft", **attributes)],
        op_type,
        [helper.make_tensor_value_info("x0", dtype, x.shape)],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in results],
        [
            numpy_helper.from_array(np.asarray(x), n)
            for x, n in zip(inputs[1:], names[1:], strict=True)
            if n
        ],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {"x0": x}


def run(model, feeds, profile="fp32", **options):
    return fl.Session(model, profile=profile, strict=True, **options).run(None, feeds)


def assert_matches_onnxruntime(model, feeds):
    for found, wanted in zip(run(model, feeds), open_session(model)(feeds), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * abs(wanted).max(), strict=True)


@pytest.mark.parametrize("name", CONTRIB)
def test_generated_cases_match_onnxruntime(name):
    source = CaseSource(fl.get_profile("fp32"), 0, name)
    for _ in range(30 if "Attention" in name else 10):
        case = source.draw(name, Theme(("normal",), portable=True))
        assert_matches_onnxruntime(case.model, case.feeds)


X, W, BIAS = normal(2, 3, 8), normal(8, 24), normal(24)
Q, K, V = normal(2, 3, 32), normal(2, 3, 16), normal(2, 3, 16)
TABLES, BUFFERS = normal(2, 9, 8), normal(2, 2, 1, 7, 16)
GROUPED = {"num_heads": 2, "kv_num_heads": 1, "outputs": 3}
PROMPT = Q, K, V, None, None, np.int32([2, 2]), np.int32(3)
NEXT = Q[:, :1], K[:, :1], V[:, :1], *BUFFERS, np.int32([4, 1]), np.int32(5)
LONGER = Q[:1], K[:1], V[:1], *BUFFERS[:, :1], np.int32([5]), np.int32(6)
# The sweep does not draw these.
FORMS = {
    "ends and starts": one_node("Attention", X, W, BIAS, np.int32([2, 3, 0, 1]), num_heads=2),
    "ends and offsets": one_node(
        "Attention", X, W, BIAS, np.int32([2, 1, 0, 3, 6, 0, 3, 6]), num_heads=2
    ),
    "one mask for all": one_node("Attention", X, W, BIAS, np.int32([[0], [1]]), num_heads=2),
    "all masked": one_node(
        "Attention", X, W, BIAS, np.int32([0, 2]), num_heads=2, mask_filter_value=-3e38
    ),
    "cached encoder": one_node("MultiHeadAttention", X, *normal(2, 2, 2, 5, 4), BIAS, num_heads=2),
    "lone causal query": one_node(
        "MultiHeadAttention", X[:, :1], X, X, num_heads=2, unidirectional=1
    ),
    "scores": one_node(
        "MultiHeadAttention",
        X,
        X,
        X,
        None,
        np.int32([2, 3]),
        None,
        *normal(2, 2, 2, 1, 4),
        num_heads=2,
        outputs=4,
    ),
    "padded prompt": one_node(
        "GroupQueryAttention", *PROMPT[:5], np.int32([2, 1]), np.int32(3), **GROUPED
    ),
    "prompt into a buffer": one_node(
        "GroupQueryAttention", *PROMPT[:3], *BUFFERS, *PROMPT[5:], **GROUPED
    ),
    "token into a buffer": one_node("GroupQueryAttention", *NEXT, *TABLES, do_rotary=1, **GROUPED),
    "second prompt": one_node("GroupQueryAttention", *LONGER, local_window_size=2, **GROUPED),
    "positions of a prompt": one_node(
        "GroupQueryAttention", *PROMPT, *TABLES, [[4, 1, 7], [2, 0, 3]], do_rotary=1, **GROUPED
    ),
    "positions of a token": one_node(
        "GroupQueryAttention", *NEXT, *TABLES, [[8], [3]], do_rotary=1, **GROUPED
    ),
    "index beyond the table": one_node(
        "GatherBlockQuantized",
        RNG.integers(0, 255, (3, 16), np.uint8),
        [3, -4, 1],
        normal(3, 2),
        block_size=16,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_match_onnxruntime(form):
    assert_matches_onnxruntime(*FORMS[form])


def test_the_rest_of_a_buffer_reaches_no_result():
    dirty = BUFFERS.copy()
    dirty[:, 0, :, 4:] = dirty[:, 1, :, 1:] = np.nan
    clean, found = (
        run(*one_node("GroupQueryAttention", *NEXT[:3], *buffers, *NEXT[5:], **GROUPED))
        for buffers in (BUFFERS, dirty)
    )
    np.testing.assert_array_equal(found[0], clean[0])


FUSED = """(float[2, 8, 32] x, float[32] g, float[32, 32] w) => (y) {
    n = com.microsoft.SkipLayerNormalization<epsilon = 0.001>(x, x, g, g)
    p = com.microsoft.FusedMatMul(n, w)
    h = com.microsoft.BiasGelu(p, g)
    y = com.microsoft.MultiHeadAttention<num_heads = 2>(h, n, p) }"""
SEPARATE = """(float[2, 8, 32] x, float[32] g, float[32, 32] w) => (y) {
    s = Add(x, x)  n = LayerNormalization<epsilon = 0.001>(s, g, g)
    p = MatMul(n, w)
    b = Add(p, g)  h = Gelu(b)
    y = Attention<q_num_heads = 2, kv_num_heads = 2>(h, n, p) }"""
FEEDS = {"x": normal(2, 8, 32), "g": normal(32), "w": normal(32, 32) / 6}


@pytest.mark.filterwarnings("ignore::fakelowp.errors.UndescribedKernelWarning")
@pytest.mark.parametrize("profile", ["fp16-acc32", "h100-bf16", "torch-cpu", "nnpi"])
def test_a_fused_operator_has_the_bits_of_its_steps(profile):
    profile = replace(fl.get_profile(profile), fusions=(), legacy=False)
    fused, separate = (run(parse(text, 23), FEEDS, profile)[0] for text in (FUSED, SEPARATE))
    np.testing.assert_array_equal(fused, separate)
    assert not np.array_equal(fused, run(parse(FUSED), FEEDS)[0])


@pytest.mark.filterwarnings("ignore::fakelowp.errors.DequantizedRecipeWarning")
def test_a_recipe_quantises_fused_products_with_weights():
    profile = fl.get_profile("fp32").quantized("mxfp8")
    x, w = normal(4, 32), normal(32, 96)
    standard = parse("(float[4, 32] x0) => (y) { y = MatMul(x0, w) }")
    standard.graph.initializer.append(numpy_helper.from_array(w, "w"))
    (projected,) = run(standard, {"x0": x}, profile)
    assert not np.allclose(projected, x @ w, atol=0.01)
    np.testing.assert_array_equal(run(*one_node("FusedMatMul", x, w), profile)[0], projected)
    wanted = run(*one_node("MultiHeadAttention", *np.split(projected[None], 3, 2), num_heads=2))
    np.testing.assert_array_equal(
        run(*one_node("Attention", x[None], w, num_heads=2), profile), wanted
    )


def test_another_kernels_results_lie_within_the_bounds():
    bounded = "com.microsoft.Gelu", "BiasGelu", "FastGelu", "QuickGelu", "FusedMatMul"
    for name in bounded:
        weights = {"BiasGelu": [BIAS[:8]], "FastGelu": [BIAS[:8]], "FusedMatMul": [W]}.get(name, [])
        model, feeds = one_node(name.rpartition(".")[2], X, *weights)
        for factor, status in (1, "passed"), (1.01, "failed"):
            backend = Scaled(factor)
            found = fl.verify(model, feeds, profile="fp32", backend=backend, any_order=True)
            assert found.status == status, found


class Scaled:
    """onnxruntime's results, times a factor."""

    name = "scaled"

    def __init__(self, factor):
        self.factor = np.float32(factor)

    def supports(self, node, profile):
        return True

    def compile(self, model, profile):
        session = open_session(model)
        return lambda feeds: [y * self.factor for y in session(feeds)]


def test_a_name_with_its_domain_picks_the_second_operator():
    assert newest_operator("Gelu").domain == ""
    assert newest_operator("com.microsoft.BiasGelu") is newest_operator("BiasGelu")
    fl.ops.implementation("two-gelus", "com.microsoft.Gelu")(lambda ctx, x: ctx.write(-ctx.read(x)))
    model = parse("(float[3] x) => (a, b) { a = Gelu(x)  b = com.microsoft.Gelu(x) }")
    feeds = {"x": normal(3)}
    own = run(model, feeds, replace(fl.get_profile("fp32"), operators="two-gelus"))
    exact = run(model, feeds)[0]
    np.testing.assert_array_equal(own, [exact, -feeds["x"]])
    for selector, kept in ("com.microsoft.Gelu", [False, True]), ("Gelu", [True, True]):
        results = run(model, feeds, "bf16-acc32", keep_fp32=[selector])
        assert [np.array_equal(y, exact) for y in results] == kept
    (row,) = fl.verify(operators=["com.microsoft.Gelu"], examples=2).rows
    assert row.status == "passed"


def test_types_pass_through_any_number_of_these_operators():
    model = parse(
        """(float16[2, 4] x, float[4] g, bool c) => (y, z) {
        a = Neg(x)  b = com.microsoft.Gelu(a)  d = Neg(b)  e = com.microsoft.QuickGelu(d)
        n, inverse = SimplifiedLayerNormalization(e, g)  y = LayerNormalization(n, g)
        z = If(c) <then_branch = t () => (u) { u = com.microsoft.Gelu(e) },
                   else_branch = f () => (v) { v = com.microsoft.FastGelu(e) }> }""",
        opset=14,
    )
    graph = load_model(model).graph
    types = {y.name: y.dtype.name for node in graph for y in node.outputs}
    assert types == dict.fromkeys("abdez", "FLOAT16") | dict.fromkeys(
        ["n", "inverse", "y"], "FLOAT"
    )
    assert [y.name for y in graph.outputs] == ["y", "z"]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (one_node("GroupQueryAttention", *PROMPT, *[None] * 5, normal(1), **GROUPED), "k_scale"),
        (one_node("GroupQueryAttention", *PROMPT, qk_output=1, **GROUPED), "qk_output=1"),
        (one_node("FusedGemm", W, W, transA=1, activation="ScaledTanh"), "ScaledTanh"),
        (one_node("RotaryEmbedding", Q, [0], *TABLES, scale=0.5), "scale=0.5"),
    ],
)
def test_what_is_not_implemented_is_refused(model, reason):
    with pytest.raises(NotImplementedError, match=f"{reason}.* is not implemented"):
        run(*model)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (one_node("Attention", X, W, BIAS, np.int32([1, 2, 3]), num_heads=2), "none of the forms"),
        (one_node("Attention", X, W, BIAS, num_heads=3), "into 3 heads"),
        (one_node("GroupQueryAttention", *NEXT[:5], np.int32([9, 1]), NEXT[6], **GROUPED), "has 9"),
        (one_node("RotaryEmbedding", Q, [-1], *TABLES), "from -1"),
        (
            one_node("EmbedLayerNormalization", np.int32([[8]]), None, W, W, None, BIAS, BIAS),
            "0..7",
        ),
        (
            one_node("FusedGemm", W, W, transA=1, activation="Relu", activation_alpha=1.0),
            "takes no",
        ),
    ],
)
def test_bad_input_names_its_cause(model, cause):
    with pytest.raises(ValueError, match=cause):
        run(*model)
