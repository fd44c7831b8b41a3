"""From a ModelProto to bytes or files, minding that protobuf serializes no more than 2 GiB."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError, Message

from fakelowp._files import write_atomically
from fakelowp.errors import ModelError
from fakelowp.graph.io import limits

_MIN_EXTERNAL_BYTES = 1024  # Shape inference has to see the smaller ones.
_ALIGNMENT = 4096  # ONNX recommends offsets at which a page starts.

_Message = TypeVar("_Message", bound=Message)


def serialized(model: onnx.ModelProto) -> bytes | None:
    """The model's bytes; None if it is too large for one file."""
    if sum(map(_size, model.graph.initializer)) > limits.MAX_FILE_BYTES:
        return None  # Protobuf would take seconds and gigabytes to find that out.
    try:
        content: bytes = model.SerializeToString(deterministic=True)
    except EncodeError:
        return None
    return content if len(content) <= limits.MAX_FILE_BYTES else None


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Saves one file if it fits, else with the weights in PATH.data. `model` is not changed."""
    if (content := serialized(model)) is not None:
        write_atomically(path, content)
        return
    data_path = path.with_name(f"{path.name}.data")
    outline = _without(model, "graph")
    outline.graph.CopyFrom(_without(model.graph, "initializer"))
    moved, end = [], 0
    for tensor in model.graph.initializer:
        if (length := _size(tensor)) < _MIN_EXTERNAL_BYTES:
            outline.graph.initializer.append(tensor)
            continue
        padding = -end % _ALIGNMENT
        outline.graph.initializer.append(_external(tensor, data_path.name, end + padding, length))
        moved.append((padding, tensor))
        end += padding + length
    if (content := serialized(outline)) is None:
        raise ModelError(
            "the model is too large for an ONNX file even without its initializers;"
            " move the constants of its subgraphs and attributes there"
        )

    def parts() -> Iterator[bytes]:
        for padding, tensor in moved:
            yield bytes(padding)
            yield tensor.raw_data

    write_atomically(data_path, parts())
    write_atomically(path, content)


def _size(tensor: onnx.TensorProto) -> int:
    """The bytes of its `raw_data`, by its shape, since reading the field copies it."""
    is_raw = tensor.HasField("raw_data") and tensor.data_type != onnx.TensorProto.STRING
    return ir.serde.TensorProtoTensor(tensor).nbytes if is_raw else 0


def _external(tensor: onnx.TensorProto, name: str, offset: int, length: int) -> onnx.TensorProto:
    external = _without(tensor, "raw_data")
    external.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", name), ("offset", offset), ("length", length):
        external.external_data.add(key=key, value=str(value))
    return external


def _without(message: _Message, name: str) -> _Message:
    """A copy that leaves out one field."""
    return type(message)(**{f.name: value for f, value in message.ListFields() if f.name != name})
