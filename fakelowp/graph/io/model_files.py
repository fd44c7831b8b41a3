"""From a path or a ModelProto to a whole ModelProto that is within the limits."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from fakelowp._messages import one_line
from fakelowp.errors import ModelError
from fakelowp.graph.io.limits import MAX_NESTING, check_limits, with_subgraphs

ModelLike: TypeAlias = onnx.ModelProto | str | os.PathLike[str]

MAX_FILE_BYTES = (1 << 31) - 1  # Protobuf's limit.
_OTHER_KINDS = {
    **dict.fromkeys([".pt", ".pt2", ".pth"], "fakelowp.torch.to_onnx converts PyTorch's files"),
    **dict.fromkeys([".pb", ".pbtxt"], "`fakelowp convert` converts a Caffe2 net"),
}


def source_of(model: ModelLike) -> str:
    return "the model" if isinstance(model, onnx.ModelProto) else os.fspath(model)


def read_model(model: ModelLike) -> onnx.ModelProto:
    """A file's external data is read in. A ModelProto is returned as it is, and may have none."""
    if not isinstance(model, onnx.ModelProto | str | os.PathLike):
        raise TypeError(f"model must be a path or an onnx.ModelProto, not {type(model).__name__}")
    proto = model if isinstance(model, onnx.ModelProto) else _parse(Path(model))
    try:
        check_limits(proto)
    except ModelError as error:
        raise ModelError(f"{source_of(model)} is refused: {error}") from None
    for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(proto)):
        try:
            if isinstance(model, onnx.ModelProto):
                raise ModelError(
                    "it is external data, and a ModelProto has no folder; pass the model's path"
                )
            _read_external_data(tensor, Path(model))
        except (ValueError, TypeError, OSError, ir.serde.SerdeError) as error:
            reason = one_line(error.__cause__ or error)
            raise ModelError(f"the constant {tensor.name!r} cannot be read: {reason}") from None
    return proto


def _parse(path: Path) -> onnx.ModelProto:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ModelError(
            f"{path} has {size:,} bytes, and an ONNX file can have {MAX_FILE_BYTES:,};"
            " larger weights have to be external data"
        )
    # NumPy asks for huge pages, which halves the time. A pipe has no size.
    content = np.fromfile(path, np.uint8).data if size else path.read_bytes()
    try:
        return onnx.ModelProto.FromString(content)  # type: ignore[arg-type]
    except DecodeError:
        raise ModelError(
            f"{path} is truncated or is not an ONNX model, or its subgraphs are nested more than"
            f" {MAX_NESTING} deep; {advice_for(path)}"
        ) from None


def advice_for(path: str | Path) -> str:
    """What to tell the user about a file that holds no ONNX model."""
    return _OTHER_KINDS.get(Path(path).suffix.lower(), "download or export it again")


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    bodies = [body for top in (model.graph, *model.functions) for body in with_subgraphs(top)]  # type: ignore[arg-type]
    graphs = [body for body in bodies if isinstance(body, onnx.GraphProto)]
    attributes = [a for body in bodies for node in body.node for a in node.attribute]
    attributes += [a for function in model.functions for a in function.attribute_proto]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for a in attributes:
        yield from (a.t, *a.tensors)
        sparse += [a.sparse_tensor] if a.HasField("sparse_tensor") else a.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _data_file(location: Path, model: Path) -> Path:
    """Resolves the location of external data, and refuses one outside the model's folder."""
    file = Path(os.path.realpath(model.parent / location))
    # In a download cache, the model and its data are both links into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    inside = any(map(file.is_relative_to, folders))
    if location.is_absolute() or ".." in location.parts or not inside:
        raise ModelError(f"its location, {str(location)!r}, leads out of the model's folder")
    if not file.is_file():
        raise ModelError(f"there is no file {str(location)!r} beside the model")
    return file


def _read_external_data(tensor: onnx.TensorProto, model: Path) -> None:
    """Has onnx-ir read the file that `_data_file` allows.

    onnx-ir gets the resolved path and no base folder. With one it would apply its own path rule,
    which refuses the links that download caches are made of, and any file with a hard link.
    """
    location = Path(onnx.external_data_helper.ExternalDataInfo(tensor).location)
    file = _data_file(location, model)
    if tensor.data_type not in set(ir.DataType) or min(tensor.dims, default=0) < 0:
        raise ModelError(f"it has the data type {tensor.data_type} and the shape {tensor.dims}")
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = str(file)
    external = ir.serde.deserialize_tensor(tensor)
    assert isinstance(external, ir.ExternalTensor)
    size, offset = file.stat().st_size, external.offset or 0
    length = max(external.length or 0, external.nbytes)
    if not 0 <= offset <= offset + length <= size:
        raise ModelError(f"{location} has {size:,} bytes, too few for {length:,} at {offset:,}")
    tensor.raw_data = external.tobytes()
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
