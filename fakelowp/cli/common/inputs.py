"""Matches what --inputs names to a model's inputs."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fakelowp._messages import listing, unknown
from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import DTYPE_FORMATS, is_float
from fakelowp.cli.common.tensor_files import NAMELESS, READERS, read_arrays
from fakelowp.errors import InputError, InputTypeError
from fakelowp.graph.runtime.feeds import Input
from fakelowp.kernels import reference
from fakelowp.kernels.float_state import ieee_defaults


def read_batches(
    sources: Sequence[str], inputs: Sequence[Input], floats: np.dtype[Any] | None = None
) -> list[dict[str, Array]]:
    """A source is a file, NAME=FILE or a folder. A name that comes again starts a new batch.

    `floats` is the dtype for floating-point arrays whose input declares none.
    """
    dtypes = {wanted.name: wanted.dtype for wanted in inputs}
    batches: list[dict[str, Array]] = []
    for source in sources:
        arrays = {}
        for path, stored, x in _contents(source):
            name = _input_for(stored, path, list(dtypes))
            if name in arrays:
                raise InputError(f"{source} has two arrays for the input {name!r}; name the files")
            dtype = floats if dtypes[name] is None and is_float(x.dtype) else dtypes[name]
            arrays[name] = _converted(x, dtype, f"{path}: input {name!r}")
        if not batches or batches[-1].keys() & arrays.keys():
            batches.append({})
        batches[-1] |= arrays
    return batches


def _contents(source: str) -> Iterator[tuple[Path, str, Array]]:
    name, path = NAMELESS, Path(source)
    if "=" in source and not os.path.exists(source):
        name, _, rest = source.partition("=")
        path = Path(rest).expanduser()
    for file in _files_in(path) if path.is_dir() else [path]:
        arrays = read_arrays(file)
        if not arrays or (name and len(arrays) > 1):
            raise InputError(f"{file} holds {len(arrays)} arrays, where one is needed")
        yield from ((file, name or stored, x) for stored, x in arrays.items())


def _files_in(folder: Path) -> list[Path]:
    """Lists a folder's input files, without the outputs that ONNX's test_data_set_0 has too."""
    files = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in READERS and not re.match(r"\.|output_\d+\.pb", path.name)
    ]
    if not files:
        raise InputError(f"{folder} has no file that ends in {', '.join(READERS)}")
    return files


def _input_for(stored: str, path: Path, names: Sequence[str]) -> str:
    if stored in names:
        return stored
    if stored:
        raise InputError(f"{path}: {unknown('input', stored, names)}")
    numbered = {f"input_{position}": name for position, name in enumerate(names)}
    if path.stem in names or path.stem in numbered:
        return path.stem if path.stem in names else numbered[path.stem]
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
    if dtype.type.__module__ != "numpy" and x.dtype == np.dtype((np.void, dtype.itemsize)):
        return x.view(dtype)  # numpy.save keeps only the bits of ml_dtypes' floats.
    if not all(is_float(kind) or kind.kind in "biu" for kind in (x.dtype, dtype)):
        raise InputTypeError(f"{label} has dtype {x.dtype}, but the model takes {dtype}")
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
