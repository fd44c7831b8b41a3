"""The core functions on plain arrays."""

import secrets

import numpy as np

from fakelowp._messages import unknown
from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike, get_profile
from fakelowp.arithmetic.conversions import ROUNDINGS, Conversion, Rounding
from fakelowp.arithmetic.fields import whole_number
from fakelowp.arithmetic.formats import FormatLike, get_format
from fakelowp.arithmetic.per_node.selectors import NodeLabels, layout_of
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import (
    is_tensor,
    like,
    product_numerics,
    to_declared,
    to_floats,
    to_numpy,
)
from fakelowp.ops.api.gradients import as_product, note_written, straight_through, tracks_gradient
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.implementations.checks import check_names
from fakelowp.ops.core.implementations.operators import find_implementation
from fakelowp.ops.core.quantization.operands import fake_quantize

_MATMULS = {
    (a, b): NodeLabels("MatMul", layout=layout_of(a, b), weight=1)
    for a in (False, True)
    for b in (False, True)
}


@ieee_defaults
def round(
    x: ArrayLike,
    format: FormatLike,
    *,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
    seed: int | None = None,
    out: ArrayLike | None = None,
    backend: str = "native",
) -> ArrayLike:
    """Rounds `x` to `format`, once. Without `out`, a tensor's gradient passes straight through.

    Args:
        x: An array, a tensor or Python numbers.
        format: A name such as "bf16", a dtype or an `fl.Format`.
        rounding: "nearest_even", "nearest_away", "toward_zero", "up", "down", "odd" or
            "stochastic".
        saturate: Whether all beyond the format's range, infinity too, becomes its largest value.
        seed: Stochastic rounding depends on it and on each element's row-major position alone.
            None draws a fresh one.
        out: A float32 array of the same shape, for the result. It may be `x`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.round([0.1, 1000.0], "e4m3", saturate=True).tolist()
        [0.1015625, 448.0]
    """
    kernels = get_kernels(backend)
    to = Conversion(get_format(format), bool(saturate))
    if rounding not in ROUNDINGS:
        raise unknown("rounding mode", rounding, ROUNDINGS)
    if seed is None:
        seed = secrets.randbits(64) if rounding == "stochastic" else 0
    seed = whole_number("seed", seed, 0, 2**64 - 1)
    values = to_floats(x, "x")
    if out is None:
        return straight_through(kernels.round(values, to, rounding, seed), x)

    target = _writable(out, values.shape)
    in_place = target.__array_interface__ == values.__array_interface__
    if target.flags.carray and (in_place or not np.may_share_memory(target, values)):
        kernels.round(values, to, rounding, seed, target)
    else:
        target[...] = kernels.round(values, to, rounding, seed)
    note_written(out, x)
    return out


def _writable(out: ArrayLike, shape: tuple[int, ...]) -> Array:
    target = to_numpy(out, "out") if is_tensor(out) else out
    if not isinstance(target, np.ndarray) or target.dtype != np.float32:
        found = getattr(out, "dtype", type(out).__name__)
        raise TypeError(f"out must be a float32 array or tensor, not {found}")
    if target.shape != shape:
        raise ValueError(f"out has shape {target.shape}; it must have that of x, {shape}")
    if not target.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    if is_tensor(out) and (out.requires_grad or out.is_neg()):
        raise ValueError("out requires grad or is a negated view; pass a plain tensor")
    return target


@ieee_defaults
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    trans_a: bool = False,
    trans_b: bool = False,
    backend: str = "native",
) -> ArrayLike:
    """`a @ b` in a profile's arithmetic, with the shapes of `numpy.matmul`.

    For tensors, the gradients are those of a float32 product of the rounded operands.

    Args:
        a: An array or a tensor of floats.
        b: Likewise.
        profile: The arithmetic: a name, a TOML file's path or an `fl.Profile`.
        trans_a: Swaps the last two axes of `a`, unless it has only one.
        trans_b: The same for `b`.
        backend: "native" or "reference".

    Returns:
        The exact results as float32, in the kind of array that came in.

    Examples:
        >>> fl.matmul(np.ones(4096), np.ones(4096), profile="fp16-acc16").item()
        2048.0
    """
    kernels, profile = get_kernels(backend), get_profile(profile)
    left, right = to_floats(a, "a"), to_floats(b, "b")
    labels = _MATMULS[bool(trans_a), bool(trans_b)]
    ctx = Context(kernels, product_numerics(profile, a, b, labels), labels)
    left = left.mT if trans_a and left.ndim > 1 else left
    right = right.mT if trans_b and right.ndim > 1 else right
    y: Array = NotImplemented
    if ctx.numerics.quantized:
        check_names(profile)
    elif own := find_implementation(ctx.numerics, "MatMul"):
        dtypes = to_declared(a, "a", profile).dtype, to_declared(b, "b", profile).dtype
        y = own.function(ctx._replace(dtypes=dtypes), left, right)
    y = ctx.matmul(left, right) if y is NotImplemented else y
    if not tracks_gradient(a, b):
        return like(y, a, b)
    a = a.mT if trans_a and left.ndim > 1 and is_tensor(a) else a
    b = b.mT if trans_b and right.ndim > 1 and is_tensor(b) else b
    rows = _as_operand(ctx, left, 0)
    columns = _as_operand(ctx, right.mT, 1).mT if right.ndim > 1 else _as_operand(ctx, right, 1)
    return as_product(y, straight_through(rows, a), straight_through(columns, b))


def _as_operand(ctx: Context, x: Array, side: int) -> Array:
    """The values that the product multiplies, in a new array. k is the last axis."""
    if method := ctx.numerics.quantized:
        scaling = (method.recipe.activations, method.recipe.weights)[side]
        if scaling and x.size:
            rows = np.atleast_2d(ctx.operand(x, side))
            return np.array(fake_quantize(ctx, rows, scaling, ctx.numerics.load)).reshape(x.shape)
    return ctx.kernels.round(x, ctx.numerics.operands[side])
