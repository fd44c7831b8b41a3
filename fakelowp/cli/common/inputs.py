"""Matches what --inputs names to a model's inputs."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fakelowp._messages import listing, unknown
from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import DTYPE_FORMATS, is_float
from fakelowp.errors import InputError, InputTypeError
from fakelowp.graph.io.tensors.bit_patterns import (
    BFLOAT16,
    RAW_BYTES,
    DType,
    is_integer,
    is_untyped,
    reinterpreted,
    split_dtype,
    usual_dtype,
)
from fakelowp.graph.io.tensors.tensor_files import (
    NAMELESS,
    READERS,
    holds_arrays,
    is_text,
    read_arrays,
)
from fakelowp.graph.runtime.feeds import Input
from fakelowp.kernels import reference
from fakelowp.kernels.float_state import ieee_defaults

_INPUT_SUFFIXES = ".npz", ".npy", ".json", ".pb"
_WIDEST_PATTERN = 2  # In bytes. Nobody keeps the bits of a narrow float in wider integers.


class _Stored(NamedTuple):
    """An array, with the name that its file gives it, and the dtype that the user does."""

    path: Path
    name: str
    array: Array
    dtype: DType | None


def read_batches(
    sources: Sequence[str], inputs: Sequence[Input], floats: np.dtype[Any] | None = None
) -> list[dict[str, Array]]:
    """A source is a file or a folder, as [NAME=]PATH[:DTYPE]. A name that comes again starts a new
    batch.

    `floats` is the dtype for floating-point arrays whose input declares none.
    """
    by_name = {wanted.name: wanted for wanted in inputs}
    batches: list[dict[str, Array]] = []
    for source in sources:
        arrays = {}
        for stored in _contents(source, list(by_name)):
            name = _input_for(stored.name, stored.path, list(by_name))
            if name in arrays:
                raise InputError(f"{source} has two arrays for the input {name!r}; name the files")
            label, dtype = f"{stored.path}: input {name!r}", by_name[name].dtype
            x = _typed(stored, dtype, label)
            if stored.array.dtype == RAW_BYTES:
                x = _shaped(x, by_name[name], label)
            arrays[name] = _converted(
                x, floats if dtype is None and is_float(x.dtype) else dtype, label
            )
        if not batches or batches[-1].keys() & arrays.keys():
            batches.append({})
        batches[-1] |= arrays
    return batches


def _contents(source: str, names: Sequence[str]) -> Iterator[_Stored]:
    source, dtype = (source, None) if os.path.exists(source) else split_dtype(source, ":")
    name, path = NAMELESS, Path(source)
    if "=" in source and not os.path.exists(source):
        name, _, rest = source.partition("=")
        path = Path(rest).expanduser()
        if name not in names and not path.exists():
            raise InputError(
                f"there is no file {source}; and read as NAME=FILE, it has the"
                f" {unknown('input', name, names)}"
            )
    for file in _files_in(path, names) if path.is_dir() else [path]:
        arrays = read_arrays(file)
        if not arrays or (name and len(arrays) > 1):
            raise InputError(f"{file} holds {len(arrays)} arrays, where one is needed")
        in_name = None if file.stem in names else split_dtype(file.stem, ".")[1]
        for stored, x in arrays.items():
            given = x.dtype if is_text(file) else dtype or in_name
            yield _Stored(file, name or stored, x, given)


def _files_in(folder: Path, names: Sequence[str]) -> list[Path]:
    """Lists a folder's input files, without the outputs that ONNX's test_data_set_0 has too.

    Raw files and safetensors may as well be weights, so beside others they need an input's name.
    """
    files = [
        path
        for path in sorted(folder.iterdir())
        if holds_arrays(path) and not re.match(r"\.|output_\d+\.pb", path.name)
    ]
    if not files:
        raise InputError(f"{folder} has no file that ends in {', '.join(READERS)}")
    sure = [p for p in files if p.suffix.lower() in _INPUT_SUFFIXES or _named_after(p, names)]
    return sure or files


def _named_after(path: Path, names: Sequence[str]) -> str | None:
    known = {f"input_{position}": name for position, name in enumerate(names)}
    known |= {name: name for name in names}
    return known.get(path.stem) or known.get(split_dtype(path.stem, ".")[0])


def _typed(stored: _Stored, wanted: DType | None, label: str) -> Array:
    """Settles whether the elements are values, or the bits of some dtype."""
    x, path = stored.array, stored.path
    for_floats = is_integer(x) and (wanted is None or is_float(wanted))
    if not is_untyped(x) and not for_floats:
        return x
    if stored.dtype is not None:
        return reinterpreted(x, stored.dtype, label)
    if wanted is None and is_integer(x):
        return x
    dtype = wanted if x.dtype == RAW_BYTES else usual_dtype(x, wanted or BFLOAT16)
    as_bits = f"{path}:{'e4m3' if x.itemsize == 1 else 'bf16'}"
    if is_untyped(x):
        if dtype is None:
            raise InputTypeError(f"{label} has bits without a dtype; give one, as in {as_bits}")
        return reinterpreted(x, dtype, label)
    as_values = f"{path}:{x.dtype}"
    if dtype is not None:
        message = (
            f"{label} holds {x.dtype}, read as the bits of {dtype}; for values write {as_values}"
        )
    elif x.itemsize > _WIDEST_PATTERN:
        message = f"{label} holds {x.dtype}, read as values of {wanted}; {as_values} confirms that"
    else:
        raise InputTypeError(
            f"{label} holds {x.dtype}, but the model takes {wanted}; write {as_values} if these are"
            f" values, or name the format that they are the bit patterns of, as in {as_bits}"
        )
    warnings.warn(message, stacklevel=1)
    return x if dtype is None else reinterpreted(x, dtype, label)


def _shaped(x: Array, wanted: Input, label: str) -> Array:
    """Raw elements in the input's shape, which may have one axis of unknown size."""
    shape = [n if isinstance(n, int) else -1 for n in wanted.shape or ()]
    if wanted.shape is None or shape.count(-1) > 1:
        raise InputError(f"{label} has no shape, and the model leaves it open; use .npy instead")
    try:
        return x.reshape(shape)
    except ValueError:
        raise InputError(
            f"{label} has {x.size:,} elements of {x.dtype}, but the model takes {wanted.shape};"
            " give another dtype as FILE:DTYPE"
        ) from None


def _input_for(stored: str, path: Path, names: Sequence[str]) -> str:
    if stored in names:
        return stored
    if stored:
        raise InputError(f"{path}: {unknown('input', stored, names)}")
    if name := _named_after(path, names):
        return name
    if len(names) != 1:
        raise InputError(
            f"{path} does not say which input it is; write --inputs NAME={path},"
            f" with one of: {listing(names)}"
        )
    return names[0]


@ieee_defaults
def _converted(x: Array, dtype: np.dtype[Any] | None, label: str) -> Array:
    """Converts to the model's dtype, since files hold whatever NumPy's defaults were.

    Only floats may be rounded, and none may overflow.
    """
    if dtype is None or x.dtype == dtype or (dtype.kind == "O" and x.dtype.kind in "SU"):
        return x
    if not all(is_float(kind) or kind.kind in "biu" for kind in (x.dtype, dtype)):
        held = "holds text" if x.dtype.kind in "OSU" else f"has dtype {x.dtype}"
        raise InputTypeError(f"{label} {held}, but the model takes {dtype}")
    if is_float(x.dtype) and dtype in DTYPE_FORMATS:
        converted = reference.round(x.astype(np.float64), Conversion(DTYPE_FORMATS[dtype]))
        unrepresentable = np.isfinite(converted) != np.isfinite(x)
    else:
        converted = x.astype(dtype)
        changed = (converted != x) | (converted.astype(x.dtype) != x)
        unrepresentable = changed & ((x == x) | (converted == converted))
    if unrepresentable.any():
        value = x[unrepresentable][0]
        raise InputError(f"{label} holds {value}, which the model's {dtype} cannot hold")
    return converted.astype(dtype)
