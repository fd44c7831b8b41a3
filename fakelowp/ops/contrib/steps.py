"""Runs a standard operator as one step of a fused one."""

from functools import reduce
from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.implementations.operators import implementation_of
from fakelowp.ops.core.registry import definitions_of


def _declared_dtype(ctx: Context, x: Array) -> np.dtype[Any]:
    """The floats between steps are held in float32, but stand for tensors of the node's dtype."""
    floats = (dtype for dtype in ctx.dtypes if dtype is not None and is_float(dtype))
    return next(floats, x.dtype) if is_float(x.dtype) else x.dtype


def run_step(ctx: Context, name: str, *inputs: Any, **attributes: Any) -> tuple[Array, ...]:
    """The outputs of the profile's implementation of the operator, or else of the general rule."""
    operator = max(definitions_of(name), key=lambda entry: entry.since)
    if own := implementation_of(ctx.numerics, operator):
        dtypes = tuple(None if x is None else _declared_dtype(ctx, x) for x in inputs)
        inner = ctx._replace(node=ctx.node._replace(op_type=name), dtypes=dtypes)
        results = own.function(inner, *inputs, **own.arguments(operator, attributes))
    if not own or results is NotImplemented:
        results = operator.function(ctx, *inputs, **attributes)
    return results if isinstance(results, tuple) else (results,)


def stored_sum(ctx: Context, first: Array, *others: Array | None) -> Array:
    """Added in float32 from left to right, and rounded once. The others broadcast to the first."""
    check_float(first, *others)
    given = [x for x in others if x is not None]
    if np.broadcast_shapes(first.shape, *(x.shape for x in given)) != first.shape:
        raise ValueError(f"what is added to a tensor of shape {first.shape} must broadcast to that")
    if not given:
        return first
    terms = (ctx.read(ctx.widen(x)) for x in (first, *given))
    return ctx.write(reduce(Term.__add__, terms))


def check_vector(name: str, x: Array | None, length: int) -> None:
    if x is not None and x.shape != (length,):
        raise ValueError(f"{name} must have the shape ({length},), not {x.shape}")


def check_indices(name: str, indices: Array, rows: int) -> None:
    """NumPy would count a negative one from the end."""
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {indices.dtype}")
    if indices.size and not 0 <= indices.min() <= indices.max() < rows:
        raise ValueError(
            f"{name} must lie in 0..{rows - 1}, but reach from {indices.min()} to {indices.max()}"
        )
