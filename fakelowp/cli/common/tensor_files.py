"""Arrays in files: .npz, .npy, JSON and ONNX's TensorProto in, .npz out."""

import io
import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fakelowp._files import write_atomically
from fakelowp._messages import one_line
from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.errors import InputError
from fakelowp.ops.api.arrays import to_numpy

NAMELESS = ""


def _read_numpy(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
            raise InputError("NumPy did not write it")
        file.seek(0)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {NAMELESS: loaded}
        return {NAMELESS: loaded["arr_0"]} if loaded.files == ["arr_0"] else dict(loaded)


def _read_json(path: Path) -> dict[str, Array]:
    content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    named = content if isinstance(content, dict) else {NAMELESS: content}
    return {name: _json_array(name or "the list", value) for name, value in named.items()}


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"{key!r} is given {count} times")
    return dict(pairs)


def _json_array(name: str, value: Any) -> Array:
    items = np.array(value, object)
    if items.size and all(isinstance(item, str) for item in items.flat):
        return items
    for item in items.flat:
        if isinstance(item, list):
            raise InputError(f"the rows of {name} differ in length")
        if not isinstance(item, int | float) or (isinstance(item, int) and abs(item) >= 2**63):
            raise InputError(f"{name} holds {json.dumps(item)[:40]}, which is no 64-bit number")
    return np.array(value)


def _read_tensor_proto(path: Path) -> dict[str, Array]:
    tensor = onnx.TensorProto.FromString(path.read_bytes())
    if onnx.external_data_helper.uses_external_data(tensor):
        raise InputError("its values are in another file")
    if not tensor.data_type or not isinstance(tensor.name, str):
        raise InputError("it holds no tensor")
    return {tensor.name: onnx.numpy_helper.to_array(tensor)}


READERS: dict[str, tuple[Callable[[Path], dict[str, Array]], str]] = {
    ".npz": (_read_numpy, "write it with numpy.savez, one numeric array per input name"),
    ".npy": (_read_numpy, "write one numeric array with numpy.save"),
    ".json": (_read_json, "write nested lists of numbers, or an object of those by input name"),
    ".pb": (_read_tensor_proto, "write one serialised onnx.TensorProto"),
}
_READ_ERRORS = (
    ValueError, TypeError, KeyError, EOFError, RuntimeError, OverflowError, SyntaxError,
    OSError, TokenError, zipfile.BadZipFile, zlib.error, DecodeError,
)  # fmt: skip


def read_arrays(path: Path) -> dict[str, Array]:
    """Reads a file's arrays, by the names that it gives them. A single array may be NAMELESS."""
    path.stat()  # A missing file is reported as that, whatever its suffix.
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path} cannot be read: its name must end in {', '.join(READERS)}")
    read, advice = READERS[path.suffix.lower()]
    try:
        return {name: to_numpy(x, name) for name, x in read(path).items()}
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read ({one_line(error)[:200]}); {advice}") from None


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. That cannot name ml_dtypes' floats, so they are saved as float32."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, x in arrays.items():
            x = np.asarray(x)
            foreign = is_float(x.dtype) and x.dtype.type.__module__ != "numpy"
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, x.astype(np.float32) if foreign else x, allow_pickle=False)
    write_atomically(path, content.getvalue())
