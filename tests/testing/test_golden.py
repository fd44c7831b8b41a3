import hashlib
import json
import os
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fakelowp as fl
from fakelowp.testing import Golden, GoldenFileError

from support.backends import Toy
from support.models import mlp, normal, parse
from support.processes import run_python

FEEDS = {"x": normal(3, 24)}
SMALL = Golden.record(parse("(float[2] x) => (float[2] y) { y = Exp(x) }"), {"x": normal(2)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "case.golden"


def with_manifest(change):
    """A file whose manifest was changed by someone who also mended its checksum."""
    magic, line, _, payload = SMALL.to_bytes().split(b"\n", 3)
    change(manifest := json.loads(line))
    line = json.dumps(manifest).encode() + b"\n"
    return b"".join([magic, b"\n", line, hashlib.sha256(line).hexdigest().encode(), b"\n", payload])


@pytest.mark.parametrize(
    "dtype",
    [
        np.float32,
        np.float64,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.int4,
        np.uint64,
        np.complex64,
    ],
)
def test_every_bit_survives(dtype, path, rng):
    bits = np.full(6 * np.dtype(dtype).itemsize, 0xFF, np.uint8)
    bits[:: np.dtype(dtype).itemsize] = rng.integers(0, 256, 6)
    x = bits.view(dtype).reshape(2, 3)
    arrays = {"plain": x, "transposed": x.T, "0-d": x[0, 0, ...], "empty é": x[:0]}
    replace(SMALL, inputs=arrays).save(path)
    for name, found in Golden.load(path).inputs.items():
        assert (found.dtype, found.shape, found.tobytes()) == (
            x.dtype,
            arrays[name].shape,
            arrays[name].tobytes(),
        )


def test_the_same_content_gives_the_same_bytes(path):
    Golden.record(mlp(), FEEDS).save(path)
    written = path.stat().st_ino
    Golden.record(mlp(), {"x": np.asfortranarray(FEEDS["x"])}, backend="reference").save(path)
    assert path.stat().st_ino == written
    assert Golden.load(path).to_bytes() == path.read_bytes()


def test_a_case_replays_with_its_own_settings(path, tmp_path, backend):
    onnx.save(
        fl.offload(mlp(), profile="bf16-acc16", keep_fp32=["h"]),
        model := tmp_path / "m.onnx",
        save_as_external_data=True,
        location="w",
    )
    Golden.record(model, FEEDS).save(path)
    (tmp_path / "w").unlink()
    assert Golden.load(path).profile.name == "bf16-acc16"
    assert Golden.load(path).check(backend).ok


def test_every_truncation_and_every_changed_byte_is_refused(path):
    whole = SMALL.to_bytes()
    cuts = [whole[:n] for n in range(len(whole))]
    flips = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for content in *cuts, *flips, whole + b"\0", whole.replace(b"\n", b"\r\n"):
        path.write_bytes(content)
        with pytest.raises(GoldenFileError, match=r"case\.golden"):
            Golden.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=2), "format version 2.*upgrade"),
        (lambda m: m["arrays"][1].update(shape=[10**6, 10**6]), "the limit is 2,147,483,648"),
        (lambda m: m["arrays"][1].update(shape=[-1]), "impossible"),
        (lambda m: m["arrays"][1].update(dtype="object"), "damaged"),
        (lambda m: m.update(padding="x" * 2**22), "manifest would take"),
    ],
)
def test_impossible_manifests(change, message, path):
    path.write_bytes(with_manifest(change))
    with pytest.raises(GoldenFileError, match=message):
        Golden.load(path)


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=3), x, max_size=2),
)


@given(
    st.sampled_from(["kind", "profile", "settings", "arrays", "section", "name", "dtype", "shape"]),
    JSON,
)
def test_any_manifest_loads_or_is_refused(path, key, value):
    path.write_bytes(
        with_manifest(lambda m: (m if key in m else m["arrays"][1]).update({key: value}))
    )
    try:
        outputs = Golden.load(path).outputs
    except GoldenFileError:
        return
    assert outputs["y"].tolist() == SMALL.outputs["y"].tolist()


def test_a_full_disk_leaves_the_old_file_whole(path):
    SMALL.save(path)
    output = run_python(f"""
        import dataclasses, resource, numpy as np
        from fakelowp.testing import Golden
        larger = dataclasses.replace(Golden.load({str(path)!r}), inputs={{"x": np.ones(9999)}})
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            larger.save({str(path)!r})
        except OSError as error:
            print(error.filename)
    """)
    assert output == str(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (SMALL.to_bytes(), [path.name])


def test_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "m.onnx")
    np.savez("in.npz", **FEEDS)
    assert (
        cli(
            "golden",
            "record",
            "m.onnx",
            "--inputs",
            "in.npz",
            "--profile",
            "fp32",
            "-o",
            "all/a.golden",
        )[0]
        == 0
    )
    assert "1 MatMul, 1 Relu, 1 Gemm\nprofile: fp32" in cli("golden", "show", "all/a.golden")[1]
    assert cli("golden", "check", "all", "--backend", "onnxruntime")[0] == 0

    assert cli("golden", "export", "all/a.golden", "-o", "bug")[0] == 0
    x, y = (
        onnx.numpy_helper.to_array(onnx.load_tensor(f"bug/test_data_set_0/{side}_0.pb"))
        for side in ("input", "output")
    )
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("bug/model.onnx").run(None, {"x": x})[0], y, atol=1e-4
    )

    faulty = "support.backends:reversing"
    assert cli("verify", "--op", "MatMul", "--backend", faulty, "--save", "all/b.golden")[0] == 1
    assert cli("golden", "check", "all")[:2] == (0, "2 files: 2 match, 0 differ, 0 bad\n")
    status, output, _ = cli("golden", "check", "all/b.golden", "--backend", faulty)
    assert (status, "1 of 1 elements differ" in output) == (1, True)

    (tmp_path / "all/c.golden").write_bytes(b"")
    status, _, errors = cli("golden", "check", "all")
    assert (status, "c.golden: it is not a golden file" in errors) == (2, True)
    assert cli("golden", "check", "bug")[0] == 2


def test_what_the_backend_did_not_run_is_said():
    assert not SMALL.check(Toy()).ok
    assert "on the host, not on toy-None: 'y' (Exp)" in str(SMALL.check(Toy()))
