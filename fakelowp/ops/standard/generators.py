"""Operators that make values: by counting, or at random."""

import math

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.kernels.protocol import check_size
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.casts import convert


@operator("Range", control_inputs=[0, 1, 2])
def count_up(
    ctx: Context, start: Array, limit: Array, delta: Array, *, stash_type: int = 1
) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    count = max(math.ceil((last - first) / step), 0)
    check_size([count])
    if not is_float(start.dtype):
        return np.asarray(np.arange(first, last, step), start.dtype)
    values = first + np.arange(count) * step
    if ctx.numerics.results != "declared":
        return ctx.store(values)
    return convert(ctx, values, start.dtype)


@operator("Dropout", moves=True, control_inputs=[1, 2])
def dropout(
    ctx: Context,
    x: Array,
    rate: Array | None = None,
    training: Array | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Array, Array]:
    """In training it draws as ONNX's reference does, the same for every run."""
    if not training:
        return x, np.ones(x.shape, bool)
    check_float(x)
    ratio = ratio if rate is None else rate.item()
    kept = np.random.RandomState(seed % 2**32).uniform(0, 1, x.shape) >= ratio
    if x.dtype == np.float64 and ctx.numerics.results == "declared":
        return np.asarray(x * kept / (1 - ratio)), np.asarray(kept)
    scaled = ctx.read(ctx.widen(x)) * ctx.float32(np.asarray(kept)) / (1 - ratio)
    return ctx.write(scaled).astype(x.dtype), np.asarray(kept)
