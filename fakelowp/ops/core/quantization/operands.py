"""Turns matrices [..., rows, k] into elements and scales.

A scaling's own steps see only the blocks' extremes, so they run on a small array. The large one is
read twice: for those extremes, and for the elements.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion, Rounding
from fakelowp.arithmetic.formats import Format
from fakelowp.arithmetic.quantization.scalings import IntFormat, Scaling
from fakelowp.ops.core.formulas import Term, evaluate
from fakelowp.ops.core.functions import written_steps

if TYPE_CHECKING:
    from fakelowp.ops.core.context import Context

# Blocks are [..., row blocks, rows of one, k blocks, k of one].
_WITHIN = [-3, -1]


class Quantized(NamedTuple):
    """`scales` and `zeros` are [..., rows, k blocks]; those of a single block are [1, 1].
    `tensor_scale` has no axes."""

    elements: Floats
    scales: Floats
    zeros: Floats | None
    tensor_scale: Floats | None


class _Blocks:
    """The matrices, padded with zeros to whole blocks. A zero moves no extreme."""

    def __init__(self, ctx: "Context", x: Array, scaling: Scaling, read: Conversion) -> None:
        *self._batch, self._rows, self._depth = x.shape
        height = min(scaling.along_rows, max(self._rows, 1))
        width = min(scaling.along_k or self._depth, self._depth) or 1
        missing = -self._rows % height, -self._depth % width
        if any(missing):
            x = np.pad(x, [*[(0, 0)] * len(self._batch), *((0, count) for count in missing)])
        self._padded = x.shape
        self._shape = *self._batch, x.shape[-2] // height, height, x.shape[-1] // width, width
        self.values = ctx.float32(x.reshape(self._shape)).rounded(read)

    def as_matrices(self, x: Array) -> Array:
        return x.reshape(self._padded)[..., : self._rows, : self._depth]

    def per_row(self, x: Array) -> Array:
        """From a value for each block."""
        if x.size == 1:
            return x.reshape(1, 1)
        *_, row_blocks, height, k_blocks, _ = self._shape
        repeated = np.broadcast_to(x, (*self._batch, row_blocks, height, k_blocks, 1))
        return repeated.reshape(*self._batch, row_blocks * height, k_blocks)[..., : self._rows, :]


def _extremes(x: Term, scaling: Scaling) -> dict[str, Term]:
    """Each includes 0, and is NaN if any value is."""
    ctx, everything = x.ctx, range(len(x.shape))

    def of_blocks(values: Term, op: Any) -> Term:
        along_k = ctx.float32(values.reduce(op, [-1]).values)
        axes = everything if scaling.block == "tensor" else _WITHIN
        found = along_k if along_k.length(axes) == 1 else along_k.reduce(op, axes)
        return found.maximum(0) if op == "max" else found.minimum(0)

    if scaling.amax is not None and scaling.block == "tensor":
        amax = ctx.float32(np.array(scaling.amax, np.float32))
        return {"amax": amax, "tensor_amax": amax, "high": amax, "low": -amax}
    found = {"amax": of_blocks(abs(x), "max")}
    if scaling.reads & {"low", "high"}:
        found |= {"low": of_blocks(x, "min"), "high": of_blocks(x, "max")}
    if scaling.amax is not None:
        found["tensor_amax"] = ctx.float32(np.array(scaling.amax, np.float32))
    elif "tensor_amax" in scaling.reads:
        largest = found["amax"].reduce("max", everything).maximum(0)
        found["tensor_amax"] = ctx.float32(largest.values.reshape(()))
    return found


class _Factors(NamedTuple):
    """For each block. A value is divided by `factor` if `divides`, and else multiplied."""

    scale: Term
    factor: Term
    divides: bool
    zero: Term | None
    tensor_scale: Term | None


def _is_finite(x: Term) -> Term:
    return abs(x) < math.inf


def _factors(x: Term, scaling: Scaling, own: Format) -> _Factors:
    """The steps' results, with one answer for all scalings where a block is zero or not finite."""
    ctx, extremes = x.ctx, _extremes(x, scaling)
    given = extremes | {name: ctx.float32(value) for name, value in scaling.facts.items()}
    named = written_steps(scaling.parsed, given, {"stored": lambda v: v.rounded(Conversion(own))})
    factor = named.get("multiplier", named.get("divisor", named["scale"]))
    is_finite = _is_finite(extremes["amax"] + 0 * extremes.get("tensor_amax", ctx.float32(0)))

    def of_block(value: Term, is_usable: Term, instead: float) -> Term:
        return value.where(is_usable, instead).where(is_finite, math.nan)

    is_usable = _is_finite(factor) * (abs(factor) > 0)
    parts = [
        of_block(named["scale"], _is_finite(named["scale"]), 0),
        of_block(factor, is_usable, 1),
    ]
    if "zero" in named:
        parts.append(of_block(named["zero"], is_usable, 0))
    scale, factor, *zero = map(ctx.float32, evaluate(parts))
    tensor_scale = named.get("tensor_scale")
    if tensor_scale is not None:
        # A formula needs an array to take its shape from.
        tensor_scale = tensor_scale * ctx.float32(np.ones((), np.float32))
        tensor_scale = ctx.float32(tensor_scale.values.reshape(()))
    return _Factors(scale, factor, "multiplier" not in named, next(iter(zero), None), tensor_scale)


def _whole(x: Term, mode: Rounding) -> Term:
    if mode == "toward_zero":
        return abs(x).primitive("floor").copysign(x)
    functions: Any = {"nearest_away": "round_away", "up": "ceil", "down": "floor"}
    return x.primitive(functions.get(mode, "rint"))


def _elements(x: Term, scaling: Scaling, factors: _Factors, own: Format) -> Term:
    scaled = x / factors.factor if factors.divides else x * factors.factor
    scaled = scaled.rounded(Conversion(own)) if scaling.in_own_type else scaled
    if not isinstance(element := scaling.element, IntFormat):
        scaled = scaled if factors.zero is None else scaled + factors.zero
        return scaled.rounded(Conversion(element, scaling.saturate, scaling.rounding))
    # Adding the zero point also turns -0 into the one zero that integers have.
    codes = _whole(scaled, scaling.rounding) + (0 if factors.zero is None else factors.zero)
    return codes.maximum(element.min).minimum(element.max)


def quantize(ctx: "Context", x: Array, scaling: Scaling, read: Conversion) -> Quantized:
    """`read` rounds x first, and its format is the tensor's own."""
    blocks = _Blocks(ctx, x, scaling, read)
    factors = _factors(blocks.values, scaling, read.format)
    return Quantized(
        blocks.as_matrices(_elements(blocks.values, scaling, factors, read.format).values),
        blocks.per_row(factors.scale.values),
        None if factors.zero is None else blocks.per_row(factors.zero.values),
        None if factors.tensor_scale is None else factors.tensor_scale.values,
    )


def fake_quantize(ctx: "Context", x: Array, scaling: Scaling, read: Conversion) -> Floats:
    """The float32 values that `quantize`'s results stand for."""
    blocks = _Blocks(ctx, x, scaling, read)
    factors = _factors(blocks.values, scaling, read.format)
    steps = _elements(blocks.values, scaling, factors, read.format)
    steps = steps if factors.zero is None else steps - factors.zero
    scale = factors.scale if factors.tensor_scale is None else factors.scale * factors.tensor_scale
    return blocks.as_matrices((steps * scale).values)
