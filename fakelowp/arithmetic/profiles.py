"""A profile: the whole arithmetic of one device."""

from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal, get_args

from fakelowp.arithmetic.fields import check_choice, check_choices, check_type, settle
from fakelowp.arithmetic.formats import FP16, Format, Narrowing, get_format
from fakelowp.arithmetic.units import UNIT_FAMILIES, Unit

OperatorSet = Literal["general", "nnpi"]
Fusion = Literal["tanh-quantize", "dequantize-swish-quantize"]


@dataclass(frozen=True)
class Profile:
    """Operators round their inputs and outputs to `storage`; dot products go through `unit`.

    With `saturate`, values beyond the range of a format become its largest value. With
    `saturate_constants`, a graph's finite constants do so in any case. `operators` names a device's
    own definitions of some operators, and `fusions` those of its fusions that change results.
    """

    name: str
    storage: Format
    unit: Unit
    _: KW_ONLY
    saturate: bool = False
    saturate_constants: bool = True
    operators: OperatorSet = "general"
    fusions: tuple[Fusion, ...] = ()
    evidence: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        settle(self, "storage", get_format(self.storage))
        check_type(self, str, "name", "evidence")
        check_type(self, bool, "saturate", "saturate_constants")
        check_choice(self, "operators", get_args(OperatorSet))
        check_choices(self, "fusions", get_args(Fusion))
        if self.operators == "nnpi" and self.storage != FP16:
            raise ValueError(f"operators = 'nnpi' needs storage fp16, not {self.storage}")
        if not isinstance(self.unit, tuple(UNIT_FAMILIES.values())):
            raise TypeError(f"unit must be a dot-product unit such as fl.Chain, not {self.unit!r}")

    @cached_property
    def to_storage(self) -> Narrowing:
        return Narrowing(self.storage, self.saturate)

    @cached_property
    def to_operands(self) -> tuple[Narrowing, Narrowing]:
        """How the left and the right operand of a dot product enter the unit."""
        a, b = (Narrowing(format, self.saturate or format.bits <= 8) for format in self.unit.inputs)
        return a, b

    def __str__(self) -> str:
        return self.name
