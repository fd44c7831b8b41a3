"""One node's numerics on a set of kernels: all the arithmetic that an operator can reach."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import DTYPE_FORMATS, HALF_DTYPE_OF, HALF_DTYPES
from fakelowp.arithmetic.orders import SEQUENTIAL, Order
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.per_node.selectors import NodeLabels
from fakelowp.kernels.formulas import (
    IDENTITY,
    Binary,
    Formula,
    FormulaBuilder,
    Opcode,
    Unary,
    constant_bits,
    converting,
)
from fakelowp.kernels.protocol import Gathered, Kernels, Packed, product_shape
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.quantization.products import packed_weights, quantized_product
from fakelowp.ops.core.training import next_seed
from fakelowp.ops.core.undescribed import note_undescribed

_WORTH_A_KERNEL = 1 << 10
_KERNEL_DTYPES = {np.dtype(np.float32), *HALF_DTYPES}


def as_array(x: Any) -> Array:
    """`np.asarray`, but the native kernels' traced arrays pass as they are."""
    array: Array = x if hasattr(x, "__array_function__") else np.asarray(x)
    return array


@cache
def _applying(opcode: Opcode, op: str, arity: int, read: Conversion, to: Conversion) -> Formula:
    builder = FormulaBuilder()
    operands = [builder.add("convert", read, builder.add("load", i)) for i in range(arity)]
    return builder.finish([builder.add("convert", to, builder.add(opcode, op, *operands))])


class Context(NamedTuple):
    """What an operator computes with.

    Unless it says otherwise, a method rounds its operands as the device loads them, and its result
    as the device stores it.

    Attributes:
        numerics: The node's formats, unit, orders and functions.
        node: What selectors see of the node, such as its `aten` operator and that one's `strides`.
        dtypes: Those of its inputs, with None for an absent one.
        kernels: The set of kernels that computes.

    Example: `ctx.write(ctx.read(x) * 2)` is an implementation that doubles x and rounds once.
    """

    kernels: Kernels
    numerics: Numerics
    node: NodeLabels = NodeLabels()
    dtypes: tuple[np.dtype[Any] | None, ...] = ()

    def undescribed(self, reason: str) -> None:
        """Says that the real device would run a kernel here that the profile does not describe."""
        note_undescribed(reason)

    def round(self, x: Array, to: Conversion) -> Floats:
        """Rounds float32 or float64. Each stochastic rounding has random bits of its own."""
        if to.rounding == "stochastic":
            return self.kernels.round(x, to, seed=next_seed(self.node))
        return self.kernels.round(x, to)

    def load(self, x: Array) -> Floats:
        """Rounds an input."""
        return self.kernels.round(self.widen(x), self.numerics.load)

    def load_if_float(self, x: Array) -> Array:
        """Integers and booleans are never rounded."""
        return self.load(x) if x.dtype == np.float32 else x

    def store(self, x: Array) -> Floats:
        """Rounds a result."""
        to = self.numerics.storage
        return self.round(self.widen(x, to), to)

    def store_if_float(self, x: Array) -> Array:
        return self.store(x) if x.dtype == np.float32 else x

    def widen(self, x: Array, to: Conversion | None = None) -> Floats:
        """Widens narrow floats. float64 has to be rounded now, straight to `to` or to storage."""
        if x.dtype == np.float64:
            return self.round(x, to or self.numerics.load)
        return self.cast(x, np.dtype(np.float32))

    def cast(self, x: Array, dtype: np.dtype[Any]) -> Array:
        """`astype`, which NumPy does slowly to and from 16 bits."""
        if x.dtype != dtype and x.size >= _WORTH_A_KERNEL and {x.dtype, dtype} <= _KERNEL_DTYPES:
            return self.kernels.evaluate(IDENTITY, [x], [dtype])[0]
        return x.astype(dtype, copy=False)

    def saturated(self, constant: Array, to: Conversion | None = None) -> Array:
        """Limits the finite values of a graph's constant to the range of `to` or of storage."""
        limit = np.float32((to or self.numerics.storage).format.max)
        always_fits = constant.dtype == np.float32 and limit == np.finfo(np.float32).max
        if not self.numerics.saturate_constants or not constant.size or always_fits:
            return constant
        if -limit <= constant.min() and constant.max() <= limit:
            return constant
        limited = np.where(np.isfinite(constant), np.clip(constant, -limit, limit), constant)
        return limited.astype(constant.dtype)

    def unary(self, op: Unary, x: Floats) -> Floats:
        numerics = self.numerics
        if numerics.functions or numerics.storage.rounding == "stochastic":
            return self.write(self.read(x).apply(op))
        formula = _applying("unary", op, 1, numerics.load, numerics.storage)
        return self.kernels.evaluate(formula, [x])[0]

    def binary(self, op: Binary, a: Floats, b: Floats) -> Floats:
        numerics = self.numerics
        if op == "div" and numerics.divide != "exact":
            return self.write(self.read(a).divided_by(self.read(b)))
        if numerics.storage.rounding == "stochastic":
            formula = _applying("binary", op, 2, numerics.load, TO_FP32)
            return self.store(self.kernels.evaluate(formula, [a, b])[0])
        formula = _applying("binary", op, 2, numerics.load, numerics.storage)
        return self.kernels.evaluate(formula, [a, b])[0]

    def pack(self, b: Array) -> Packed:
        if self.numerics.quantized:
            return packed_weights(self, self.numerics.quantized, self.operand(b, 1))
        return self.kernels.pack(self.widen(self.operand(b, 1)), self.numerics.operands[1])

    def compact(self, a: Array) -> Array:
        """A constant left operand, rounded once and in 16 bits if those hold it."""
        to = self.numerics.operands[0]
        dtype = HALF_DTYPE_OF.get(to.format)
        if dtype is None or self.numerics.quantized:
            return a
        return self.kernels.evaluate(converting(to), [self.operand(a, 0)], [dtype])[0]

    def operand(self, x: Array, side: int) -> Array:
        """`x` in a dtype that the product takes. The product does the rounding."""
        return x if x.dtype in HALF_DTYPES else self.widen(x, self.numerics.operands[side])

    def starting(self, x: Term) -> Floats:
        """A product's `start`, in the format of the unit's sums."""
        return x.convert(Conversion(self.numerics.unit.output))

    def matmul(
        self,
        a: Array,
        b: Array | Packed | Gathered,
        write: Conversion | None = None,
        start: Floats | None = None,
        order: Order | None = None,
    ) -> Floats:
        """The product on the node's unit, with the shapes of `numpy.matmul`.

        Operands are rounded to the unit's input formats; the data of a `Gathered` must be float32.
        k goes in `order`, or else in the profile's.
        """
        shape, numerics = matmul_shape(a.shape, b.shape), self.numerics
        if (write or numerics.storage).rounding == "stochastic":
            return self.round(self.matmul(a, b, TO_FP32, start, order), write or numerics.storage)
        a = self.operand(a[None] if a.ndim == 1 else a, 0)
        if not isinstance(b, Packed | Gathered):
            b = self.operand(b[:, None] if b.ndim == 1 else b, 1)
        same_for_all_rows = b.ndim == 2 and (start is None or start.ndim < 2)
        if order is None and numerics.cuts_k:
            rows = math.prod(a.shape[:-1]) if b.ndim == 2 else a.shape[-2]
            order = numerics.for_sum(a.shape[-1], rows, b.shape[-1]).products
        if same_for_all_rows and a.ndim > 2 and a.flags.c_contiguous:
            a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        if numerics.quantized:
            y = quantized_product(self, numerics.quantized, a, b, start, write or numerics.storage)
            return y.reshape(shape)
        how = numerics.unit, numerics.operands, write or numerics.storage
        order = None if order == SEQUENTIAL else order
        return self.kernels.dot(a, b, start, *how, order=order).reshape(shape)

    def affine(
        self, a: Array, b: Array | Packed | Gathered, bias: Term | None, alpha: float = 1
    ) -> Floats:
        """alpha * (a @ b) + bias. A bias can start the sum only if alpha is 1."""
        if bias is None and alpha == 1:
            return self.matmul(a, b)
        if bias is not None and alpha == 1 and self.numerics.bias == "accumulator":
            return self.matmul(a, b, start=self.starting(bias))
        total = self.float32(self.matmul(a, b, TO_FP32))
        total = total if alpha == 1 else alpha * total
        return self.write(total if bias is None else total + bias)

    def read(self, x: Floats) -> Term:
        """Starts a float32 formula from an input, rounded as it is loaded."""
        return Term.of(self, x).rounded(self.numerics.load)

    def float32(self, x: Array | float) -> Term:
        """Starts a float32 formula from a value that is not to be rounded to storage."""
        if isinstance(x, int | float):
            return Term(self, "constant", constant_bits(x), ())
        array = as_array(x)
        is_loadable = array.dtype in (np.float32, np.bool) or array.dtype in HALF_DTYPES
        return Term.of(self, array if is_loadable else array.astype(np.float32))

    def write(self, result: Term) -> Floats:
        """Ends a float32 formula with its one rounding to storage."""
        return result.convert(self.numerics.storage)

    def stored(self, result: Term) -> Term:
        """`write`, for one of several results that `evaluate` then computes together."""
        return result.rounded(self.numerics.storage)

    def stored_statistic(self, result: Term) -> Term:
        """The same for a result that is declared float32, whatever the inputs' dtype."""
        return result if self.numerics.results == "declared" else self.stored(result)

    def result_dtype(self, declared: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype in which a result passes on."""
        widened = self.numerics.results == "widened" and declared in HALF_DTYPES
        return np.dtype(np.float32) if widened else declared

    def as_result(self, y: Array, declared: np.dtype[Any]) -> Array:
        """`y` in the dtype in which it passes on. Where inputs' dtypes differ, only this rounds."""
        if declared in HALF_DTYPES:
            to = self.numerics.storing(DTYPE_FORMATS[declared], self.numerics.saturate_results)
            is_cast = to == Conversion(to.format) or self.numerics.results == "widened"
            y = y if is_cast else self.round(y, to)
        return self.cast(y, self.result_dtype(declared))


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
