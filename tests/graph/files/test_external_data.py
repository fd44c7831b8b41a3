"""Weights in files beside the model: mapped, guarded against changes, and larger than 2 GiB."""

import gc
import os
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.errors import ModelError
from fakelowp.graph.io import external_data, limits
from fakelowp.graph.io.loading import load_model
from fakelowp.graph.nodes import constant_of
from fakelowp.testing import Golden, assert_same_bits

from support.models import normal, parse

TABLE, WEIGHTS = normal(4096, 512), normal(512, 512) / 16
LOOK_UP = "(int64[2] i) => (y) { e = Gather(table, i) y = MatMul(e, w) }"
FEEDS = {"i": np.array([0, -1])}


def saved(model, folder, **options):
    """onnx.save would strip the model that it is given."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    path = folder / "m.onnx"
    onnx.save(copy, path, save_as_external_data=True, location="data", size_threshold=0, **options)
    return path


def run(model, feeds=FEEDS, **options):
    return fl.Session(model, **options).run(None, feeds)[0]


@pytest.fixture
def model():
    return parse(LOOK_UP, table=TABLE, w=WEIGHTS)


@pytest.fixture
def path(model, tmp_path):
    path = saved(model, tmp_path)
    os.utime(tmp_path / "data", (0, 0))  # So that a coarse clock cannot hide the next write.
    return path


class OffByOne:
    name = "off-by-one"

    def supports(self, node, profile):
        return True

    def compile(self, model, profile):
        runner = fl.get_backend("native").compile(model, profile)
        return lambda feeds: [y + 1 for y in runner(feeds)]


def test_a_table_is_not_copied(model, path):
    expected = run(model)
    tracemalloc.start()
    try:
        found = run(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same_bits(found, expected)
    assert peak < TABLE.nbytes / 4


@pytest.mark.parametrize("backend", ["native", "reference", "onnxruntime"])
@pytest.mark.parametrize("opset", [9, 21])
def test_mapping_changes_no_bit(opset, backend, tmp_path):
    # The three bytes leave the others unaligned.
    model = parse(LOOK_UP, opset, odd=np.zeros(3, np.uint8), table=TABLE, w=WEIGHTS)
    assert_same_bits(run(saved(model, tmp_path), backend=backend), run(model, backend=backend))


@pytest.mark.parametrize(
    "dtype",
    [bool, np.int64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4],
)
def test_dtypes(dtype, tmp_path):
    w = (3 * normal(2049, 1025)).clip(-7, 7).astype(dtype)
    path = saved(parse("() => (y) { y = Identity(w) }", w=w), tmp_path)
    for source in path, fl.offload(path):
        found = run(source, {})
        assert (found.dtype, found.shape, found.tobytes()) == (w.dtype, w.shape, w.tobytes())


def test_shape_inference_sees_small_constants_and_large_shapes(tmp_path):
    model = parse("() => (y) { y = Reshape(table, to) }", table=TABLE, to=np.array([2, -1]))
    assert load_model(saved(model, tmp_path)).graph.outputs[0].shape == [2, TABLE.size // 2]


def test_a_length_that_contradicts_the_shape(path):
    stored = onnx.load(path, load_external_data=False)
    stored.graph.initializer[0].dims[0] -= 1
    path.write_bytes(stored.SerializeToString())
    with pytest.raises(ModelError, match="the constant 'table' cannot be read"):
        fl.Session(path)


def test_many_files_do_not_use_up_the_descriptors(tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setattr(external_data, "MAX_MAPPED_FILES", 2)
    weights = {f"w{i}": WEIGHTS + i for i in range(5)}
    model = parse(f"() => ({', '.join(weights)}) {{ }}", **weights)
    graph = load_model(saved(model, tmp_path, all_tensors_to_one_file=False)).graph
    before = len(os.listdir("/dev/fd"))
    arrays = list(map(constant_of, graph.outputs))
    assert len(os.listdir("/dev/fd")) - before == 2
    assert_same_bits(np.stack(arrays), np.stack(list(weights.values())))


@pytest.mark.parametrize("mode", ["r+b", "wb"], ids=["overwritten", "truncated"])
def test_a_file_that_changes_under_a_session(mode, path):
    session = fl.Session(path)
    with path.with_name("data").open(mode) as file:
        file.write(bytes(8))
    with pytest.raises(ModelError, match="data has changed since its model was loaded"):
        session.run(None, FEEDS)


def test_a_file_that_is_replaced_or_deleted_under_a_session(model, path):
    session, data = fl.Session(path), path.with_name("data")
    path.with_name("new").write_bytes(bytes(data.stat().st_size))
    path.with_name("new").replace(data)
    assert_same_bits(session.run(None, FEEDS)[0], run(model))
    data.unlink()
    assert_same_bits(session.run(None, FEEDS)[0], run(model))


def test_packed_weights_no_longer_need_their_file(tmp_path):
    model, feeds = (
        parse("(float[1, 512] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS),
        {"x": TABLE[:1]},
    )
    session = fl.Session(saved(model, tmp_path))
    (tmp_path / "data").write_bytes(b"")
    assert_same_bits(session.run(None, feeds)[0], run(model, feeds))


def test_results_hold_their_weights_and_no_path(model, path):
    offloaded, case = fl.offload(path), Golden.record(path, FEEDS)
    failure = fl.verify(path, FEEDS, backend=OffByOne()).failure
    path.with_name("data").write_bytes(b"")
    assert_same_bits(run(offloaded), run(model))
    assert case.check().ok
    assert failure.check().ok


def check_every_tool(path, feeds, expected):
    """For a model that is too large for one file."""
    assert_same_bits(run(path, feeds), expected)
    assert fl.diff(path, feeds).ok
    assert fl.verify(path, feeds).ok
    assert np.allclose(run(path, feeds, backend="onnxruntime"), expected, atol=0.05)

    verification = fl.verify(path, feeds, backend=OffByOne())
    assert (verification.status, verification.failure) == ("failed", None)
    assert "output 'y'" in str(verification)
    assert "the case cannot be saved: a golden file holds at most 2 GiB" in str(verification)
    with pytest.raises(ModelError, match="a golden file holds at most 2 GiB"):
        Golden.record(path, feeds)

    offloaded = path.with_name("offloaded.onnx")
    onnx.save(fl.offload(path), offloaded, save_as_external_data=True, location="offloaded.data")
    assert_same_bits(run(offloaded, feeds), expected)


def test_every_tool_beyond_a_lowered_limit(model, path, monkeypatch):
    expected, tuning = run(model), fl.tune(path, FEEDS)
    tuned = run(tuning.to_onnx())
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1 << 16)
    check_every_tool(path, FEEDS, expected)
    tuning.save(path.with_name("tuned.onnx"))
    assert path.with_name("tuned.onnx.data").stat().st_size >= TABLE.nbytes // 2
    assert_same_bits(run(path.with_name("tuned.onnx")), tuned)


@pytest.mark.huge
def test_every_tool_on_a_tensor_over_2_gib(model, path, cli):
    stored, rows = onnx.load(path, load_external_data=False), (1 << 20) + 4096
    table = stored.graph.initializer[0]
    table.dims[0] = rows
    del table.external_data[:]
    table.external_data.add(key="location", value="table")
    path.write_bytes(stored.SerializeToString())
    with path.with_name("table").open("wb") as file:  # The rows in between are a hole.
        file.write(TABLE[0].tobytes())
        file.seek((rows - 1) * TABLE[0].nbytes)
        file.write(TABLE[-1].tobytes())
    try:
        check_every_tool(path, FEEDS, run(model))
        assert fl.tune(path, FEEDS).ok
        assert cli("run", path)[0] == 0
    finally:
        path.with_name("offloaded.data").unlink(missing_ok=True)
