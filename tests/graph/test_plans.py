"""A Session runs node by node, then plans, then replays. Each must give the reference's bits."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import fakelowp as fl
from fakelowp.arithmetic.formats import FP16, is_float
from fakelowp.errors import NodeError
from fakelowp.kernels.native import plans, simplification
from fakelowp.kernels.native.tape import Dot
from fakelowp.testing import assert_same_bits
from fakelowp.testing.generate.cases import operator_names
from fakelowp.testing.generate.samples import sample
from fakelowp.testing.strategies import graphs, operator_cases

from support.models import f32, normal, parse

TYPE_NAMES = {np.float32: "float", np.float16: "float16", bfloat16: "bfloat16"}
SATURATING = replace(
    fl.get_profile("fp16-acc32"), name="saturating", saturate=True, sums=fl.orders.Cascade(16)
)
ARITHMETICS = {
    "fp32": ("fp32", np.float32),
    "fp16-acc32": ("fp16-acc32", np.float32),
    "bf16-acc16": ("bf16-acc16", np.float32),
    "nnpi": ("nnpi", np.float32),
    "saturating": (SATURATING, np.float32),
    "h100-float16": ("h100", np.float16),
    "h100-bfloat16": ("h100", bfloat16),
}


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=UserWarning):
        yield


def assert_same(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert_same_bits(found, wanted)


def check_runs(model, batches, **options):
    """The results are compared last, so a run must not write to those of an earlier one."""
    session, reference = (fl.Session(model, backend=b, **options) for b in ("native", "reference"))
    results = [session.run(None, feeds) for feeds in batches]
    for number, (feeds, actual) in enumerate(zip(batches, results, strict=True), 1):
        try:
            assert_same(actual, reference.run(None, feeds))
        except AssertionError as error:
            error.add_note(f"in run {number}")
            raise


def with_other_floats(feeds, seed):
    rng = np.random.default_rng(seed)
    return {
        name: rng.permutation(x.ravel()).reshape(x.shape) if is_float(x.dtype) else x
        for name, x in feeds.items()
    }


@pytest.mark.parametrize("profile", ["fp16-acc32", "bf16-acc16", "nnpi"])
@settings(max_examples=40)
@given(data=st.data())
def test_generated_graphs(profile, data):
    case = data.draw(graphs(profile=profile, max_nodes=12))
    check_runs(case.model, [with_other_floats(case.feeds, i) for i in range(3)], profile=profile)


@pytest.mark.parametrize("operator", operator_names())
@settings(max_examples=4)
@given(data=st.data())
def test_no_operator_keeps_the_values_that_it_was_planned_on(operator, data):
    case = data.draw(operator_cases(operator))
    session = fl.Session(case.model)
    expected = session.run(None, case.feeds)
    blank = {name: np.ones_like(x) if is_float(x.dtype) else x for name, x in case.feeds.items()}
    try:
        session.run(None, blank)
    except NodeError:  # Its floats say what to do, as a Resize's scales.
        session.run(None, case.feeds)
    assert_same(session.run(None, case.feeds), expected)


# 2^16 elements are enough for tables and for 16-bit storage.
ROWS, COLUMNS = 1030, 64
LARGE = {
    "a function of one value": "a = Mul(x, half) b = Erf(a) c = Add(b, one) y = Mul(x, c)",
    "a table's key is read again": "a = Tanh(x) b = Exp(a) c = Sub(b, z) y = Div(c, a)",
    "signs and zeros": "a = Neg(x) b = Relu(a) c = Min(b, z) d = Sqrt(c) y = Div(one, d)",
    "an epilogue with a residual": "a = MatMul(n, w) b = Add(a, row) c = Gelu(b) y = Add(c, z)",
    "a product read twice": "a = MatMul(n, w) b = Sigmoid(a) c = MatMul(b, w) y = Mul(c, a)",
    "two products in one formula": "a = Gemm(n, w, row) b = MatMul(x, w) c = Relu(a) y = Mul(c, b)",
    "a product's transpose": """a = MatMul(n, w) t = Transpose(a) b = Tanh(t) c = Transpose(b)
        y = Add(c, a)""",
    "stored operands": "a = Tanh(n) b = Sigmoid(z) t = Transpose(b) y = MatMul(t, a)",
    "a thin product": "a = Tanh(n) t = Transpose(a) s = Slice(t, i0, i2, i0) y = MatMul(s, a)",
    "reshapes": """a = Exp(x) r = Reshape(a, cube) b = Softmax(r) s = Reshape(b, flat)
        y = Add(s, a)""",
    "a product reshaped": "a = MatMul(n, w) r = Reshape(a, cube) b = Tanh(r) y = Softmax(b)",
    "heads": """a = Abs(x) r = Reshape(a, cube) t = Transpose<perm=[1, 0, 2]>(r) b = Log(t)
        s = Reshape(b, flat) y = Add(s, z)""",
    "a normalisation": """a = Add(n, z) b = LayerNormalization(a, row, row) c = MatMul(b, w)
        d = Add(c, b) y = LayerNormalization(d, row)""",
    "a normalisation spelt out": """m = ReduceMean(n, i1) d = Sub(n, m) s = Mul(d, d)
        v = ReduceMean(s, i1) e = Add(v, half) r = Sqrt(e) y = Div(d, r)""",
    "rows against columns": """a = Sigmoid(x) m = ReduceMax(a, i0) s = ReduceSum(a, i1)
        b = Sub(a, m) y = Div(b, s)""",
    "halves": """a = Tanh(x) p, q = Split<axis=1, num_outputs=2>(a) b = Mul(p, q)
        y = Concat<axis=1>(q, b)""",
    "a shift by one row": """a = Sigmoid(x) p = Slice(a, i1, end, i0) q = Slice(a, i0, last, i0)
        y = Sub(p, q)""",
    "backwards": "a = Exp(x) r = Slice(a, last, start, i1, last) y = Sub(a, r)",
    "a choice": "a = Tanh(x) m = Less(a, z) b = Where(m, a, z) y = Clip(b, half, one)",
    "a look-up between plans": "a = Exp(x) g = Gather(a, picks) b = Neg(g) y = Add(b, a)",
    "casts": """a = Cast<to=10>(x) b = Cast<to=16>(a) c = Cast<to=1>(b) d = Exp(c)
        y = CastLike(d, x)""",
    "convolutions": """r = Reshape(n, image) a = Relu(r) b = Conv<pads=[1, 1, 1, 1]>(a, taps)
        c = Add(b, a) d = Conv(c, points) e = Tanh(d) y = MaxPool<kernel_shape=[2, 2]>(e)""",
    "attention": """r = Reshape(n, heads) a = Tanh(r) b = Attention<is_causal=1>(a, r, a)
        y = Add(b, a)""",
}


def large_model(body, dtype, outputs="y"):
    floats = {
        "half": f32(0.5).reshape(()),
        "one": f32(1).reshape(()),
        "row": normal(COLUMNS),
        "w": normal(COLUMNS, COLUMNS) / 8,
        "taps": normal(4, 4, 3, 3),
        "points": normal(6, 4, 1, 1),
    }
    integers = {"i0": [0], "i1": [1], "i2": [2], "last": [-1], "start": [-999], "end": [ROWS]}
    integers |= {"cube": [ROWS, 4, -1], "flat": [ROWS, -1], "image": [2, 4, 103, -1]}
    integers |= {"heads": [10, 4, 103, -1], "picks": np.arange(ROWS) * 7 % ROWS}
    inputs = ", ".join(f"{TYPE_NAMES[dtype]}[{ROWS}, {COLUMNS}] {name}" for name in "xzn")
    constants = integers | {name: x.astype(dtype) for name, x in floats.items()}
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", 23, **constants)


def large_feeds(seed, dtype):
    """`x` has NaN, infinities, -0 and overflow. `n` is ordinary, so that its sums show."""
    rng, kinds = np.random.default_rng(seed), {"x": "special", "z": "mixed", "n": "normal"}
    return {n: sample(rng, kind, (ROWS, COLUMNS), FP16).astype(dtype) for n, kind in kinds.items()}


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("graph", LARGE)
def test_large_graphs(graph, arithmetic):
    profile, dtype = ARITHMETICS[arithmetic]
    model, batches = large_model(LARGE[graph], dtype), [large_feeds(i, dtype) for i in range(3)]
    if "Mat" in LARGE[graph] and profile == "h100":  # The reference's matrix units are slow.
        session = fl.Session(model, profile=profile)
        for feeds in batches:
            assert_same(
                session.run(None, feeds), fl.Session(model, profile=profile).run(None, feeds)
            )
    else:
        check_runs(model, batches, profile=profile)


@pytest.mark.parametrize("graph", [name for name, body in LARGE.items() if " a = " in f" {body}"])
def test_a_value_between_fused_nodes_is_an_output_too(graph):
    model = large_model(LARGE[graph], np.float32, "a, y")
    check_runs(model, [large_feeds(i, np.float32) for i in range(3)])


def test_nodes_kept_in_float32_between_16_bit_ones():
    model = large_model(LARGE["a normalisation spelt out"], np.float16, "s, y")
    batches = [large_feeds(i, np.float16) for i in range(3)]
    check_runs(model, batches, profile="h100", keep_fp32=["s", "v"])


def test_fusion_happens(monkeypatch):
    calls, tables, fused, table = [], [], plans.fused, simplification._table
    session = fl.Session(
        large_model(
            """a = MatMul(n, w) b = Add(a, row) c = Erf(b) d = Mul(b, c) e = MatMul(d, w)
            f = Softmax(e) y = Add(f, z)""",
            np.float32,
        )
    )
    feeds = large_feeds(0, np.float32)
    session.run(None, feeds)
    simplification.native_formula.cache_clear()
    monkeypatch.setattr(plans, "fused", lambda *a: calls.append(fused(*a)) or calls[-1])
    monkeypatch.setattr(simplification, "_table", lambda *a: tables.append(a) or table(*a))
    for _ in range(3):
        session.run(None, feeds)
    ((first, second, _),) = calls
    assert isinstance(second, Dot)
    assert first.epilogue.outputs[0].dtype == second.a.dtype == np.float16
    assert len(tables) == 1


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("x", "unused = Neg(x)"),
        ("w, y", "y = Neg(x)"),
        ("y", "y = Identity(x)"),
        ("y, t", "y = Transpose(x) t = Transpose(w)"),
        ("a, y, t", "a = Exp(x) y = Identity(a) t = Transpose(a)"),
        ("y, t", "a = Add(x, w) y = Flatten<axis=0>(a) t = Flatten<axis=0>(a)"),
        ("y, t", "y = Exp(x) t = Exp(x)"),
        ("s, y", "s = Shape(x) y = ConstantOfShape(s)"),
        ("y, t", "s = Shape(x) c = Expand(w, s) y = Neg(c) t = Add(x, y)"),
    ],
)
def test_the_caller_may_overwrite_outputs(outputs, body):
    model = parse(f"(float[n, 4] x) => ({outputs}) {{ {body} }}", w=normal(3, 4))
    session, reference = fl.Session(model), fl.Session(model, backend="reference")
    for seed in range(5):
        x = normal(3, 4, seed=seed)
        results = session.run(None, {"x": x})
        assert_same(results, reference.run(None, {"x": x}))
        for number, y in enumerate(results):
            y[...] = number
        assert all((y == number).all() for number, y in enumerate(results))
        assert_same_bits(x, normal(3, 4, seed=seed))


def test_feeds_of_other_layouts():
    model = parse(
        "(float[n, m] x) => (y) { a = Exp(x) f = Flatten<axis=0>(x) y = Concat<axis=1>(f, f) }"
    )
    views = [np.copy, np.transpose, np.flip, lambda x: np.broadcast_to(x[0], x.shape)]
    views += [
        lambda x: x[:0],
        lambda x: np.frombuffer(b"." + x.tobytes(), "f4", offset=1).reshape(6, 6),
    ]
    check_runs(model, [{"x": view(normal(6, 6, seed=i))} for i in range(4) for view in views])


def test_more_shapes_than_plans_are_kept():
    model = parse("(float[n] x) => (y) { a = Exp(x) y = Softmax(a) }")
    sizes = [*np.repeat(range(1, 30), 3), *range(1, 30)]
    check_runs(model, [{"x": normal(n, seed=i)} for i, n in enumerate(sizes)])


@pytest.mark.parametrize(
    "body",
    [
        "r = Relu(x) i = NonZero(r) c = Cast<to=1>(i) y = Exp(c)",
        "r = Relu(x) i = NonZero(r) y = Shape(i)",
        "a = Exp(x) r = Reshape(a, s) y = Softmax(r)",
        "a = Exp(x) r = Reshape(a, s) t = Shape(r) y = ConstantOfShape(t)",
        "a = Exp(x) b = Slice(a, zeros, s) y = ReduceSum(b)",
        "a = Exp(x) b = Slice(a, s, ends) y = Neg(b)",
        "k = ReduceMin(s) v, i = TopK(x, k) y = Tanh(v)",
    ],
)
def test_shapes_that_depend_on_values(body):
    model = parse(f"(float[4, 6] x, int64[2] s) => (y) {{ {body} }}", zeros=[0, 0], ends=[9, 9])
    shapes = [[3, 8], [3, 8], [3, 8], [2, 12], [12, 2], [3, 8]]
    seeds = 0, 0, 0, 1, 2, 0
    batches = [
        {"x": normal(4, 6, seed=i), "s": np.array(s)} for i, s in zip(seeds, shapes, strict=True)
    ]
    check_runs(model, batches)


@pytest.mark.parametrize("outputs", ["y", "a, y"])
@pytest.mark.parametrize("fold", ["ReduceSum(e, last)", "ReduceProd(e, last)", "Softmax(e)"])
@pytest.mark.parametrize("wide", [[4, 5], [3, 4, 5], [3, 4, 1]], ids=str)
def test_a_reduction_of_a_value_that_is_only_expanded(wide, fold, outputs):
    body = f"a = Exp(x) e = Expand(a, wide) y = {fold}"
    model = parse(f"(float[4, 1] x) => ({outputs}) {{ {body} }}", wide=wide, last=[-1])
    check_runs(model, [{"x": normal(4, 1, seed=i)} for i in range(3)])


def test_a_view_at_a_fed_place():
    model = parse(
        """(float[9, 4] x, int64[1] s) => (y) {
        a = Exp(x) e = Add(s, two) b = Slice(a, s, e) y = Neg(b) }""",
        two=[2],
    )
    check_runs(model, [{"x": normal(9, 4), "s": np.array([start])} for start in range(5)])


@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (3, 1), (1, 1)])
def test_statistics_of_empty_and_short_rows(shape):
    model = parse(
        "(float[n, m] x, float[m] g) => (y, m, d) { a = Neg(x) y, m, d = LayerNormalization(a, g) }"
    )
    check_runs(model, [{"x": normal(*shape, seed=i), "g": normal(shape[1])} for i in range(3)])


@pytest.mark.parametrize(
    "draw",
    [
        "r = RandomUniform<shape=[64]>()",
        "s = Shape(x) c = ConstantOfShape(s) r = RandomNormalLike(c)",
    ],
)
def test_random_operators_draw_anew(draw):
    session = fl.Session(parse(f"(float[n] x) => (y) {{ a = Neg(x) {draw} y = Add(a, r) }}"))
    assert len({session.run(None, {"x": normal(64)})[0].tobytes() for _ in range(5)}) == 5


def test_if_and_loop():
    model = parse("""(float[5] x, bool c, int64 n) => (y) {
        a = Exp(x)
        b = If(c) <then_branch = t () => (float[5] p) { p = Neg(a) },
                   else_branch = e () => (float[5] q) { q = Mul(a, x) }>
        last, all = Loop(n, , b) <body = l (int64 i, bool go, float[5] v)
                                        => (bool on, float[5] u, float[5] o) {
            on = Identity(go) u = Add(v, a) o = Tanh(u) }>
        y = Mul(all, last) }""")
    steps = [(True, 2), (True, 2), (False, 2), (True, 3), (False, 1), (False, 2)]
    batches = [
        {"x": normal(5, seed=i), "c": np.array(c), "n": np.array(n)}
        for i, (c, n) in enumerate(steps)
    ]
    check_runs(model, batches)


@pytest.mark.parametrize("good_runs", range(4))
def test_an_error_names_its_node_and_spoils_no_later_run(good_runs):
    model = parse(
        "(float[4, 3] x, int64[2] i) => (y) { a = Exp(x) picked = Gather(a, i) y = Neg(picked) }"
    )
    session, feeds = fl.Session(model), {"x": normal(4, 3), "i": np.array([3, 0])}
    for _ in range(good_runs):
        session.run(None, feeds)
    with pytest.raises(NodeError, match=r"picked.*float32\[4, 3\]"):
        session.run(None, feeds | {"i": np.array([0, 4])})
    for _ in range(3):
        assert_same(session.run(None, feeds), fl.Session(model).run(None, feeds))


def test_a_bad_shape_is_the_same_error_each_time():
    session = fl.Session(parse("(float[n] x, float[m] z) => (y) { a = Exp(x) y = Add(a, z) }"))
    messages = set()
    for _ in range(3):
        with pytest.raises(NodeError, match="'y'") as caught:
            session.run(None, {"x": normal(3), "z": normal(4)})
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_threads_share_a_session():
    model = large_model(LARGE["a normalisation"], np.float32)
    batches = [large_feeds(i, np.float32) for i in range(4)]
    expected = [fl.Session(model).run(None, feeds) for feeds in batches]
    session = fl.Session(model)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda feeds: session.run(None, feeds), batches * 10)
        for actual, wanted in zip(results, expected * 10, strict=True):
            assert_same(actual, wanted)
