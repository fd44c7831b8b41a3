"""A bound for attention that holds for whole rows and for tiles with a running maximum.

Two kinds of error are kept apart, as the first is far less harmful.

1. Errors in the scores, the exponentials and the rescalings change the weights, but the sum that
   normalises them changes alike. If weight j is off by a factor within exp(±d_j), the output moves
   by at most Σ p_j (exp(d_j) - 1) |v_j - y| over Σ p_j exp(-d_j). That vanishes where the values
   agree, or one key dominates. The Cauchy-Schwarz inequality turns the sum into matrix products.
2. Rounding the weights for the unit, and the unit's own sum, change the numerator alone. They cost
   a part of Σ p_j |v_j|. An error in the normalising sum costs a part of y.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from fakelowp._types import Array, ArrayLike
from fakelowp.arithmetic.attention import Attention
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.fields import real_number
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.units import PhasedSum
from fakelowp.errors import Unsupported
from fakelowp.kernels import get_kernels
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import to_floats, to_numpy
from fakelowp.ops.core.context import Context
from fakelowp.ops.standard.products.attention_inputs import HIDDEN, Heads, attend
from fakelowp.testing.bounds.intervals import DOUBLE_ROUNDOFF, Interval
from fakelowp.testing.bounds.precision import SHORTEST_TILE, Precision, precision_of
from fakelowp.testing.bounds.softmax import RESCALING
from fakelowp.testing.bounds.sums import (
    as_aligned,
    as_multiplied,
    errors_of,
    flushes_operands,
    unrounded_dot,
)
from fakelowp.testing.compare.bounds import Bound

SOURCE = "a correct attention"

_ROUNDOFF = FP32.eps / 2
# Fused kernels take quick exponentials: PyTorch's errs by 20 ulp in float32, and by about 2^-13
# where the weights are then rounded to 16 bits.
_QUICK_EXP, _QUICK_EXP_OF_16_BITS = 24 * FP32.eps, 2.0**-12
# The scale and log2(e) may each be rounded, and multiply the queries, the keys or the scores.
_SCALING = 6 * _ROUNDOFF
_CAPPING = 12 * FP32.eps
# What Tensix's multipliers leave out of a product: with all four phases, and with fewer.
_ALL_PHASES, _SOME_PHASES = 2.0**-9, 2.0**-4 + 2.0**-6


def _rounding_error(x: Array, to: Conversion, flushes: bool = False) -> Array:
    """A bound on the error of rounding magnitudes up to `x`."""
    format, is_nearest = to.format, to.rounding.startswith("nearest")
    least = format.smallest_normal if flushes or to.flush != "none" else format.smallest_subnormal
    error = np.maximum(x * format.eps / (2 if is_nearest else 1), least * (x > 0))
    return np.asarray(np.minimum(error, x) if is_nearest else error)


def _scores(ctx: Context, how: Attention, heads: Heads) -> tuple[Array, Array]:
    """Each key's score, and its error."""
    numerics, queries, scale = ctx.numerics, heads.q, heads.scale
    if how.scale == "queries" and not heads.softcap:
        unit = math.log2(math.e) if how.base == "2" else 1
        queries, scale = ctx.write(ctx.read(queries) * (scale * unit)), 1 / unit
    low, high = unrounded_dot(queries, heads.k_columns, None, numerics.unit, numerics.operands)
    products, error = (low + high) / 2, (high - low) / 2
    if how.scores:
        largest = np.abs(products) + error
        error = error + _rounding_error(largest, numerics.storing(how.scores))
        error = np.where(largest <= how.scores.max, error, np.nan)

    sizes = (np.abs(as_multiplied(x, numerics.unit, to)) for x, to in
             zip((queries, heads.k_columns), numerics.operands, strict=True))  # fmt: skip
    scores, error = products * scale, (error + _SCALING * np.matmul(*sizes)) * abs(scale)
    error = np.where(2 * (np.abs(scores) + error) <= FP32.max, error, np.nan)
    if heads.softcap:
        scores = heads.softcap * np.tanh(scores / heads.softcap)
        error = error + _CAPPING * np.abs(scores)
    return scores + heads.bias(ctx).values, error


def _weights(ctx: Context, how: Attention, heads: Heads, tiles: int) -> tuple[Array, Array, Array]:
    """The exact weights, and the least and the most that a kernel has before it normalises."""
    scores, error = _scores(ctx, how, heads)
    top = scores.max(-1, keepdims=True, initial=HIDDEN)
    gaps = scores - top

    # A kernel may scale a score and the maximum apart. The exponential's error grows with the gap.
    is_narrow = ctx.numerics.operands[0].format != FP32
    of_exp = (_QUICK_EXP_OF_16_BITS if is_narrow else _QUICK_EXP) + tiles * RESCALING * _ROUNDOFF
    sizes = np.where(scores == HIDDEN, 0, 3 * (np.abs(scores) + np.abs(top)) - 5 * gaps)
    error = error + _ROUNDOFF * sizes + of_exp

    total = np.exp(gaps).sum(-1, keepdims=True)
    exact, least, most = (np.exp(gaps + shift) / total for shift in (0, -error, error))
    return exact, least, most + FP32.smallest_normal * (scores != HIDDEN)


def _spread(shares: Array, values: Array, y: Array) -> Array:
    """An upper limit of Σ shares_j |v_j - y|."""
    total, squares = shares.sum(-1, keepdims=True), shares @ values**2
    scatter = squares - 2 * y * (shares @ values) + total * y**2
    scatter = scatter + 4 * (shares.shape[-1] + 4) * DOUBLE_ROUNDOFF * (squares + total * y**2)
    direct = shares @ np.abs(values) + total * np.abs(y)
    return np.asarray(np.minimum(np.sqrt(total * np.maximum(scatter, 0)), direct))


def _block(precision: Precision, how: Attention, heads: Heads) -> Array:
    """For each query, the low ends and then the high ones."""
    numerics = precision.numerics
    ctx, unit = Context(get_kernels("reference"), numerics), numerics.unit
    tiles = math.ceil(heads.keys / min(how.key_tile or SHORTEST_TILE, SHORTEST_TILE))
    exact, least, most = _weights(ctx, how, heads, tiles)
    values = as_multiplied(heads.v_rows, unit, numerics.operands[1])
    y, lowest_total = exact @ values, least.sum(-1, keepdims=True)
    moved = _spread(most - exact, values, y) / lowest_total

    # The weights are rounded before or after they are normalised; the first loses more.
    weights = most / lowest_total
    lost = np.zeros_like(weights)
    if how.probabilities:
        lost = _rounding_error(weights, numerics.storing(how.probabilities))
    if numerics.operands[0].format != how.probabilities or flushes_operands(unit):
        lost = lost + _rounding_error(weights + lost, numerics.operands[0], flushes_operands(unit))
    lost = lost + 6 * _ROUNDOFF * weights

    # Each tile may rescale the sum so far, and round it for the unit.
    errors = errors_of(unit, heads.keys + 2 * tiles)
    relative = errors.growth - 1
    if isinstance(unit, PhasedSum):
        relative += _ALL_PHASES if len(unit.phases) == 4 else _SOME_PHASES
    sizes = as_aligned(np.abs(values), unit, 1)
    numerator = lost @ np.abs(values) + relative * (as_aligned(weights + lost, unit, 0) @ sizes)
    numerator = numerator + errors.absolute + tiles * FP32.smallest_normal

    # The normalising sum may be of the rounded weights.
    of_total = precision.sum_error(weights) + (tiles + 6) * _ROUNDOFF
    if how.summed == "rounded":
        of_total = of_total + lost.sum(-1, keepdims=True)
    elif numerics.operands[0].format != FP32:
        of_total = of_total + numerics.operands[0].format.eps / 2
    radius = moved + (numerator + of_total * (np.abs(y) + moved)) / (1 - of_total)

    # Before they are normalised, the weights may all be near 1.
    fits = (1 + relative) * ((most > 0) @ sizes) <= errors.largest
    return np.concatenate(Interval.around(y, radius).only_where(fits & (of_total < 1)), -1)


def attention(precision: Precision, *inputs: Any, **attributes: Any) -> Interval:
    """The first output of ONNX's operator."""
    numerics = precision.numerics
    if numerics.quantized or precision.approximates("exp", "exp2", "tanh", "reciprocal"):
        raise Unsupported(
            "no bound is derived for attention under a recipe, or with a profile's own functions"
        )
    if numerics.products and numerics.products.narrowest != FP32:
        raise Unsupported("no bound is derived for attention whose products round partial sums")
    ends: list[Array] = []

    def next_end(ctx: Context, heads: Heads) -> Array:
        if not ends:
            how = numerics.for_sum(heads.keys, *heads.q.shape[-2:]).attention
            ends.extend(
                np.split(heads.in_blocks(partial(_block, precision, how), heads.keys), 2, -1)
            )
        return ends.pop(0)

    # The operator lays out the heads and the masks, and puts each end in the output's shape.
    ctx = Context(get_kernels("reference"), numerics)
    return Interval(*(attend(next_end, ctx, *inputs, **attributes)[0] for _ in range(2)))


def _with_heads(x: Array, batch: tuple[int, ...]) -> Array:
    """`x` as [batch, heads, rows, columns]."""
    last = (1, 1, 1, *x.shape)[-3:]
    return np.broadcast_to(x, (*batch, *last)).reshape(math.prod(batch), *last)


@ieee_defaults
def attention_bound(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    profile: ProfileLike = DEFAULT_PROFILE,
) -> Bound:
    """Where `softmax(q @ k.T * scale + mask) @ v` lies, for a fused kernel with any tiles.

    The scores stay in float32, and the weights may be rounded once, for the profile's unit.

    Args:
        q: [..., heads, queries, size]; the leading axes are optional.
        k: [..., heads, keys, size]. With fewer heads than `q`, each serves a group of those.
        v: [..., heads, keys, size of a value].
        mask: True where a query sees a key, or else numbers that are added to the scores.
        is_causal: Query i sees only the keys up to i.
        scale: By default 1 / sqrt(size).
        softcap: If it is not 0, the scores become `softcap * tanh(scores / softcap)`.
        profile: Gives the unit and the formats. Its `attention` may allow further roundings.

    Returns:
        An interval for each element. Anything passes for a query that sees no key.

    Example: `assert_within(my_attention(q, k, v), attention_bound(q, k, v, profile="h100"))`.
    """
    named = {"q": q, "k": k, "v": v}
    precision = precision_of("Attention", profile, named)
    q, k, v = (to_floats(x, name) for name, x in named.items())
    _check_shapes(q, k, v)
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    inputs = [_with_heads(x, batch) for x in (q, k, v)]
    if mask is not None:
        given = to_numpy(mask, "mask")
        given = given if given.dtype == bool else to_floats(given, "mask")
        scores = (*batch, inputs[0].shape[1], q.shape[-2], k.shape[-2])
        try:
            inputs.append(_with_heads(np.broadcast_to(given, (1, *scores))[0], batch))
        except ValueError:
            raise ValueError(
                f"mask has shape {given.shape}; it must broadcast to the scores', {scores}"
            ) from None
    ends = attention(
        precision,
        *inputs,
        is_causal=int(bool(is_causal)),
        scale=None if scale is None else real_number("scale", scale),
        softcap=real_number("softcap", softcap),
    )
    shape = (*batch, *q.shape[-3:-1], v.shape[-1])
    return precision.bound(Interval(*(end.reshape(shape) for end in ends)), SOURCE)


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    heads, groups, of_values = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    if (
        min(q.ndim, k.ndim, v.ndim) < 2
        or (q.shape[-1], k.shape[-2], groups) != (k.shape[-1], v.shape[-2], of_values)
        or not groups
        or heads % groups
        or not q.shape[-1]
    ):
        raise ValueError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}; they must be"
            " [..., heads, queries, size], [..., groups, keys, size] and [..., groups, keys, any],"
            " where the groups divide the heads"
        )
