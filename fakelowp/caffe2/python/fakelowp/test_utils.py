"""Helpers that Caffe2's fakelowp tests import."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import FP16
from fakelowp.caffe2._engine.blobs import Message

_TRUE_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "Gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
}


def print_test_debug_info(testname: str, items_dict: Mapping[Any, Any]) -> None:
    np.set_printoptions(threshold=sys.maxsize)
    for key, value in items_dict.items():
        print(key, value)
    lines = (f"{key}\n{value}\n" for key, value in items_dict.items())
    Path(f"debug_operator_onnxifi_{testname}.txt").write_text("".join(lines), encoding="utf-8")


def print_net(net: Message) -> None:
    lines = [f"Input: {name}" for name in net.external_input]
    lines += [f"Output: {name}" for name in net.external_output]
    for op in net.op:
        lines += [
            f"Op {op.type}",
            *(f"  input: {n}" for n in op.input),
            *(f"  output: {n}" for n in op.output),
        ]
    print(*lines, sep="\n")


@np.errstate(over="ignore")
def compute_ulp_error(opname: str, xvec: Any, y_nnpi: Any) -> Array:
    """The signed error of `y_nnpi`, in fp16 steps at the true value."""
    true = _TRUE_FUNCTIONS.get(opname, np.asarray)(np.asarray(xvec, np.float64))
    exponent = np.frexp(np.maximum(np.abs(true), FP16.smallest_normal))[1] - 1
    return np.asarray((y_nnpi - true) / np.ldexp(FP16.eps, exponent))
