"""Conversions: how a value enters a format."""

import math
from typing import Literal, NamedTuple, get_args

from fakelowp.arithmetic.formats import FP16, FP32, Format


class Conversion(NamedTuple):
    """A conversion into a format; nearest-even wherever no mode is given."""

    format: Format
    saturate: bool = False

    @property
    def overflow(self) -> float:
        """What a magnitude beyond the format's largest becomes."""
        if self.saturate or self.format.specials == "none":
            return self.format.max
        return math.inf if self.format.specials == "ieee" else math.nan


TO_FP32 = Conversion(FP32)


TO_FP16 = Conversion(FP16)


Rounding = Literal["nearest_even", "nearest_away", "toward_zero", "up", "down", "odd", "stochastic"]


ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)
