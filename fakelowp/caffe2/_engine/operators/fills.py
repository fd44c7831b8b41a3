"""Stock operators that make constants."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from fakelowp._types import Array
from fakelowp.caffe2._engine.blobs import Wrapped, int8_tensor
from fakelowp.caffe2._engine.operators.definitions import definition
from fakelowp.graph.builders import Builder


def _shaped(values: Array, shape: Sequence[int]) -> Array:
    if min(shape, default=0) < 0 or values.size != math.prod(shape):
        raise ValueError(f"{values.size} values do not fill the shape {list(shape)}")
    return values.reshape(shape)


@definition("GivenTensorFill", eager=True)
def floats(g: Builder, *, values: Sequence[float], shape: Sequence[int] = ()) -> Array:
    return _shaped(np.array(values, np.float32), shape)


def _integers(
    dtype: type, g: Builder, *, values: Sequence[int], shape: Sequence[int] = ()
) -> Array:
    return _shaped(np.array(values, dtype), shape)


definition("GivenTensorIntFill", eager=True)(partial(_integers, np.int32))
definition("GivenTensorInt64Fill", eager=True)(partial(_integers, np.int64))


@definition("GivenTensorByteStringToUInt8Fill", eager=True)
def byte_string(g: Builder, *, values: Sequence[bytes], shape: Sequence[int] = ()) -> Array:
    return _shaped(np.frombuffer(b"".join(values), np.uint8), shape)


@definition("Int8GivenTensorFill", eager=True)
def codes(
    g: Builder,
    *,
    values: bytes,
    shape: Sequence[int] = (),
    Y_scale: float = 1.0,
    Y_zero_point: int = 0,
) -> Wrapped:
    return int8_tensor(byte_string(g, values=[values], shape=shape), Y_scale, Y_zero_point)


@definition("Int8GivenIntTensorFill", eager=True)
def bias_codes(
    g: Builder,
    *,
    values: Sequence[int],
    shape: Sequence[int] = (),
    Y_scale: float = 1.0,
    Y_zero_point: int = 0,
) -> Wrapped:
    return int8_tensor(_integers(np.int32, g, values=values, shape=shape), Y_scale, Y_zero_point)
