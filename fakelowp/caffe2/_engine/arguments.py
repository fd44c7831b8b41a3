"""Python values as Argument messages."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import Message as Protobuf

from fakelowp.caffe2._engine.blobs import Message
from fakelowp.caffe2.proto import caffe2_pb2

# A type of value, and the fields for one and for several.
_FIELDS: list[tuple[Any, str, str]] = [
    (float, "f", "floats"),
    (int, "i", "ints"),
    (bytes, "s", "strings"),
    (caffe2_pb2.NetDef, "n", "nets"),
]


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Protobuf) and not isinstance(value, caffe2_pb2.NetDef):
        return value.SerializeToString()
    if isinstance(value, str):
        return value.encode()
    return int(value) if isinstance(value, bool) else value


def make_argument(key: str, value: Any) -> Message:
    value = value.ravel().tolist() if isinstance(value, np.ndarray) else _plain(value)
    for kind, field, _ in _FIELDS:
        if isinstance(value, kind):
            return caffe2_pb2.Argument(name=key, **{field: value})
    if isinstance(value, Iterable):
        items = list(map(_plain, value))
        for kind, _, field in _FIELDS:
            if all(isinstance(item, kind) for item in items):
                return caffe2_pb2.Argument(name=key, **{field: items})
    raise ValueError(
        f"the argument {key} is {value!r}; it must be a float, an int, a string, a message,"
        " or a list of one of those"
    )


def arguments_by_name(message: Message) -> dict[str, Message]:
    return {argument.name: argument for argument in message.arg}
