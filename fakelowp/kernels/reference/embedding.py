"""Sums of table rows. All bags advance together, one position at a time, in float32."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP16
from fakelowp.kernels.protocol import Bags, Pooling
from fakelowp.kernels.reference.rounding import convert, fma

_Map = Callable[[Array], Array]
_SMALLEST_SCALE = np.float32(1e-8)
_WIDEST_WITH_TWO_SUMS = 96
_WORD_BITS = 16


def pool_rows(bags: Bags, pooling: Pooling, read: Conversion, flush_subnormals: bool) -> Floats:
    """docs/nnpi.md has the formulas. Its `R` is `to_storage` here."""
    to_storage = partial(convert, to=read)

    def flush(x: Array) -> Array:
        return np.where(flush_subnormals & (np.abs(x) < FP16.smallest_normal), np.float32(0), x)

    step = _add_quantized_rows if bags.bits <= 8 else _add_plain_rows
    add_rows = partial(step, bits=bags.bits, pooling=pooling, to_storage=to_storage, flush=flush)
    lengths, columns = np.diff(bags.offsets), bags.columns
    weights = np.ones(len(bags.indices), np.float32) if bags.weights is None else bags.weights

    # One alternates between two sums if a row is short, and its codes fill whole words.
    fills_words = columns * bags.bits % _WORD_BITS == 0
    two_sums = pooling == "fused" and columns <= _WIDEST_WITH_TWO_SUMS and fills_words

    # From +0, each bag adds its rows in the order of its indices.
    sums = np.zeros((2, len(lengths), columns), np.float32)
    for position in range(lengths.max(initial=0)):
        active = np.flatnonzero(lengths > position)
        entries, which = bags.offsets[active] + position, position % 2 if two_sums else 0
        rows = bags.table[bags.indices[entries]]
        sums[which, active] = add_rows(sums[which, active], rows, weights[entries, None])

    # Two of the poolings round once more at the end.
    if pooling == "fused":
        return to_storage(sums[0] + sums[1])
    if pooling == "fp32_sum" and bags.bits > 8:
        return to_storage(sums[0])
    return np.array(sums[0] + np.float32(0) if pooling == "float32" else sums[0])


def _add_plain_rows(
    sums: Array,
    rows: Array,
    weights: Array,
    *,
    bits: int,
    pooling: Pooling,
    to_storage: _Map,
    flush: _Map,
) -> Array:
    entries = rows.astype(np.float32)

    # Round only the entries; those of an fp16 table are taken as they are.
    if pooling == "table_only":
        if bits == 32:
            entries = flush(to_storage(entries))
        return np.asarray(sums + weights * entries)

    # Round both factors. Only "fp16_sum" also rounds the product and the sum.
    if bits == 32 or pooling == "float32":
        entries = to_storage(entries)
    products = to_storage(weights) * entries
    if pooling == "fp16_sum":
        return to_storage(sums + to_storage(products))
    return np.asarray(sums + products)


def _unpack(rows: Array, bits: int) -> tuple[Floats, Floats, Floats]:
    """Splits rows into their codes, scales and biases. A byte's low nibble comes first."""
    trailer = np.dtype("<f4" if bits == 8 else "<f2")
    codes, ends = np.hsplit(rows, [rows.shape[1] - 2 * trailer.itemsize])
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(rows), -1)
    scale, bias = np.hsplit(ends.copy().view(trailer).astype(np.float32), 2)
    return codes.astype(np.float32), scale, bias


def _add_quantized_rows(
    sums: Array,
    rows: Array,
    weights: Array,
    *,
    bits: int,
    pooling: Pooling,
    to_storage: _Map,
    flush: _Map,
) -> Array:
    codes, scale, bias = _unpack(rows, bits)

    # Two poolings dequantise each entry, and then weight it.
    if pooling == "float32":
        return fma(to_storage(weights), fma(scale, codes, bias), sums)
    if pooling == "table_only":
        return fma(weights, flush(to_storage(scale * codes + bias)), sums)

    # One passes the bias through a division by the scale, which it first keeps away from zero.
    if pooling == "fp16_sum_inverse_scale":
        floor = np.where(scale < 0, -_SMALLEST_SCALE, _SMALLEST_SCALE)
        scale = np.where(np.abs(scale) < _SMALLEST_SCALE, floor, scale)
        bias = bias / scale * scale

    # Fold the weight into the row's scale and bias. A 4-bit table has those in fp16 already.
    weights = to_storage(weights)
    if bits == 8:
        scale, bias = to_storage(scale), to_storage(bias)
    weighted_scale, weighted_bias = to_storage(scale * weights), to_storage(bias * weights)

    # Accumulate: by fused multiply-adds, in float32, or rounding every step.
    if pooling == "fused":
        return _multiply_add(weighted_scale, codes, _multiply_add(bias, weights, sums))
    if pooling == "fp32_sum":
        return np.asarray(sums + weighted_scale * codes + weighted_bias)
    entries = to_storage(to_storage(weighted_scale * codes) + weighted_bias)
    return to_storage(sums + entries)


def _multiply_add(a: Array, b: Array, c: Array) -> Floats:
    """Rounds a * b + c to float64, then to fp16's precision. It never overflows or gives -0."""
    wide = np.multiply(a, b, dtype=np.float64) + c
    last_bit = np.maximum(np.frexp(wide)[1] - 1, FP16.min_exponent) - FP16.mantissa_bits
    return np.asarray(np.ldexp(np.rint(np.ldexp(wide, -last_bit)), last_bit) + 0.0, np.float32)
