"""Operators that count, sort, scan or scatter."""

import math
from functools import partial
from typing import Literal

import numpy as np

from fakelowp.arithmetic.formats import is_float
from fakelowp.kernels.protocol import Array
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import operator
from fakelowp.ops.standard.checks import check_float, check_same_dtype
from fakelowp.ops.standard.elementwise import as_stored
from fakelowp.ops.standard.indexing import element_positions
from fakelowp.ops.terms import Term

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINERS = {
    "add": (Term.__add__, np.add),
    "mean": (Term.__add__, np.add),
    "mul": (Term.__mul__, np.multiply),
    "max": (Term.maximum, np.maximum),
    "min": (Term.minimum, np.minimum),
}


@operator("Range", parameters=[0, 1, 2])
def count_up(
    on: Machine, start: Array, limit: Array, delta: Array, *, stash_type: int = 1
) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    if not is_float(start.dtype):
        return np.asarray(np.arange(first, last, step), start.dtype)
    return on.rounded(first + np.arange(max(math.ceil((last - first) / step), 0)) * step)


@operator("TopK", parameters=[1])
def top_k(
    on: Machine, x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """Of equal values, the first comes first."""
    x = as_stored(on, x)
    if not 0 <= k.item() <= x.shape[axis]:
        raise ValueError(f"k is {k.item()}; it must be from 0 to {x.shape[axis]}")
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, stable=True), axis)
    else:
        order = x.argsort(axis, stable=True)
    order = order.take(np.arange(k.item()), axis)
    return np.take_along_axis(x, order, axis), order


@operator("CumSum", parameters=[1])
def cumulative_sum(
    on: Machine, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0
) -> Array:
    direction = -1 if reverse else 1
    terms = np.moveaxis(as_stored(on, x), axis.item(), 0)[::direction]
    sums = np.zeros((len(terms) + 1, *terms.shape[1:]), x.dtype)
    if x.dtype == np.float32:
        for i in range(len(terms)):
            sums[i + 1] = (on.exact(sums[i]) + on.exact(terms[i])).values
    else:
        terms.cumsum(0, out=sums[1:])
    return np.moveaxis(
        as_stored(on, sums[:-1] if exclusive else sums[1:])[::direction], 0, axis.item()
    )


@operator("Dropout", moves=True, parameters=[1, 2])
def dropout(
    on: Machine,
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
    scaled = on.read(on.as_float32(x)) * on.exact(np.asarray(kept)) / (1 - ratio)
    return on.write(scaled).astype(x.dtype), np.asarray(kept)


def _scatter(
    on: Machine, x: Array, positions: tuple[Array, ...], updates: Array, reduction: _Reduction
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
    y, updates, order = on.rounded(y), on.rounded(updates), places.argsort(stable=True)
    earlier = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    # Round n takes each place's n-th update, so no place occurs twice in one.
    for turn in np.split(order[earlier.argsort(stable=True)], np.bincount(earlier).cumsum()[:-1]):
        y[places[turn]] = on_floats(on.exact(y[places[turn]]), on.exact(updates[turn])).values
    total = on.exact(y) / on.exact(counts) if reduction == "mean" else on.exact(y)
    return on.write(total).astype(x.dtype).reshape(x.shape)


_scatterer = partial(operator, moves=True, parameters=[1])


@_scatterer("ScatterElements")
def scatter_elements(
    on: Machine,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    axis: int = 0,
    reduction: _Reduction = "none",
) -> Array:
    return _scatter(on, x, element_positions(x, indices, axis), updates, reduction)


@_scatterer("ScatterND")
def scatter_nd(
    on: Machine, x: Array, indices: Array, updates: Array, *, reduction: _Reduction = "none"
) -> Array:
    return _scatter(on, x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)
