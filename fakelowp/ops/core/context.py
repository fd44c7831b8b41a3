"""One node's numerics on a set of kernels: all the arithmetic that an operator can reach."""

import math
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import DTYPE_FORMATS, HALF_DTYPES
from fakelowp.arithmetic.numerics import Numerics
from fakelowp.kernels.protocol import Binary, Kernels, Packed, Unary, product_shape
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.long_sums import product_in_parts


class Context(NamedTuple):
    """Unless it says otherwise, a method rounds its operands and its result to storage."""

    kernels: Kernels
    numerics: Numerics

    def store(self, x: Array) -> Floats:
        return self.kernels.round(self.widen(x), self.numerics.storage)

    def store_if_float(self, x: Array) -> Array:
        """Integers and booleans are never rounded."""
        return self.store(x) if x.dtype == np.float32 else x

    def widen(self, x: Array, to: Conversion | None = None) -> Floats:
        """Widens narrow floats. float64 has to be rounded now, straight to `to` or to storage."""
        if x.dtype == np.float64:
            return self.kernels.round(x, to or self.numerics.storage)
        return x.astype(np.float32, copy=False)

    def saturated(self, constant: Array, to: Conversion | None = None) -> Array:
        """Limits the finite values of a graph's constant to the range of `to` or of storage."""
        limit = np.float32((to or self.numerics.storage).format.max)
        if not self.numerics.saturate_constants or not constant.size:
            return constant
        if -limit <= constant.min() and constant.max() <= limit:
            return constant
        limited = np.where(np.isfinite(constant), np.clip(constant, -limit, limit), constant)
        return limited.astype(constant.dtype)

    def unary(self, op: Unary, x: Floats) -> Floats:
        return self.kernels.unary(op, x, self.numerics.storage, self.numerics.storage)

    def binary(self, op: Binary, a: Floats, b: Floats) -> Floats:
        return self.kernels.binary(op, a, b, self.numerics.storage, self.numerics.storage)

    def softmax(self, x: Floats, axis: int, to: Conversion | None = None) -> Floats:
        """`to` takes the place of storage."""
        to = to or self.numerics.storage
        moved = np.moveaxis(x, axis, -1)
        rows = moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])
        if 0 < self.numerics.sum_block < rows.shape[1]:  # The kernel's sum is one chain.
            scores = Term(self, rows, to)
            powers = (scores - scores.reduce("max", [1])).apply("exp")
            result = (powers / powers.reduce("sum", [1])).convert(to)
        else:
            result = self.kernels.softmax(rows, to, to)
        return np.moveaxis(result.reshape(moved.shape), -1, axis)

    def pack(self, b: Array) -> Packed:
        return self.kernels.pack(self._operand(b, 1), self.numerics.operands[1])

    def _operand(self, x: Array, side: int) -> Floats:
        """The kernels round an operand to nearest-even as they read it; another mode goes first."""
        to, rounding = self.numerics.operands[side], self.numerics.operand_rounding
        if rounding == "nearest_even":
            return self.widen(x, to)
        return self.kernels.round(x if x.dtype == np.float64 else self.widen(x), to, rounding)

    def matmul(
        self,
        a: Array,
        b: Array | Packed,
        write: Conversion | None = None,
        start: Floats | None = None,
    ) -> Floats:
        """With the shapes of `numpy.matmul`. Operands are rounded to the unit's input formats."""
        shape = matmul_shape(a.shape, b.shape)
        read = self.numerics.operands
        a = self._operand(a[None] if a.ndim == 1 else a, 0)
        if not isinstance(b, Packed):
            b = self._operand(b[:, None] if b.ndim == 1 else b, 1)
        if (
            b.ndim == 2
            and a.ndim > 2
            and a.flags.c_contiguous
            and (start is None or start.ndim < 2)
        ):
            a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        write = write or self.numerics.storage
        if self.numerics.cuts_k and not isinstance(b, Packed) and a.shape[-1]:
            total = product_in_parts(self.kernels, self.numerics, a, b, start)
            return self.kernels.round(total, write).reshape(shape)
        return self.kernels.dot(a, b, start, self.numerics.unit, read, write).reshape(shape)

    def affine(self, a: Array, b: Array | Packed, bias: Term | None, alpha: float = 1) -> Floats:
        """alpha * (a @ b) + bias. A bias can start the sum only if alpha is 1."""
        if bias is None and alpha == 1:
            return self.matmul(a, b)
        if bias is not None and alpha == 1 and self.numerics.bias == "accumulator":
            return self.matmul(a, b, start=bias.convert(Conversion(self.numerics.unit.output)))
        total = self.float32(self.matmul(a, b, TO_FP32))
        total = total if alpha == 1 else alpha * total
        return self.write(total if bias is None else total + bias)

    def read(self, x: Floats) -> Term:
        """Starts a float32 formula from an operand rounded to storage."""
        return Term(self, x, self.numerics.storage)

    def float32(self, x: Array | float) -> Term:
        """Starts a float32 formula from a value that is not to be rounded to storage."""
        return Term(self, np.asarray(x, np.float32))

    def write(self, result: Term) -> Floats:
        """Ends a float32 formula with its one rounding to storage."""
        return result.convert(self.numerics.storage)

    def write_statistic(self, result: Term) -> Floats:
        """The same for a result that is declared float32, whatever the inputs' dtype."""
        return result.values if self.numerics.results == "declared" else self.write(result)

    def result_dtype(self, declared: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype in which a result passes on."""
        widened = self.numerics.results == "widened" and declared in HALF_DTYPES
        return np.dtype(np.float32) if widened else declared

    def as_result(self, y: Array, declared: np.dtype[Any]) -> Array:
        """In the dtype in which it passes on. Where the inputs' dtypes differ, only this rounds."""
        if self.numerics.saturate_results and declared in HALF_DTYPES:
            y = self.kernels.round(y, Conversion(DTYPE_FORMATS[declared], saturate=True))
        return y.astype(self.result_dtype(declared), copy=False)


def matmul_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise ValueError(f"{'b' if a else 'a'} is a scalar; matmul needs at least one axis")
    depth = b[0] if len(b) == 1 else b[-2]
    if a[-1] != depth:
        raise ValueError(
            f"a of shape {a} has {a[-1]} columns but b of shape {b} has {depth} rows"
            " (after any transposes); they must be equal"
        )
    if len(a) == 1 or len(b) == 1:
        return a[:-1] if len(b) == 1 else (*b[:-2], b[-1])
    try:
        return product_shape(a, b)
    except ValueError:
        raise ValueError(
            f"the batch axes of a, {a[:-2]}, and of b, {b[:-2]}, do not broadcast;"
            " each pair must be equal or include a 1"
        ) from None
