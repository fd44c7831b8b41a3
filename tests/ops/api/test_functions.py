import ml_dtypes
import numpy as np
import pytest
import torch

import fakelowp as fl
from fakelowp.testing import assert_same_bits

from support.models import normal


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "gaps": lambda x: np.repeat(x, 3, axis=1)[:, ::3],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "float64": lambda x: x.astype(np.float64),
    "list": np.ndarray.tolist,
    "torch": lambda x: torch.tensor(x.T.copy(), requires_grad=True).T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_nothing(layout, backend):
    a, b, arrange = normal(19, 35), normal(35, 21), LAYOUTS[layout]
    assert_same_bits(fl.matmul(arrange(a), arrange(b), backend=backend), fl.matmul(a, b))
    how = {"rounding": "stochastic", "seed": 3}
    assert_same_bits(
        fl.round(arrange(a), "e5m2", **how, backend=backend), fl.round(a, "e5m2", **how)
    )


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 3, 7), (7,)),
        ((2, 1, 3, 7), (5, 7, 4)),
        ((3, 7), (2, 7, 4)),
        ((2, 3, 7), (7, 4)),
        ((2, 3, 0), (0, 4)),
        ((0, 3, 7), (1, 7, 4)),
        ((3, 7), (7, 0)),
    ],
)
def test_shapes_follow_numpy(a, b, backend):
    a, b = normal(*a).astype(np.float16), normal(*b).astype(np.float16)
    result = fl.matmul(a, b, backend=backend)
    assert result.dtype == np.float32
    assert_same_bits(result, a @ b)


def test_float64_operands_are_rounded_once(backend):
    assert fl.matmul(np.array([1 + 2**-11 + 2**-30]), np.ones(1), backend=backend) == 1 + 2**-10


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_narrow_dtypes_come_back_as_float32_of_the_same_kind(name):
    x = normal(3, 5).astype(getattr(ml_dtypes, name))
    tensor = torch.from_numpy(x.astype(np.float32)).to(getattr(torch, name))
    assert fl.matmul(tensor, tensor.T).dtype == fl.round(tensor, "fp16").dtype == torch.float32
    assert_same_bits(fl.matmul(tensor, tensor.T), fl.matmul(x, x.T))


@pytest.mark.parametrize(
    "views",
    [np.s_[:, :], np.s_[:-1, 1:], np.s_[1:, :-1], np.s_[:, ::-1], np.s_[:50, 1::2]],
    ids=["same", "ahead", "behind", "reversed", "strided"],
)
def test_out_may_overlap_x(views, backend):
    memory = normal(100)
    x, out = memory[views[0]], memory[views[1]]
    expected = x.astype(np.float16)
    assert fl.round(x, "fp16", out=out, backend=backend) is out
    assert_same_bits(out, expected)


def test_out_may_be_a_tensor():
    out = torch.zeros(2)
    assert fl.round([9.0, 11.1], "e5m2", out=out) is out
    assert out.tolist() == [8, 12]


X = np.ones((2, 3), np.float32)
HUGE = np.broadcast_to(np.float32(1), (10**8, 1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fl.matmul(X, X), ValueError, r"a of shape \(2, 3\) has 3 columns but b .* 2 rows"),
        (lambda: fl.matmul(normal(2, 3, 3), normal(4, 3, 3)), ValueError, "do not broadcast"),
        (lambda: fl.matmul(X, 2.0), ValueError, "b is a scalar"),
        (lambda: fl.matmul(X, X.T.astype(int)), TypeError, "b has dtype int64; it must be float"),
        (lambda: fl.matmul(X, X.T, backend="gpu"), ValueError, "'gpu'; use one of: native, ref"),
        (lambda: fl.matmul(X, X.T, profile=None), TypeError, "profile must be a name"),
        (lambda: fl.matmul(HUGE, HUGE.T), MemoryError, "allocate"),
        (
            lambda: fl.matmul(HUGE[..., None, None], np.broadcast_to(X[0, 0], (10**12, 1, 1))),
            MemoryError,
            "larger than any",
        ),
        (lambda: fl.round(X + 1j, "fp16"), TypeError, "x has dtype complex64"),
        (lambda: fl.round([2**60 + 1], "fp16"), ValueError, "beyond 2"),
        (lambda: fl.round([[1.0], []], "fp16"), ValueError, "x is not an array"),
        (lambda: fl.round(torch.ones(1, device="meta"), "fp16"), TypeError, r"pass x.cpu\(\)"),
        (lambda: fl.round(X, "fp16", rounding="nearest"), ValueError, "did you mean 'nearest_"),
        (lambda: fl.round(X, "fp16", seed=-1), ValueError, "seed must be from 0"),
        (lambda: fl.round(X, "fp16", out=np.ones((2, 3))), TypeError, "float32 .* not float64"),
        (lambda: fl.round(X, "fp16", out=X.T), ValueError, r"out has shape \(3, 2\)"),
        (lambda: fl.round(X, "fp16", out=np.broadcast_to(X, (2, 3))), ValueError, "read-only"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
