"""What a profile's fields imply: with some rules applied, and for operands of some formats."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import (
    BF16,
    FP16,
    FP32,
    TF32,
    Format,
)
from fakelowp.arithmetic.orders import (
    SEQUENTIAL,
    WITHOUT_DRIFT,
    Blocks,
    Order,
    Parts,
    chain_length,
)
from fakelowp.arithmetic.per_node.numerics import (
    Numerics,
    ResultRule,
    conversion,
)
from fakelowp.arithmetic.per_node.rules import SPLIT_FIELDS, Rule, combined_changes
from fakelowp.arithmetic.units import BlockUnit, Chain, Unit

if TYPE_CHECKING:
    from fakelowp.arithmetic.profiles import Profile

# What a `plain` rule gives its default again.
_PARTICULAR = (
    *SPLIT_FIELDS, "bias", "load_rounding", "load_flush", "store_rounding", "store_flush",
    "products", "functions", "divide", "variance", "attention", "operators", "fusions", "recipe",
    "integer_unit",
)  # fmt: skip


def changed_by(profile: "Profile", rules: Sequence[Rule]) -> "Profile":
    changes = combined_changes(rules)
    storage, unit = changes.get("storage"), changes.get("unit")
    implied: dict[str, Any] = {"rules": ()}
    if changes.pop("plain", False):
        implied |= {f.name: f.default for f in fields(profile) if f.name in _PARTICULAR}
        implied["sums"] = WITHOUT_DRIFT if chain_length(profile.sums) is None else profile.sums
    elif "functions" in changes:
        changes["functions"] = dict(profile.functions) | changes["functions"]
    if storage and storage != profile.storage:
        implied |= {"fusions": ()}
    if storage:
        implied |= {"dtypes": "storage", "unit": _unit_for(profile, storage, tf32=False)}
    if storage == FP32:
        implied |= {"saturate": False}
    if unit:
        units = {format: own for format, own in profile.units if format == TF32}
        implied |= {"units": units | dict.fromkeys([FP32, FP16, BF16], unit), "tf32": False}
    try:
        return replace(profile, **implied | changes)
    except (ValueError, TypeError) as error:
        names = " with ".join(repr(str(rule)) for rule in rules)
        raise type(error)(f"the rule {names}: {error}") from None


def numerics_of(profile: "Profile", formats: Sequence[Format]) -> Numerics:
    results: ResultRule
    if profile.dtypes == "declared":
        # Inputs of several dtypes are all exact in float32, and the result's dtype rounds it.
        storage = formats[0] if len(set(formats)) == 1 else FP32
        left = formats[0] if formats else FP32
        right = formats[1] if len(formats) > 1 else left
        results, unit = "declared", _unit_for_pair(profile, left, right)
    else:
        storage = profile.storage
        results = "widened" if profile.widens else "stored"
        unit = _unit_for(profile, storage, profile.tf32)

    def saturates(format: Format) -> bool:
        return profile.saturate and (format != FP32 or results != "declared")

    def operand(format: Format) -> Conversion:
        rounding = profile.tf32_rounding if unit.input == TF32 else profile.load_rounding
        saturate = saturates(format) or format.bits <= 8
        return conversion(format, saturate, rounding, profile.load_flush)

    return Numerics(
        load=conversion(storage, saturates(storage), profile.load_rounding, profile.load_flush),
        storage=conversion(
            storage, saturates(storage), profile.store_rounding, profile.store_flush
        ),
        store_rounding=profile.store_rounding,
        store_flush=profile.store_flush,
        results=results,
        saturate_results=profile.saturate and results == "declared",
        unit=unit,
        operands=(operand(unit.inputs[0]), operand(unit.inputs[1])),
        integer_unit=profile.integer_unit,
        saturate_constants=profile.saturate_constants,
        bias=profile.bias,
        sums=profile.sums,
        products=_order_of_k(profile, unit),
        functions=profile.functions,
        divide=profile.divide,
        variance=profile.variance,
        attention=profile.attention,
        operators=profile.operators,
        legacy=profile.legacy,
        quantized=profile.method_of(profile.recipe) if profile.recipe else None,
    )


def _order_of_k(profile: "Profile", unit: Unit) -> Order | None:
    order = profile.products
    if profile.promotion_interval:
        order = Blocks(profile.promotion_interval, start_joins="first")
    if profile.split_k > 1:
        tile = profile.split_k_tile or unit.block
        order = Parts(profile.split_k, tile=tile, each=order, start_joins="first")
    return None if order == SEQUENTIAL else order


def _unit_for(profile: "Profile", format: Format, tf32: bool) -> Unit:
    if tf32 and format == FP32:
        return dict(profile.units)[TF32]
    if format == profile.storage:
        return profile.unit
    return dict(profile.units).get(format, Chain(format))


def _unit_for_pair(profile: "Profile", a: Format, b: Format) -> Unit:
    unit = _unit_for(profile, a, profile.tf32)
    if a == b:
        return unit
    if max(a.bits, b.bits) <= 8 and isinstance(unit, BlockUnit) and b in dict(profile.units):
        return replace(unit, input_b=b)
    return _unit_for(profile, FP32, profile.tf32)
