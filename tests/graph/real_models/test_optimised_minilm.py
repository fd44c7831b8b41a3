"""MiniLM as onnxruntime's optimisers and quantisers leave it."""

import numpy as np
import onnx
import onnxruntime
import pytest

import fakelowp as fl
from fakelowp.graph.io.loading import load_model

from support.models import padded_tokens, run

pytestmark = pytest.mark.download


def in_onnxruntime(path, level="DISABLE_ALL", save_to=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    options.optimized_model_filepath = str(save_to)
    return onnxruntime.InferenceSession(path, options).run(None, padded_tokens())[0]


def run_strictly(path, operators, profile="fp32"):
    """Also checks that the tool wrote these operators, and that every value has a type."""
    graph = load_model(path).graph
    assert {node.op_type for node in graph if node.domain} == set(operators.split())
    assert all(y.dtype for node in graph for y in node.outputs if y.name)
    return run(path, padded_tokens(), profile=profile, strict=True)


def assert_as_near_float32(minilm, ours, theirs):
    """One flipped code changes all later ones, so only the size of the error can be compared."""
    exact = in_onnxruntime(minilm)
    assert abs(ours - exact).mean() < 1.1 * abs(theirs - exact).mean()


@pytest.fixture(scope="module")
def optimised(minilm, tmp_path_factory):
    from onnxruntime.transformers.optimizer import optimize_model

    path = tmp_path_factory.mktemp("minilm") / "optimised.onnx"
    optimize_model(minilm, "bert", 12, 384, opt_level=0).save_model_to_file(str(path))
    return path


def test_the_transformer_optimisers_model(optimised):
    y = run_strictly(optimised, "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu")
    assert abs(y - in_onnxruntime(optimised)).max() < 1e-4
    assert fl.diff(optimised, padded_tokens(), profile="fp16-acc32").ok


def test_that_model_quantised(minilm, optimised, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    path, options = tmp_path / "int8.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(optimised, path, reduce_range=True, extra_options=options)
    y = run_strictly(path, "QEmbedLayerNormalization QAttention SkipLayerNormalization BiasGelu")
    assert_as_near_float32(minilm, y, in_onnxruntime(path))


def test_a_sessions_optimised_model(minilm, tmp_path):
    wanted = in_onnxruntime(minilm, "ENABLE_EXTENDED", path := tmp_path / "extended.onnx")
    assert abs(run_strictly(path, "FusedMatMul BiasGelu") - wanted).max() < 1e-4


def test_a_sessions_optimised_int8_model(minilm, tmp_path):
    from huggingface_hub import hf_hub_download

    int8 = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    wanted = in_onnxruntime(int8, "ENABLE_EXTENDED", path := tmp_path / "extended.onnx")
    y = run_strictly(path, "FusedMatMul Gelu DynamicQuantizeMatMul MatMulIntegerToFloat")
    assert_as_near_float32(minilm, y, wanted)


def test_the_4_bit_model(minilm, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # The tool declares opset 21 for a 4-bit table, but converts no node to it.
    model = onnx.version_converter.convert_version(onnx.load(minilm), 21)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path := tmp_path / "4-bit.onnx")
    y = run_strictly(path, "MatMulNBits GatherBlockQuantized")
    np.testing.assert_allclose(y, in_onnxruntime(path), atol=1e-4)
