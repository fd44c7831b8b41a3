"""Two published text-to-speech models, with no node on the host, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx.helper import make_tensor_value_info

import fakelowp as fl

from support.models import f32

pytestmark = pytest.mark.download

FLOAT = onnx.TensorProto.FLOAT
KOKORO_GENERATOR = "/decoder/decoder/generator/"


def relative_error(found, wanted):
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_a_piper_voice():
    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    text = {"input": np.int64([[1, 0, 20, 0, 59, 0, 2]]), "input_lengths": np.int64([7])}
    without_noise, with_noise = (text | {"scales": f32(noise, 1, noise)} for noise in (0, 0.7))
    session = fl.Session(path, profile="fp32", strict=True)
    (wanted,) = onnxruntime.InferenceSession(path).run(None, without_noise)
    assert relative_error(session.run(None, without_noise)[0], wanted) < 1e-4

    takes = [session.run(None, with_noise, state=fl.TrainingState(seed))[0] for seed in (1, 1, 2)]
    assert takes[0].tobytes() == takes[1].tobytes() != takes[2].tobytes()


def test_kokoro():
    """Two steps magnify the last bit: a sine of thousands of radians, and the phase of STFT bins
    that hold only rounding noise. So onnxruntime goes on from our values before each."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    feeds = {
        "input_ids": np.int64([[0, 50, 83, 0]]),
        "style": np.zeros((1, 256), np.float32),
        "speed": f32(2),
    }
    model = onnx.load(path)
    cuts = [KOKORO_GENERATOR + name for name in ("m_source/l_sin_gen/Resize_1", "STFT")]
    names = []
    for node in model.graph.node:
        if node.name in cuts:
            names.append(node.output[0])
            node.output[0] += "/theirs"
            model.graph.input.append(make_tensor_value_info(names[-1], FLOAT, None))
            model.graph.output.append(make_tensor_value_info(node.output[0], FLOAT, None))

    ours = fl.Session(path, profile="fp32", strict=True, intermediates=names).run(None, feeds)
    in_parts = onnxruntime.InferenceSession(model.SerializeToString())
    theirs = in_parts.run(None, feeds | dict(zip(names, ours[1:], strict=True)))
    errors = list(map(relative_error, ours, theirs))
    assert len(errors) == 3
    assert max(errors) < 1e-4, errors
