"""Scatters. With a reduction, they compute."""

import math
from functools import partial
from typing import Literal

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.ops.core.checks import check_same_dtype
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import operator
from fakelowp.ops.standard.movement.indexing import element_positions

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINERS = {
    "add": (Term.__add__, np.add),
    "mean": (Term.__add__, np.add),
    "mul": (Term.__mul__, np.multiply),
    "max": (Term.maximum, np.maximum),
    "min": (Term.minimum, np.minimum),
}


def _scatter(
    ctx: Context, x: Array, positions: tuple[Array, ...], updates: Array, reduction: _Reduction
) -> Array:
    """Updates of one place apply in row-major order."""
    check_same_dtype(x, updates)
    outer = x.shape[: len(positions)]
    places = np.arange(math.prod(outer)).reshape(outer)[positions].ravel()
    row = math.prod(x.shape[len(positions) :])
    y, updates = x.reshape(math.prod(outer), row).copy(), updates.reshape(len(places), row)
    if reduction == "none":
        y[places] = updates
        return y.reshape(x.shape)

    on_floats, on_integers = _COMBINERS[reduction]
    counts = 1 + np.bincount(places, minlength=len(y))[:, None]
    if not is_float(x.dtype):
        on_integers.at(y, places, updates)
        return np.asarray(y // counts if reduction == "mean" else y, x.dtype).reshape(x.shape)
    y, updates, order = ctx.store(y), ctx.store(updates), places.argsort(stable=True)
    earlier = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    # Round n takes each place's n-th update, so no place occurs twice in one.
    for turn in np.split(order[earlier.argsort(stable=True)], np.bincount(earlier).cumsum()[:-1]):
        y[places[turn]] = on_floats(ctx.float32(y[places[turn]]), ctx.float32(updates[turn])).values
    total = ctx.float32(y) / ctx.float32(counts) if reduction == "mean" else ctx.float32(y)
    return ctx.write(total).astype(ctx.result_dtype(x.dtype)).reshape(x.shape)


_scatterer = partial(operator, moves=True, control_inputs=[1])


@_scatterer("ScatterElements")
def scatter_elements(
    ctx: Context,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    axis: int = 0,
    reduction: _Reduction = "none",
) -> Array:
    return _scatter(ctx, x, element_positions(x, indices, axis), updates, reduction)


@_scatterer("ScatterND")
def scatter_nd(
    ctx: Context, x: Array, indices: Array, updates: Array, *, reduction: _Reduction = "none"
) -> Array:
    return _scatter(ctx, x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)
