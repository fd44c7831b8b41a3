"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx

import fakelowp as fl


def parse(text, opset=21, domains=(), **constants):
    """Each node is named after its first output."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    return model


def op_types(model):
    return [node.op_type for node in model.graph.node]


def f32(*values):
    return np.array(values, np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def mlp():
    return parse(
        "(float[n, 24] x) => (float[n, 5] y) { h = MatMul(x, w) r = Relu(h) y = Gemm(r, v, b) }",
        w=normal(24, 40),
        v=normal(40, 5),
        b=normal(5),
    )


def padded_tokens(batch=2, length=16):
    mask = np.ones((batch, length), np.int64)
    mask[-1, length // 2 + 1 :] = 0
    ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def rms_norm(dtype):
    """Spelt out, with a node that only moves data between the squares and their mean."""
    return parse(f"""({dtype}[1, 4] x) => ({dtype}[1, 4] y) {{
        s = Mul(x, x)  t = Transpose(s)  m = ReduceMean(t)  r = Sqrt(m)  y = Div(x, r) }}""")


def run(model, feeds, **options):
    """The model's one output."""
    (y,) = fl.Session(model, **options).run(None, feeds)
    return y
