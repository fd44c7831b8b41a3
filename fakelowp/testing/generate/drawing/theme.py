"""What one drawn case is meant to show."""

from dataclasses import dataclass
from typing import Literal

from fakelowp._types import Shape
from fakelowp.arithmetic.formats import Format
from fakelowp.testing.generate.samples import KINDS, Kind


@dataclass(frozen=True)
class Theme:
    """Whatever a theme leaves open is drawn at random. The default one leaves everything open.

    Args:
        kinds: Each float tensor has one of these kinds of values.
        focus: The float tensor that is drawn at this position has this kind instead.
        format: The values stress this format, and otherwise any of the profile's.
        length: The extent along which the operator sums or loops.
        size: Of the other extents, the one that is drawn at this position has this value.
        square: So has the next one.
        shape: The shape of an element-wise operator, so that it fits a neighbouring node.
        batch: The number of images or sequences, which is otherwise 1 or 2.
        form: Of the recipe's special forms, the one at this position.
        scalar: The second float tensor that is drawn holds only this value.
        constants: Which inputs are constants, besides those that only steer the operator.
        integers: An operator that takes integers too gets them.
        plain: Every choice takes its first option, and attributes that have their default go.
        portable: Nothing is `rare`.
        reruns: The compiled case runs again on other feeds, and is compiled again with other
            constants.
    """

    kinds: tuple[Kind, ...] = KINDS
    focus: tuple[int, Kind] | None = None
    format: Format | None = None
    length: int | None = None
    size: tuple[int, int] | None = None
    square: bool = False
    shape: Shape | None = None
    batch: int | None = None
    form: int | None = None
    scalar: float | None = None
    constants: Literal["some", "none", "first", "rest"] = "some"
    integers: bool = False
    plain: bool = False
    portable: bool = False
    reruns: bool = False

    @property
    def is_open(self) -> bool:
        """Whether it has no aim, so that tensors may have any extents, down to a single value."""
        return len(self.kinds) > 1
