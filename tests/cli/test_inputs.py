"""Input files as people have them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import f32, parse

X, IDS = np.array([0.1, 2, -3]), np.array([2, 0], np.int32)
MODEL = parse("(float[n] x, int64[m] ids) => (y) { y = Gather(x, ids) }")


def save_tensor(path, x, name=""):
    onnx.save_tensor(onnx.numpy_helper.from_array(x, name), path, format="protobuf")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "modèle à moi.onnx")
    np.savez_compressed("both.npz", x=X.astype(">f8"), ids=IDS.astype(np.float32))
    np.savez("positional.npz", X, IDS)
    np.savez("bare.npz", X)
    for name, x in {"x": X, "ids": IDS, "données 1": X, "a=b/ids": IDS, "a=b/x": X}.items():
        Path(name).parent.mkdir(exist_ok=True)
        np.save(name, x)
    both = json.dumps({"x": X.tolist(), "ids": IDS.tolist()}, indent=1).replace("\n", "\r\n")
    Path("both.JSON").write_text(both, "utf-8-sig")
    Path("wide.json").write_text(both, "utf-16")
    Path("list.json").write_text("[2, 0]")
    save_tensor("named.pb", X, "x")
    Path("test_data_set_0").mkdir()
    for name, x in {"input_0": X, "input_1": IDS, "output_0": X}.items():
        save_tensor(f"test_data_set_0/{name}.pb", x)


def run(cli, *sources, model="modèle à moi.onnx"):
    return cli("run", model, *(f"--inputs={source}" for source in sources), "-o", "sortie é.npz")


@pytest.mark.parametrize(
    "sources",
    [
        ["both.npz"],
        ["both.JSON"],
        ["wide.json"],
        ["x.npy", "ids.npy"],
        ["ids=list.json", "x=données 1.npy"],
        ["named.pb", "ids.npy"],
        ["x=bare.npz", "a=b/ids.npy"],
        ["test_data_set_0"],
        ["a=b"],
    ],
    ids=str,
)
def test_every_form_gives_the_same_result(cli, sources):
    assert run(cli, *sources)[0] == 0
    assert_same_bits(np.load("sortie é.npz")["y"], f32(-3, 0.1))


@pytest.mark.parametrize("source", ["données 1.npy", "bare.npz"])
def test_a_sole_input_needs_no_name(cli, source):
    onnx.save(parse("(float[n] v) => (y) { y = Identity(v) }"), "one.onnx")
    assert run(cli, source, model="one.onnx")[0] == 0
    assert_same_bits(np.load("sortie é.npz")["y"], X.astype(np.float32))


def test_bfloat16_survives_numpy_save(cli):
    onnx.save(parse("(bfloat16[n] v) => (y) { y = Identity(v) }"), "one.onnx")
    np.save("v.npy", X.astype(ml_dtypes.bfloat16))
    assert run(cli, "v.npy", model="one.onnx")[0] == 0
    assert_same_bits(np.load("sortie é.npz")["y"], fl.round(X, "bf16"))


def test_a_repeated_name_starts_a_batch(cli):
    sources = "--inputs=x.npy", "--inputs=ids.npy", "--inputs=both.npz"
    assert cli("verify", "modèle à moi.onnx", *sources)[1].count("passed") == 3
    assert "given twice" in cli("run", "modèle à moi.onnx", *sources)[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("données 1.npy", None, "does not say which input it is; write --inputs NAME="),
        ("positional.npz", None, "unknown input 'arr_0'; use one of: x, ids"),
        ("x=both.npz", None, "holds 2 arrays"),
        ("x.npy", None, "no value for ids"),
        ("absent.csv", None, "absent.csv: No such file"),
        ("t.csv", "1,2", "must end in .npz, .npy, .json, .pb"),
        ("t.npy", "1,2", "NumPy did not write it"),
        ("t.pb", "", "holds no tensor"),
        ("t.json", '{"ids": [0.5]}', "'ids' holds 0.5, which the model's int64 cannot"),
        ("t.json", '{"ids": [NaN]}', "'ids' holds nan"),
        ("t.json", '{"x": [16777217]}', "holds 16777217, which the model's float32 cannot"),
        ("t.json", '{"x": [1e39]}', "holds 1e+39"),
        ("t.json", '{"x": [[1], [1, 2]]}', "the rows of x differ in length"),
        ("t.json", '{"x": [1, null]}', "x holds null"),
        ("t.json", '{"x": [1, "2"]}', 'x holds "2"'),
        ("t.json", '{"x": ["1"]}', "holds text, but the model takes float32"),
        ("t.json", '{"x": [1], "x": [2]}', "'x' is given 2 times"),
        ("t.json", '{"x": [1,]}', "line 1 column"),
        pytest.param("t.json", "[" * 100_000, "t.json cannot be read", id="deep"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_named(cli, name, content, message):
    if content is not None:
        Path(name).write_text(content)
    status, _, errors = run(cli, name)
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors


VALUES = np.array([[0.5, -2, 3], [96, 0, -0.0]])
E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16


def widening(dtype):
    onnx.save(parse(f"({dtype}[n, 3] v) => (y) {{ y = Cast<to = 1>(v) }}"), "one.onnx")


def save_as(name, x):
    if name.endswith(".safetensors"):
        safetensors.numpy.save_file({"v": x}, name)
    elif name.endswith(".bin"):
        x.tofile(name)
    else:
        np.savez(name, v=x) if name.endswith(".npz") else np.save(name, x)


@pytest.mark.parametrize(
    ("declared", "source", "x"),
    [
        ("float", "v.npy", VALUES.astype(BF16)),
        ("float16", "v.npz", VALUES.astype(BF16)),
        ("float", "v.npy", VALUES.astype(E5M2)),
        ("float8e5m2", "v.npz", np.asfortranarray(VALUES.astype(E5M2))),
        ("float8e4m3fn", "v.npy", VALUES.astype(E4M3)),
        ("float", "v.npy:e4m3", VALUES.astype(E4M3)),
        ("float", "v.safetensors", VALUES.astype(E4M3)),
        ("bfloat16", "v.safetensors", VALUES.astype(BF16)),
        ("float", "v.bf16.npy", VALUES.astype(BF16).view(np.uint16)),
        ("float", "v.npz:float16", VALUES.astype(np.float16).view(np.int16)),
        ("float", "v.bin", VALUES.astype(np.float32)),
        ("float", "v.bin:bf16", VALUES.astype(BF16)),
        ("float", "v.E4M3.bin", VALUES.astype(E4M3)),
    ],
    ids=lambda x: x if isinstance(x, str) else x.dtype.name,
)
@pytest.mark.filterwarnings("error")
def test_narrow_floats_load_as_what_they_are(cli, declared, source, x):
    widening(declared)
    save_as(source.partition(":")[0], x)
    assert run(cli, source, model="one.onnx")[0] == 0
    assert_same_bits(np.load("sortie é.npz")["y"], VALUES.astype(np.float32))


@pytest.mark.parametrize(
    ("declared", "x", "message", "expected"),
    [
        ("bfloat16", VALUES.astype(BF16).view(np.uint16), "read as the bits of bfloat16", VALUES),
        ("float8e4m3fn", VALUES.astype(E4M3).view(np.uint8), "the bits of float8_e4m3fn", VALUES),
        ("float", np.int64([[1, 2, 3]]), "read as values of float32", [[1, 2, 3]]),
    ],
)
def test_integers_for_a_float_input_are_pointed_out(cli, declared, x, message, expected):
    widening(declared)
    np.save("v.npy", x)
    with pytest.warns(UserWarning, match=message):
        assert run(cli, "v.npy", model="one.onnx")[0] == 0
    assert_same_bits(np.load("sortie é.npz")["y"], np.float32(expected))


@pytest.mark.parametrize(
    ("source", "x", "message"),
    [
        ("v.npy", np.uint16([[1, 2, 3]]), "write v.npy:uint16 if these are values"),
        ("v.safetensors", np.uint8([[1, 2, 3]]), "as in v.safetensors:e4m3"),
        ("v.npy", VALUES.astype(E4M3), "has bits without a dtype"),
        ("v.npy:bf16", np.uint8([[1, 2, 3]]), "elements of 8 bits, so they cannot be"),
        ("v.bin", np.float16([1, 2, 3]), "6 bytes, which is no whole number of float32s"),
        ("v.bin", np.float32([1, 2]), "2 elements of float32, but the model takes ('n', 3)"),
    ],
)
def test_bits_that_could_be_anything_are_refused(cli, source, x, message):
    widening("float")
    save_as(source.partition(":")[0], x)
    status, _, errors = run(cli, source, model="one.onnx")
    assert (status, message in errors) == (2, True), errors


@pytest.mark.filterwarnings("error")
def test_integers_can_be_declared_values(cli):
    widening("bfloat16")
    np.save("v.npy", np.uint16([[1, 2, 3]]))
    assert run(cli, "v.npy:uint16", model="one.onnx")[0] == 0
    assert np.load("sortie é.npz")["y"].tolist() == [[1, 2, 3]]


def test_weights_in_a_folder_are_no_inputs(cli):
    Path("a=b/weights.bin").write_bytes(b"1234")
    assert run(cli, "a=b")[0] == 0
