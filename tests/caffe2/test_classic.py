"""Each stock net, offloaded to the native kernels, against fake operators on the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.caffe2.python import workspace
from fakelowp.caffe2.python.fakelowp.test_utils import compute_ulp_error
from fakelowp.caffe2.python.onnx.onnxifi import onnxifi_caffe2_net
from fakelowp.testing.generate.samples import KINDS, sample

from support.caffe2 import assert_same_blob, feed, fetch, net, op, run, set_flags
from support.models import f32

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


class Source:
    def __init__(self, seed, kind):
        self.rng, self.kind = np.random.default_rng(seed), kind

    def __repr__(self):
        return f"Source({self.rng.bit_generator.seed_seq.entropy}, {self.kind!r})"

    def __call__(self, *shape, kind=None):
        return sample(self.rng, kind or self.kind, shape, fl.get_format("fp16"))


def cases(*strategies):
    sources = st.builds(Source, st.integers(0, 2**32), st.sampled_from(KINDS))
    return lambda test: settings(max_examples=15)(given(sources, *strategies)(test))


def up_to(n):
    return st.integers(1, n)


SCALES, ZERO_POINTS = st.floats(1e-6, 100), st.integers(-128, 255)


def check(stock, fake, inputs, weights=None, prepare=(), fp16=1, **options):
    """`fake` is a list of operators, or of the types that replace the stock ones."""
    set_flags(glow_global_fp16=fp16)
    workspace.ResetWorkspace()
    feed(**weights or {})
    workspace.RunOperatorsOnce(prepare)
    hints = {name: x.shape for name, x in inputs.items() if "max_seq_size" not in options}
    offloaded = onnxifi_caffe2_net(net(*stock), hints, **{"adjust_batch": False} | options)
    assert [o.type for o in offloaded.op] == ["Onnxifi"]
    feed(**inputs)
    workspace.CreateNet(offloaded)
    workspace.RunNet("pred_opt")
    actual = fetch("Y")

    reference = net(*(stock if isinstance(fake[0], str) else fake))
    for operator, replacement in zip(reference.op, fake, strict=True):
        operator.type = getattr(replacement, "type", replacement)
    workspace.RunNetOnce(reference)
    assert_same_blob(actual, fetch("Y"))
    return actual


@pytest.mark.parametrize("packed", [False, True])
@cases(up_to(50), up_to(1000), up_to(50))
def test_fc(packed, x, m, k, n):
    stock = op("FbFCPacked", ["X", "P", "b"], "Y") if packed else op("FC", ["X", "W", "b"], "Y")
    check(
        [stock],
        ["Fp16FCAcc32NNPI"],
        {"X": x(m, k)},
        {"W": x(n, k), "b": x(n)},
        [op("FbGemmPack", "W", "P")],
    )


@cases(up_to(20), up_to(50), up_to(20))
def test_fc_on_small_integers_equals_the_stock_operator(x, m, k, n):
    x.kind = "integers"
    check(
        [op("FC", ["X", "W", "b"], "Y", axis=2)],
        ["FC"],
        {"X": x(2, m, k)},
        {"W": x(n, k), "b": x(n)},
    )


@cases(up_to(10), up_to(50), up_to(512), up_to(50), st.booleans(), st.booleans())
def test_batch_matmul(x, batch, m, k, n, trans_a, trans_b):
    inputs = {
        "A": x(batch, k, m) if trans_a else x(batch, m, k),
        "B": x(batch, n, k) if trans_b else x(batch, k, n),
    }
    check(
        [op("BatchMatMul", ["A", "B"], "Y", trans_a=trans_a, trans_b=trans_b)],
        ["BatchMatMulFP16Acc32Fake"],
        inputs,
    )


@pytest.mark.parametrize("name", ["Add", "Sub", "Mul", "Div"])
@cases(st.tuples(up_to(19), up_to(19), up_to(19)), st.booleans())
def test_binary(name, x, shape, legacy):
    stock = op(name, ["A", "B"], "Y", **{"broadcast": 1, "axis": 1} if legacy else {})
    check([stock], [f"{name}FakeFp16"], {"A": x(1, *shape), "B": x(*shape[: 1 if legacy else 3])})


@pytest.mark.parametrize(
    ("name", "fake"), [("Relu", "ReluFakeFp16"), ("Logit", "LogitFakeFp16NNPI")]
)
def test_unary(name, fake):
    check([op(name, "X", "Y")], [fake], {"X": EVERY_HALF})


@pytest.mark.parametrize(
    ("name", "low", "ulps"), [("Sigmoid", -8, 2.5), ("Tanh", 2**-9, 2), ("Swish", -20.5, 384)]
)
def test_table_function(name, low, ulps, isa):
    y = check([op(name, "X", "Y")], [f"{name}FakeFp16NNPI"], {"X": EVERY_HALF})
    inside = (low <= EVERY_HALF) & (EVERY_HALF <= 8)
    if name == "Swish":  # Its bound is stated for steps of 2^-12; nearer to 0 the error is larger.
        inside[inside] = EVERY_HALF[inside] % 2**-12 == 0
    assert ulps / 2 < abs(compute_ulp_error(name, EVERY_HALF[inside], y[inside])).max() <= ulps


@cases(up_to(20), up_to(40), up_to(30))
def test_spatial_bn(x, n, c, size):
    weights = {"scale": x(c), "bias": x(c), "mean": x(c), "var": abs(x(c))}
    check(
        [op("SpatialBN", ["X", *weights], "Y", is_test=1)],
        ["SpatialBNFakeFp16NNPI"],
        {"X": x(n, c, size, size)},
        weights,
    )


def layer_norm(x, size, affine, source="X", result="Y", **arguments):
    weights = {"gamma": x(size), "beta": x(size)} if affine else {}
    outputs = [result, "mean", "std"]
    op_type = "LayerNormInt8QuantizeFakeNNPI" if arguments else "LayerNorm"
    return op(
        op_type, [source, *weights], outputs, epsilon=1e-4, elementwise_affine=affine, **arguments
    ), weights


@cases(up_to(50), up_to(128), st.booleans())
def test_layer_norm(x, rows, size, affine):
    stock, weights = layer_norm(x, size, affine)
    check([stock], ["LayerNormFakeFP16NNPI"], {"X": x(rows, size)}, weights)


def bags(x, weighted):
    lengths = x.rng.integers(0, 200, x.rng.integers(1, 6), np.int32)
    weights = {"weights": x(lengths.sum())} if weighted else {}
    return {**weights, "indices": x.rng.integers(0, 30, lengths.sum()), "lengths": lengths}


BOUNDS = {"max_batch_size": 5, "max_seq_size": 200, "adjust_batch": True}


@pytest.mark.parametrize(
    ("bits", "fp16", "suffix"),
    [
        (8, 1, "FakeFP16NNPI"),
        (8, 0, "FakeFP32NNPI"),
        (4, 1, "FakeFP16NNPI"),
        (4, 0, "FakeFP16NNPI"),
    ],
)
@cases(up_to(64), st.booleans())
def test_quantized_look_up(bits, fp16, suffix, x, half_width, weighted):
    reducer = "WeightedSum" if weighted else "Sum"
    name = f"SparseLengths{reducer}Fused{bits}BitRowwise"
    inputs = bags(x, weighted)
    quantize = op(f"FloatToFused{bits}BitRowwiseQuantized", "data", "table")
    table = {"data": x(30, 2 * half_width, kind="uniform")}
    check(
        [op(name, ["table", *inputs], "Y")],
        [name + suffix],
        inputs,
        table,
        [quantize],
        fp16,
        **BOUNDS,
    )


@cases(up_to(64))
def test_plain_look_up(x, width):
    inputs = bags(x, weighted=False)
    stock = op("SparseLengthsSum", ["data", *inputs], "Y")
    check([stock], ["SparseLengthsSumFakeFP16AccFP16"], inputs, {"data": x(30, width)}, **BOUNDS)


@cases(up_to(64))
def test_layer_norm_after_a_look_up(x, width):
    name, inputs = "SparseLengthsWeightedSumFused8BitRowwise", bags(x, weighted=True)
    stock = [op(name, ["table", *inputs], "H"), layer_norm(x, width, False, "H")[0]]
    prepare = [op("FloatToFused8BitRowwiseQuantized", "data", "table")]
    check(
        stock,
        [name + "FakeFP16NNPI", "LayerNormFakeFP16NNPI"],
        inputs,
        {"data": x(30, width, kind="normal")},
        prepare,
        **BOUNDS,
    )


@cases(up_to(64), up_to(600), up_to(60), st.floats(1e-3, 1), ZERO_POINTS)
def test_int8_chain(x, m, k, n, scale, zero_point):
    q = {"Y_scale": scale, "Y_zero_point": zero_point}
    stock = [
        op("Int8Quantize", "X", "A", **q),
        op("Int8FC", ["A", "P", "b"], "B", **q),
        op("Int8Relu", "B", "C", **q),
        op("Int8Dequantize", "C", "Y"),
    ]
    fake = ["Int8QuantizeNNPI", "Int8FCFakeAcc32NNPI", "Int8Relu", "Int8DequantizeNNPI"]
    pack = op(
        "Int8FCPackWeight", "W", "P", engine="DNNLOWP", save_unpacked_weights=True, in_scale=scale
    )
    check(stock, fake, {"X": x(m, k)}, {"W": x(n, k, kind="normal") / k**0.5, "b": x(n)}, [pack])


def test_quantization_without_fp16_equals_the_stock_operators():
    stock = [op("Int8Quantize", "X", "Q", Y_scale=0.1), op("Int8Dequantize", "Q", "Y")]
    check(stock, stock, {"X": f32([1, 0], [0, 1])}, fp16=0)


@cases(SCALES, ZERO_POINTS)
def test_tanh_fuses_with_its_quantizer(x, scale, zero_point):
    q = {"Y_scale": scale, "Y_zero_point": zero_point}
    check(
        [op("Tanh", "X", "H"), op("Int8Quantize", "H", "Y", **q)],
        [op("TanhQuantFakeFp16NNPI", "X", "Y", **q)],
        {"X": x(10000)},
    )


@cases(st.floats(1e-3, 0.2), ZERO_POINTS)
def test_swish_fuses_with_its_quantizers(x, scale, zero_point):
    q = {"Y_scale": scale, "Y_zero_point": zero_point}
    stock = [
        op("Int8Quantize", "X", "Q", Y_scale=0.05, Y_zero_point=128),
        op("Int8Dequantize", "Q", "D"),
        op("Swish", "D", "S"),
        op("Int8Quantize", "S", "Y", **q),
    ]
    fake = [
        op("Int8QuantizeNNPI", "X", "Q", Y_scale=0.05, Y_zero_point=128),
        op("SwishFakeInt8NNPI", "Q", "Y", **q),
    ]
    check(stock, fake, {"X": np.linspace(-6.4, 6.4, 256, dtype=np.float32)})


@cases(up_to(50), up_to(128), st.booleans(), st.floats(1e-3, 1), ZERO_POINTS)
def test_layer_norm_with_its_quantizer(x, rows, size, affine, scale, zero_point):
    q = {"Y_scale": scale, "Y_zero_point": zero_point}
    stock, weights = layer_norm(x, size, affine, result="H")
    check(
        [stock, op("Int8Quantize", "H", "Y", **q)],
        [layer_norm(x, size, affine, **q)[0]],
        {"X": x(rows, size)},
        weights,
    )


@pytest.mark.parametrize(("clip", "expected"), [(1, 65504), (0, np.inf)])
def test_clipping(clip, expected):
    set_flags(glow_global_fp16=1, glow_clip_fp16=clip)
    ones = np.ones((8, 8), np.float32)
    feed(W0=65536 * ones, W1=ones, b=ones[0])
    stock = net(op("FC", ["X", "W0", "b"], "H"), op("FC", ["H", "W1", "b"], "Y"))
    offloaded = onnxifi_caffe2_net(stock, {"X": (8, 8)})
    feed(X=ones)
    workspace.RunNetOnce(offloaded)
    assert (fetch("Y") == expected).all()
    assert (run("Fp16FCAcc32NNPI", ones, 65536 * ones, ones[0]) == np.inf).all()


def test_clipping_leaves_fusions_alone():
    set_flags(glow_clip_fp16=1)
    fused = op("TanhQuantFakeFp16NNPI", "X", "Y", Y_scale=0.004)
    stock = [op("Tanh", "X", "H"), op("Int8Quantize", "H", "Y", Y_scale=0.004)]
    codes = check(stock, [fused], {"X": EVERY_HALF}).data
    apart = run("Int8QuantizeNNPI", run("TanhFakeFp16NNPI", EVERY_HALF), Y_scale=0.004).data
    assert (codes != apart).any()
