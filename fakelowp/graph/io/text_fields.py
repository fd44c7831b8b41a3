"""Refuses names and other text that are not UTF-8.

ONNX's schema does not make protobuf check that, and such a field arrives as bytes where all later
code expects a str.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import onnx
from google.protobuf.message import Message

from fakelowp.errors import ModelError


def check_text(model: onnx.ModelProto) -> None:
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        for field, value in _fields(message):
            if field.type == field.TYPE_MESSAGE:
                pending += [value] if isinstance(value, Message) else value
            elif field.type == field.TYPE_STRING and not isinstance(value, str):
                for text in [value] if isinstance(value, bytes) else value:
                    if isinstance(text, bytes):
                        raise ModelError(
                            f"its {message.DESCRIPTOR.name}.{field.name}, {text[:40]!r},"
                            " is not UTF-8 text; download or export it again"
                        )


def _fields(message: Message) -> Iterable[tuple[Any, Any]]:
    if isinstance(message, onnx.TensorProto):  # ListFields would copy its data.
        return [(field, getattr(message, field.name)) for field in _tensor_fields()]
    return message.ListFields()


@cache
def _tensor_fields() -> list[Any]:
    fields = onnx.TensorProto.DESCRIPTOR.fields
    return [field for field in fields if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING)]
