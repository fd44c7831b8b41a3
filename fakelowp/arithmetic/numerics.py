"""The arithmetic of one node: all that an operator sees of a profile."""

from typing import Literal, NamedTuple

from fakelowp.arithmetic.conversions import Conversion, Rounding
from fakelowp.arithmetic.units import Unit

Bias = Literal["epilogue", "accumulator"]
OperatorSet = Literal["general", "nnpi"]
# How a float result gets its dtype: it is rounded to that alone; it is rounded to storage, and then
# to that; or it is rounded to storage, and passes on in float32 if that dtype has 16 bits.
ResultRule = Literal["declared", "stored", "widened"]


class Numerics(NamedTuple):
    """`storage` rounds the node's float inputs and results, and `operands` what enters `unit`.
    With `saturate_results`, the rounding to a declared 16-bit dtype saturates. The other
    fields are those of the profile."""

    storage: Conversion
    results: ResultRule
    saturate_results: bool
    unit: Unit
    operands: tuple[Conversion, Conversion]
    operand_rounding: Rounding
    saturate_constants: bool
    split_k: int
    split_k_tile: int
    promotion_interval: int
    bias: Bias
    sum_block: int
    operators: OperatorSet

    @property
    def cuts_k(self) -> bool:
        return self.split_k > 1 or self.promotion_interval > 0
