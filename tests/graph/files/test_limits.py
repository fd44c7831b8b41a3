"""Models that are large, deep, or point at files."""

import inspect
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import fakelowp as fl
from fakelowp.errors import ModelError
from fakelowp.graph.io.limits import MAX_NESTING
from fakelowp.testing import Golden

from support.models import f32, op_types, parse

pytestmark = pytest.mark.filterwarnings("ignore::fakelowp.HostFallbackWarning")


def test_50000_unsorted_nodes_need_no_recursion():
    model = parse("(float[1] v0) => (v50000) { }")
    model.graph.node.extend(
        helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(50_000))
    )
    limit = sys.getrecursionlimit()
    fl.Session(parse("(float[1] x) => (y) { y = Neg(x) }"))  # Imports do recurse.
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        offloaded = fl.offload(model)
        result = fl.Session(offloaded).run(None, {"v0": f32(3)})
    finally:
        sys.setrecursionlimit(limit)
    assert (op_types(offloaded), result) == (["Onnxifi"], [3])


def nested(depth):
    model = parse("(float[1] x, bool c) => (y) { y = Neg(x) }")
    graph = model.graph
    for level in range(depth):
        del graph.node[:]
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for branch in "else_branch", "then_branch":
            graph = node.attribute.add(name=branch, type=onnx.AttributeProto.GRAPH).g
            graph.name = result = f"{branch}{level}"
            graph.output.append(helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, [1]))
            graph.node.add(op_type="Neg", input=["x"], output=[result])
    return model


def test_nesting_up_to_the_limit(tmp_path):
    onnx.save(fl.offload(nested(MAX_NESTING)), tmp_path / "m.onnx")
    assert fl.Session(tmp_path / "m.onnx").run(None, {"x": f32(1), "c": np.array(True)}) == [-1]
    onnx.save(nested(50), tmp_path / "m.onnx")
    for model in nested(MAX_NESTING + 1), nested(3000), tmp_path / "m.onnx":
        with pytest.raises(ValueError, match="nested more than 24 deep"):
            fl.Session(model)


def calling(callees):
    """The function f<i> calls its callee twice."""
    model = parse("(float[1] x) => (y) { y = local.f0(x) }", domains=["local"])
    for i, callee in enumerate(callees):
        model.functions.append(
            onnx.parser.parse_function(
                f'<domain: "local", opset_import: ["" : 21, "local" : 1]>'
                f" f{i} (a) => (c) {{ b = {callee}(a) c = {callee}(b) }}"
            )
        )
    return model


def test_functions_that_multiply_or_recur():
    assert fl.Session(calling(["local.f1", "Neg"])).run(None, {"x": f32(2)}) == [2]
    with pytest.raises(ValueError, match="more than 1,000,000 nodes"):
        fl.Session(calling([*(f"local.f{i}" for i in range(1, 60)), "Neg"]))
    with pytest.raises(ValueError, match="calls itself"):
        fl.Session(calling(["local.f1", "local.f0"]))


def test_a_file_beyond_protobufs_limit_is_not_read(tmp_path):
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(1 << 31)
    with pytest.raises(ValueError, match="have to be external data"):
        fl.Session(tmp_path / "m.onnx")


@pytest.mark.parametrize("shape", [(10**7, 10**7), (2**58, 1), (10**12, 10**12)], ids=str)
@pytest.mark.parametrize("use", ["Add", "MatMul"])
def test_an_impossible_allocation(shape, use, backend):
    body = f"(float[1] x) => (y) {{ e = Expand(one, shape) y = {use}(x, e) }}"
    model = parse(body, one=f32(1), shape=np.array(shape))
    with pytest.raises(MemoryError):
        fl.Session(model, backend=backend).run(None, {"x": f32(1)})


@pytest.mark.parametrize(
    "field",
    ["OperatorSetIdProto.domain", "NodeProto.input", "TensorProto.name", "Dimension.dim_param"],
)
def test_text_that_is_not_utf8(field, tmp_path):
    model = parse("(float[n] x) => (y) { y = Add(x, w) }", domains=["other"], w=f32(1))
    match field:
        case "OperatorSetIdProto.domain":
            model.opset_import[1].domain = "????"
        case "NodeProto.input":
            model.graph.node[0].input[1] = "????"
        case "TensorProto.name":
            model.graph.initializer[0].name = "????"
        case "Dimension.dim_param":
            model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "????"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"????", b"\xff" * 4))
    with pytest.raises(ModelError, match=f"its {field}, .* is not UTF-8 text"):
        fl.Session(tmp_path / "m.onnx")


def test_a_constant_without_a_data_type():
    model = parse("(float[1] x) => (y) { y = Add(x, w) }", w=f32(1))
    model.graph.initializer[0].ClearField("data_type")
    with pytest.raises(ModelError, match="'w' cannot be read: it has no data type"):
        fl.Session(model)


def test_a_cycle():
    with pytest.raises(ModelError, match="the graph has a cycle"):
        fl.Session(parse("(float[1] x) => (y) { h = Add(x, y) y = Neg(h) }"))


FEEDS = {"x": f32(1), "c": np.array(True)}


def pointing_at(location, place="initializer", **entries):
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[1])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    model = nested(place == "subgraph")
    graph = model.graph.node[0].attribute[1].g if place == "subgraph" else model.graph
    graph.node[0].input[0] = "w"
    if place == "attribute":
        graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        graph.initializer.append(tensor)
    return model


@pytest.fixture
def stored(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    f32(7).tofile(tmp_path / "outside.bin")
    f32(3).tofile(folder / "inside.bin")
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "up").symlink_to(tmp_path)

    def store(model):
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        return folder / "m.onnx"

    return store


@pytest.mark.parametrize("place", ["initializer", "attribute", "subgraph"])
def test_external_data_must_be_in_the_models_folder(place, stored, tmp_path):
    for backend in "native", "onnxruntime":
        session = fl.Session(stored(pointing_at("inside.bin", place)), backend=backend)
        assert session.run(None, FEEDS) == [-3]
    for location in "../outside.bin", tmp_path / "outside.bin", "link.bin", "up/outside.bin":
        with pytest.raises(ValueError, match="leads out of the model's folder"):
            fl.Session(stored(pointing_at(location, place)))


def test_external_data_that_is_missing_or_short(stored):
    with pytest.raises(ValueError, match=r"'w' cannot be read: there is no file 'absent\.bin'"):
        fl.Session(stored(pointing_at("absent.bin")))
    with pytest.raises(ValueError, match="has 4 bytes, too few"):
        fl.Session(stored(pointing_at("inside.bin", offset=2, length=4)))


def test_a_model_without_a_folder_reads_no_file(stored, tmp_path):
    model = pointing_at(tmp_path / "outside.bin")
    case = Golden(model.SerializeToString(), fl.get_profile("fp32"), FEEDS, {"y": f32(-7)})
    for use in lambda: fl.Session(model), case.check:
        with pytest.raises(ValueError, match="a ModelProto has no folder"):
            use()


def test_a_download_cache_links_the_model_and_its_data(stored, tmp_path):
    blob = stored(pointing_at("model.onnx_data"))
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "model.onnx_data").symlink_to(blob.with_name("inside.bin"))
    assert Golden.record(snapshot / "model.onnx", FEEDS).check().ok
