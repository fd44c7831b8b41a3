import numpy as np
import pytest
import torch

from fakelowp.caffe2 import load_net, to_onnx
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import core, workspace
from fakelowp.caffe2.python.workspace import Int8Tensor
from fakelowp.testing import assert_close, assert_same_bits

from support.caffe2 import feed, fetch, net, op, run, set_flags
from support.models import f32, normal

F = torch.nn.functional


def test_there_are_56_fake_operators():
    assert (
        sum(
            "Fake" in name or "NNPI" in name or "Acc" in name
            for name in workspace.RegisteredOperators()
        )
        == 56
    )


def test_blobs_are_copied_in_and_out():
    x = normal(2, 3).T
    workspace.FeedBlob("x", x)
    x[:] = 0
    workspace.FetchBlob("x")[:] = 0
    assert_same_bits(workspace.FetchBlob("x"), normal(2, 3).T)
    half = caffe2_pb2.TensorProto(
        dims=[1], data_type=caffe2_pb2.TensorProto.FLOAT16, int32_data=[0x3C00]
    )
    for fed, fetched in ("é", "é".encode()), (np.array(["a"]), [b"a"]), (half, [1]):
        workspace.FeedBlob("x", fed)
        assert workspace.FetchBlob("x") == fetched


@pytest.mark.parametrize(
    "value", [[1.0], 1.0, np.float32(1), np.ones(1, np.uint32), np.array([{}])]
)
def test_what_cannot_be_fed(value):
    with pytest.raises(RuntimeError, match="cannot feed the blob 'x'"):
        workspace.FeedBlob("x", value)


def test_workspaces_and_nets():
    feed(X=f32(-1, 1))
    proto = net(op("Relu", "X", "Y"), op("Add", ["X", "Y"], "X"))
    proto.external_input.extend(["X", "never fed"])
    workspace.CreateNet(proto)
    assert fetch("Y").startswith(b"Y")
    proto.op[0].type = "Tanh"
    with workspace.WorkspaceGuard("other"):
        assert workspace.ResetWorkspace()
        assert not workspace.HasBlob("X")
    assert workspace.RunNet("pred", num_iter=2)
    assert fetch("X").tolist() == [-1, 4]
    with pytest.raises(RuntimeError, match="exists already"):
        workspace.CreateNet(proto)
    with pytest.raises(AssertionError):
        workspace.RunNet(proto)
    workspace.ResetWorkspace()
    for missing in (
        lambda: workspace.RunNet("pred"),
        lambda: fetch("X"),
        lambda: workspace.SwitchWorkspace("no"),
    ):
        with pytest.raises(RuntimeError, match="unknown"):
            missing()


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (net(op("Rellu", "X", "Y")), "unknown operator type 'Rellu'"),
        (net(op("FC", ["X", "X"], "Y")), "has 2 inputs, but takes: x, w, b"),
        (net(op("Relu", "X", ["Y", "Z"])), "has 2 outputs"),
        (net(op("FC", ["X", "X", "X"], "X"), outputs=[]), "cannot work in place on 'X'"),
        (net(op("Relu", "Z", "Y")), "'Z', which does not exist"),
        (
            caffe2_pb2.NetDef(op=[op("Relu", "X", "Y")], external_input=["Z"]),
            "not in external_input",
        ),
        (net(op("Relu", "X", "Z")), "external output 'Y'"),
        (net(op("Logit", "X", "Y", eps=1)), "eps must be in the field 'f'"),
        (net(op("Logit", "X", "Y", eps=0.1, arg=op("", [], [], eps=0.2).arg)), "given twice"),
        (net(op("SpatialBN", ["X"] * 5, "Y")), "is_test is required"),
        (net(op("MaxPool", "X", "Y", kernel=1, legacy_pad=3)), "legacy_pad"),
    ],
)
def test_bad_nets(proto, message):
    feed(X=normal(1, 1, 2, 2))
    with pytest.raises(RuntimeError, match=message):
        workspace.RunNetOnce(proto)


TABLE, LENGTHS = normal(5, 4), np.int32([1, 1])
CODES = np.zeros((5, 12), np.uint8)
LOOK_UP = "SparseLengthsSumFakeFP16"
WEIGHTED = "SparseLengthsWeightedSumFused8BitRowwiseFakeFP16NNPI"


@pytest.mark.parametrize(
    ("op_type", "inputs", "arguments", "message"),
    [
        (
            LOOK_UP,
            (TABLE, [0, 5], LENGTHS),
            {},
            r"'in1'.*indices\[1\] is 5, out of range for 5 rows",
        ),
        (LOOK_UP, (TABLE, [-1, 0], LENGTHS), {}, r"indices\[0\] is -1"),
        (LOOK_UP, (TABLE, [0, 1], np.int32([3, -1])), {}, r"'in2'.*lengths\[1\] is -1"),
        (LOOK_UP, (TABLE, [0], LENGTHS), {}, "add up to 2, but there are 1"),
        (WEIGHTED, (CODES, f32(1), [0, 1], LENGTHS), {}, "weights must be 2 floats"),
        (WEIGHTED, (CODES.ravel(), f32(1, 1), [0, 1], LENGTHS), {}, "must be a uint8 matrix"),
        ("Fp16FCAcc32NNPI", (TABLE, TABLE[:3], f32(1, 1, 1, 1)), {}, "4 x 4 elements"),
        ("Fp16FCAcc16", (TABLE, TABLE.astype(float), TABLE[:, 0]), {}, "'in1' must be: float32"),
        ("LayerNormFakeFP16NNPI", (TABLE, f32(1), f32(1)), {"outputs": 3}, "both have 4 elements"),
        ("SpatialBNFakeFp16NNPI", (TABLE, *[f32(1)] * 4), {"is_test": 1}, "one value per channel"),
        ("BatchMatMulFP16Fake", (normal(2, 1, 1), normal(1, 1, 1)), {}, "pass broadcast=1"),
        ("MulFakeFp16", (LENGTHS, LENGTHS), {}, "does not take int32"),
        ("AddFakeFp16", (TABLE, f32(1, 2)), {"broadcast": 1}, "must match"),
        ("SumFakeFp16", (TABLE, f32(1)), {}, "same shape"),
        ("Int8DequantizeNNPI", (CODES,), {}, "must be: int8 tensor"),
        ("TanhQuantFakeFp16NNPI", (TABLE,), {"Y_scale": -1.0}, "scale must be positive"),
        ("TanhQuantFakeFp16NNPI", (TABLE,), {"Y_zero_point": 256}, "-128 to 255"),
        ("FloatToFused4BitRowwiseQuantized", (TABLE.T,), {}, "must be even"),
        ("FloatToFused8BitRowwiseQuantized", (f32([np.inf]),), {}, "must be finite"),
    ],
)
def test_bad_inputs_name_the_operator_and_the_blob(op_type, inputs, arguments, message, engine):
    with pytest.raises(RuntimeError, match=f"operator {op_type}.*{message}"):
        run(op_type, *inputs, engine=engine, **arguments)


def test_the_originals_defects_are_mended(engine):
    assert np.isnan(run("ReluFakeFp16", np.full(9, np.nan, np.float32), engine=engine)).all()
    ones = np.ones((4096, 3), np.float32)
    assert (
        run("BatchMatMulFP16Acc16Fake", ones, ones[:, 0], trans_a=1, engine=engine).tolist()
        == [2048] * 3
    )
    assert run("BatchMatMulFP16Acc16Fake", ones[:, 0], ones[:, 0], engine=engine).tolist() == [2048]
    assert run("DivFakeFp16", f32(1), f32(3, 3), engine=engine).tolist() == [np.float16(1 / 3)] * 2
    assert run("Fp16FCAcc16", ones[:1, :0], ones[:1, :0], f32(2), engine=engine) == 2
    assert run("Int8QuantizeNNPI", f32(0, 1), Y_scale=1e-6, engine=engine).data.tolist() == [0, 255]


def test_the_clamp_flags(engine):
    tiny = f32([2**-20]), [0], np.int32([1])
    for flag, overflow, subnormal in (1, 65504, 0), (0, np.inf, 2**-20):
        set_flags(caffe2_fbgemm_fake_fp16_clamp=flag, caffe2_fbgemm_fake_fp16_clamp_denorms=flag)
        assert run("DivFakeFp16", f32(1), f32(0), engine=engine) == overflow
        assert run("SparseLengthsSumFakeFP16EmbeddingOnly", *tiny, engine=engine) == subnormal


X, W = normal(2, 4, 7, 6), normal(6, 2, 3, 2)


@pytest.mark.parametrize(
    ("op_type", "inputs", "arguments", "expected"),
    [
        (
            "FC",
            (X, normal(5, 7, 6), normal(5)),
            {"axis": 2},
            lambda x, w, b: F.linear(x.flatten(2), w.flatten(1), b),
        ),
        (
            "Conv",
            (X, W),
            {"kernels": [3, 2], "group": 2, "stride_h": 2, "stride_w": 1, "pads": [1, 0, 1, 0]},
            lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 0), groups=2),
        ),
        ("MaxPool", (X,), {"kernel": 3, "pad": 1, "stride": 2}, lambda x: F.max_pool2d(x, 3, 2, 1)),
        (
            "AveragePool",
            (X,),
            {"kernel": 3, "pad": 1},
            lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        ),
        ("AveragePool", (X,), {"global_pooling": 1}, lambda x: x.mean((2, 3), keepdim=True)),
        ("Softmax", (X,), {"axis": 2}, lambda x: x.flatten(2).softmax(2).view(x.shape)),
        ("Logit", (X,), {"eps": 0.1}, lambda x: x.logit(0.1)),
        ("Swish", (X,), {}, F.silu),
        (
            "Sub",
            (X, normal(4, 1)),
            {"broadcast": 1, "axis_str": "C"},
            lambda x, b: x - b[..., None],
        ),
        ("LayerNorm", (X,), {"axis": 2, "outputs": 3}, lambda x: F.layer_norm(x, (7, 6))),
        (
            "Concat",
            (X, -X),
            {"axis": 2, "add_axis": 1, "outputs": 2},
            lambda a, b: torch.stack([a, b], 2),
        ),
        ("BatchGather", (X, np.int32([3, 0])), {}, lambda x, i: x[:, i]),
        (
            "SparseLengthsMean",
            (TABLE, np.array([4, 0, 1]), np.int32([2, 0, 1])),
            {},
            lambda t, i, n: F.embedding_bag(i, t, torch.tensor([0, 2, 2])),
        ),
    ],
)
def test_stock_operators_match_torch(op_type, inputs, arguments, expected):
    result = run(op_type, *inputs, **arguments)
    wanted = expected(*map(torch.from_numpy, inputs)).numpy()
    np.testing.assert_allclose(
        result[0] if "outputs" in arguments else result, wanted, atol=1e-5, strict=True
    )


@pytest.mark.parametrize(("bits", "name"), [(8, "byte"), (4, "4bit")])
def test_rowwise_tables_are_torchs(bits, name, engine):
    expected = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(
        torch.from_numpy(normal(50, 16))
    )
    assert_same_bits(
        run(f"FloatToFused{bits}BitRowwiseQuantized", normal(50, 16), engine=engine), expected
    )


@pytest.mark.parametrize("pack_engine", ["DNNLOWP", "DNNLOWP_ROWWISE"])
@pytest.mark.parametrize("fc", ["Int8FC", "Int8FCFakeAcc32NNPI"])
def test_int8_fc_is_near_the_float_product(fc, pack_engine):
    x, w, b = normal(9, 40), normal(7, 40) / 6, normal(7)
    feed(X=x, W=w, b=b)
    built = core.Net("int8")
    built.Int8FCPackWeight(["W", "b"], ["P", "B"], in_scale=0.03, engine=pack_engine)
    q = built.Int8Quantize("X", Y_scale=0.03, Y_zero_point=128)
    results = [
        getattr(built, fc)([q, "P", bias], Y_scale=0.04, Y_zero_point=128) for bias in ("b", "B")
    ]
    workspace.RunNetOnce(built)
    assert fetch("P").startswith(b"P, packed")
    for result in results:
        assert abs(workspace.FetchInt8BlobRealVal(result) - (x @ w.T + b)).max() < 0.08


def test_nnpi_requantizes_with_an_8_bit_multiplier(engine):
    x, w = Int8Tensor(np.uint8([[101], [5], [0]]), 1, 1), Int8Tensor(np.uint8([[9]]), 1, 2)
    y = run("Int8FCFakeAcc32NNPI", x, w, f32(3.5), Y_scale=3.0, Y_zero_point=10, engine=engine)
    assert y.data.ravel().tolist() == [10 + (total * 170 + 256) // 512 for total in (704, 32, -3)]


def test_true_sigmoid_and_tanh(engine):
    x = normal(1000).astype(np.float16).astype(np.float32)
    assert_close(
        run("TanhFakeFp16", x, engine=engine), np.tanh(x, dtype=float), format="fp16", max_ulp=0.501
    )
    assert_close(
        run("SigmoidFakeFp16", x, engine=engine),
        1 / (1 + np.exp(-x, dtype=float)),
        format="fp16",
        max_ulp=0.501,
    )


@pytest.mark.parametrize(
    ("name", "content"), [("n.pb", b"\x12\x50ab"), ("n.pb", b""), ("n.pbtxt", b"op { typo: 1 }")]
)
def test_corrupt_files(name, content, tmp_path, cli):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} is corrupt"):
        load_net(tmp_path / name)
    assert cli("convert", tmp_path / name, "-o", tmp_path / "m.onnx")[0] == 2


def test_conversion_says_what_it_lacks():
    with pytest.raises(ValueError, match="shape of the input 'X' is unknown"):
        to_onnx(net(op("Relu", "X", "Y")))
    with pytest.raises(RuntimeError, match=r"ReluFakeFp16.*no ONNX form"):
        to_onnx(net(op("ReluFakeFp16", "X", "Y")), input_shapes={"X": [2]})
    short = net(op("GivenTensorFill", [], "W", shape=[2, 2], values=[1.0]), outputs=[])
    with pytest.raises(RuntimeError, match=r"GivenTensorFill.*'W'.*1 values do not fill"):
        to_onnx(net(op("Relu", "W", "Y")), short)
