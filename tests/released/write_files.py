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
from fakelowp.testing import Golden

FOLDER = Path(__file__).parent


class Case(NamedTuple):
    graph: str
    feeds: dict
    profile: str
    keep_fp32: tuple = ()

    @property
    def model(self):
        return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {self.graph}')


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
    for name, case in CASES.items():
        options = {"profile": case.profile, "keep_fp32": case.keep_fp32}
        Golden.record(case.model, case.feeds, **options).save(FOLDER / f"{name}.golden")
        onnx.save(fl.offload(case.model, **options), FOLDER / f"{name}.onnx")
    printed = subprocess.check_output([sys.executable, "-m", "fakelowp", "profiles", "h100-fp16"])
    (FOLDER / "h100-fp16.toml").write_bytes(printed)
    (FOLDER / "chip.toml").write_text(CHIP)
    product = CASES["product"]
    Golden.record(product.model, product.feeds, profile=FOLDER / "chip.toml").save(
        FOLDER / "chip.golden"
    )
