"""Wrote the files beside it, under fakelowp 0.1.0. They stand for users' files: never replace them.

The tests take the models and their inputs from here.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import fakelowp as fl
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.caffe2.python import core, workspace
from fakelowp.caffe2.python.onnx.onnxifi import onnxifi_caffe2_net
from fakelowp.testing import Golden

FOLDER = Path(__file__).parent


class Case(NamedTuple):
    graph: str
    feeds: dict
    profile: str
    keep_fp32: tuple = ()
    domain: str = ""

    @property
    def model(self):
        opsets = '"" : 21' + f', "{self.domain}" : 1' * bool(self.domain)
        return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> g {self.graph}")


WAVE = np.sin(np.arange(80) ** 2).astype(np.float16).reshape(2, 40)

CASES = {
    "island": Case(
        """(float16[4] x) => (float16[4] y) {
            w = Cast<to = 1>(x)  s = Mul(w, w)  m = ReduceMean(s)  r = Sqrt(m)  n = Div(w, r)
            y = Cast<to = 10>(n) }""",
        {"x": np.float16([300, -300, 1, 7])},
        "h100-fp16",
    ),
    "epilogue": Case(
        """(int8[1, 8] a, int8[8, 2] b, float s) => (float[1, 2] y) {
            i = MatMulInteger(a, b)  f = Cast<to = 1>(i)  y = Mul(f, s) }""",
        {"a": np.int8([[127] * 8]), "b": np.int8([[127, 33]] * 8), "s": np.array(3e-4, "f4")},
        "fp16-acc32",
    ),
    "kept": Case(
        "(float16[3] x) => (float16[3] y) { s = Mul(x, x)  r = Sqrt(s)  y = Tanh(r) }",
        {"x": np.float16([3e-5, 0.3, 0.7])},
        "bf16-acc32",
        ("Mul", "Sqrt"),
    ),
    "product": Case(
        "(float16[2, 40] a) => (float16[2, 2] y) { t = Transpose(a)  y = MatMul(a, t) }",
        {"a": WAVE},
        "a100-bf16",
    ),
}


def wave(*shape):
    return np.sin(np.arange(1, 1 + np.prod(shape)) ** 2).astype(np.float32).reshape(shape)


def beside_the_host(inputs, nodes, feeds, domain=""):
    """`y` depends on nodes that 0.1.0 left to the host, and `n` is emulated."""
    graph = f"({inputs}) => (y, n) {{ {nodes}  n = Neg(x) }}"
    return Case(graph, feeds, "fp16-acc32", domain=domain)


# Only arithmetic that NumPy does alike on every CPU.
HOST_CASES = {
    # The Cast did not round first. The If's result was data, though it comes from a shape.
    "branch": beside_the_host(
        "float[7] x, bool c",
        """s = Shape(x)  size = Cast<to = 1>(s)
           b = If(c) <then_branch = t () => (float[1] p) { p = Sqrt(size) },
                      else_branch = e () => (float[1] q) { q = Neg(size) }>
           third = Div(b, size)  four_bits = Cast<to = 22>(x)  whole = Cast<to = 1>(four_bits)
           y = Concat<axis = 0>(third, whole)""",
        {"x": np.float32([2.9999, 1, 0, -1.9999, 3, 4, 5]), "c": np.array(True)},
    ),
    # Nothing but ONNX's evaluator has this one.
    "optimizer": beside_the_host(
        "float rate, int64 step, float[5] x",
        """y, velocity = ai.onnx.preview.training.Momentum
           <alpha = 0.9, beta = 0.1, norm_coefficient = 0.01, mode = "standard">
           (rate, step, x, x, x)""",
        {"rate": np.array(0.1, np.float32), "step": np.array(1), "x": wave(5)},
        "ai.onnx.preview.training",
    ),
}

CAFFE2_WEIGHTS, CAFFE2_INPUT = {"W": wave(3, 40), "B": wave(3)}, wave(2, 40)


def run_caffe2(net):
    for name, x in {**CAFFE2_WEIGHTS, "X": CAFFE2_INPUT}.items():
        workspace.FeedBlob(name, x)
    workspace.RunNetOnce(net)
    return workspace.FetchBlob("Y")


def write_caffe2_files():
    from fakelowp.caffe2._engine.goldens import record_operator

    fake = core.CreateOperator("Fp16FCAcc32NNPI", ["X", "W", "B"], "Y")
    record_operator(fake, [CAFFE2_INPUT, *CAFFE2_WEIGHTS.values()]).save(FOLDER / "caffe2.golden")

    core.GlobalInit(["caffe2", "--glow_global_fp16=1"])
    layers = [
        core.CreateOperator("FC", ["X", "W", "B"], "H"),
        core.CreateOperator("Sigmoid", "H", "Y"),
    ]
    net = caffe2_pb2.NetDef(
        name="net", op=layers, external_input=["X", "W", "B"], external_output=["Y"]
    )
    for name, x in CAFFE2_WEIGHTS.items():
        workspace.FeedBlob(name, x)
    net = onnxifi_caffe2_net(net, {"X": CAFFE2_INPUT.shape}, adjust_batch=False)
    (FOLDER / "caffe2.pb").write_bytes(net.SerializeToString())
    np.save(FOLDER / "caffe2.npy", run_caffe2(net))


# In format version 1, an exponent bias of 0 stood for the usual one.
CHIP = """format_version = 1
name = "chip"
storage = { exponent_bits = 5, mantissa_bits = 6, bias = 0 }
saturate = true
split_k = 2

[unit]
family = "chain"
input = "fp16"
accumulator = { exponent_bits = 8, mantissa_bits = 15, bias = 0 }
"""

if __name__ == "__main__":
    assert not hasattr(fl, "Rule"), "only fakelowp 0.1.0 writes format version 1"
    for name, case in (CASES | HOST_CASES).items():
        options = {"profile": case.profile, "keep_fp32": case.keep_fp32}
        Golden.record(case.model, case.feeds, **options).save(FOLDER / f"{name}.golden")
        onnx.save(fl.offload(case.model, **options), FOLDER / f"{name}.onnx")
    write_caffe2_files()
    printed = subprocess.check_output([sys.executable, "-m", "fakelowp", "profiles", "h100-fp16"])
    (FOLDER / "h100-fp16.toml").write_bytes(printed)
    (FOLDER / "chip.toml").write_text(CHIP)
    product = CASES["product"]
    Golden.record(product.model, product.feeds, profile=FOLDER / "chip.toml").save(
        FOLDER / "chip.golden"
    )
