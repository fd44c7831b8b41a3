"""Where a device applies a recipe's scales, given the units that it has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.orders import Blocks, Order
from fakelowp.arithmetic.quantization.recipes import Recipe
from fakelowp.arithmetic.quantization.scalings import Scaling
from fakelowp.arithmetic.units import AlignedSum, BlockUnit, IntegerSum, Unit, scale_of

# In the unit; to each block's sum, as it joins a float32 total; to the finished sum; or to the
# elements, before an ordinary product.
Applied = Literal["unit", "promotion", "epilogue", "dequantize"]

INTEGER_UNIT = IntegerSum()
_NARROW_BITS = 8


class Method(NamedTuple):
    """`unit` takes the elements, and `order` is its own way through k."""

    recipe: Recipe
    applied: Applied
    unit: Unit | None = None
    order: Order | None = None

    @property
    def lacks_unit(self) -> bool:
        """Whether it dequantises although the recipe does not ask for that."""
        wants_unit = self.recipe.activations is not None and not self.recipe.dequantize
        return wants_unit and self.unit is None


def method_for(recipe: Recipe, units: Sequence[Unit]) -> Method:
    a, w = recipe.activations, recipe.weights
    if a is None or recipe.dequantize or "zero" in a.names | w.names:
        return Method(recipe, "dequantize")
    if "fp32" not in (a.scale_format, w.scale_format):
        unit = _scaled_unit(a, w, units)
        return Method(recipe, "unit" if unit else "dequantize", unit)
    unit = _unscaled_unit(a, w, units)
    if unit is None or len({a.along_k, w.along_k} - {0}) > 1:
        return Method(recipe, "dequantize")
    is_narrow = isinstance(unit, AlignedSum) and unit.result != FP32
    promoted = is_narrow and recipe.promotion_interval
    order = Blocks(recipe.promotion_interval) if promoted else None
    return Method(recipe, "promotion" if a.along_k or w.along_k else "epilogue", unit, order)


def _unscaled_unit(a: Scaling, w: Scaling, units: Sequence[Unit]) -> Unit | None:
    if not isinstance(a.element, Format) or not isinstance(w.element, Format):
        return INTEGER_UNIT if a.is_integer and w.is_integer else None
    by_input = {unit.input: unit for unit in reversed(units) if not scale_of(unit)}
    unit = by_input.get(a.element) if w.element in by_input else None
    if a.element == w.element or unit is None:
        return unit
    if isinstance(unit, BlockUnit) and max(a.element.bits, w.element.bits) <= _NARROW_BITS:
        return replace(unit, input_b=w.element)
    return None


def _scaled_unit(a: Scaling, w: Scaling, units: Sequence[Unit]) -> Unit | None:
    """The first that fits."""
    for unit in units:
        if not isinstance(unit, AlignedSum) or not unit.scale:
            continue
        fits = all((x.scale_format, x.along_k) == (unit.scale, unit.scale_block) for x in (a, w))
        if fits and unit.inputs == (a.element, w.element):
            return unit
    return None
