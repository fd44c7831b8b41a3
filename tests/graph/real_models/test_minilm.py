import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest

import fakelowp as fl
from fakelowp.debug.tune.mixed_precision import to_mixed_precision
from fakelowp.testing import assert_same_bits

from support.models import op_types, padded_tokens, run

pytestmark = pytest.mark.download


def test_it_becomes_one_node(minilm):
    offloaded = fl.offload(minilm, strict=True)
    onnx.checker.check_model(offloaded, full_check=True)
    assert op_types(offloaded) == ["Onnxifi"]


@pytest.mark.parametrize(
    ("profile", "tolerance"),
    [
        ("fp32", 1e-4),
        ("fp16-acc32", 0.05),
        ("bf16-acc32", 0.2),
        ("h100-fp16", 0.05),
        ("mi300x-bf16", 0.2),
    ],
)
def test_native_equals_reference_and_is_near_onnxruntime(minilm, profile, tolerance):
    feeds, offloaded = padded_tokens(), fl.offload(minilm, profile=profile)
    (native,) = fl.Session(offloaded).run(None, feeds)
    assert_same_bits(native, fl.Session(offloaded, backend="reference").run(None, feeds)[0])
    assert abs(native - onnxruntime.InferenceSession(minilm).run(None, feeds)[0]).max() < tolerance


def test_without_saturating_constants_it_is_all_nan_and_inconclusive(minilm):
    profile = dataclasses.replace(fl.get_profile("fp16-acc32"), saturate_constants=False)
    assert fl.verify(minilm, padded_tokens(), profile=profile).status == "inconclusive"


@pytest.mark.parametrize("profile", ["ieee", "fp16-acc32"])
def test_the_int8_model_is_as_near_float32_as_in_onnxruntime(minilm, profile):
    """One flipped code changes all later ones, so only the size of the error can be compared."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    feeds = padded_tokens()
    exact, theirs = (onnxruntime.InferenceSession(p).run(None, feeds)[0] for p in (minilm, path))
    ours = run(path, feeds, profile=profile, strict=True)
    assert abs(ours - exact).mean() < 1.1 * abs(theirs - exact).mean()


@pytest.fixture(scope="module")
def in_fp16(minilm, tmp_path_factory):
    """As onnxruntime's converter makes it, with float32 inputs and outputs."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = tmp_path_factory.mktemp("minilm") / "fp16.onnx"
    onnx.save(convert_float_to_float16(onnx.load(minilm), keep_io_types=True), path)
    return path


def test_the_fp16_model_runs_as_declared(minilm, in_fp16):
    feeds = padded_tokens()
    y = run(in_fp16, feeds, profile="h100", strict=True)
    assert_same_bits(run(in_fp16, feeds, profile="h100-fp16"), y)
    assert abs(y - onnxruntime.InferenceSession(minilm).run(None, feeds)[0]).max() < 0.02
    assert fl.diff(in_fp16, feeds, profile="h100").ok


def test_module_paths_select_nodes_of_the_fp16_model(in_fp16, cli, tmp_path):
    feeds, kept = padded_tokens(), ["encoder.layer.0", "*.LayerNorm"]
    session = fl.Session(in_fp16, profile="h100", keep_fp32=kept)
    assert {name.split("/")[2] for name in session.fp32_nodes if "LayerNorm" not in name} == {
        "layer.0"
    }
    np.savez(tmp_path / "in.npz", **feeds)
    options = "--profile", "h100", "--keep-fp32", kept[0], "--keep-fp32", kept[1]
    files = "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"
    assert cli("run", in_fp16, *options, *files)[0] == 0
    (y,) = session.run(None, feeds)
    assert_same_bits(np.load(tmp_path / "out.npz")["last_hidden_state"], y)
    mixed = to_mixed_precision(in_fp16, fl.get_profile("h100"), session.fp32_nodes)
    assert_same_bits(run(mixed, feeds, profile="h100"), y)


def test_command_line(minilm, cli, tmp_path):
    status, output, _ = cli("verify", minilm, "--dim", "sequence_length=8")
    assert (status, "3 examples, 18,432 values agreed" in output) == (0, True)
    np.savez(tmp_path / "in.npz", **padded_tokens())
    assert cli("run", minilm, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")[0] == 0
    expected = fl.Session(minilm).run(None, padded_tokens())[0]
    assert_same_bits(np.load(tmp_path / "out.npz")["last_hidden_state"], expected)
