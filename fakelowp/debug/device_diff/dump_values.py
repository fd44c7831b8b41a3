"""Gives a dump the dtype and the shape that its file may lack."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from fakelowp._messages import counted
from fakelowp._types import Array
from fakelowp.arithmetic.formats import DTYPE_OF, Format, is_float
from fakelowp.debug.analysis.measures import is_numeric
from fakelowp.debug.device_diff.dump_files import Dump
from fakelowp.errors import InputError, InputTypeError
from fakelowp.graph.io.tensors.bit_patterns import (
    DTYPES,
    RAW_BYTES,
    DType,
    is_integer,
    is_untyped,
    reinterpreted,
    usual_dtype,
)

_ADVICE = "state its dtype with --dump-dtype (dump_dtype), or in its name, as in x.bf16.bin"


class DumpReader:
    """`dtype` is that of floats whose files hold only bits, unless a dump states its own."""

    def __init__(self, dumps: Mapping[str, Dump], dtype: DType | None) -> None:
        self.dumps, self._dtype = dumps, dtype
        self._assumed = Counter[DType]()

    @property
    def remarks(self) -> list[str]:
        return [
            f"read as the bits of {dtype}, as no dtype was stated: {counted(count, 'dump')}"
            for dtype, count in self._assumed.items()
        ]

    def read(
        self, name: str, wanted: DType, shape: tuple[int, ...] | None, format: Format
    ) -> Array:
        """The model's value has the dtype `wanted`, and the device stores it in `format`."""
        dump = self.dumps[name]
        x = dump.read()
        if dump.is_text and is_numeric(x) and is_float(wanted):
            x = x.astype(wanted)
        if x.dtype == np.uint8 and wanted == DTYPES["float8_e8m0fnu"]:
            x = x.view(wanted)  # Scales are always saved as their codes.
        if is_untyped(x) or (is_integer(x) and is_float(wanted)):
            dtype = dump.dtype or self._dtype_of(x, dump.label, wanted, shape, format)
            is_raw, x = x.dtype == RAW_BYTES, reinterpreted(x, dtype, dump.label)
            if is_raw and shape is not None and x.size != math.prod(shape):
                raise InputError(
                    f"{dump.label} has {x.size:,} elements of {dtype}, but {name!r} has {shape}"
                )
        if not is_numeric(x) and x.dtype != wanted:
            raise InputTypeError(f"{dump.label} has dtype {x.dtype}, but {name!r} has {wanted}")
        if shape is None or x.size != math.prod(shape):
            return x
        # Devices drop and add axes of one element. Any other shape may be another layout.
        is_same = x.ndim <= 1 or x.squeeze().shape == tuple(n for n in shape if n != 1)
        return x.reshape(shape) if is_same else x

    def _dtype_of(
        self, x: Array, label: str, wanted: DType, shape: tuple[int, ...] | None, format: Format
    ) -> DType:
        """The first that has the right width: the user's, the model's, or the device's."""
        stated = [self._dtype] if self._dtype and is_float(wanted) else []
        others = [DTYPE_OF.get(format, wanted)] if is_float(wanted) else []
        others += [np.dtype(np.int32)] if wanted == np.int64 else []
        if x.dtype == RAW_BYTES:
            count = None if shape is None else math.prod(shape)
            fitting = [
                d for d in (*stated, wanted, *others) if count in (None, x.size / d.itemsize)
            ]
            problem = f"has {x.size:,} bytes for {shape} elements of {wanted}"
        else:
            fitting = [d for d in stated if d.itemsize == x.itemsize]
            fitting += filter(None, (usual_dtype(x, d) for d in (wanted, *others)))
            held = x.dtype if is_integer(x) else f"elements of {8 * x.itemsize} bits"
            problem = f"holds {held} for a value of {wanted}"
        if not fitting:
            raise InputTypeError(f"{label} {problem}; {_ADVICE}")
        dtype = fitting[0]
        is_evident = dtype == wanted if is_untyped(x) else False
        if dtype not in stated and not is_evident and (x.dtype.kind, x.itemsize) != ("V", 2):
            self._assumed[dtype] += 1
        return dtype
