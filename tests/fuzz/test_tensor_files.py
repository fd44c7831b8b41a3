"""Damaged inputs and dumps work or are refused."""

import io
import json
import math

import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.errors import FakelowpError, InputError
from fakelowp.graph.io.tensors.tensor_files import read_arrays

from support.fuzzing import (
    FEEDS,
    MODEL,
    damaged,
    ignoring_expected_warnings,
    may_refuse,
    with_one_value_changed,
)

pytestmark = ignoring_expected_warnings


def test_dumps_and_their_names(fuzz, tmp_path):
    h, s, y = fl.Session(MODEL, intermediates=True).run(["h", "s", "y"], FEEDS)
    for name, x in {"first": h, "s": s.astype(np.float16).view(np.uint16), "y": y}.items():
        np.save(tmp_path / name, x)
    names = {"h": "first", "s": {"dump": "s.npy", "dtype": "fp16"}}
    (tmp_path / "names.json").write_text(json.dumps(names))
    assert fl.diff(MODEL, FEEDS, dumps=tmp_path).ok
    dtypes = st.sampled_from(["?", "u1", "i2", ">u4", "i8", "f2", "f8", "c8", "V1", "V2", "S2"])
    shapes = st.sampled_from([(2, 2), (4,), (1, 2, 2), (), (0,), (2, 3)])

    def check(data):
        changed = with_one_value_changed(data, names) if data.draw(st.booleans()) else names
        (tmp_path / "names.json").write_text(json.dumps(changed))
        dtype, shape = np.dtype(data.draw(dtypes)), data.draw(shapes)
        size = dtype.itemsize * math.prod(shape)
        x = np.frombuffer(data.draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)
        np.save(tmp_path / "first.npy", x)
        with may_refuse(FakelowpError):
            result = fl.diff(MODEL, FEEDS, dumps=tmp_path)
            assert json.loads(result.to_json())["status"] == result.status

    fuzz(check, cost=10)


def written(save, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.npy", written(np.save, arr=FEEDS["x"])),
        ("x.npz", written(np.savez_compressed, **FEEDS)),
        ("x.json", b'{"x": [[1, 2.5], [-3e2, true]]}'),
        ("x.pb", onnx.numpy_helper.from_array(FEEDS["x"], "x").SerializeToString()),
        ("x.safetensors", safetensors.numpy.save(FEEDS, {"format": "pt"})),
    ],
    ids=["npy", "npz", "json", "pb", "safetensors"],
)
@pytest.mark.filterwarnings(
    "ignore::SyntaxWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)
def test_input_files(fuzz, name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert [len(x) for x in read_arrays(tmp_path / name).values()] == [2]

    @fuzz
    def _(data):
        (tmp_path / name).write_bytes(damaged(data, content))
        with may_refuse(InputError):
            assert all(isinstance(x, np.ndarray) for x in read_arrays(tmp_path / name).values())
