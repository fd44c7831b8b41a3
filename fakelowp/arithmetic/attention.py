"""How a device computes attention."""

from dataclasses import dataclass
from typing import Literal, get_args

from fakelowp.arithmetic.fields import check_choice, check_integer, settle
from fakelowp.arithmetic.formats import Format, check_format

Direction = Literal["forward", "backward"]
Base = Literal["e", "2"]
ScaledPart = Literal["queries", "scores", "exponent"]
Normalize = Literal["before", "after"]
Summed = Literal["unrounded", "rounded"]
Carry = Literal["accumulator", "added"]


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Attention in tiles of keys, with a running maximum and a running sum.

    Args:
        key_tile: The number of keys in a tile; 0 is all of them.
        direction: Tiles are visited "forward" from the first, or "backward" from the last.
        base: With "2", log2(e) joins the scale, and the exponential is the profile's exp2.
        scale: What the scale multiplies: the "queries", which are then stored; the "scores"; or
            the "exponent", which is a score less the maximum.
        scores: A format that the products of queries and keys are stored in.
        probabilities: A format that they are stored in, before the unit takes them.
        normalize: Probabilities are divided by their sum "before" they meet the values, which
            takes two passes over the keys; or the output is divided "after" the last tile.
        summed: Whether that sum is of the "unrounded" probabilities or the "rounded" ones.
        carry: The output so far starts the next tile's sum as its "accumulator", or the two are
            "added" in float32.

    Example: `fl.Attention(key_tile=128, direction="backward", base="2", scale="exponent")`.
    """

    key_tile: int = 0
    direction: Direction = "forward"
    base: Base = "e"
    scale: ScaledPart = "scores"
    scores: Format | None = None
    probabilities: Format | None = None
    normalize: Normalize = "after"
    summed: Summed = "unrounded"
    carry: Carry = "accumulator"

    def __post_init__(self) -> None:
        check_integer(self, "key_tile", 0, 1 << 30)
        check_choice(self, "direction", get_args(Direction))
        settle(self, "base", str(self.base))
        check_choice(self, "base", get_args(Base))
        check_choice(self, "scale", get_args(ScaledPart))
        check_format(self, "scores")
        check_format(self, "probabilities")
        check_choice(self, "normalize", get_args(Normalize))
        check_choice(self, "summed", get_args(Summed))
        check_choice(self, "carry", get_args(Carry))
        if self.summed == "rounded" and self.probabilities is None:
            raise ValueError("summed = 'rounded' needs a format; give probabilities")


# Whole rows, whose probabilities stay float32 until the unit takes them.
WHOLE_ROWS = Attention(normalize="before")
