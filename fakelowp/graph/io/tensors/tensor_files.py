"""Arrays in files: NumPy's, safetensors, JSON, ONNX's TensorProto and raw bytes."""

import io
import json
import math
import os
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from urllib.parse import unquote

import numpy as np
import onnx
import safetensors.numpy
from google.protobuf.message import DecodeError

from fakelowp._files import checked_input, write_atomically
from fakelowp._messages import listing, one_line
from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.errors import InputError
from fakelowp.graph.io.tensors.bit_patterns import DTYPES, RAW_BYTES
from fakelowp.ops.api.arrays import to_numpy

NAMELESS = ""

MAX_JSON_BYTES = 1 << 28  # Parsed, a list of numbers takes ten times its size.
# What would take a member out of the folder that its archive is unpacked in, and that escaped.
_LEAVING = re.compile(r"^/|\\|(?<=^[A-Za-z]):|(?<![^/])\.(?=\./)")
_ESCAPED = re.compile(r"^%2F|%5C|(?<=^[A-Za-z])%3A|(?<![^/])%2E(?=\./)")
_NO_ARRAY = re.compile(r"/\Z|^__MACOSX/|(^|/)(\.DS_Store|Thumbs\.db|desktop\.ini)\Z")
_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK"
_SHARD_INDEX = ".safetensors.index.json"
# numpy.save writes this header for float8_e5m2, and numpy.load refuses it.
_E5M2_HEADER, _VOID_HEADER = b"{'descr': '<f1'", b"{'descr': '<V1'"
_NPY_HEADER_START = 32
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bf16",
    "F8_E4M3": "e4m3",
    "F8_E5M2": "e5m2",
    "F8_E4M3FNUZ": "e4m3fnuz",
    "F8_E5M2FNUZ": "e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def _memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _read_numpy(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
            return {NAMELESS: _npy_array(file)}
        arrays = {}
        with zipfile.ZipFile(file) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > _memory_bytes():
                raise InputError(f"it unpacks to {size:,} bytes, more than this machine's memory")
            for name, entry in _members(archive).items():
                with archive.open(entry) as member:
                    arrays[name] = _npy_array(member, f"its member {entry.filename!r}")
    return {NAMELESS: arrays["arr_0"]} if list(arrays) == ["arr_0"] else arrays


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """By their arrays' names, without what a desktop adds when it packs a folder."""
    entries = [entry for entry in archive.infolist() if not _NO_ARRAY.search(entry.filename)]
    names = (_ESCAPED.sub(lambda match: unquote(match[0]), entry.filename) for entry in entries)
    return _without_repeats(
        list(zip((n.removesuffix(".npy") for n in names), entries, strict=True))
    )


def _npy_array(file: IO[bytes], what: str = "it") -> Array:
    file.seek(0)
    start = file.read(_NPY_HEADER_START)
    if not start.startswith(_NPY_MAGIC):
        raise InputError(f"NumPy did not write {what}")
    if is_e5m2 := _E5M2_HEADER in start:
        file = io.BytesIO(start.replace(_E5M2_HEADER, _VOID_HEADER) + file.read())
    file.seek(0)
    x = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(len(_NPY_MAGIC)) == _NPY_MAGIC:
        raise InputError(f"{what} holds several arrays, one after another")
    return x.view(DTYPES["e5m2"]) if is_e5m2 else x


def _read_safetensors(path: Path) -> dict[str, Array]:
    """As bytes, since the library's NumPy loader lacks the 8-bit floats."""
    arrays = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        if tensor["dtype"] not in _SAFETENSORS_DTYPES:
            raise InputError(f"{name!r} has the dtype {tensor['dtype']}, which is not supported")
        dtype = DTYPES[_SAFETENSORS_DTYPES[tensor["dtype"]]]
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return dict(sorted(arrays.items()))


def _read_raw(path: Path) -> dict[str, Array]:
    x = np.fromfile(path, RAW_BYTES)
    if x[: len(_NPY_MAGIC)].tobytes() == _NPY_MAGIC:
        raise InputError("NumPy wrote it, so name it .npy")
    if x[: len(_ZIP_MAGIC)].tobytes() == _ZIP_MAGIC and zipfile.is_zipfile(path):
        raise InputError("it is a zip archive, such as torch.save and numpy.savez write")
    return {NAMELESS: x}


def read_json(path: Path) -> Any:
    content = checked_input(path, InputError, MAX_JSON_BYTES).read_bytes()
    return json.loads(content, object_pairs_hook=_without_repeats, parse_float=_finite)


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise InputError(f"{text} is beyond the range of float64; write Infinity if that is meant")
    return number


def _read_json(path: Path) -> dict[str, Array]:
    content = read_json(path)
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
    ".safetensors": (_read_safetensors, "write it with the safetensors library"),
    ".bin": (_read_raw, "write the elements alone, little-endian and in row-major order"),
    ".raw": (_read_raw, "write the elements alone, little-endian and in row-major order"),
}
_READ_ERRORS = (
    ValueError, TypeError, KeyError, EOFError, RuntimeError, OverflowError, SyntaxError,
    OSError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error, DecodeError,
    safetensors.SafetensorError,
)  # fmt: skip


def read_arrays(path: Path) -> dict[str, Array]:
    """Reads a file's arrays, by the names that it gives them. A single array may be NAMELESS."""
    path.stat()  # A missing file is reported as that, whatever its suffix.
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path} cannot be read: its name must end in {', '.join(READERS)}")
    if not holds_arrays(path):
        raise InputError(f"{path} only lists shards; give the folder that has them")
    checked_input(path, InputError, MAX_JSON_BYTES if is_text(path) else _memory_bytes())
    read, advice = READERS[path.suffix.lower()]
    try:
        return {name: to_numpy(x, name) for name, x in read(path).items()}
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read ({one_line(error)[:200]}); {advice}") from None


def holds_arrays(path: Path) -> bool:
    """To judge by its name."""
    return path.suffix.lower() in READERS and not path.name.lower().endswith(_SHARD_INDEX)


def is_text(path: Path) -> bool:
    """Numbers in a text are values however they are spelt, and never bit patterns."""
    return path.suffix.lower() == ".json"


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes safetensors, or else .npz. That cannot name ml_dtypes' floats, so it gets float32."""
    encode = _as_safetensors if path.suffix.lower() == ".safetensors" else _as_npz
    write_atomically(path, encode(arrays))


def _as_npz(arrays: Mapping[str, Array]) -> bytes:
    content = io.BytesIO()
    if renamed := [repr(name) for name in arrays if _LEAVING.search(name)]:
        message = f"paths that leave an archive's folder are %-escaped in .npz: {listing(renamed)}"
        warnings.warn(f"{message}; .safetensors keeps every name", stacklevel=1)
    with zipfile.ZipFile(content, "w") as archive:
        for name, x in arrays.items():
            x = np.asarray(x)
            foreign = is_float(x.dtype) and x.dtype.type.__module__ != "numpy"
            entry = _LEAVING.sub(lambda match: f"%{ord(match[0]):02X}", name)
            with archive.open(f"{entry}.npy", "w", force_zip64=True) as member:
                np.save(member, x.astype(np.float32) if foreign else x, allow_pickle=False)
    return content.getvalue()


def _as_safetensors(arrays: Mapping[str, Array]) -> bytes:
    try:  # The library takes every array for contiguous.
        return safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in arrays.items()})
    except safetensors.SafetensorError as error:
        raise ValueError(f"safetensors cannot hold these values; use .npz ({error})") from None
