"""Matrix units, one block at a time, in float64. Operands are [..., M, N, block] when broadcast.

Infinities and NaNs need no cases of their own: they pass through every step as IEEE 754 has it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.units import (
    SCALE_MIN_EXPONENTS,
    AlignedSum,
    BlockUnit,
    ExactSum,
    LaneSum,
    PairwiseSum,
    WidenedSum,
)
from fakelowp.kernels.reference.rounding import add_to_odd, convert, round_doubles

_MINUS_INFINITY = -500  # As a weight: below any real one, yet a power of two that float64 has.


def sum_by_blocks(
    a: Array, b: Array, c: Array, unit: BlockUnit, scales: tuple[Array, Array] | None
) -> Array:
    padding = -a.shape[-1] % unit.block
    operands = [a, b.mT]
    if unit.flush_operands:
        operands = [
            np.where(np.abs(x) < format.smallest_normal, 0, x)
            for x, format in zip(operands, unit.inputs, strict=True)
        ]
    if scales and isinstance(unit, AlignedSum):
        run_of_k = np.arange(a.shape[-1]) // unit.scale_block
        operands += [scales[0][..., run_of_k], scales[1].mT[..., run_of_k]]
    padded = [
        np.pad(x.astype(np.float64), [(0, 0)] * (x.ndim - 1) + [(0, padding)]) for x in operands
    ]
    crossed = [x[..., None, :, :] if i % 2 else x[..., :, None, :] for i, x in enumerate(padded)]
    c = c.astype(np.float64)
    for k in range(0, a.shape[-1], unit.block):
        c = _STEPS[type(unit)](unit, c, *(x[..., k : k + unit.block] for x in crossed)).astype(
            np.float64
        )
    return c


def _exponent(x: Array, lowest: int) -> Array:
    return np.asarray(np.maximum(np.frexp(x)[1] - 1, lowest))


def _weight(x: Array, lowest: int) -> Array:
    return np.where(x == 0, 2 * _MINUS_INFINITY, _exponent(x, lowest))


def _weights(unit: BlockUnit, a: Array, b: Array) -> Array:
    return np.asarray(
        _weight(a, unit.inputs[0].min_exponent) + _weight(b, unit.inputs[1].min_exponent)
    )


def _chop(x: Array, q: Array) -> Array:
    return np.asarray(np.ldexp(np.trunc(np.ldexp(x, -q)), q))


def _down(x: Array, q: Array) -> Array:
    return np.asarray(np.ldexp(np.floor(np.ldexp(x, -q)), q))


def _aligned(unit: AlignedSum, c: Array, a: Array, b: Array, *scales: Array) -> Array:
    terms, weights = a * b, _weights(unit, a, b)
    if unit.scale:
        alpha, beta = (s[..., :: unit.group] for s in scales)
        scale_weights = sum(_weight(s, SCALE_MIN_EXPONENTS[unit.scale]) for s in (alpha, beta))
        if unit.group > 1:
            groups = terms.reshape(*terms.shape[:-1], unit.block // unit.group, unit.group)
            terms, weights = groups.sum(-1), np.where(groups.any(-1), 0, 2 * _MINUS_INFINITY)
        terms, weights = terms * alpha * beta, weights + scale_weights

    e = np.maximum(
        weights.max(-1, initial=unit.exponent_floor), _weight(c, unit.output.min_exponent)
    )
    q = e - unit.alignment_bits
    total = _chop(c, q) + _chop(terms, q[..., None]).sum(-1)
    result = unit.result
    if unit.rounding == "nearest_even":
        return round_doubles(total, Conversion(result)) + 0.0
    d = _chop(total, _exponent(total, result.min_exponent) - result.mantissa_bits)
    return np.where(np.abs(d) > result.max, d * np.inf, d + 0.0)


def _widened(unit: WidenedSum, c: Array, a: Array, b: Array) -> Array:
    first = np.arange(unit.block) % 4 < 2
    u = _aligned(unit.step, np.zeros_like(c), a[..., first], b[..., first])
    v = _aligned(unit.step, u, a[..., ~first], b[..., ~first])
    return convert(add_to_odd(v, c), Conversion(unit.output))


def _lanes(unit: LaneSum, c: Array, a: Array, b: Array) -> Array:
    products = a * b
    products = np.where(np.abs(products) >= 2.0**128, products * np.inf, products)
    by_lane = (*products.shape[:-1], unit.block // unit.lanes, unit.lanes)
    lane_tops = _weights(unit, a, b).reshape(by_lane).max(-2, initial=_MINUS_INFINITY)
    lane_sums = _chop(products.reshape(by_lane), lane_tops[..., None, :] - 24).sum(-2)
    top = lane_tops.max(-1)
    total = _down(lane_sums, top[..., None] - 24).sum(-1)

    own = np.where(c == 0, FP32.min_exponent, _exponent(c, FP32.min_exponent))
    e = np.maximum(top, own)
    dropped = (unit.lanes == 2) & (own < e - 25) & np.isfinite(c)
    v = _down(total, e - 32) + np.where(dropped, 0, _down(c, e - 24)) + 0.0
    return _down(v, _exponent(v, FP32.min_exponent) - 31).astype(np.float32)


def _exact(unit: ExactSum, c: Array, a: Array, b: Array) -> Array:
    terms = np.concatenate([c[..., None], a * b], axis=-1)
    total = terms.sum(-1) + 0.0
    # Terms of at most 24 bits, within 22 binades of each other, add exactly in float64.
    sizes = np.abs(terms)
    spread = sizes.max(-1) > 2.0**22 * sizes.min(-1, initial=np.inf, where=terms != 0)
    hard = spread & np.isfinite(total)
    rows = terms[hard].tolist()
    nearest = list(map(math.fsum, rows))
    rest = [math.fsum([*row, -s]) for row, s in zip(rows, nearest, strict=True)]
    total[hard] = add_to_odd(np.array(nearest), np.array(rest))
    return np.asarray(total, np.float32)


def _pairwise(unit: PairwiseSum, c: Array, a: Array, b: Array) -> Array:
    def flushed(x: Array) -> Array:
        return np.where(np.abs(x) < FP32.smallest_normal, np.copysign(np.float32(0), x), x)

    a, b, c = (
        np.where(np.abs(x) < format.smallest_normal, 0, x).astype(np.float32)
        for x, format in zip((a, b, c), (*unit.inputs, FP32), strict=True)
    )
    terms = flushed(a * b)
    while terms.shape[-1] > 1:
        terms = flushed(terms[..., 0::2] + terms[..., 1::2])
    return flushed(c + terms[..., 0])


_STEPS: dict[type, Callable[..., Any]] = {
    AlignedSum: _aligned,
    WidenedSum: _widened,
    LaneSum: _lanes,
    ExactSum: _exact,
    PairwiseSum: _pairwise,
}
