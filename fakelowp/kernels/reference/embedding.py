"""Sums of table rows. All bags advance together, one position at a time, in float32."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP16
from fakelowp.kernels.protocol import Bags, Pooling
from fakelowp.kernels.reference.nnpi import multiply_add
from fakelowp.kernels.reference.rounding import convert, fma

_Map = Callable[[Array], Array]
_SMALLEST_SCALE = np.float32(1e-8)
_WIDEST_WITH_TWO_SUMS = 96


def pool_rows(bags: Bags, pooling: Pooling, read: Conversion, flush_subnormals: bool) -> Floats:
    r = partial(convert, to=read)

    def d(x: Array) -> Array:
        return np.where(flush_subnormals & (np.abs(x) < FP16.smallest_normal), np.float32(0), x)

    step = _quantized_step if bags.bits <= 8 else _plain_step
    lengths, columns = np.diff(bags.offsets), bags.columns
    two_sums = (
        pooling == "nnpi" and columns <= _WIDEST_WITH_TWO_SUMS and columns % (16 // bags.bits) == 0
    )
    weights = np.ones(len(bags.indices), np.float32) if bags.weights is None else bags.weights
    sums = np.zeros((2, len(lengths), columns), np.float32)
    for position in range(lengths.max(initial=0)):
        active = np.flatnonzero(lengths > position)
        entries, which = bags.offsets[active] + position, position % 2 if two_sums else 0
        rows, w = bags.table[bags.indices[entries]], weights[entries, None]
        sums[which, active] = step(sums[which, active], rows, w, bags.bits, pooling, r, d)

    if pooling == "nnpi":
        return r(sums[0] + sums[1])
    if pooling == "fp32_sum" and bags.bits > 8:
        return r(sums[0])
    return np.array(sums[0] + np.float32(0) if pooling == "float32" else sums[0])


def _plain_step(
    s: Array, rows: Array, w: Array, bits: int, pooling: Pooling, r: _Map, d: _Map
) -> Array:
    e = rows.astype(np.float32)
    if pooling == "table_only":
        return np.asarray(s + w * (d(r(e)) if bits == 32 else e))
    product = r(w) * (r(e) if bits == 32 or pooling == "float32" else e)
    return r(s + r(product)) if pooling == "fp16_sum" else np.asarray(s + product)


def _unpack(rows: Array, bits: int) -> tuple[Floats, Floats, Floats]:
    trailer = np.dtype("<f4" if bits == 8 else "<f2")
    codes, ends = np.hsplit(rows, [rows.shape[1] - 2 * trailer.itemsize])
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(rows), -1)
    scale, bias = np.hsplit(ends.copy().view(trailer).astype(np.float32), 2)
    return codes.astype(np.float32), scale, bias


def _quantized_step(
    s: Array, rows: Array, w: Array, bits: int, pooling: Pooling, r: _Map, d: _Map
) -> Array:
    q, scale, bias = _unpack(rows, bits)
    if pooling == "float32":
        return fma(r(w), fma(scale, q, bias), s)
    if pooling == "table_only":
        return fma(w, d(r(scale * q + bias)), s)

    if pooling == "fp16_sum_inverse_scale":
        floor = np.where(scale < 0, -_SMALLEST_SCALE, _SMALLEST_SCALE)
        scale = np.where(np.abs(scale) < _SMALLEST_SCALE, floor, scale)
        bias = bias / scale * scale
    if bits == 8:
        scale, bias = r(scale), r(bias)
    sigma, beta = r(scale * r(w)), r(bias * r(w))
    if pooling == "nnpi":
        return multiply_add(sigma, q, multiply_add(bias, r(w), s))
    if pooling == "fp32_sum":
        return np.asarray(s + sigma * q + beta)
    return r(s + r(r(sigma * q) + beta))
