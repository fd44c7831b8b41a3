"""Operators that select data. They never round."""

from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp._types import Array
from fakelowp.kernels.protocol import check_size
from fakelowp.ops.core.checks import check_same_dtype, integers
from fakelowp.ops.core.context import Context, as_array
from fakelowp.ops.core.registry import operator


@operator("Where", moves=True, control_inputs=[0])
def where(ctx: Context, condition: Array, a: Array, b: Array) -> Array:
    check_same_dtype(a, b)
    return np.where(condition, a, b)


@operator("Slice", moves=True, control_inputs=[1, 2, 3, 4])
def take_slice(
    ctx: Context,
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


@operator("Gather", moves=True, control_inputs=[1])
def gather(ctx: Context, x: Array, indices: Array, *, axis: int = 0) -> Array:
    # np.take would first copy the whole of a table that is not contiguous.
    return as_array(x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (indices,)])


def element_positions(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != x.ndim:
        raise ValueError("the data and the indices must have the same rank")
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = indices
    return tuple(positions)


@operator("GatherElements", moves=True, control_inputs=[1])
def gather_elements(ctx: Context, x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[element_positions(x, indices, axis)]


@operator("GatherND", moves=True, control_inputs=[1])
def gather_nd(ctx: Context, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(x[(*batch, *np.moveaxis(indices, -1, 0))])


@operator("Trilu", moves=True, control_inputs=[1])
def trilu(ctx: Context, x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


@operator("Pad", moves=True, control_inputs=[1, 3])
def pad(
    ctx: Context,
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
    check_size((x.shape + added.sum(1)).tolist())
    if mode != "constant":
        return np.pad(_cropped(x, removed), added, mode)
    fill = 0 if value is None else value.reshape(())
    return _cropped(np.pad(x, added, constant_values=fill), removed)


def _cropped(x: Array, margins: Array) -> Array:
    return x[tuple(slice(low, n - high) for n, (low, high) in zip(x.shape, margins, strict=True))]
