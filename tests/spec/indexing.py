"""Gathers and scatters. Only a scatter that reduces rounds."""

import operator

import numpy as np

from spec.cases import Case, integers, normal, oracle
from spec.movement import DATA
from spec.scalars import f32, maximum, minimum, replaced, tabulate

REDUCTIONS = {
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
    "mean": operator.add,
}


@oracle("Gather", Case(DATA, [[0, -1], [1, 1]], axis=1), Case(DATA, 1, axis=0))
def gather(arithmetic, x, indices, *, axis):
    x = arithmetic.move(x)

    def element(*index):
        end = axis + indices.ndim
        return x[*index[:axis], indices[index[axis:end]], *index[end:]]

    return tabulate(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], element)


@oracle("GatherElements", Case(DATA, integers(-4, 3, 2, 3, 9), axis=2))
def gather_elements(arithmetic, x, indices, *, axis):
    x = arithmetic.move(x)
    return tabulate(indices.shape, lambda *index: x[replaced(index, axis, indices[index])])


@oracle(
    "GatherND", Case(DATA, [[0, 0], [1, -1]]), Case(DATA, [[[1], [0]], [[2], [2]]], batch_dims=1)
)
def gather_nd(arithmetic, x, indices, *, batch_dims=0):
    x, outer = arithmetic.move(x), indices.ndim - 1

    def element(*index):
        return x[*index[:batch_dims], *indices[index[:outer]], *index[outer:]]

    return tabulate(indices.shape[:-1] + x.shape[batch_dims + indices.shape[-1] :], element)


def scatter(arithmetic, x, updates, destination, reduction):
    """`destination` maps an index of `updates` to one of `x`."""
    if reduction == "none":
        y = arithmetic.move(x).copy()
        for index, update in np.ndenumerate(arithmetic.move(updates)):
            y[destination(index)] = update
        return y
    y, counts = arithmetic.read(x), np.ones(x.shape, f32)
    for index, update in np.ndenumerate(arithmetic.read(updates)):
        y[destination(index)] = REDUCTIONS[reduction](y[destination(index)], update)
        counts[destination(index)] += 1
    return arithmetic.write(y / counts if reduction == "mean" else y)


# Each place gets several updates, so that their order and any rounding between them show. The last
# place gets none.
@oracle(
    "ScatterElements",
    Case(DATA, [[[1, -1]], [[0, 2]]], [[[0.1, -3.4e38]], [[-0.0, 1e-9]]], axis=2),
    *(
        Case(normal(4, 5), integers(0, 2, 12, 5), normal(12, 5), reduction=reduction)
        for reduction in REDUCTIONS
    ),
    *(
        Case([0.0, -0.0, 1, np.nan], [0, 1, 2, 3], [-0.0, 0.0, np.nan, 7e4], reduction=reduction)
        for reduction in ("max", "min")
    ),
    Case([1.0, 7e4], [0, 0, 1], [7e4, -6e4, -6e4], reduction="add"),
)
def scatter_elements(arithmetic, x, indices, updates, *, axis=0, reduction="none"):
    def destination(index):
        return replaced(index, axis, indices[index])

    return scatter(arithmetic, x, updates, destination, reduction)


@oracle(
    "ScatterND",
    Case(DATA, [[0, 1], [1, -2]], DATA[:, 2]),
    *(
        Case(normal(4, 5), integers(0, 2, 2, 6, 1), normal(2, 6, 5), reduction=reduction)
        for reduction in REDUCTIONS
    ),
)
def scatter_nd(arithmetic, x, indices, updates, *, reduction="none"):
    outer = indices.ndim - 1

    def destination(index):
        return *indices[index[:outer]], *index[outer:]

    return scatter(arithmetic, x, updates, destination, reduction)
