"""The recorded vectors of PyTorch's interpreted CUDA kernels, through PyTorch and through ONNX."""

import re
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import fakelowp as fl

from support.torch_cuda.routes import assert_same, run_node, through_torch
from support.vectors import ROOT

torch = pytest.importorskip("torch")
F = torch.nn.functional

# Each vector's function in PyTorch, and its ONNX node.
FUNCTIONS = {
    "exp": (torch.exp, "Exp", {}),
    "rsqrt": (torch.rsqrt, "Pow", {}),
    "tanh": (torch.tanh, "Tanh", {}),
    "erf": (torch.erf, "Erf", {}),
    "sin": (torch.sin, "Sin", {}),
    "cos": (torch.cos, "Cos", {}),
    "sigmoid": (torch.sigmoid, "Sigmoid", {}),
    "silu": (F.silu, "Swish", {}),
    "gelu_none": (F.gelu, "Gelu", {}),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), "Gelu", {"approximate": "tanh"}),
    "softmax": (lambda x: x.softmax(-1), "Softmax", {}),
    "mean": (lambda x: x.mean(-1), "ReduceMean", {"keepdims": 0}),
    "ln": (lambda x, g, b: F.layer_norm(x, g.shape, g, b), "LayerNormalization", {}),
    "rms": (lambda x, g: F.rms_norm(x, g.shape, g, 1e-5), "RMSNormalization", {}),
}
CONSTANTS = {"rsqrt": [np.float32(-0.5)], "mean": [np.int64([-1])]}
ARRAY_FUNCTIONS = {
    "tanh": fl.ops.tanh,
    "sigmoid": fl.ops.sigmoid,
    "silu": fl.ops.swish,
    "softmax": fl.ops.softmax,
    "ln": fl.ops.layer_norm,
}

load = cache(lambda name: dict(np.load(ROOT / "torch-cuda" / name)))


def vectors():
    if ROOT is None:
        return [pytest.param(None, None, marks=pytest.mark.skip("FAKELOWP_VECTORS is not set"))]
    files = sorted(path.name for path in (ROOT / "torch-cuda").glob("*.npz"))
    return [(file, key[:-2]) for file in files for key in load(file) if key.endswith(".x")]


@pytest.mark.parametrize(("file", "name"), vectors())
def test_vectors(real_mufu, file, name):
    kind = re.sub(r"(_f32|_bf16)?_?\d.*", "", name)
    function, op_type, attributes = FUNCTIONS[kind]
    dtype = ml_dtypes.bfloat16 if "bf16" in name else np.float32
    parts = {"ln": "xgb", "rms": "xg"}.get(kind, "x")
    inputs = [load(file)[f"{name}.{part}"].astype(dtype) for part in parts]
    expected, profile = load(file)[f"{name}.y"], "torch-a100" if "sm80" in file else "torch-h100"

    assert_same(through_torch(function, inputs, profile), expected)
    for backend in "native", "reference":
        constants = CONSTANTS.get(kind, [])
        assert_same(run_node(op_type, inputs, constants, profile, backend, **attributes), expected)
        if kind in ARRAY_FUNCTIONS:
            assert_same(ARRAY_FUNCTIONS[kind](*inputs, profile=profile, backend=backend), expected)
