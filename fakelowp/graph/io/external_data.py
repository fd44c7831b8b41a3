"""Tensors that lie in files beside a model. Large ones are mapped into memory, not copied.

A file is mapped when one of its tensors is read, and unmapped when the last array on it goes. So
a model whose weights have all been rounded or packed no longer depends on its files.

A mapping shows whatever is written to the file later, and reading past a new end kills the
process. No portable call takes a snapshot, so the size and time of the file are compared instead.
Deleting the file, or renaming another over it, leaves a mapping as it was.

onnx-ir's ExternalTensor is not used for reading. It holds a file descriptor for each tensor, of
which a process may have as few as 256, and it is serialized as a path, which nothing after loading
may see.
"""

import mmap
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from fakelowp._files import checked_input
from fakelowp._types import Array
from fakelowp.errors import ModelError

MIN_MAPPED_BYTES = 1 << 20
MAX_MAPPED_FILES = 128  # Each takes a file descriptor. Beyond this, tensors are copied.

_mappings = weakref.WeakSet[mmap.mmap]()


class _Version(NamedTuple):
    inode: tuple[int, int]
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Version":
        return cls((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)


class DataFile:
    """A file of external data, as it was when its model was loaded."""

    def __init__(self, path: Path) -> None:
        self._path, self._version = path, _Version.of(path.stat())
        self._mapping: weakref.ref[mmap.mmap] | None = None

    @property
    def size(self) -> int:
        return self._version.size

    def read(self, offset: int, length: int) -> bytes:
        with self._path.open("rb") as file:
            self._expect(os.fstat(file.fileno()))
            file.seek(offset)
            return file.read(length)

    def view(self, offset: int, length: int) -> Array:
        """Read-only bytes."""
        self.check_unchanged()
        mapping = self._live_mapping()
        if mapping is None:
            mapping = self._map()
        if mapping is None:
            return np.frombuffer(self.read(offset, length), np.uint8)
        return np.frombuffer(mapping, np.uint8, length, offset)

    def check_unchanged(self) -> None:
        """Raises if the file has been written to while some array is mapped from it."""
        if self._live_mapping() is None:
            return
        try:
            status = self._path.stat()
        except OSError:
            return
        if _Version.of(status).inode == self._version.inode:
            self._expect(status)

    def _live_mapping(self) -> mmap.mmap | None:
        return self._mapping() if self._mapping else None

    def _map(self) -> mmap.mmap | None:
        if len(_mappings) >= MAX_MAPPED_FILES:
            return None
        with self._path.open("rb") as file:
            self._expect(os.fstat(file.fileno()))
            try:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError:  # Not every file system can map.
                return None
        _mappings.add(mapping)
        self._mapping = weakref.ref(mapping)
        return mapping

    def _expect(self, status: os.stat_result) -> None:
        if _Version.of(status) != self._version:
            raise ModelError(
                f"{self._path} has changed since its model was loaded; load the model again"
            )


class ExternalData(NamedTuple):
    """Where one tensor's bytes are."""

    file: DataFile
    offset: int
    length: int
    dtype: ir.DataType
    shape: ir.Shape
    worth_mapping: bool

    def read_into(self, tensor: onnx.TensorProto) -> None:
        tensor.raw_data = self.file.read(self.offset, self.length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")

    def mapped(self, like: ir.TensorProtocol) -> ir.TensorProtocol:
        """A tensor with the name and annotations of `like`."""
        return ir.LazyTensor(
            self._tensor,
            self.dtype,
            self.shape,
            name=like.name,
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props),
        )

    def _tensor(self) -> ir.TensorProtocol:
        content = self.file.view(self.offset, self.length)
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(content, self.dtype, shape=self.shape)
        return ir.Tensor(content.view(self.dtype.numpy()).reshape(self.shape.numpy()), self.dtype)


def locate(tensor: onnx.TensorProto, model: Path, files: dict[Path, DataFile]) -> ExternalData:
    """Checks an external tensor's entries without reading it. Adds its file to `files`."""
    location = Path(onnx.external_data_helper.ExternalDataInfo(tensor).location)
    path = _resolve(location, model)
    if tensor.data_type not in set(ir.DataType) or min(tensor.dims, default=0) < 0:
        raise ModelError(f"it has the data type {tensor.data_type} and the shape {tensor.dims}")
    external = ir.serde.deserialize_tensor(tensor)
    assert isinstance(external, ir.ExternalTensor)
    if path not in files:
        files[path] = DataFile(checked_input(path, ModelError))
    file, offset = files[path], external.offset or 0
    length = external.length or external.nbytes
    needed = max(length, external.nbytes)
    if not 0 <= offset <= offset + needed <= file.size:
        raise ModelError(
            f"{location} has {file.size:,} bytes, too few for {needed:,} at {offset:,};"
            " it is cut short, or belongs to another model"
        )
    # A length that contradicts the shape is refused later, as it is for any other tensor.
    worth_mapping = length == external.nbytes and length >= MIN_MAPPED_BYTES
    return ExternalData(file, offset, length, external.dtype, external.shape, worth_mapping)


def _resolve(location: Path, model: Path) -> Path:
    """Refuses a location outside the model's folder.

    onnx-ir's own rule would also refuse the links that download caches are made of, and any file
    with a hard link.
    """
    file = Path(os.path.realpath(model.parent / location))
    # In a download cache, the model and its data are both links into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    inside = any(map(file.is_relative_to, folders))
    if location.is_absolute() or ".." in location.parts or not inside:
        raise ModelError(f"its location, {str(location)!r}, leads out of the model's folder")
    if not file.is_file():
        link = f", which is a link to {model.readlink()}" if model.is_symlink() else ""
        raise ModelError(f"there is no file {str(location)!r} beside the model{link}")
    return file
