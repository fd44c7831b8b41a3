"""What a workspace can hold: a tensor, bytes, a wrapped tensor, or None while it is empty."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from fakelowp._types import Array
from fakelowp.caffe2.proto import caffe2_pb2
from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Symbol, Value

Blob: TypeAlias = Any
Message: TypeAlias = Any  # The classes of caffe2_pb2 exist only at run time.

_Tensor = caffe2_pb2.TensorProto

# A TensorProto's data type: its dtype, and the field with its values.
DATA_TYPES: dict[int, tuple[np.dtype[Any], str]] = {
    _Tensor.FLOAT: (np.dtype(np.float32), "float_data"),
    _Tensor.DOUBLE: (np.dtype(np.float64), "double_data"),
    _Tensor.FLOAT16: (np.dtype(np.float16), "int32_data"),
    _Tensor.INT64: (np.dtype(np.int64), "int64_data"),
    _Tensor.INT32: (np.dtype(np.int32), "int32_data"),
    _Tensor.INT16: (np.dtype(np.int16), "int32_data"),
    _Tensor.INT8: (np.dtype(np.int8), "int32_data"),
    _Tensor.UINT16: (np.dtype(np.uint16), "int32_data"),
    _Tensor.UINT8: (np.dtype(np.uint8), "int32_data"),
    _Tensor.BOOL: (np.dtype(bool), "int32_data"),
    _Tensor.STRING: (np.dtype(object), "string_data"),
}
DATA_TYPE_OF = {dtype: data_type for data_type, (dtype, _) in DATA_TYPES.items()}


@dataclass(frozen=True)
class Wrapped:
    """A quantised or packed tensor. Its parameters are arrays even while its data is a Symbol."""

    kind: Literal["int8 tensor", "packed fp16 matrix", "packed int8 matrix"]
    data: Value
    scale: Array = field(default_factory=lambda: np.ones((), np.float32))
    zero_point: Array = field(default_factory=lambda: np.zeros((), np.int32))

    @property
    def parts(self) -> tuple[Value, Array, Array]:
        return self.data, self.scale, self.zero_point


def int8_tensor(data: Value, scale: float | Array, zero_point: int | Array) -> Wrapped:
    return Wrapped("int8 tensor", data, np.array(scale, np.float32), np.array(zero_point, np.int32))


def tensor_of(blob: Blob) -> Value:
    """The tensor that a blob is or wraps, or None for an empty blob or a string."""
    if isinstance(blob, Wrapped):
        return blob.data
    return blob if isinstance(blob, np.ndarray | Symbol) else None


def with_tensor(blob: Blob, tensor: Value) -> Blob:
    return replace(blob, data=tensor) if isinstance(blob, Wrapped) else tensor


def describe(blob: Blob) -> str:
    if (tensor := tensor_of(blob)) is None:
        return "empty" if blob is None else "a string"
    kind = f"{blob.kind} " if isinstance(blob, Wrapped) else ""
    return f"{kind}{tensor.dtype}{list(tensor.shape)}"


def tensor_from_proto(proto: Message) -> Array:
    if proto.data_type not in DATA_TYPES:
        raise Unsupported(f"a TensorProto of data type {proto.data_type} is not supported")
    dtype, field = DATA_TYPES[proto.data_type]
    if proto.raw_data:
        values = np.frombuffer(proto.raw_data, dtype)
    else:
        values = np.array(getattr(proto, field), np.uint16 if dtype == np.float16 else dtype)
    return values.view(dtype).reshape(proto.dims)
