"""A transformer block under npu.toml, against a NumPy model of the chip that uses no fakelowp."""

from pathlib import Path

import numpy as np
import onnx
from ml_dtypes import bfloat16

import fakelowp as fl

TOKENS, WIDTH, HEADS, HIDDEN = 75, 96, 4, 200
LANES, KEY_TILE, SEGMENTS = 16, 32, 32
EPSILON = np.float32(1e-5)

BLOCK = f"""
<ir_version: 11, opset_import: ["" : 24]>
block (float[1, {TOKENS}, {WIDTH}] x) => (float[1, {TOKENS}, {WIDTH}] y) {{
    normed = LayerNormalization(x, gain, offset)
    q = MatMul(normed, wq)
    k = MatMul(normed, wk)
    v = MatMul(normed, wv)
    heard = Attention<is_causal = 1, q_num_heads = {HEADS}, kv_num_heads = {HEADS}>(q, k, v)
    mixed = MatMul(heard, wo)
    half_way = Add(x, mixed)
    again = LayerNormalization(half_way, gain, offset)
    wide = MatMul(again, up)
    gated = Swish(wide)
    narrow = MatMul(gated, down)
    y = Add(half_way, narrow)
}}"""


def load(x):
    return x.astype(np.float16).astype(np.float32)


def store(x):
    """fp16 lacks the low 13 bits of a float32."""
    truncated = (x.view(np.uint32) >> 13 << 13).view(np.float32)
    return np.where(np.abs(x) < 2**-14, x * 0, truncated)


def lane_sum(terms):
    lanes = np.zeros((*terms.shape[:-1], LANES), np.float32)
    for k in range(terms.shape[-1]):
        lanes[..., k % LANES] += terms[..., k]
    while lanes.shape[-1] > 1:
        lanes = lanes[..., 0::2] + lanes[..., 1::2]
    return lanes


def product(a, b):
    """A product of two fp16 values is exact in float32."""
    return lane_sum(a[..., :, None, :] * b.mT[..., None, :, :])[..., 0]


def exp(x):
    table = load(2 ** np.linspace(0, 1, SEGMENTS + 1))
    t = np.maximum(x * np.float32(1.442695), -200)
    position = (t - np.floor(t)) * SEGMENTS
    segment = np.minimum(np.floor(position), SEGMENTS - 1)
    left, right = table[segment.astype(int)], table[segment.astype(int) + 1]
    return np.ldexp(left + (position - segment) * (right - left), np.floor(t).astype(np.int32))


def rsqrt(x):
    y = (1 / np.sqrt(x)).astype(bfloat16).astype(np.float32)
    return y * (1.5 - 0.5 * x * y * y)


def layer_norm(x, gain, offset):
    share = 1 / np.float32(x.shape[-1])
    mean = lane_sum(x) * share
    variance = np.maximum(lane_sum(x * x) * share - mean * mean, 0)
    return store((x - mean) * rsqrt(variance + EPSILON) * gain + offset)


def attention(q, k, v):
    q, k, v = (x.reshape(TOKENS, HEADS, -1).swapaxes(0, 1) for x in (q, k, v))
    scores = product(q, k.mT) * np.float32(q.shape[-1] ** -0.5)
    scores = np.where(np.tri(TOKENS, dtype=bool), scores, -np.inf)
    top, total, output = np.float32(-np.inf), np.float32(0), np.float32(0)
    for first in range(0, TOKENS, KEY_TILE):
        tile = slice(first, first + KEY_TILE)
        before, top = top, np.maximum(top, scores[..., tile].max(-1, keepdims=True))
        powers, shrink = exp(scores[..., tile] - top), exp(before - top)
        total = total * shrink + lane_sum(powers)
        output = output * shrink + product(store(powers), v[:, tile])
    return store(output * (1 / total)).swapaxes(0, 1).reshape(1, TOKENS, WIDTH)


def block_in_numpy(x, weights):
    x, w = load(x), {name: load(value) for name, value in weights.items()}
    normed = layer_norm(x, w["gain"], w["offset"])
    heard = attention(*(store(product(normed, w[name])) for name in ("wq", "wk", "wv")))
    half_way = store(x + store(product(heard, w["wo"])))
    wide = store(product(layer_norm(half_way, w["gain"], w["offset"]), w["up"]))
    gated = store(wide * (1 / (1 + exp(-wide))))
    return store(half_way + store(product(gated, w["down"])))


def random_block(seed=0):
    """The model, its weights, and an input."""
    rng = np.random.default_rng(seed)
    shapes = dict.fromkeys(["wq", "wk", "wv", "wo"], (WIDTH, WIDTH))
    shapes |= {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "gain": WIDTH, "offset": WIDTH}
    weights = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    weights["gain"] += 1
    model = onnx.parser.parse_model(BLOCK)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model, weights, 2 + rng.standard_normal((1, TOKENS, WIDTH), np.float32)


def main():
    model, weights, x = random_block()
    expected = block_in_numpy(x, weights).view(np.uint32)
    for profile in fl.get_profile(Path(__file__).with_suffix(".toml")), "fp16-acc32":
        (y,) = fl.Session(model, profile=profile, strict=True).run(None, {"x": x})
        print(f"{profile}: {(y.view(np.uint32) != expected).sum():,} of {y.size:,} values differ")


if __name__ == "__main__":
    main()
