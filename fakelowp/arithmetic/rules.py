"""Rules: a profile's exceptions for some of the nodes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from fakelowp._messages import listing
from fakelowp.arithmetic.fields import check_type, settle
from fakelowp.arithmetic.formats import FP32, Format, check_format
from fakelowp.arithmetic.numerics import Bias
from fakelowp.arithmetic.selectors import Select, SelectLike, get_select
from fakelowp.arithmetic.units import Chain, Unit, check_unit


@dataclass(frozen=True)
class Rule:
    """Gives the nodes that `where` selects other values for some of the profile's fields.

    Args:
        where: An `fl.Select`, or its text form.
        name: What reports call the rule; by default its selector.
        storage: These nodes round to this format, whatever dtype their tensors declare. Unless
            `unit` is given too, their products take the profile's unit for that format.
        unit: Their products go through this unit, whatever their operands' dtypes.

    The other arguments are the fields of `fl.Profile`. None leaves a field as it is. Of several
    rules that select a node, each applies in turn, so the last one wins.

    Example: `fl.Rule("op=MatMul,phase=backward", unit=fl.matrix_unit("h100", "e5m2"))`.
    """

    where: Select
    _: KW_ONLY
    name: str = ""
    storage: Format | None = None
    unit: Unit | None = None
    saturate: bool | None = None
    tf32: bool | None = None
    split_k: int | None = None
    split_k_tile: int | None = None
    promotion_interval: int | None = None
    bias: Bias | None = None
    sum_block: int | None = None

    def __post_init__(self) -> None:
        """The profile that takes the rule checks its other values."""
        settle(self, "where", get_select(self.where))
        check_type(self, str, "name")
        check_format(self, "storage")
        if self.unit is not None:
            check_unit(self.unit)
        if not self.changes:
            raise ValueError(f"the rule {str(self)!r} changes nothing; give it storage, say")

    @classmethod
    def keep_fp32(cls, where: SelectLike) -> "Rule":
        """Plain float32 arithmetic. It is what every `keep_fp32` argument stands for."""
        return cls(
            get_select(where),
            storage=FP32,
            unit=Chain(FP32),
            split_k=1,
            split_k_tile=0,
            promotion_interval=0,
            bias="epilogue",
        )

    @property
    def changes(self) -> dict[str, Any]:
        names = (field.name for field in fields(self) if field.name not in ("where", "name"))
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
        changes |= rule.changes
    return changes


def describe_unmatched(rules: Sequence[Rule]) -> str:
    return f"a rule names nothing in this model: {listing([repr(str(rule)) for rule in rules])}"
