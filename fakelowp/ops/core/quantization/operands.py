"""Turns matrices [..., rows, k] into elements and scales.

A scaling's own steps see only the blocks' extremes, so they run on a small array. The large one is
read twice: for those extremes, and for the elements.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import HALF_DTYPES
from fakelowp.arithmetic.quantization.scalings import IntFormat, Scaling
from fakelowp.kernels.protocol import Extreme, Quantizer
from fakelowp.ops.core.formulas import Term, evaluate
from fakelowp.ops.core.functions import written_steps

if TYPE_CHECKING:
    from fakelowp.ops.core.context import Context


class Quantized(NamedTuple):
    """`scales` and `zeros` are [..., rows, k blocks]; those of a single block are [1, 1].
    `tensor_scale` has no axes."""

    elements: Floats
    scales: Floats
    zeros: Floats | None
    tensor_scale: Floats | None


class _Blocks:
    """The matrices, padded with zeros to whole blocks. A zero moves no extreme.

    `values` are [..., row blocks, rows of one, k blocks, k of one], and not yet rounded by `read`.
    """

    def __init__(self, ctx: "Context", x: Array, scaling: Scaling, read: Conversion) -> None:
        *self._batch, self._rows, self._depth = x.shape
        height = min(scaling.along_rows, max(self._rows, 1))
        width = min(scaling.along_k or self._depth, self._depth) or 1
        missing = -self._rows % height, -self._depth % width
        if any(missing):
            x = np.pad(x, [*[(0, 0)] * len(self._batch), *((0, count) for count in missing)])
        self._padded = x.shape
        self._shape = *self._batch, x.shape[-2] // height, height, x.shape[-1] // width, width
        x = x if x.dtype in HALF_DTYPES else x.astype(np.float32, copy=False)
        x = x if x.flags.c_contiguous else x.copy()  # Once, for both passes.
        self.ctx, self.read, self.values = ctx, read, x.reshape(self._shape)

    def as_matrices(self, x: Array) -> Array:
        return x.reshape(self._padded)[..., : self._rows, : self._depth]

    def per_row(self, x: Array) -> Array:
        """Repeats a value for each block over the block's rows."""
        if x.size == 1:
            return x.reshape(1, 1)
        *_, row_blocks, height, k_blocks, _ = self._shape
        repeated = np.broadcast_to(x, (*self._batch, row_blocks, height, k_blocks, 1))
        return repeated.reshape(*self._batch, row_blocks * height, k_blocks)[..., : self._rows, :]


def _extremes(blocks: _Blocks, scaling: Scaling) -> dict[str, Term]:
    """Each includes 0, and is NaN if any value is."""
    ctx, everything = blocks.ctx, range(blocks.values.ndim)
    if scaling.amax is not None and scaling.block == "tensor":
        amax = ctx.float32(np.array(scaling.amax, np.float32))
        return {"amax": amax, "tensor_amax": amax, "high": amax, "low": -amax}
    wanted: list[Extreme] = ["amax", "low", "high"] if scaling.reads & {"low", "high"} else ["amax"]
    arrays = ctx.kernels.block_extrema(blocks.values, blocks.read, wanted)
    found: dict[str, Term] = dict(zip(wanted, map(ctx.float32, arrays), strict=True))
    if scaling.block == "tensor":
        found = {
            name: x.reduce("min" if name == "low" else "max", everything)
            for name, x in found.items()
        }
    if scaling.amax is not None:
        found["tensor_amax"] = ctx.float32(np.array(scaling.amax, np.float32))
    elif "tensor_amax" in scaling.reads:
        largest = found["amax"].reduce("max", everything).maximum(0)
        found["tensor_amax"] = ctx.float32(largest.values.reshape(()))
    return found


class _Factors(NamedTuple):
    """Each block's factors. A value is divided by `factor` if `divides`, and else multiplied."""

    scale: Term
    factor: Term
    divides: bool
    zero: Term | None
    tensor_scale: Term | None


def _is_finite(x: Term) -> Term:
    return abs(x) < math.inf


def _factors(blocks: _Blocks, scaling: Scaling) -> _Factors:
    """The steps' results, with one answer for all scalings where a block is zero or not finite."""
    ctx, own, extremes = blocks.ctx, blocks.read.format, _extremes(blocks, scaling)
    given = extremes | {name: ctx.float32(value) for name, value in scaling.facts.items()}
    named = written_steps(scaling.parsed, given, {"stored": lambda v: v.rounded(Conversion(own))})
    factor = named.get("multiplier", named.get("divisor", named["scale"]))
    is_finite = _is_finite(extremes["amax"] + 0 * extremes.get("tensor_amax", ctx.float32(0)))
    # A scale can overflow the tensor's own type. Tiny blocks get infinite ones only from 1 / 0.
    is_finite = is_finite.where(_is_finite(named["scale"]) + (extremes["amax"] < 1), 0)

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


def _elements(
    blocks: _Blocks, scaling: Scaling, factors: _Factors, scale: Term | None = None
) -> Floats:
    """The quantised elements; or with a `scale`, the values that they stand for."""
    if scaling.rounding == "stochastic":
        return _stochastic_elements(blocks, scaling, factors, scale)
    element = scaling.element
    how = Quantizer(
        factors.divides,
        Conversion(blocks.read.format) if scaling.in_own_type else TO_FP32,
        range(element.min, element.max + 1) if isinstance(element, IntFormat) else element,
        scaling.rounding,
        scaling.saturate,
    )
    optional = (None if x is None else x.values for x in (factors.zero, scale))
    y = blocks.ctx.kernels.quantize(
        blocks.values, blocks.read, how, factors.factor.values, *optional
    )
    return blocks.as_matrices(y)


def _stochastic_elements(
    blocks: _Blocks, scaling: Scaling, factors: _Factors, scale: Term | None
) -> Floats:
    """The kernel's steps on terms, since only the context has random bits."""
    x = blocks.ctx.float32(blocks.values).rounded(blocks.read)
    x = x / factors.factor if factors.divides else x * factors.factor
    x = x.rounded(Conversion(blocks.read.format)) if scaling.in_own_type else x
    x = x if factors.zero is None else x + factors.zero
    x = x.rounded(Conversion(scaling.element, scaling.saturate, "stochastic"))
    if scale is not None:
        x = (x if factors.zero is None else x - factors.zero) * scale
    return blocks.as_matrices(x.values)


def quantize(ctx: "Context", x: Array, scaling: Scaling, read: Conversion) -> Quantized:
    """`read` rounds x first, and its format is the tensor's own."""
    blocks = _Blocks(ctx, x, scaling, read)
    factors = _factors(blocks, scaling)
    return Quantized(
        _elements(blocks, scaling, factors),
        blocks.per_row(factors.scale.values),
        None if factors.zero is None else blocks.per_row(factors.zero.values),
        None if factors.tensor_scale is None else factors.tensor_scale.values,
    )


def fake_quantize(ctx: "Context", x: Array, scaling: Scaling, read: Conversion) -> Floats:
    """The float32 values that `quantize`'s results stand for."""
    blocks = _Blocks(ctx, x, scaling, read)
    factors = _factors(blocks, scaling)
    scale = factors.scale if factors.tensor_scale is None else factors.scale * factors.tensor_scale
    return _elements(blocks, scaling, factors, scale)
