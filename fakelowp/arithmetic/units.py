"""Dot-product units: how a device multiplies and sums."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from fakelowp.arithmetic.fields import check_type, settle
from fakelowp.arithmetic.formats import FP32, Format, get_format


@dataclass(frozen=True)
class Chain:
    """One product and one addition per k, in ascending order.

    Each product is rounded to `product`, or enters the sum exactly if that is None (a fused
    multiply-add). Each partial sum is rounded to `accumulator`. With `flush_products`, operands
    and products that are subnormal, -0 or NaN count as +0; `flush_sums` does that to the sums.
    """

    input: Format
    _: KW_ONLY
    product: Format | None = None
    accumulator: Format = FP32
    flush_products: bool = False
    flush_sums: bool = False

    def __post_init__(self) -> None:
        settle(self, "input", get_format(self.input))
        settle(self, "accumulator", get_format(self.accumulator))
        if self.product is not None:
            settle(self, "product", get_format(self.product))
        check_type(self, bool, "flush_products", "flush_sums")
        if self.flush_products and self.product is None:
            raise ValueError("flush_products needs a product format; give product=")

    @property
    def inputs(self) -> tuple[Format, Format]:
        return self.input, self.input


Unit: TypeAlias = Chain
UNIT_FAMILIES: dict[str, type[Unit]] = {"chain": Chain}
