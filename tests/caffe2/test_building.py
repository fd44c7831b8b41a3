import pickle

import numpy as np
import pytest
from google.protobuf import text_format

from fakelowp.caffe2._engine.flags import FLAGS
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import core, utils
from fakelowp.caffe2.python.fakefp16_transform_lib import fakeFp16FuseOps
from fakelowp.caffe2.python.fakelowp import test_utils

from support.caffe2 import net, op


def text(message):
    return text_format.MessageToString(message, as_one_line=True)


def test_messages_have_caffe2s_wire_format():
    message = net(op("Relu", "x", "y", k=3), outputs=["y"], name="n")
    wire = b"\n\x01n\x12\x15\n\x01x\x12\x01y\x1a\x00\x22\x04Relu\x2a\x05\n\x01k\x18\x03\x42\x01y"
    assert message.SerializeToString() == wire
    assert pickle.loads(pickle.dumps(message)) == caffe2_pb2.NetDef.FromString(wire)
    assert (caffe2_pb2.TensorProto().data_type, caffe2_pb2.TensorProto.FLOAT16) == (1, 12)
    assert (caffe2_pb2.HIP, caffe2_pb2.PROTO_MPS) == (6, 10)


@pytest.mark.parametrize(
    ("value", "encoded"),
    [
        (np.float32(0.5), "f: 0.5"),
        (True, "i: 1"),
        (np.int64(7), "i: 7"),
        ("é", 's: "\\303\\251"'),
        (np.array([[1, 2]]), "ints: 1 ints: 2"),
        ((1.0, np.float32(2)), "floats: 1.0 floats: 2.0"),
        (["a", b"b"], 'strings: "a" strings: "b"'),
        ([], ""),
        (caffe2_pb2.NetDef(name="n"), 'n { name: "n" }'),
        (caffe2_pb2.DeviceOption(device_id=1), 's: "\\020\\001"'),
    ],
)
def test_arguments(value, encoded):
    assert text(utils.MakeArgument("k", value)) == f'name: "k" {encoded}'.strip()


def test_create_operator():
    made = op(
        "Any",
        b"x",
        ("y", core.BlobReference("z")),
        arg=[utils.MakeArgument("a", 1)],
        c=None,
        b=2,
        engine="E",
        random_seed=3,
    )
    assert text(made) == (
        'input: "x" output: "y" output: "z" name: "" type: "Any" arg { name: "a" i: 1 }'
        ' arg { name: "b" i: 2 } device_option { random_seed: 3 } engine: "E"'
    )
    with pytest.raises(TypeError, match="not by 5"):
        op("Relu", [5], "y")
    with pytest.raises(ValueError, match="the argument k"):
        op("Relu", "x", "y", k=[1, 2.0])


def test_nets():
    built, twin = core.Net("unique"), core.Net("unique")
    assert (str(twin), core.Net(built.Proto()).Name()) == ("unique_1", "unique_2")
    with core.NameScope("s"):
        y = built.Relu("x").Relu().Add("b", "y")
    assert built.Relu(y) + "!" == "unique/Relu!"
    assert built.LayerNorm(y, 3)[2] == "unique/LayerNorm:2"
    assert [o.output[0] for o in built.Proto().op[:3]] == [
        "s/unique/Relu",
        "s/unique/Relu_2",
        "s/y",
    ]
    assert (built.Proto().external_input, built.Proto().external_output) == (["s/x", "s/b"], [])
    built.AddExternalOutput(y)
    assert (repr(y), y.Net(), {y: 1}["s/y"]) == ('BlobReference("s/y")', built, 1)
    for wrong in (lambda: built.AddExternalInput("s/x"), lambda: built.AddExternalOutput("s/y")):
        with pytest.raises(AssertionError):
            wrong()
    with pytest.raises(AttributeError, match="did you mean 'Relu'"):
        built.Rellu("x")


def test_flags_change_together_or_not_at_all():
    core.GlobalInit(["caffe2", "--glow_clip_fp16", "--caffe2_log_level=-3"])
    for wrong in "--glow_fp16=1", "--glow_dump_graph=maybe", "--caffe2_log_level":
        with pytest.raises(RuntimeError, match=wrong.lstrip("-").partition("=")[0]):
            core.GlobalInit(["caffe2", "--glow_clip_fp16=false", wrong])
    assert (FLAGS["glow_clip_fp16"], FLAGS["caffe2_log_level"]) == (True, -3)


NORM = op("LayerNormFakeFP16NNPI", "X", ["N", "m", "s"], epsilon=0.5)
TANH = op("TanhFakeFp16NNPI", "X", "N")
QUANTIZE = op("Int8QuantizeNNPI", "N", "Y", Y_scale=2.0)
AFFINE = [op("MulFakeFp16", ["N", "g"], "M"), op("AddFakeFp16", ["M", "b"], "Y")]


@pytest.mark.parametrize(
    ("ops", "fused"),
    [
        ([NORM, *AFFINE], op(NORM.type, ["X", "g", "b"], ["Y", "m", "s"], epsilon=0.5)),
        (
            [NORM, QUANTIZE],
            op(
                "LayerNormInt8QuantizeFakeNNPI",
                "X",
                ["Y", "m", "s"],
                epsilon=0.5,
                Y_scale=2.0,
                Y_zero_point=-1,
            ),
        ),
        ([TANH, QUANTIZE], op("TanhQuantFakeFp16NNPI", "X", "Y", Y_scale=2.0, Y_zero_point=-1)),
        (
            [op("Int8DequantizeNNPI", "X", "N"), op("SwishFakeFp16NNPI", "N", "N"), QUANTIZE],
            op("SwishFakeInt8NNPI", "X", "Y", Y_scale=2.0, Y_zero_point=-1),
        ),
    ],
)
def test_fusing(ops, fused):
    assert fakeFp16FuseOps(net(*ops)) == net(fused)


@pytest.mark.parametrize(
    "unfusable",
    [
        net(TANH, outputs=[]),
        net(TANH, QUANTIZE, outputs=["Y", "N"]),
        net(TANH, QUANTIZE, op("Relu", "N", "R")),
        net(TANH, op("Relu", "Z", "X"), QUANTIZE),
        net(NORM, op("Relu", "m", "R"), QUANTIZE),
    ],
)
def test_fusing_never_loses_a_value(unfusable):
    assert fakeFp16FuseOps(unfusable) == unfusable


def test_debugging_helpers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with np.printoptions():
        test_utils.print_test_debug_info("t", {"seed": 1, "x": np.arange(2000)})
    assert "..." not in capsys.readouterr().out
    assert (tmp_path / "debug_operator_onnxifi_t.txt").read_text().startswith("seed\n1\nx\n[")
    test_utils.print_net(net(TANH))
    assert capsys.readouterr().out == "Output: Y\nOp TanhFakeFp16NNPI\n  input: X\n  output: N\n"
    assert test_utils.compute_ulp_error("Sigmoid", np.zeros(1), 0.5 - 2**-10) == -2
