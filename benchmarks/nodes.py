"""Single operators and small graphs, beside onnxruntime."""

import tempfile
from collections.abc import Iterator

import onnx

from benchmarks.harness import Race, normal
from benchmarks.models import runner

HEADER = '<ir_version: 10, opset_import: ["" : 23]> graph'
TINY_NODES = 200


def race(name: str, nodes: str, x: tuple[int, ...], **weights: int) -> Race:
    """`nodes` lead from x to y. Each of `weights` is a constant vector of that length."""
    model = onnx.parser.parse_model(
        f"{HEADER} (float{list(x)} x) => (float[{','.join('?' * len(x))}] y) {{{nodes}}}"
    )
    for weight, length in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(length), weight))
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        ours, peer = (
            runner(engine, file.name, {"x": normal(*x)}) for engine in ("fp16-acc32", "onnxruntime")
        )
    return Race(name, ours, "onnxruntime float32", peer)


def tiny_chain() -> str:
    names = ["x", *(f"v{i}" for i in range(1, TINY_NODES)), "y"]
    steps = ["Add({}, w)", "Relu({})", "Mul({}, w)", "Tanh({})"]
    return " ".join(
        f"{names[i + 1]} = {steps[i % len(steps)].format(names[i])}" for i in range(TINY_NODES)
    )


def races() -> Iterator[Race]:
    layer_norm = "y = LayerNormalization(x, scale, bias)"
    yield race("LayerNormalization 1024x768", layer_norm, (1024, 768), scale=768, bias=768)
    yield race("Gelu 1024x3072", "y = Gelu(x)", (1024, 3072))
    yield race("Softmax 4096x512", "y = Softmax(x)", (4096, 512))
    yield race(f"{TINY_NODES} tiny nodes", tiny_chain(), (4, 8), w=8)
    attention = "y = Attention<is_causal = 1>(x, x, x)"
    yield race("Causal Attention, 8 heads of 64, 512 keys", attention, (1, 8, 512, 64))
    stft = """step = Constant<value_int = 160>() last = Constant<value_ints = [-1]>()
        bins = STFT(x, step, window) y = ReduceSumSquare<keepdims = 0>(bins, last)"""
    yield race("Spectrogram of 30 s, frames of 400", stft, (1, 480_000, 1), window=400)
    yield race("DFT 64x4096", "y = DFT(x)", (64, 4096, 2))
