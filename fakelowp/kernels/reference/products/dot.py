"""Matrix products: every output runs its own sum, in the order that the unit defines."""

from collections.abc import Callable, Sequence

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP16, Format
from fakelowp.arithmetic.orders import Order
from fakelowp.arithmetic.units import Chain, IntegerSum, IntegerUnit, Unit
from fakelowp.kernels.protocol import Gathered, Packed, product_shape
from fakelowp.kernels.reference.orders import of_arrays, rounded
from fakelowp.kernels.reference.products.blocks import sum_by_blocks
from fakelowp.kernels.reference.rounding import add_to_odd, convert, flush, round, round_doubles

_LARGEST_INTEGER = 255


def pack(b: Floats, read: Conversion) -> Packed:
    return Packed(b.shape, round(b, read))


def dot(
    a: Floats,
    b: Floats | Packed | Gathered,
    c: Floats | None,
    unit: Unit,
    read: tuple[Conversion, Conversion],
    write: Conversion,
    scales: tuple[Floats, Floats] | None = None,
    order: Order | None = None,
) -> Floats:
    sums = np.zeros(product_shape(a.shape, b.shape), np.float32)
    if not sums.size:
        return sums
    if c is not None:
        sums[...] = c
    if isinstance(b, Gathered) and a.ndim < b.ndim and not scales:
        # One image at a time, to spare memory.
        for item, data in enumerate(b.data):
            start = None if c is None else sums[item]
            sums[item] = dot(a, b._replace(data=data), start, unit, read, write, order=order)
        return sums
    b = b.unfolded() if isinstance(b, Gathered) else b
    right = b.contents if isinstance(b, Packed) else round(b, read[1])
    left = round(a, read[0])
    if isinstance(unit, IntegerSum):
        return convert(_integer_sums(left, right) + sums, write)

    def walk(start: Array, ks: slice) -> Array:
        operands = left[..., ks], right[..., ks, :], start.copy()
        if isinstance(unit, Chain):
            return _chain(*operands, unit)
        return sum_by_blocks(*operands, unit, scales)

    if order is None:
        return convert(walk(sums, slice(None)), write)
    start = None if c is None else sums
    return convert(walks_in_order(order, unit, walk, sums.shape, a.shape[-1], start), write)


def walks_in_order(
    order: Order,
    unit: Unit,
    walk: Callable[[Array, slice], Array],
    shape: Sequence[int],
    depth: int,
    start: Array | None,
) -> Array:
    """`walk(sums, ks)` takes the unit over consecutive k. It starts from a value of its own
    output's format, and the order's accumulator does not concern it."""

    def extend(sums: Array, ks: Sequence[int], accumulator: Format) -> Array:
        sums = rounded(sums, unit.output)
        for run in np.split(np.array(ks), np.flatnonzero(np.diff(ks) != 1) + 1):
            sums = np.asarray(walk(sums, slice(run[0], run[-1] + 1)), np.float32)
        return sums

    return of_arrays(shape, extend).in_order(order, depth, start)


def _chain(a: Array, b: Array, sums: Array, unit: Chain) -> Array:
    if unit == Chain(FP16):
        # A product of fp16 values is exact in float32, so this is already a fused multiply-add.
        for k in range(a.shape[-1]):
            sums += a[..., :, k, None] * b[..., None, k, :]
        return sums

    a, b, sums = (x.astype(np.float64) for x in (a, b, sums))
    if unit.flush_products:
        a, b = flush(a, unit.input.smallest_normal), flush(b, unit.input.smallest_normal)
    for k in range(a.shape[-1]):
        products = a[..., :, k, None] * b[..., None, k, :]
        if unit.product:
            products = round_doubles(products, Conversion(unit.product))
            if unit.flush_products:
                products = flush(products, unit.product.smallest_normal)
        sums = convert(add_to_odd(sums, products), Conversion(unit.accumulator))
        if unit.flush_sums:
            sums = flush(sums, unit.accumulator.smallest_normal)
    return sums


def _integer_sums(a: Floats, b: Floats) -> Floats:
    fits = [(np.abs(x) <= _LARGEST_INTEGER) & (x == np.rint(x)) for x in (a, b)]
    sums = integer_dot(np.where(fits[0], a, 0), np.where(fits[1], b, 0)).astype(np.int32)
    is_defined = fits[0].all(-1, keepdims=True) & fits[1].all(-2, keepdims=True)
    return np.where(is_defined, sums.astype(np.float32), np.float32(np.nan))


def integer_dot(a: Array, b: Array, unit: IntegerUnit = "exact") -> Array:
    if unit == "saturating_pairs":
        total, int16 = np.zeros(product_shape(a.shape, b.shape), np.int64), np.iinfo(np.int16)
        for k in range(0, a.shape[-1], 2):
            pair = a[..., k : k + 2].astype(np.int64) @ b[..., k : k + 2, :].astype(np.int64)
            total += pair.clip(int16.min, int16.max)
        return total

    # Every partial sum is an integer below 2^53, so BLAS's order of summation cannot matter.
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64), np.int64)
