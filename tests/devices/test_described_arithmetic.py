"""Each field that describes a device, against NumPy or a worked value."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fakelowp as fl
from fakelowp.orders import Blocks, Lanes, Parts, Sequential
from fakelowp.testing import assert_same_bits

from support.models import f32, normal, parse, run

FP16, FP32, IEEE = map(fl.get_profile, ["fp16-acc32", "fp32", "ieee"])


def node(text, profile, backend="native", opset=23, **feeds):
    names = {np.dtype(np.float32): "float", np.dtype(bool): "bool"}
    inputs = ", ".join(
        f"{names.get(x.dtype, x.dtype)}{list(x.shape) if x.ndim else ''} {name}"
        for name, x in feeds.items()
    )
    model = parse(f"({inputs}) => (y) {{ {text} }}", opset=opset)
    session = fl.Session(model, profile=profile, backend=backend, strict=True)
    first, *planned = (session.run(None, feeds)[0] for _ in range(3))
    assert_same_bits(planned[-1], first)
    return first


def bf16(x):
    return x.astype(bfloat16).astype(np.float32)


TINY, UNEVEN = 2.0**-20, 1 + 2.0**-10 * 0.75


@pytest.mark.parametrize(
    ("fields", "x", "factor", "expected"),
    [
        ({"load_rounding": "toward_zero"}, UNEVEN, 1, 1),
        ({"store_rounding": "toward_zero"}, UNEVEN, 1, 1 + 2**-10),
        ({"store_rounding": "toward_zero"}, 300, 300, 65504),
        ({"store_rounding": "up"}, 1 + 2**-10, 1 + 2**-10, 1 + 3 * 2**-10),
        ({"load_flush": "signed"}, -TINY, 1024, -0.0),
        ({"load_flush": "positive"}, -TINY, 1024, 0.0),
        ({"store_flush": "signed"}, -TINY, 1024, -1024 * TINY),
        ({"store_flush": "signed"}, -1024 * TINY, 2**-10, -0.0),
        ({"store_flush": "positive"}, -1024 * TINY, 2**-10, 0.0),
    ],
)
def test_loads_and_stores(fields, x, factor, expected, backend):
    profile = replace(FP16, **fields)
    assert_same_bits(
        node("y = Mul(x, f)", profile, backend, x=f32(x), f=f32(factor)), f32(expected)
    )
    assert node("y = MatMul(x, f)", profile, backend, x=f32(x), f=f32(factor)) == expected


def test_declared_results_and_casts_are_stored_in_the_mode(backend):
    profile, x = replace(IEEE, store_rounding="toward_zero"), f32(UNEVEN, -UNEVEN)
    assert node("y = Cast<to = 10>(x)", profile, backend, x=x).tolist() == [1, -1]
    halves = {"a": np.float16([5]), "b": np.float16([3])}
    assert node("y = Div(a, b)", profile, backend, **halves).item() == 1.666015625
    mixed = {"a": np.float16([2]), "b": f32(0.5 + 2**-11)}
    assert node("y = Pow(a, b)", profile, backend, **mixed).item() == 1.4140625


@pytest.mark.parametrize(
    "text",
    [
        "y = GlobalAveragePool(x)",
        "y = AveragePool<kernel_shape = [64, 64]>(x)",
        "y = ReduceMean(x)",
    ],
)
def test_a_sum_in_fp16_stalls_at_2048(text, backend):
    profile = replace(FP16, sums=Sequential(accumulator="fp16"))
    assert node(text, profile, backend, x=np.ones((1, 1, 64, 64), np.float32)).item() == 0.5


def test_an_order_holds_along_any_axis(backend):
    x, profile = normal(3, 4, 5), replace(FP32, sums="halves")
    y = node("y = ReduceSum<axes = [1], keepdims = 0>(x)", profile, backend, opset=11, x=x)
    assert_same_bits(y, (x[:, 0] + x[:, 2]) + (x[:, 1] + x[:, 3]))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({}, [10, 10, 17.5, 30, 40, 40, np.nan]),
        ({"interpolation": "nearest"}, [10, 10, 20, 40, 40, 40, np.nan]),
        ({"interpolation": "floor"}, [10, 10, 10, 20, 40, 40, np.nan]),
        ({"below": 0, "above": np.inf}, [0, 10, 17.5, 30, 40, np.inf, np.nan]),
    ],
)
def test_a_table(table, expected, backend):
    profile = replace(
        FP32, functions={"erf": fl.Table(low=0, high=4, values=[10, 20, 40], **table)}
    )
    x = f32(-np.inf, 0, 1.5, 3, 4, 5, np.nan)
    assert_same_bits(node("y = Erf(x)", profile, backend, x=x), f32(*expected))


def test_a_table_by_code(backend):
    profile = replace(FP32, functions={"sin": fl.Table(key="bf16", values=np.arange(65536.0))})
    y = node("y = Sin(x)", profile, backend, x=f32(1, -2.001, np.nan, -np.nan))
    assert y.tolist() == [0x3F80, 0xC000, 0x7FC0, 0x7FC0]


@pytest.mark.parametrize(
    ("step", "in_numpy"),
    [
        ("-x / 3 + 1", lambda x: -x / 3 + 1),
        ("fma(x, x, -(x * x))", lambda x: np.float32(np.float64(x) ** 2 - x * x)),
        ("ldexp(x, -exponent(x))", lambda x: np.frexp(x)[0] * 2),
        ("ldexp(x, -140)", lambda x: np.ldexp(x, -140)),
        ("copysign(ceil(abs(x)), -x)", lambda x: np.copysign(np.ceil(abs(x)), -x)),
        (
            "where(x >= 0.5, min(x, 1), rint(x))",
            lambda x: np.where(x >= 0.5, x.clip(0, 1), x.round()),
        ),
        ("round(x, 'bf16', 'toward_zero')", lambda x: (x.view("u4") >> 16 << 16).view("f4")),
        ("7", lambda x: np.full_like(x, 7)),
    ],
)
def test_steps(step, in_numpy, backend):
    x, profile = normal(300), replace(FP32, functions={"cos": fl.Steps([step])})
    assert_same_bits(node("y = Cos(x)", profile, backend, x=x), in_numpy(x))


def test_composite_functions_and_division_take_the_profiles(backend):
    coarse = {"reciprocal": fl.Steps(["round(1 / x, 'bf16')"])}
    profile, x = replace(FP32, functions=coarse, divide="reciprocal"), abs(normal(2, 50))
    assert_same_bits(node("y = Div(x, x)", profile, backend, x=x), x * bf16(1 / x))
    y = node("y = RMSNormalization<epsilon = 0.0>(x, s)", profile, backend, x=x[:, :1], s=f32(1))
    assert_same_bits(y, x[:, :1] * bf16(1 / np.sqrt(x[:, :1] * x[:, :1])))


def test_pow_by_minus_a_half_is_the_profiles_rsqrt(backend):
    profile = replace(FP32, functions={"rsqrt": fl.Steps(["x + 1"])})
    for exponent, expected in (-0.5, 5), (0.5, 2):
        assert node("y = Pow(x, e)", profile, backend, x=f32(4), e=f32(exponent)) == expected


@pytest.mark.parametrize(
    ("variance", "is_accurate"), [("two_pass", True), ("welford", True), ("one_pass", False)]
)
def test_only_one_pass_loses_a_small_variance(variance, is_accurate, backend):
    x, profile = 3000 + normal(4, 100), replace(FP32, variance=variance, sums=Lanes(8))
    y = node("y = LayerNormalization(x, s)", profile, backend, x=x, s=np.ones(100, np.float32))
    assert np.allclose(y.std(1), 1, atol=1e-3) == is_accurate


def attention_in_numpy(how, q, k, v, mask, scale):
    """One query and values of one column, term by term. Operands are bf16."""
    unit, root = (np.log2(np.e), 2) if how.base == "2" else (1, np.e)
    factor, size = np.float32(float(scale) * unit), how.key_tile or len(k)

    def chain(terms, total=np.float32(0)):  # noqa: B008
        return np.add.accumulate(np.append(total, terms), dtype=np.float32)[-1]

    def stored(x, format):
        return x.astype(np.float16).astype(np.float32) if format else x

    def power(gap):
        return np.float32(root ** np.float64(gap * factor if how.scale == "exponent" else gap))

    def weighted(p, tile, so_far):
        terms = bf16(stored(p, how.probabilities)) * v[tile]
        return so_far + chain(terms) if how.carry == "added" else chain(terms, so_far)

    q = bf16(q * factor) if how.scale == "queries" else q
    s = stored(f32(*(chain(q * key) for key in k)), how.scores)
    s = s * factor if how.scale == "scores" else s
    s = s + (mask / scale if how.scale == "exponent" else mask * np.float32(unit))
    tiles = [slice(i, i + size) for i in range(0, len(k), size)]
    tiles = tiles[:: -1 if how.direction == "backward" else 1]
    top, total, y = f32(-np.inf, 0, 0)
    for tile in tiles:
        before, top = top, max(top, s[tile].max())
        p, shrink = power(s[tile] - top), power(before - top)
        total = total * shrink + chain(stored(p, how.summed == "rounded"))
        y = weighted(p, tile, y * shrink)
    if how.normalize == "after":
        return y / total
    y = np.float32(0)
    for tile in tiles:
        y = weighted(power(s[tile] - top) / total, tile, y)
    return y


CHOICES = {
    "key_tile": (8, 0),
    "direction": ("forward", "backward"),
    "base": ("e", "2"),
    "scale": ("scores", "queries", "exponent"),
    "scores": (None, "fp16"),
    "normalize": ("after", "before"),
    "summed": ("unrounded", "rounded"),
    "carry": ("accumulator", "added"),
}
ATTENTIONS = [
    fl.Attention(probabilities="fp16", **dict(zip(CHOICES, values, strict=True)))
    for values in itertools.product(*CHOICES.values())
][::13]


@pytest.mark.parametrize("how", ATTENTIONS)
def test_attention_in_tiles(how, backend):
    """The result stays float32, so that no difference is rounded away."""
    q, k, v = (bf16(normal(1, 1, *shape)) for shape in [(5, 4), (21, 4), (21, 1)])
    mask, scale = normal(5, 21), np.float32(0.3)
    profile = replace(FP32, unit=fl.Chain("bf16"), attention=how)
    y = node("y = Attention<scale = 0.3>(q, k, v, m)", profile, backend, q=q, k=k, v=v, m=mask)
    rows = zip(q[0, 0], mask, strict=True)
    expected = [attention_in_numpy(how, query, k[0, 0], v.ravel(), m, scale) for query, m in rows]
    assert_same_bits(y.ravel(), f32(*expected))


@pytest.mark.parametrize("how", ATTENTIONS[:8])
def test_hidden_tiles_and_blind_queries_make_no_nan(how):
    q, k, v = normal(1, 2, 3, 4), normal(1, 1, 20, 4), normal(1, 1, 20, 6)
    mask = np.array([[False] * 20, [False] * 17 + [True] * 3, [True] * 3 + [False] * 17])
    text, feeds = "y = Attention<softcap = 2.0>(q, k, v, m)", {"q": q, "k": k, "v": v, "m": mask}
    y = node(text, replace(FP32, attention=how), **feeds)
    np.testing.assert_allclose(y, node(text, FP32, **feeds), atol=3e-3)
    assert not y[:, :, 0].any()


def cublas_by_hand(way, a, b, unit, parts):
    def walk(ks):
        return fl.mma(a[:, ks], b[ks], None, unit)

    ks = np.arange(a.shape[1])
    pieces = np.split(ks, range(0, len(ks), -(-len(ks) // (64 * parts)) * 64)[1:])
    if way == "workspace":
        return bf16(sum(bf16(walk(piece)) for piece in pieces))
    if way == "in turn":
        dealt = [ks[ks // 64 % parts == part] for part in range(parts)]
        p = [sum(walk(own[i : i + 128]) for i in range(0, len(own), 128)) for own in dealt]
        half = (parts + 1) // 2
        slots = [p[i] + p[i + half] if i + half < parts - 1 else p[i] for i in range(half)]
        return bf16(sum(slots, p[-1]))
    total = 0
    for piece in pieces:
        stripes = [piece[piece // 32 % 2 == side] for side in (0, 1)]
        total = bf16(total + (walk(piece) if way == "serial" else sum(map(walk, stripes))))
    return total


@pytest.mark.parametrize("parts", [3, 4, 5])
@pytest.mark.parametrize("way", ["serial", "workspace", "sliced", "in turn"])
def test_the_ways_of_cublas(way, parts, backend):
    ending = Lanes((parts + 1) // 2, tail="before", multiple=parts - 1)
    order = {
        "serial": Parts(parts, tile=64, accumulator="bf16"),
        "workspace": Parts(parts, tile=64, partial="bf16"),
        "sliced": Parts(
            parts, tile=64, accumulator="bf16", each=Lanes(2, run=32, accumulator="fp32")
        ),
        "in turn": Lanes(parts, run=64, each=Blocks(128), combine=ending),
    }[way]
    profile = replace(fl.get_profile("a100-bf16"), products=order)
    a, b = bf16(normal(7, 1000)), bf16(normal(1000, 70))
    model = parse("(float[7, 1000] a) => (y) { y = MatMul(a, b) }", b=b)
    expected = cublas_by_hand(way, a, b, profile.unit, parts)
    assert_same_bits(run(model, {"a": a}, profile=profile, backend=backend), expected)


STALLING = Sequential(accumulator="fp16")


@pytest.mark.parametrize(
    ("where", "selected"),
    [
        ("length=3000", True),
        ("length=..2999", False),
        ("op=ReduceSum,length=2049..,rows=2", True),
        ("rows=3..", False),
        ("dtype=bf16,dtype=fp16", False),
        ("dtype=float32,length=1..", True),
        ("op=Softmax,dtype=fp32", False),
    ],
)
def test_a_rule_selects_by_dtype_and_size(where, selected):
    profile, x = IEEE.with_rules(fl.Rule(where, sums=STALLING)), np.ones((2, 3000), np.float32)
    y = node("y = ReduceSum<axes = [1]>(x)", profile, opset=11, x=x)
    assert y[0, 0] == (2048 if selected else 3000)


@pytest.mark.parametrize("waiting", ["length=1..", "dtype=fp32"])
def test_the_last_rule_wins_over_one_that_waits(waiting):
    stall, x = fl.Rule(waiting, sums=STALLING), np.ones(3000, np.float32)
    for other in fl.Rule("ReduceSum", sums="halves"), fl.Rule.keep_fp32("ReduceSum"):
        assert node("y = ReduceSum(x)", IEEE.with_rules(stall, other), x=x) == 3000
        assert node("y = ReduceSum(x)", IEEE.with_rules(other, stall), x=x) == 2048


def test_a_rule_selects_by_layout():
    profile = FP32.with_rules(fl.Rule("layout=nt", products=Lanes(2)))
    a, b = f32([2**24, 1, -(2**24), 1]), np.ones((4, 1), np.float32)
    assert node("y = Gemm(a, b)", profile, a=a, b=np.asfortranarray(b)).item() == 1
    assert node("y = Gemm<transB = 1>(a, b)", profile, a=a, b=b.T).item() == 2
    assert fl.matmul(a, b.T, profile=profile, trans_b=True).item() == 2


def test_keep_fp32_drops_the_devices_functions():
    profile = replace(FP16, functions={"exp": fl.Steps(["x"])}, store_rounding="down")
    assert node("y = Exp(x)", profile.keeping_fp32("Exp"), x=f32(1)) == np.float32(np.e)


def test_what_comes_from_shapes_takes_the_functions_of_a_device_that_runs_as_declared():
    text, own = "n = Shape(x) p = Cast<to = 1>(n) y = Sin(p)", {"sin": fl.Steps(["2 * x"])}
    assert node(text, replace(IEEE, functions=own), x=normal(3)) == 6
    assert node(text, replace(FP16, functions=own), x=normal(3)) == np.float32(np.sin(3))


def test_a_table_cannot_interpolate_from_a_pole():
    profile = replace(FP32, functions={"log": fl.Table(low=0, high=4, entries=5)})
    with pytest.raises(ValueError, match=r"log is not finite .* move low or high"):
        node("y = Log(x)", profile, "native", x=f32(0.5))
