"""Calls of PyTorch's CUDA kernels, whose outputs `tests/ops/torch_cuda/interpreted.json` records.

The kernels are those in the wheel of PyTorch 2.14.1. Their machine code for sm_90 was interpreted,
once with NVIDIA's MUFU table and once with the synthetic one of `support.mufu`. That for sm_80 gave
the same in the sample of the cases that was tried.
"""

import hashlib
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}
SPECIAL = [0, 1, 2, 3, 0.5, 20, 25, 88.5, 104, 105615, 1e-40, 2**-126, 3e38, np.inf, np.nan]

# They work on arrays and on tensors.
VIEWS = {
    "": lambda x: x,
    "T": lambda x: x.swapaxes(0, -1),
    "from1": lambda x: x[..., 1:],
    "row1": lambda x: x.reshape(-1)[1 : 1 - x.shape[-1]].reshape(-1, x.shape[-1]),
    "even": lambda x: x[..., ::2],
}


class Case(NamedTuple):
    """`option` is an axis, a Python number, or the parameters that a norm has."""

    op: str
    dtype: str
    shape: tuple = (1024,)
    option: object = None
    view: str = ""

    def __str__(self):
        parts = self.op, self.dtype, "x".join(map(str, self.shape)), self.option, self.view
        return " ".join(str(part) for part in parts if part not in (None, ""))

    def inputs(self):
        """Before the view is taken of the first."""
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        if self.op in ELEMENTWISE:
            arrays = [_any_floats(rng, *self.shape) for _ in range(ELEMENTWISE[self.op])]
        elif self.op in ("layer_norm", "rms_norm"):
            weights = [_moderate(rng, self.shape[-1:]) for _ in self.option]
            arrays = [_moderate(rng, self.shape) + 1, *weights]
        else:
            arrays = [_moderate(rng, self.shape)]
            if self.op in ("sum", "mean") and self.dtype != "f32":
                arrays[0] = _cancelling(rng, arrays[0], self.option)
        with np.errstate(over="ignore"):
            return [x.astype(np.float32).astype(DTYPES[self.dtype]) for x in arrays]


def _moderate(rng, shape):
    return (rng.random(shape) - rng.random(shape)) * 4


def _cancelling(rng, x, axes):
    """Large terms that cancel, so that a sum's order shows even in a 16-bit result."""
    axis = axes[-1]
    x = np.moveaxis(x * 2.0**-7, axis, -1)
    pairs = x.shape[-1] // 4
    x[..., :pairs] *= 2.0**20
    x[..., pairs : 2 * pairs] = -x[..., :pairs]
    return np.moveaxis(x[..., np.argsort(rng.random(x.shape[-1]))], -1, axis).copy()


def _any_floats(rng, count):
    x = np.ldexp(rng.random(count) * 2 - 1, rng.integers(-3, 8, count))
    x[::4] = np.ldexp(x[::4], rng.integers(-145, 121, count // 4))
    x[:256] = np.copysign(np.take(SPECIAL, rng.integers(0, len(SPECIAL), 256)), x[:256])
    return x


def digest(y):
    y = np.asarray(y).astype(np.float32)
    return hashlib.sha256(np.where(np.isnan(y), np.float32("nan"), y).tobytes()).hexdigest()[:10]


UNARY = [
    "exp", "log", "sin", "cos", "tanh", "erf", "sqrt", "rsqrt", "reciprocal", "sigmoid", "silu",
    "gelu", "gelu_tanh", "softplus", "mish", "elu", "leaky_relu", "relu", "hardswish",
    "hardsigmoid", "neg", "relu6", "clamp_min", "expm1", "log1p",
]  # fmt: skip
BINARY = ["add", "sub", "mul", "div", "pow", "fmod", "remainder", "glu"]
WITH_NUMBERS = {
    "add_number": [1e-5],
    "mul_number": [0.1767766952966369],
    "div_number": [0.7, 3, 5.656854249492381, 0.013],
    "pow_number": [2, 3, -2, 1.3, -7],
    "number_pow": [10000.0, 1.3],
    "softplus_beta": [1.7],
}
ELEMENTWISE = dict.fromkeys([*UNARY, *WITH_NUMBERS], 1) | dict.fromkeys(BINARY, 2)
ELEMENTWISE |= {"add_alpha": 2, "sub_alpha": 2, "addcmul": 3}

_SOFTMAX = [
    ((3, 1), -1), ((5, 13), -1), ((3, 128), -1), ((2, 1031), -1), ((1, 2049), -1), ((1, 9216), -1),
    ((1, 9224), -1), ((3, 9301), -1), ((1, 28680), -1), ((1, 49152), -1),
    ((2, 50, 7), 1), ((300, 5), 0), ((70, 64), 0), ((70, 65), 0),
]  # fmt: skip
_REDUCTIONS = [
    ((9, 5), [1], ""), ((20, 100), [1], ""), ((1, 576), [1], ""), ((7, 576), [1], ""),
    ((17, 128), [1], ""), ((9, 131), [1], ""), ((3, 4099), [1], ""), ((16, 8200), [1], ""),
    ((100, 24), [0], ""), ((300, 6), [0], ""), ((700, 33), [0], ""), ((3, 70, 8), [1], ""),
    ((6, 5, 40), [0, 2], ""), ((30, 50), [0, 1], ""), ((4, 3, 15, 15), [2, 3], ""),
    ((300, 8), [1], "T"), ((8, 300), [0], "T"), ((6, 5, 40), [0, 1], "T"),
    ((5, 257), [1], "from1"), ((200, 9), [0], "from1"), ((5, 400), [1], "even"),
    ((1, 140001), [1], ""), ((40000, 4), [0], ""),
]  # fmt: skip


def _cases():
    for dtype in DTYPES:
        yield from (Case(op, dtype) for op in [*UNARY, *BINARY, "addcmul"])
        yield from (Case(op, dtype, option=0.3) for op in ("add_alpha", "sub_alpha"))
        for op, numbers in WITH_NUMBERS.items():
            yield from (Case(op, dtype, option=number) for number in numbers)
        yield from (Case("softmax", dtype, *call) for call in _SOFTMAX)
        yield from (Case("log_softmax", dtype, *call) for call in _SOFTMAX[1::2])
        for length in 1, 4, 30, 164, 384, 516, 1030, 1540:
            yield Case("layer_norm", dtype, (3, length), "wb")
            yield Case("rms_norm", dtype, (3, length), "w")
        for length in 40, 41:
            yield from (Case("layer_norm", dtype, (3, length), has) for has in ("", "w"))
        yield from (Case("mean", dtype, *call) for call in _REDUCTIONS)
        yield from (Case("sum", dtype, *call) for call in _REDUCTIONS[1:-2:2])
        yield from (Case("norm", dtype, *call) for call in _REDUCTIONS[3:9])
        for shape, axis in ((3, 300), 1), ((40, 70), 1), ((1100, 3), 1), ((50, 4), 0):
            yield Case("cumsum", dtype, shape, axis)
    yield Case("softmax", "f32", (2, 9220), -1, "row1")
    yield Case("layer_norm", "f32", (3, 64), "wb", "row1")
    yield Case("sum_in_f32", "bf16", (5, 1000), [1])
    yield Case("norm1", "f32", (5, 1000), [1])


CASES = list(_cases())
