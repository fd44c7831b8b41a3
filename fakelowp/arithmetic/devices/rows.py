"""The rows in which each device's file lists its matrix units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fakelowp.arithmetic.formats import FORMATS, FP32
from fakelowp.arithmetic.units import Unit


class BlockScales(NamedTuple):
    """Each operand has one scale of the format `scale` per `block` values of k."""

    scale: str
    block: int


@dataclass(frozen=True, kw_only=True)
class UnitRow:
    """The unit that each of `architectures` has for each of `inputs`.

    `make` is a family of units.py with its parameters, and takes the formats and the scaling.
    """

    architectures: tuple[str, ...]
    inputs: tuple[str, ...]
    output: str
    variant: str | None = None
    scaling: BlockScales | None = None
    make: Callable[..., Unit]

    def default_units(self, architecture: str) -> list[Unit]:
        """Those of the row's units that the architecture's built-in profiles take."""
        is_default = self.output == "fp32" and not self.variant and not self.scaling
        if not is_default or architecture not in self.architectures:
            return []
        return [self.make(FORMATS[x], input_b=FORMATS[x], output=FP32) for x in self.inputs]
