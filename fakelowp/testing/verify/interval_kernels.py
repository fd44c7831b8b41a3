"""Kernels that give one end of each sum's interval, for bounds on whole operators."""

from typing import Any

from fakelowp._types import Floats
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.units import Unit
from fakelowp.kernels import reference
from fakelowp.kernels.protocol import Packed, Reduction
from fakelowp.testing.compare.bounds import dot_interval, sum_interval


class IntervalKernels:
    """The reference kernels, but every sum gives the low or the high end of its interval. An
    operator that is monotonic in its one sum then gives the ends of its own."""

    def __init__(self, end: int) -> None:
        self._end = end

    def __getattr__(self, kernel: str) -> Any:
        return getattr(reference, kernel)

    def dot(
        self,
        a: Floats,
        b: Floats | Packed,
        c: Floats | None,
        unit: Unit,
        read: tuple[Conversion, Conversion],
        write: Conversion,
        scales: tuple[Floats, Floats] | None = None,
    ) -> Floats:
        right = b.contents if isinstance(b, Packed) else b
        return dot_interval(a, right, c, unit, read, write)[self._end]

    def reduce(self, op: Reduction, x: Floats, read: Conversion, write: Conversion) -> Floats:
        if op != "sum":
            return reference.reduce(op, x, read, write)
        return sum_interval(x, 1, FP32, read, write)[self._end]
