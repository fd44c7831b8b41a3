"""Reads the inputs that users give on the command line."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fakelowp._messages import one_line
from fakelowp.arithmetic.formats import DTYPE_FORMATS, Narrowing, is_float
from fakelowp.graph.feeds import Input
from fakelowp.kernels import reference
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Array
from fakelowp.ops.arrays import to_numpy


def read_inputs(path: Path, inputs: Sequence[Input]) -> dict[str, Array]:
    with path.open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is truncated or is no zip archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                arrays = {name: to_numpy(archive[name], name) for name in archive.files}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} cannot be read ({one_line(error)}); write it with numpy.savez, one numeric"
                " array per input name"
            ) from None
    dtypes = {wanted.name: wanted.dtype for wanted in inputs}
    return {name: _converted(x, dtypes.get(name)) for name, x in arrays.items()}


@ieee_defaults
def _converted(x: Array, dtype: np.dtype | None) -> Array:
    """Files hold whatever NumPy's defaults were. What cannot be converted safely is left for the
    Session to refuse."""
    if dtype is None or x.dtype == dtype or x.dtype.kind not in "biuf":
        return x
    if is_float(x.dtype) and dtype in DTYPE_FORMATS:
        converted = reference.round(x, Narrowing(DTYPE_FORMATS[dtype])).astype(dtype)
        return converted if (np.isfinite(converted) == np.isfinite(x)).all() else x
    converted = x.astype(dtype)
    return converted if np.array_equal(converted, x, equal_nan=True) else x
