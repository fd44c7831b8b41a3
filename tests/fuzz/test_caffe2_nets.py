"""Damaged Caffe2 nets work or are refused."""

import onnx
import pytest
from google.protobuf import text_format
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.caffe2 import load_net, to_onnx
from fakelowp.caffe2._engine.operators.definitions import DEFINITIONS
from fakelowp.caffe2.python import workspace
from fakelowp.caffe2.python.onnx.onnxifi import onnxifi_caffe2_net
from fakelowp.errors import FakelowpError

from support.caffe2 import feed, net, op
from support.fuzzing import INTEGERS, damaged, ignoring_expected_warnings, may_refuse
from support.models import normal

pytestmark = ignoring_expected_warnings

INIT = net(
    op("GivenTensorFill", [], "W", shape=[4, 2, 2, 2], values=normal(32)),
    op("GivenTensorFill", [], "V", shape=[3, 4], values=normal(12)),
    op("GivenTensorFill", [], "b", shape=[4], values=normal(4)),
    op("GivenTensorFill", [], "c", shape=[3], values=normal(3)),
    outputs=(),
)
PREDICT = net(
    op("Conv", ["X", "W", "b"], "h", kernel=2, stride=1, pad=0),
    op("MaxPool", "h", "p", kernel=2, stride=2),
    op("FC", ["p", "V", "c"], "f", axis=1),
    op("Softmax", "f", "Y", axis=1),
)


def with_one_operator_changed(data, original):
    changed = type(original).FromString(original.SerializeToString())
    chosen = data.draw(st.sampled_from(list(changed.op)))
    blobs = st.lists(st.sampled_from("XWVbchpfY"), max_size=4)
    match data.draw(st.sampled_from(["type", "input", "output", "value", "argument"])):
        case "type":
            chosen.type = data.draw(st.sampled_from(sorted([*DEFINITIONS, "Onnxifi"])))
        case "input" | "output" as field:
            getattr(chosen, field)[:] = data.draw(blobs)
        case "value":
            argument = data.draw(st.sampled_from(list(chosen.arg)))
            if argument.ints:
                argument.ints[:] = data.draw(st.lists(INTEGERS, max_size=4))
            else:
                argument.i = data.draw(INTEGERS)
        case "argument":
            name = data.draw(st.sampled_from(["group", "dilation", "pad_t", "axis_w", "order"]))
            chosen.arg.add(name=name, i=data.draw(INTEGERS))
    return changed


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
def test_caffe2_nets(fuzz, suffix, tmp_path):
    shapes, paths = {"X": (1, 2, 3, 3)}, [tmp_path / f"{name}{suffix}" for name in "ab"]

    def saved(message):
        text = text_format.MessageToString(message).encode()
        return message.SerializeToString() if suffix == ".pb" else text

    for path, message in zip(paths, (PREDICT, INIT), strict=True):
        path.write_bytes(saved(message))
    assert fl.diff(to_onnx(*paths, shapes), {"X": normal(*shapes["X"])}).ok
    assert to_onnx(*paths).graph.input[0].type.tensor_type.shape.dim[1].dim_value == 2

    @fuzz
    def _(data):
        contents, index = [saved(PREDICT), saved(INIT)], data.draw(st.sampled_from([0, 0, 1]))
        if data.draw(st.booleans()):
            contents[index] = damaged(data, contents[index])
        else:
            contents[index] = saved(with_one_operator_changed(data, (PREDICT, INIT)[index]))
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        with may_refuse(FakelowpError, MemoryError):
            onnx.checker.check_model(to_onnx(*paths, shapes))
        for prepared in load_net, lambda path: onnxifi_caffe2_net(load_net(path), shapes):
            with may_refuse(FakelowpError, MemoryError):
                workspace.ResetWorkspace()
                feed(X=normal(*shapes["X"]))
                workspace.RunNetOnce(load_net(paths[1]))
                workspace.RunNetOnce(prepared(paths[0]))
