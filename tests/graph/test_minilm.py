import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import op_types, padded_tokens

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


def test_command_line(minilm, cli, tmp_path):
    status, output, _ = cli("verify", minilm, "--dim", "sequence_length=8")
    assert (status, "3 examples, 18,432 values agreed" in output) == (0, True)
    np.savez(tmp_path / "in.npz", **padded_tokens())
    assert cli("run", minilm, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")[0] == 0
    expected = fl.Session(minilm).run(None, padded_tokens())[0]
    assert_same_bits(np.load(tmp_path / "out.npz")["last_hidden_state"], expected)
