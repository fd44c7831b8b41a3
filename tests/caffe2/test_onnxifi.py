import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fakelowp.caffe2._engine.arguments import arguments_by_name
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import workspace
from fakelowp.caffe2.python.onnx.onnxifi import onnxifi_caffe2_net
from fakelowp.testing import assert_same_bits

from support.caffe2 import feed, fetch, net, op, run, set_flags
from support.models import f32, normal


def outline(proto):
    return [(o.type, list(o.input), list(o.output)) for o in proto.op]


def test_the_result_is_a_new_self_contained_net():
    set_flags(glow_global_fp16=1)
    weights = {"W": normal(3, 4), "b": normal(3)}
    feed(**weights)
    proto = net(op("Relu", "X", "H"), op("FC", ["H", "W", "b"], "Y"))
    proto.external_input.extend(["X", "W", "b", "unread"])
    before = proto.SerializeToString()
    offloaded = onnxifi_caffe2_net(proto, {"unread": [1]}, max_batch_size=np.int64(2), debug=True)
    assert proto.SerializeToString() == before
    assert (offloaded.name, offloaded.external_input) == ("pred_opt", ["X"])
    assert arguments_by_name(offloaded.op[0])["output_shape_info"].tensors[0].dims == [2, 3]

    workspace.ResetWorkspace()
    feed(X=normal(2, 4), H=f32(7), H_0=f32(7))
    with pytest.raises(RuntimeError, match="weight 'W' is not in the workspace"):
        workspace.CreateNet(offloaded)
    feed(**weights)
    workspace.CreateNet(caffe2_pb2.NetDef.FromString(offloaded.SerializeToString()))
    feed(W=0 * weights["W"])
    set_flags(glow_global_fp16=0)
    workspace.RunNet("pred_opt")
    assert fetch("H") == fetch("H_0") == 7
    assert_same_bits(fetch("Y"), run("Fp16FCAcc32NNPI", normal(2, 4).clip(0), *weights.values()))


def test_waves_renaming_and_blocking():
    proto = net(
        op("Relu", "X", "H"),
        op("Tanh", "H", "H"),
        op("ReluFakeFp16", "H", "G"),
        op("Sqr", "X", "S"),
        op("Add", ["G", "S"], "Y"),
    )
    assert outline(onnxifi_caffe2_net(proto, {"X": [1]})) == [
        ("Onnxifi", ["X"], ["H_1", "S_0"]),
        ("ReluFakeFp16", ["H_1"], ["G_0"]),
        ("Onnxifi", ["G_0", "S_0"], ["Y"]),
    ]
    assert [o.type for o in onnxifi_caffe2_net(proto, {"X": [1]}, block_list=[0, 1, 99]).op] == [
        "Relu",
        "Tanh",
        "ReluFakeFp16",
        "Onnxifi",
    ]
    assert "Onnxifi" not in [o.type for o in onnxifi_caffe2_net(proto, {}).op]


def test_an_input_is_not_overwritten_before_the_host_has_read_it():
    proto = net(
        op("Sqr", "X", "A"), op("Add", ["A", "X"], "Y"), op("Relu", "X", "X"), outputs=["Y", "X"]
    )
    offloaded = onnxifi_caffe2_net(proto, {"X": [1]}, block_list=[1])
    feed(X=f32(-3))
    workspace.RunNetOnce(offloaded)
    assert (fetch("Y"), fetch("X")) == (6, 0)


def test_a_fed_input_is_frozen_unless_weights_are_named():
    feed(X=f32(1), W=f32(2))
    proto = net(op("Add", ["X", "W"], "Y"))
    assert onnxifi_caffe2_net(proto, {}).op[0].input == []
    assert onnxifi_caffe2_net(proto, {}, weight_names=["W"]).op[0].input == ["X"]
    with pytest.raises(RuntimeError, match="FC needs the shape of 'b'"):
        onnxifi_caffe2_net(net(op("FC", ["X", "W", "b"], "Y")), {})


def test_layer_norm_drops_its_statistics_and_takes_the_bound_shape():
    proto = net(op("LayerNorm", "X", ["Y", "mean", "std"]), outputs=["Y", "mean", "std"])
    offloaded = onnxifi_caffe2_net(proto, {"X": (3, 8)})
    assert offloaded.op[0].output == offloaded.external_output == ["Y"]
    for shape in (1, 3, 8), (3, 8):
        feed(X=normal(3, 8).reshape(shape))
        workspace.RunNetOnce(offloaded)
        assert_same_bits(fetch("Y"), run("LayerNorm", normal(3, 8), outputs=3)[0])


def test_inputs_are_padded_to_their_bound_but_may_not_exceed_it():
    hints = caffe2_pb2.TensorBoundShapes()
    hints.shapes.add(name="X").shape.dims.extend([1, 3])
    workspace.CreateNet(
        onnxifi_caffe2_net(net(op("Sigmoid", "X", "Y")), hints, adjust_batch=False),
        input_blobs=["X"],
    )
    feed(X=f32(np.inf, -np.inf))
    workspace.RunNet("pred_opt")
    assert fetch("Y").tolist() == [[1, 0, 0.5]]
    feed(X=normal(4))
    with pytest.raises(RuntimeError, match="'X' has more elements than its bound"):
        workspace.RunNet("pred_opt")


def test_an_int8_tensor_crosses_the_boundary():
    proto = net(op("Int8Quantize", "X", "I", Y_scale=0.1), op("Int8Dequantize", "I", "Y"))
    offloaded = onnxifi_caffe2_net(proto, {"X": [5, 2]}, block_list=[0])
    assert [o.type for o in offloaded.op] == ["Int8Quantize", "Onnxifi"]
    feed(X=f32([1, 0], [0, 1]))
    workspace.RunNetOnce(offloaded)
    assert fetch("Y").tolist() == [[1, 0], [0, 1]]


def test_merged_inputs_pass_through_fp16():
    offloaded = onnxifi_caffe2_net(
        net(op("Relu", "X", "Y")), {"X": [1, 2]}, merge_fp32_inputs_into_fp16=True
    )
    feed(X=f32([1e6, 2049]))
    workspace.RunNetOnce(offloaded)
    assert fetch("Y").tolist() == [[65504, 2048]]


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [("format_version", "i", 2, "format_version 2"), ("onnx_model", "s", b"\x12\x50", "damaged")],
)
def test_a_newer_or_damaged_operator_is_refused(name, field, value, message):
    offloaded = onnxifi_caffe2_net(net(op("Relu", "X", "Y")), {"X": [1]})
    setattr(arguments_by_name(offloaded.op[0])[name], field, value)
    with pytest.raises(RuntimeError, match=message):
        workspace.CreateNet(offloaded, input_blobs=["X"])


def test_the_example_passes(tmp_path):
    example = Path(__file__).parents[2] / "examples/caffe2_batch_matmul.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "Ran 1 test" in done.stderr) == (0, True), done.stderr


def test_a_frozen_input_gives_what_a_fed_one_does():
    set_flags(glow_global_fp16=1)
    feed(X=f32(1e5, -1e5))
    workspace.RunNetOnce(
        onnxifi_caffe2_net(net(op("Int8Quantize", "X", "Y", Y_scale=1e3, Y_zero_point=100)), {})
    )
    assert fetch("Y").data.tolist() == [255, 0]


def test_the_first_batch_size_is_not_compiled_in():
    proto = net(op("Add", ["A", "B"], "Y", broadcast=1, axis=0))
    workspace.CreateNet(
        onnxifi_caffe2_net(proto, {"A": [4, 3], "B": [4]}, max_batch_size=4), input_blobs="AB"
    )
    for batch in 1, 3:
        feed(A=np.zeros((batch, 3), np.float32), B=f32(1, 2, 3)[:batch])
        workspace.RunNet("pred_opt")
    assert fetch("Y").tolist() == [[1] * 3, [2] * 3, [3] * 3]
