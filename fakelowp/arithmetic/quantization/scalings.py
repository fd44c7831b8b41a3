"""Scalings: how a tensor becomes narrow elements and their scales."""

import ast
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from fakelowp.arithmetic.conversions import Rounding
from fakelowp.arithmetic.fields import check_choice, check_integer, check_type, settle, whole_number
from fakelowp.arithmetic.formats import FP32, check_format
from fakelowp.arithmetic.formula_text import checked_steps, parse_steps

ScaleFormat = Literal["fp32", "ue8m0", "ue4m3"]
Block: TypeAlias = Literal["tensor", "row"] | int | tuple[int, int]

_INTEGER = re.compile(r"(u?)int([2-8])")
_LONGEST_BLOCK = _LONGEST_HISTORY = 1 << 20

# A scale's steps are given the extremes of a block and of the tensor, and facts about the element.
EXTREMES = "amax", "low", "high", "tensor_amax"
FACTS = "largest", "lowest", "emax", "eps"


class IntFormat(NamedTuple):
    """Two's complement, or unsigned."""

    bits: int
    signed: bool = True

    @property
    def min(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def max(self) -> int:
        return self.min + (1 << self.bits) - 1

    def __str__(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"


@dataclass(frozen=True)
class Scaling:
    """Each block of a matrix gets a scale, and its values become elements of a narrow format.

    A value is then `(element - zero) * (scale * tensor_scale)`.

    Args:
        element: A float format, or "int2" to "int8", or "uint2" to "uint8".
        block: What shares a scale: the "tensor", a "row", so many values along k, or (rows, k).
        steps: Float32 steps as in `fl.Steps`, which name `scale`. docs/quantization.md lists what
            they are given, and what else they may name.
        scale_format: What the steps leave the scale in. It decides which unit can take it.
        rounding: The mode in which elements are rounded; for floats also "stochastic".
        saturate: Whether a value beyond its scale's reach becomes the largest element. Otherwise
            it overflows, to infinity or NaN.
        in_own_type: Whether a scaled value is first rounded to the tensor's own format.
        amax: A static value, from calibration, in place of the tensor's largest magnitude.
        history: Delayed scaling: in its place comes the largest of so many earlier steps, which an
            `fl.TrainingState` keeps.

    Example: `fl.Scaling("e4m3", "row", ["scale = amax / largest"])`.
    """

    element: Any  # A Format or an IntFormat, once it has been checked.
    block: Block
    steps: Sequence[str]
    _: KW_ONLY
    scale_format: ScaleFormat = "fp32"
    rounding: Rounding = "nearest_even"
    saturate: bool = True
    in_own_type: bool = False
    amax: float | None = None
    history: int = 0

    def __post_init__(self) -> None:
        if integer := _INTEGER.fullmatch(str(self.element).lower()):
            settle(self, "element", IntFormat(int(integer[2]), not integer[1]))
        else:
            check_format(self, "element")
        self._check_block()
        settle(self, "steps", checked_steps(self.steps))
        if "scale" not in self.names:
            raise ValueError("steps must name the scale, as in 'scale = amax / largest'")
        if {"divisor", "multiplier"} <= self.names:
            raise ValueError("steps may name a divisor or a multiplier, but not both")
        if "tensor_scale" in self.names and not self._is_of_tensor("tensor_scale"):
            raise ValueError("steps: tensor_scale may depend on tensor_amax, but on no block")
        check_choice(self, "scale_format", get_args(ScaleFormat))
        check_choice(self, "rounding", get_args(Rounding))
        if self.is_integer and self.rounding in ("odd", "stochastic"):
            raise ValueError(f"rounding = {self.rounding!r} is for float elements")
        check_type(self, bool, "in_own_type", "saturate")
        if not self.saturate and (self.is_integer or self.element.specials == "none"):
            raise ValueError(f"{self.element} has neither infinity nor NaN, so it must saturate")
        self._check_amax()
        check_integer(self, "history", 0, _LONGEST_HISTORY)
        if self.history and (self.amax is not None or not self.looks_at_tensor):
            raise ValueError("history is for a scale of the whole tensor that has no static amax")

    def _check_block(self) -> None:
        if isinstance(self.block, str):
            check_choice(self, "block", ["tensor", "row"])
        elif isinstance(self.block, list | tuple) and len(self.block) == 2:
            extents = (whole_number("block", n, 1, _LONGEST_BLOCK) for n in self.block)
            settle(self, "block", tuple(extents))
        else:
            settle(self, "block", whole_number("block", self.block, 1, _LONGEST_BLOCK))

    def _check_amax(self) -> None:
        if self.amax is None:
            return
        is_number = isinstance(self.amax, Real) and not isinstance(self.amax, bool)
        if not is_number or not 0 <= self.amax <= FP32.max:
            raise ValueError(
                f"amax must be a finite number that is not negative, not {self.amax!r}"
            )
        if not self.looks_at_tensor:
            raise ValueError("amax is for a scale of the whole tensor, and this scaling has none")
        settle(self, "amax", float(self.amax))

    @cached_property
    def parsed(self) -> list[tuple[str, ast.expr]]:
        return parse_steps(self.steps, [*EXTREMES, *FACTS], ["stored"])

    @cached_property
    def names(self) -> frozenset[str]:
        """What the steps define."""
        return frozenset(name for name, _ in self.parsed)

    @cached_property
    def reads(self) -> frozenset[str]:
        """Which extremes the steps ask for."""
        return frozenset(EXTREMES) & {name for _, step in self.parsed for name in _names_in(step)}

    def _is_of_tensor(self, wanted: str) -> bool:
        of_blocks = {"amax", "low", "high"}
        for name, step in self.parsed:
            of_blocks = of_blocks | {name} if of_blocks & _names_in(step) else of_blocks - {name}
        return wanted not in of_blocks

    @property
    def looks_at_tensor(self) -> bool:
        return self.block == "tensor" or "tensor_amax" in self.reads

    @property
    def has_state(self) -> bool:
        """Whether the same tensor may get other elements next time."""
        return self.rounding == "stochastic" or self.history > 0

    @property
    def is_integer(self) -> bool:
        return isinstance(self.element, IntFormat)

    @property
    def step(self) -> float:
        """The distance between the largest elements, relative to their size."""
        step: float = 1 / self.element.max if self.is_integer else self.element.eps
        return step

    @property
    def along_k(self) -> int:
        """How many k share a scale; 0 is all."""
        if isinstance(self.block, str):
            return 0
        return self.block if isinstance(self.block, int) else self.block[1]

    @property
    def along_rows(self) -> int:
        return self.block[0] if isinstance(self.block, tuple) else 1

    @property
    def facts(self) -> dict[str, float]:
        element = self.element
        if isinstance(element, IntFormat):
            values = [element.max, element.min, element.max.bit_length() - 1, 1]
        else:
            values = [element.max, -element.max, element.max_exponent, element.eps]
        return dict(zip(FACTS, map(float, values), strict=True))


def _names_in(step: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(step) if isinstance(node, ast.Name)}
