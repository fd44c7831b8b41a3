"""A profile on a set of kernels: all the arithmetic that an operator can reach."""

import math
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.profiles import Profile
from fakelowp.kernels.protocol import Binary, Kernels, Packed, Unary, product_shape
from fakelowp.ops.core.formulas import Term


class Context(NamedTuple):
    """Unless it says otherwise, a method rounds its operands and its result to storage."""

    kernels: Kernels
    profile: Profile

    def store(self, x: Array) -> Floats:
        return self.kernels.round(self.widen(x), self.profile.to_storage)

    def store_if_float(self, x: Array) -> Array:
        """Integers and booleans are never rounded."""
        return self.store(x) if x.dtype == np.float32 else x

    def widen(self, x: Array, to: Conversion | None = None) -> Floats:
        """Widens narrow floats. float64 has to be rounded now, straight to `to` or to storage."""
        if x.dtype == np.float64:
            return self.kernels.round(x, to or self.profile.to_storage)
        return x.astype(np.float32, copy=False)

    def saturated(self, constant: Array, to: Conversion | None = None) -> Array:
        """Limits the finite values of a graph's constant to the range of `to` or of storage."""
        limit = np.float32((to or self.profile.to_storage).format.max)
        if not self.profile.saturate_constants or not constant.size:
            return constant
        if -limit <= constant.min() and constant.max() <= limit:
            return constant
        limited = np.where(np.isfinite(constant), np.clip(constant, -limit, limit), constant)
        return limited.astype(constant.dtype)

    def unary(self, op: Unary, x: Floats) -> Floats:
        return self.kernels.unary(op, x, self.profile.to_storage, self.profile.to_storage)

    def binary(self, op: Binary, a: Floats, b: Floats) -> Floats:
        return self.kernels.binary(op, a, b, self.profile.to_storage, self.profile.to_storage)

    def softmax(self, x: Floats, axis: int) -> Floats:
        moved = np.moveaxis(x, axis, -1)
        rows = moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])
        result = self.kernels.softmax(rows, self.profile.to_storage, self.profile.to_storage)
        return np.moveaxis(result.reshape(moved.shape), -1, axis)

    def pack(self, b: Array) -> Packed:
        to = self.profile.to_operands[1]
        return self.kernels.pack(self.widen(b, to), to)

    def matmul(
        self,
        a: Array,
        b: Array | Packed,
        write: Conversion | None = None,
        start: Floats | None = None,
    ) -> Floats:
        """With the shapes of `numpy.matmul`. Operands are rounded to the unit's input formats."""
        shape = matmul_shape(a.shape, b.shape)
        read = self.profile.to_operands
        a = self.widen(a[None] if a.ndim == 1 else a, read[0])
        if not isinstance(b, Packed):
            b = self.widen(b[:, None] if b.ndim == 1 else b, read[1])
        if (
            b.ndim == 2
            and a.ndim > 2
            and a.flags.c_contiguous
            and (start is None or start.ndim < 2)
        ):
            a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        write = write or self.profile.to_storage
        if self.profile.cuts_k and not isinstance(b, Packed) and a.shape[-1]:
            return self._sum_of_pieces(a, b, start).convert(write).reshape(shape)
        return self.kernels.dot(a, b, start, self.profile.unit, read, write).reshape(shape)

    def _sum_of_pieces(self, a: Floats, b: Floats, start: Floats | None) -> Term:
        profile, depth = self.profile, a.shape[-1]
        tile = profile.split_k_tile or profile.unit.block
        length = -(-depth // (tile * profile.split_k)) * tile

        def chain(first: int, end: int) -> Term:
            operands = a[..., first:end], b[..., first:end, :], None if first else start
            return self.float32(
                self.kernels.dot(*operands, profile.unit, profile.to_operands, TO_FP32)
            )

        def part(first: int) -> Term:
            end, step = min(first + length, depth), profile.promotion_interval or length
            return reduce(add, (chain(k, min(k + step, end)) for k in range(first, end, step)))

        return reduce(add, map(part, range(0, depth, length)))

    def affine(self, a: Array, b: Array | Packed, bias: Term | None, alpha: float = 1) -> Floats:
        """alpha * (a @ b) + bias. A bias can start the sum only if alpha is 1."""
        if bias is None and alpha == 1:
            return self.matmul(a, b)
        if bias is not None and alpha == 1 and self.profile.bias == "accumulator":
            return self.matmul(a, b, start=bias.convert(Conversion(self.profile.unit.output)))
        total = self.float32(self.matmul(a, b, TO_FP32))
        total = total if alpha == 1 else alpha * total
        return self.write(total if bias is None else total + bias)

    def read(self, x: Floats) -> Term:
        """Starts a float32 formula from an operand rounded to storage."""
        return Term(self.kernels, x, self.profile.to_storage)

    def float32(self, x: Array | float) -> Term:
        """Starts a float32 formula from a value that is not to be rounded to storage."""
        return Term(self.kernels, np.asarray(x, np.float32))

    def write(self, result: Term) -> Floats:
        """Ends a float32 formula with its one rounding to storage."""
        return result.convert(self.profile.to_storage)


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
