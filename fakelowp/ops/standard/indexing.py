"""Operators that select data. They never round."""

from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp.kernels.protocol import Array
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import operator
from fakelowp.ops.standard.checks import check_same_dtype, integers


@operator("Where", moves=True, parameters=[0])
def where(on: Machine, condition: Array, a: Array, b: Array) -> Array:
    check_same_dtype(a, b)
    return np.where(condition, a, b)


@operator("Slice", moves=True, parameters=[1, 2, 3, 4])
def take_slice(
    on: Machine,
    x: Array,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Array:
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        integers(axes) or range(starts.size),
        integers(starts),
        integers(ends),
        integers(steps) or [1] * starts.size,
        strict=True,
    ):
        # Going backwards, ONNX moves a start before the beginning to 0; Python selects nothing.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@operator("Gather", moves=True, parameters=[1])
def gather(on: Machine, x: Array, indices: Array, *, axis: int = 0) -> Array:
    # np.take would first copy the whole of a table that is not contiguous.
    return np.asarray(x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (indices,)])


def element_positions(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != x.ndim:
        raise ValueError("the data and the indices must have the same rank")
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = indices
    return tuple(positions)


@operator("GatherElements", moves=True, parameters=[1])
def gather_elements(on: Machine, x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[element_positions(x, indices, axis)]


@operator("GatherND", moves=True, parameters=[1])
def gather_nd(on: Machine, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(x[(*batch, *np.moveaxis(indices, -1, 0))])


@operator("Trilu", moves=True, parameters=[1])
def trilu(on: Machine, x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


@operator("Pad", moves=True, parameters=[1, 3])
def pad(
    on: Machine,
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[integers(axes) or slice(None)] = pads.reshape(2, -1).T
    if not x.ndim:
        return x
    added, removed = np.maximum(widths, 0), np.maximum(-widths, 0)
    if mode != "constant":
        return np.pad(_cropped(x, removed), added, mode)
    fill = 0 if value is None else value.reshape(())
    return _cropped(np.pad(x, added, constant_values=fill), removed)


def _cropped(x: Array, margins: Array) -> Array:
    return x[tuple(slice(low, n - high) for n, (low, high) in zip(x.shape, margins, strict=True))]
