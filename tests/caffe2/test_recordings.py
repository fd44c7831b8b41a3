"""Against what Caffe2 itself computed."""

import json

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.caffe2 import load_net, to_onnx
from fakelowp.caffe2.python import workspace
from fakelowp.caffe2.python.onnx.onnxifi import onnxifi_caffe2_net
from fakelowp.caffe2.python.workspace import Int8Tensor
from fakelowp.testing import assert_close, assert_same_bits

from support.caffe2 import assert_same_blob, feed, run, set_flags
from support.models import op_types
from support.vectors import recorded


def blobs(arrays, meta, prefix):
    names = sorted((name for name in arrays if name.startswith(prefix)), key=lambda n: (len(n), n))
    int8 = meta.get("int8", {})
    return [Int8Tensor(arrays[n], **int8[n]) if n in int8 else arrays[n] for n in names]


def replay(folder, engine):
    paths = sorted(folder.glob("*.npz"))
    assert paths
    for path in paths:
        arrays = np.load(path)
        meta = json.loads(str(arrays["meta"]))
        set_flags(**meta["flags"])
        expected = blobs(arrays, meta, "out")
        actual = run(
            meta["op"],
            *blobs(arrays, meta, "in"),
            outputs=len(expected),
            engine=engine,
            **meta["args"],
        )
        for found, wanted in zip(actual if len(expected) > 1 else [actual], expected, strict=True):
            try:
                if meta["check"] == "bits":
                    assert_same_blob(found, wanted)
                else:
                    assert_same_bits(found, fl.round(found, "fp16"))
                    assert_close(found, wanted, format="fp16")
            except AssertionError as error:
                error.add_note(path.name)
                raise


@pytest.mark.parametrize("folder", recorded("nnpi/*"))
def test_reference(folder):
    replay(folder, "")


@pytest.mark.parametrize("folder", recorded("nnpi/*"))
def test_native(folder, isa):
    replay(folder, "NATIVE")


def io(folder, side):
    arrays = np.load(folder / "io.npz")
    return {name.removeprefix(side): arrays[name] for name in arrays if name.startswith(side)}


def assert_outputs(folder, found, atol=1e-5):
    for name, expected in io(folder, "output__").items():
        np.testing.assert_allclose(found(name), expected, rtol=0, atol=atol, strict=True)


@pytest.mark.parametrize("suffix", ["pb", "pbtxt"])
@pytest.mark.parametrize("folder", recorded("caffe2-nets/*"))
def test_saved_models_run_and_offload(folder, suffix):
    workspace.RunNetOnce(load_net(folder / "init_net.pb"))
    net, inputs = load_net(folder / f"predict_net.{suffix}"), io(folder, "input__")
    batch = len(next(iter(inputs.values())))
    hints = {name: x.shape for name, x in inputs.items() if x.ndim > 1}
    offloaded = onnxifi_caffe2_net(net, hints, max_batch_size=batch, max_seq_size=10)
    assert [op.type for op in offloaded.op] == ["Onnxifi"]
    feed(**inputs)
    for variant in offloaded, net:
        workspace.RunNetOnce(variant)
        assert_outputs(folder, workspace.FetchBlob)

    set_flags(glow_global_fp16=1)
    workspace.RunNetOnce(offloaded)
    assert_outputs(folder, workspace.FetchBlob, atol=0.02)
    emulated = fl.Session(to_onnx(net, folder / "init_net.pb"), profile="nnpi", backend="reference")
    assert_same_bits(workspace.FetchBlob("prob"), emulated.run(["prob"], inputs)[0])


@pytest.mark.parametrize("folder", recorded("caffe2-nets/*"))
def test_saved_models_convert_to_onnx(folder, cli, tmp_path):
    path = tmp_path / "m.onnx"
    assert (
        cli("convert", folder / "predict_net.pb", "--init", folder / "init_net.pb", "-o", path)[0]
        == 0
    )
    onnx.checker.check_model(path, full_check=True)
    assert op_types(fl.offload(path)) == ["Onnxifi"]
    session = fl.Session(path, profile="fp32")
    assert_outputs(folder, lambda name: session.run([name], io(folder, "input__"))[0])
    assert fl.verify(path, io(folder, "input__")).ok
