"""Users' arrays on their way in and out. Torch is recognised without being imported."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.formats import DTYPE_FORMATS, HALF_DTYPES, is_float
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.arithmetic.profiles import Profile

_MATMUL = NodeLabels("MatMul", layout="nn", weight=1)
_FLOAT32 = np.dtype(np.float32)
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_NOT_IN_NUMPY = {
    dtype.name: dtype for dtype in (*DTYPE_FORMATS, _E8M0) if dtype.type.__module__ != "numpy"
}


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def to_numpy(x: ArrayLike, name: str) -> Array:
    """An aligned array in native byte order, sharing memory with `x` where it can."""
    if is_tensor(x):
        x = _from_tensor(x, name)
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="))


def _from_tensor(x: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if x.device.type != "cpu":
        raise TypeError(f"{name} is on the device {x.device}; pass {name}.cpu()")
    if x.layout != torch.strided:
        raise TypeError(f"{name} has the layout {x.layout}; pass {name}.to_dense()")
    dtype = _NOT_IN_NUMPY.get(str(x.dtype).removeprefix("torch."))
    if dtype is None:
        return np.asarray(x.numpy(force=True))
    bits = x.detach().resolve_neg().view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return np.asarray(bits.numpy().view(dtype))


def to_floats(x: ArrayLike, name: str) -> Array:
    """float32, or float64 if it came as that or as Python numbers. No value changes."""
    if type(x) is np.ndarray and x.dtype is _FLOAT32 and x.flags.aligned:
        return x
    array = to_numpy(x, name)
    if isinstance(x, int | list | tuple) and array.dtype.kind == "i":
        if ((array > 2**53) | (array < -(2**53))).any():
            raise ValueError(f"{name} holds integers beyond 2**53, which float64 would round")
        return array.astype(np.float64)
    if not is_float(array.dtype) and array.dtype != _E8M0:
        raise TypeError(
            f"{name} has dtype {array.dtype}; it must be floating-point (float64, float32, float16"
            " or an ml_dtypes float), so convert it first"
        )
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def to_declared(x: ArrayLike, name: str, profile: Profile) -> Array:
    """As `to_floats`, but under a profile that follows dtypes a 16-bit array keeps its own, and
    float64 counts as float32, which is what results are."""
    floats = to_floats(x, name)
    if profile.dtypes != "declared":
        return floats
    given = to_numpy(x, name)
    return given if given.dtype in HALF_DTYPES else floats.astype(np.float32, copy=False)


def product_numerics(
    profile: Profile, a: ArrayLike, b: ArrayLike, labels: NodeLabels = _MATMUL
) -> Numerics:
    """The arithmetic of `a @ b`. The product of two 8-bit arrays is float32."""
    if profile.dtypes != "declared":
        return profile.resolve(labels)
    dtypes = [to_numpy(a, "a").dtype, to_numpy(b, "b").dtype]
    numerics = profile.resolve(labels, dtypes)
    return numerics.in_float32() if numerics.storage.format.bits <= 8 else numerics


def like(result: Array, *operands: ArrayLike) -> ArrayLike:
    """`result` as a torch tensor if any operand is one."""
    return sys.modules["torch"].from_numpy(result) if any(map(is_tensor, operands)) else result
