"""Embedding bags, and the row-wise quantised tables that they read."""

import math
from typing import Literal, get_args

import numpy as np

from fakelowp._messages import unknown
from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP16
from fakelowp.arithmetic.formats import FP16
from fakelowp.kernels.protocol import Bags, Pooling
from fakelowp.ops.core.context import Context

Mode = Literal["sum", "mean"]

_PLAIN: tuple[Pooling, ...] = "float32", "table_only", "fp32_sum", "fp16_sum"
POOLINGS: dict[int, tuple[Pooling, ...]] = {
    32: _PLAIN,
    16: _PLAIN,
    8: get_args(Pooling),
    4: ("float32", "table_only", "fused"),
}


def pool(
    ctx: Context,
    table: Array,
    indices: Array,
    lengths: Array,
    weights: Array | None,
    bits: int,
    mode: Mode,
    pooling: Pooling,
    flush_subnormals: bool = True,
) -> Array:
    """`bits` is 8 or 4 for a quantised table, and 0 for a plain one."""
    bags = _checked_bags(ctx, table, indices, lengths, weights, bits)
    if pooling not in POOLINGS[bags.bits]:
        raise unknown(f"arithmetic for a {bags.bits}-bit table:", pooling, POOLINGS[bags.bits])
    if pooling != "float32" and ctx.numerics.storage.format != FP16:
        raise ValueError(
            f"the arithmetic {pooling!r} needs a profile that stores fp16, such as nnpi"
        )
    sums = ctx.kernels.pool_rows(bags, pooling, ctx.numerics.load, flush_subnormals)
    result = ctx.float32(sums)
    if mode == "mean":
        share = (1 / ctx.float32(np.maximum(lengths, 1)[:, None])).values
        in_float32 = pooling in ("float32", "table_only")
        result = result * ctx.float32(share) if in_float32 else ctx.read(sums) * ctx.read(share)
    stored = pooling == "float32" or (not bits and pooling != "table_only")
    return (ctx.write(result) if stored else result.values).reshape(
        len(lengths), *([bags.columns] if bits else table.shape[1:])
    )


def _checked_bags(
    ctx: Context, table: Array, indices: Array, lengths: Array, weights: Array | None, bits: int
) -> Bags:
    if bits and (table.dtype != np.uint8 or table.ndim != 2 or table.shape[1] <= bits):
        raise ValueError(f"a {bits}-bit table must be a uint8 matrix with more than {bits} columns")
    if not bits:
        if table.dtype.kind in "biu" or not table.ndim:
            raise TypeError("a plain table must be floating-point, with at least one axis")
        table = table if table.dtype == np.float16 else ctx.widen(table)
        table = table.reshape(len(table), math.prod(table.shape[1:]))
    for name, x in ("indices", indices), ("lengths", lengths):
        if x.ndim != 1 or (x.size and x.dtype.kind not in "iu"):
            raise TypeError(f"{name} must be a vector of integers")
    if weights is not None and (weights.shape != indices.shape or weights.dtype != np.float32):
        raise ValueError(f"weights must be {len(indices)} floats, one per index")
    if lengths.min(initial=0) < 0:
        raise ValueError(f"lengths[{lengths.argmin()}] is {lengths.min()}; it must not be negative")
    offsets = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
    if offsets[-1] != len(indices):
        raise ValueError(f"lengths add up to {offsets[-1]}, but there are {len(indices)} indices")
    if indices.size and not 0 <= indices.min() <= indices.max() < len(table):
        first = ((indices < 0) | (indices >= len(table))).argmax()
        raise ValueError(
            f"indices[{first}] is {indices[first]}, out of range for {len(table)} rows"
        )
    return Bags(
        table, bits or 8 * table.itemsize, indices.astype(np.int64, copy=False), offsets, weights
    )


def quantize_rows(ctx: Context, x: Array, bits: int) -> Array:
    """Each row of the last axis becomes its codes, then its scale and its bias."""
    if x.dtype != np.float32:
        raise TypeError("the rows must be float32")
    if not x.ndim or not x.shape[-1] or (bits == 4 and x.shape[-1] % 2):
        raise ValueError("the last axis must not be empty, and for 4 bits its extent must be even")
    if not np.isfinite(x).all():
        raise ValueError("the rows must be finite")
    rows = ctx.float32(x)
    low, high = (rows.reduce(op, [x.ndim - 1]) for op in ("min", "max"))
    if bits == 8:
        scale, gain = (high - low) / 255, 255 / (high - low + 1e-8)
    else:
        low = ctx.float32(low.convert(TO_FP16))
        scale = ctx.float32(((high - low) / 15).convert(TO_FP16))
        scale = scale.where(scale, 1)
        gain = 1 / scale
    ends = np.concatenate([scale.values, low.values], axis=-1)
    if not np.isfinite(ends).all():
        raise ValueError(f"a row's minimum or range is beyond {'float32' if bits == 8 else 'fp16'}")
    codes: Array = ((rows - low) * gain).apply("rint").values.clip(0, 2**bits - 1).astype(np.uint8)
    if bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return np.concatenate([codes, ends.astype("<f4" if bits == 8 else "<f2").view(np.uint8)], -1)
