"""Every kernel against its own machine code, in each dtype and on each route."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from support.torch_cuda.cases import CASES, UNARY, VIEWS, digest
from support.torch_cuda.routes import run_node, through_torch

torch = pytest.importorskip("torch")
F = torch.nn.functional

# A digest of each case's output with NVIDIA's table, and then with the synthetic one if it differs.
RECORDED = json.loads(Path(__file__).with_name("interpreted.json").read_text())


def _norm(function):
    def normalized(x, *parameters, has):
        named = {{"w": "weight", "b": "bias"}[k]: p for k, p in zip(has, parameters, strict=True)}
        return function(x, x.shape[-1:], eps=1e-5, **named)

    return normalized


# Each takes the inputs, and then the case's option if it has one.
IN_TORCH = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "glu": lambda a, b: F.glu(torch.cat([a, b])),
    "clamp_min": lambda x: x.clamp_min(0),
    "add_alpha": lambda a, b, alpha: a.add(b, alpha=alpha),
    "sub_alpha": lambda a, b, alpha: a.clone().sub_(b, alpha=alpha),
    "add_number": torch.add,
    "mul_number": torch.mul,
    "div_number": lambda x, number: x / number,
    "pow_number": torch.pow,
    "number_pow": lambda x, number: number**x,
    "softplus_beta": lambda x, beta: F.softplus(x, beta, threshold=40),
    "layer_norm": lambda *inputs: _norm(F.layer_norm)(*inputs[:-1], has=inputs[-1]),
    "rms_norm": lambda *inputs: _norm(F.rms_norm)(*inputs[:-1], has=inputs[-1]),
    "norm": lambda x, axes: torch.linalg.vector_norm(x, 2, axes),
    "norm1": lambda x, axes: torch.linalg.vector_norm(x, 1, axes),
    "sum_in_f32": lambda x, axes: x.sum(axes, dtype=torch.float32),
}
NOT_ONE_NODE = "rsqrt", "mish", "hardsigmoid", "relu6", "clamp_min", "expm1", "log1p"
IN_ONNX = {
    **{op: op.title() for op in UNARY if op not in NOT_ONE_NODE},
    "silu": "Swish", "gelu_tanh": "Gelu", "leaky_relu": "LeakyRelu", "hardswish": "HardSwish",
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "pow_number": "Pow",
    "softmax": "Softmax", "log_softmax": "LogSoftmax", "layer_norm": "LayerNormalization",
    "rms_norm": "RMSNormalization", "mean": "ReduceMean", "sum": "ReduceSum", "norm": "ReduceL2",
    "cumsum": "CumSum",
}  # fmt: skip


def in_torch(case, profile):
    function = IN_TORCH.get(case.op) or getattr(torch, case.op, None) or getattr(F, case.op)
    options = [] if case.option is None else [case.option]

    def called(x, *others):
        return function(VIEWS[case.view](x), *others, *options)

    return through_torch(called, case.inputs(), profile)


def has_node(case):
    lacks_weight = case.op == "layer_norm" and "w" not in case.option
    return case.op in IN_ONNX and not case.view and not lacks_weight


def in_onnx(case, profile, backend):
    op_type, constants, attributes = IN_ONNX[case.op], [], {}
    if case.op == "gelu_tanh":
        attributes = {"approximate": "tanh"}
    elif "softmax" in case.op:
        attributes = {"axis": case.option}
    elif case.op == "pow_number":
        constants = [np.float32(case.option)]
    elif op_type.startswith(("Reduce", "CumSum")):
        constants = [np.int64(case.option)]
    return run_node(op_type, case.inputs(), constants, profile, backend, **attributes)


def check(case, profile, expected):
    assert digest(in_torch(case, profile)) == expected
    if has_node(case):
        assert digest(in_onnx(case, profile, "native")) == expected
    if has_node(case) and math.prod(case.shape) < 2000:
        assert digest(in_onnx(case, profile, "reference")) == expected


@pytest.mark.parametrize("case", CASES, ids=str)
def test_with_the_synthetic_table(case, synthetic_mufu):
    check(case, "torch-a100", RECORDED[str(case)].split()[-1])


@pytest.mark.parametrize("case", [case for case in CASES if " " in RECORDED[str(case)]], ids=str)
def test_with_nvidias_table(case, real_mufu):
    check(case, "torch-h100", RECORDED[str(case)].split()[0])
