"""Rules: a profile's exceptions for some of the nodes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from fakelowp._messages import listing
from fakelowp.arithmetic.attention import Attention
from fakelowp.arithmetic.conversions import Flush, Mode, Rounding
from fakelowp.arithmetic.fields import check_type, settle
from fakelowp.arithmetic.formats import FP32, Format, check_format
from fakelowp.arithmetic.functions import Functions, check_functions
from fakelowp.arithmetic.orders import SEQUENTIAL, Order, check_order
from fakelowp.arithmetic.per_node.numerics import Bias, Divide, Variance
from fakelowp.arithmetic.per_node.selectors import Select, SelectLike, get_select
from fakelowp.arithmetic.quantization.recipes import NO_RECIPE, RecipeLike, get_recipe
from fakelowp.arithmetic.units import Chain, IntegerUnit, Unit, check_unit

SPLIT_FIELDS = "split_k", "split_k_tile", "promotion_interval"
# They decide the dtypes in a graph, so they cannot wait until a node runs.
_SETTLED_EARLY = "storage", "unit", "saturate", "tf32", "recipe", "plain"
_NO_CHANGES = "where", "name", "optional"
_OUTLAST_PLAIN = "storage", "unit", "saturate", "tf32"
_BY_SIZES = "sums", "products", *SPLIT_FIELDS, "variance", "attention"


@dataclass(frozen=True)
class Rule:
    """Gives the nodes that `where` selects other values for some of the profile's fields.

    Args:
        where: An `fl.Select`, or its text form.
        name: What reports call the rule; by default its selector.
        optional: Whether it may select nothing without being reported.
        storage: These nodes round to this format, whatever dtype their tensors declare. Unless
            `unit` is given too, their products take the profile's unit for that format.
        unit: Their products go through this unit, whatever their operands' dtypes.
        functions: These join the profile's, or replace those of the same names.
        recipe: Their products are quantised by it; with "none", they are not.
        plain: First drops what is particular to the device, but for its storage and float units.

    These are as in `fl.Profile`: `integer_unit`, `saturate`, `tf32`, `split_k`, `split_k_tile`,
    `promotion_interval`, `bias`, `load_rounding`, `load_flush`, `store_rounding`, `store_flush`,
    `sums`, `products`, `divide`, `variance`, `attention` and `operators`.

    None leaves a field as it is. Of several rules that select a node, each applies in turn, so the
    last one wins.

    Example: `fl.Rule("op=MatMul,phase=backward", unit=fl.matrix_unit("h100", "e5m2"))`.
    """

    where: Select
    _: KW_ONLY
    name: str = ""
    storage: Format | None = None
    unit: Unit | None = None
    integer_unit: IntegerUnit | None = None
    saturate: bool | None = None
    tf32: bool | None = None
    split_k: int | None = None
    split_k_tile: int | None = None
    promotion_interval: int | None = None
    bias: Bias | None = None
    load_rounding: Mode | None = None
    load_flush: Flush | None = None
    store_rounding: Rounding | None = None
    store_flush: Flush | None = None
    sums: Order | None = None
    products: Order | None = None
    functions: Functions | None = None
    divide: Divide | None = None
    variance: Variance | None = None
    attention: Attention | None = None
    operators: str | None = None
    recipe: RecipeLike | None = None
    plain: bool | None = None
    optional: bool = False

    def __post_init__(self) -> None:
        """The profile that takes the rule checks its other values."""
        settle(self, "where", get_select(self.where))
        check_type(self, str, "name")
        check_type(self, bool, "optional")
        check_format(self, "storage")
        if self.unit is not None:
            check_unit(self.unit)
        if not self.changes:
            raise ValueError(f"the rule {str(self)!r} changes nothing; give it storage, say")
        for order in self.changes.keys() & {"sums", "products"}:
            check_order(self, order)
        if self.functions is not None:
            check_functions(self, "functions")
        if self.recipe not in (None, NO_RECIPE):
            settle(self, "recipe", get_recipe(self.recipe))
        if self.plain is not None:
            check_type(self, bool, "plain")
        for name in self.changes:
            if self.where.has_sizes and name not in _BY_SIZES:
                raise ValueError(f"{name} cannot depend on sizes; {', '.join(_BY_SIZES)} can")
            if self.where.dtype and name in _SETTLED_EARLY:
                raise ValueError(f"{name} cannot depend on dtype; a profile's units go by format")

    @classmethod
    def keep_fp32(cls, where: SelectLike) -> "Rule":
        """Plain float32 arithmetic. It is what every `keep_fp32` argument stands for."""
        return cls(get_select(where), storage=FP32, unit=Chain(FP32), plain=True)

    @property
    def changes(self) -> dict[str, Any]:
        names = (field.name for field in fields(self) if field.name not in _NO_CHANGES)
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def __str__(self) -> str:
        return self.name or str(self.where)


def combined_changes(rules: Sequence[Rule]) -> dict[str, Any]:
    """The last rule wins, also with what it only implies."""
    changes: dict[str, Any] = {}
    for rule in rules:
        if rule.storage:
            changes.pop("unit", None)
        if rule.storage == FP32:
            changes.pop("saturate", None)
        if rule.unit:
            changes.pop("tf32", None)
        if rule.plain:
            changes = {name: changes[name] for name in _OUTLAST_PLAIN if name in changes}
        own = rule.changes
        if "functions" in own:
            own["functions"] = dict(changes.get("functions", ())) | dict(own["functions"])
        if "products" in own:
            changes |= {"split_k": 1, "split_k_tile": 0, "promotion_interval": 0}
        elif not own.keys().isdisjoint(SPLIT_FIELDS):
            changes["products"] = SEQUENTIAL
        if rule.plain is False:
            del own["plain"]
        changes |= own
    return changes


def describe_unmatched(rules: Sequence[Rule]) -> str:
    return f"a rule names nothing in this model: {listing([repr(str(rule)) for rule in rules])}"
