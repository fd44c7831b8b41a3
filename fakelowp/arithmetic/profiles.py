"""A profile: the whole arithmetic of one device."""

from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal, get_args

from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.fields import check_choice, check_choices, check_integer, check_type
from fakelowp.arithmetic.formats import FP16, Format, check_format
from fakelowp.arithmetic.units import Unit, check_unit, scale_of

Bias = Literal["epilogue", "accumulator"]
OperatorSet = Literal["general", "nnpi"]
Fusion = Literal["tanh-quantize", "dequantize-swish-quantize"]


@dataclass(frozen=True)
class Profile:
    """Operators round their inputs and outputs to `storage`; dot products go through `unit`.

    With `saturate`, values beyond the range of a format become its largest value. With
    `saturate_constants`, a graph's finite constants do so in any case. `operators` names a device's
    own definitions of some operators, and `fusions` those of its fusions that change results.

    What a library adds around the instruction: k is dealt in tiles of `split_k_tile` (0: the unit's
    block) into `split_k` contiguous parts, and each part restarts from +0 every
    `promotion_interval` products (0: never); the pieces are added in order in float32. A `bias`
    joins after the sum, in the "epilogue", or starts it, as the "accumulator".
    """

    name: str
    storage: Format
    unit: Unit
    _: KW_ONLY
    saturate: bool = False
    saturate_constants: bool = True
    split_k: int = 1
    split_k_tile: int = 0
    promotion_interval: int = 0
    bias: Bias = "epilogue"
    operators: OperatorSet = "general"
    fusions: tuple[Fusion, ...] = ()
    evidence: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        check_format(self, "storage")
        check_type(self, str, "name", "evidence")
        check_type(self, bool, "saturate", "saturate_constants")
        check_choice(self, "operators", get_args(OperatorSet))
        check_choices(self, "fusions", get_args(Fusion))
        if self.operators == "nnpi" and self.storage != FP16:
            raise ValueError(f"operators = 'nnpi' needs storage fp16, not {self.storage}")
        check_unit(self.unit)
        if scale_of(self.unit):
            raise ValueError(
                "a profile's unit cannot have a scale, as graphs carry none; use fl.mma"
            )
        check_choice(self, "bias", get_args(Bias))
        check_integer(self, "split_k", 1, 1 << 16)
        check_integer(self, "split_k_tile", 0, 1 << 30)
        check_integer(self, "promotion_interval", 0, 1 << 30)
        for name in "split_k_tile", "promotion_interval":
            if getattr(self, name) % self.unit.block:
                raise ValueError(
                    f"{name} must be a multiple of the unit's block, {self.unit.block}"
                )

    @property
    def cuts_k(self) -> bool:
        return self.split_k > 1 or self.promotion_interval > 0

    @cached_property
    def to_storage(self) -> Conversion:
        return Conversion(self.storage, self.saturate)

    @cached_property
    def to_operands(self) -> tuple[Conversion, Conversion]:
        """How the left and the right operand of a dot product enter the unit."""
        a, b = (
            Conversion(format, self.saturate or format.bits <= 8) for format in self.unit.inputs
        )
        return a, b

    def __str__(self) -> str:
        return self.name
