"""Damaged ONNX models work or are refused."""

import copy

import numpy as np
import onnx
import pytest

import fakelowp as fl
from fakelowp.errors import FakelowpError

from support.fuzzing import (
    FEEDS,
    MODEL,
    ignoring_expected_warnings,
    may_refuse,
    with_one_field_changed,
)
from support.models import normal, parse

pytestmark = ignoring_expected_warnings

# The loop has two limits, so that no one change makes it endless.
FLOW = parse(
    """(float[2, 3] x, bool go) => (float[2, 3] y, rows, float[2, 3] sums) {
        z = If(go) <
            then_branch = a () => (float[2, 3] t) { t = Mul(x, w) },
            else_branch = b () => (float[2, 3] e) { e = Neg(x) }>
        y, rows = Loop(two, go, z) <
            body = c (int64 i, bool on, float[2, 3] v) => (bool still, float[2, 3] u, r) {
                still = Less(i, limit)  u = Add(v, x)  r = Relu(u) }>
        last, sums = Scan(w, y) <num_scan_inputs = 1, scan_input_axes = [0],
            body = d (float[3] s, float[3] row) => (float[3] n, float[3] o) {
                n = Add(s, row)  o = Identity(n) }> }""",
    w=normal(3),
    two=np.int64(2),
    limit=np.int64(2),
)


def with_metadata(model):
    """What the PyTorch front end says of a node."""
    labels = {
        "module": "layers.0",
        "aten": "aten.mm.default",
        "phase": "forward",
        "layout": "nt",
        "strides": "[[3, 1], [1, 3]]",
        "call": '{"arguments": ["float32", 1], "result": "fp32", "offset": 0, "shape": [2, 3]}',
        "within": '[["If", "z"]]',
        "weight": "right",
        "unrounded_inputs": "0",
        "unrounded_outputs": "0",
        "operand_dtype": "float16",
        "source": "model.py:3",
    }
    model = copy.deepcopy(model)
    for key, value in labels.items():
        model.graph.node[0].metadata_props.add(key=f"fakelowp.{key}", value=value)
    return model


@pytest.mark.filterwarnings("ignore:Ignoring unknown external data key")
@pytest.mark.parametrize("kind", ["control flow", "offloaded", "both", "metadata", "external"])
def test_models(fuzz, kind, tmp_path):
    model, feeds = (MODEL, FEEDS)
    if kind in ("control flow", "both"):
        model, feeds = FLOW, FEEDS | {"go": np.array(True)}
    if kind in ("offloaded", "both"):
        model = fl.offload(model, block_list=["Softmax"], keep_fp32=["Atan", "Add"])
    model, path = (
        with_metadata(model) if kind == "metadata" else copy.deepcopy(model),
        tmp_path / "m",
    )
    onnx.save(model, path, save_as_external_data=kind == "external", size_threshold=0)
    assert np.isfinite(fl.Session(path).run(None, feeds)[0]).all()
    words = ["If", "Loop", "Scan", "Onnxifi", "Constant", "x", "-1", "9" * 30, "[[]]", "{}", "\0"]

    def check(data):
        path.write_bytes(with_one_field_changed(data, model, words).SerializeToString())
        with may_refuse(FakelowpError):
            session = fl.Session(path)
            assert len(session.run(None, feeds)) == len(session.output_names)

    fuzz(check, cost=3)
