"""Draws the shapes, tensors and attributes of a case, and registers each operator's recipe."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx import helper

from fakelowp._types import Array, Shape
from fakelowp.arithmetic.formats import FP16, Format
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.builders import opset_for
from fakelowp.ops.core.catalog import find_operator, newest_operator
from fakelowp.testing.generate.drawing.case import Case, labels_by_extent
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.samples import Kind, landmarks, mirrored, sample, spread

_Option = TypeVar("_Option")
OPSET = 21
_LONGEST_ROW = 40  # More than two of the widest vectors, so that loops and tails both run.
_THEMED_SIZE = 4
_LONG = 1000
# Products this far apart round in a float32 sum. A 16-bit sum takes smaller ones, or it overflows.
_FACTOR_EXPONENTS, _NARROW_FACTOR_EXPONENTS = (-5, 6), (-7, 2)
# The last two reach beyond the integers that 16-bit floats and float32 hold.
_INTEGER_RANGES = (np.int64, 9), (np.int32, 5000), (np.int64, 2**26)
_HIGHEST_RANK = 5
# An operand of this shape meets one of each of those, on either side.
_IMAGE: Shape = 2, 3, 4, 19
_BROADCASTS: list[Shape] = [
    (),
    (1,),
    (19,),
    (4, 1),
    (3, 1, 1),
    (2, 1, 1, 19),
    (2, 3, 1, 1),
    (1, 3, 4, 19),
]


@dataclass
class CaseDrawer:
    """`integer(low, high)` is the only source of chance: the sweep's seed, or hypothesis. A tensor
    takes a kind and a seed from it, so that large tensors cost no more to draw."""

    integer: Callable[[int, int], int]
    op_type: str
    profile: Profile
    theme: Theme
    # What the recipe has asked for so far. The plan reads these to learn which themes apply.
    tensors: list[Array] = field(default_factory=list)
    sizes: int = 0
    forms: int = 0
    has_batch: bool = False
    has_length: bool = False
    is_slow: bool = False
    takes_any_shape: bool = False
    takes_integers: bool = False

    def choice(self, *options: _Option) -> _Option:
        """The first option is the ordinary one."""
        if self.theme.focus:  # The tensor that the theme is about must not be left out.
            for focused in self.tensors[self.theme.focus[0] :][:1]:
                options = tuple(x for x in options if x is focused) or options
        return options[0 if self.theme.plain else self.integer(0, len(options) - 1)]

    def flag(self) -> int:
        return self.choice(0, 1)

    def maybe(self, value: _Option) -> _Option | None:
        return self.choice(None, value)

    def rare(self) -> bool:
        """Whether to use what few devices have."""
        return not self.theme.portable and self.choice(False, False, False, True)

    def form(self, *options: _Option) -> _Option | None:
        """One of the forms that devices have special kernels for, if the theme asks for that.

        The plan goes through them all. Only a recipe's first call counts.
        """
        is_first, self.forms = not self.forms, self.forms or len(options)
        if self.theme.form is None or not is_first:
            return None
        return options[self.theme.form % len(options)]

    def batch(self, usual: int) -> int:
        """`usual`, or the theme's."""
        self.has_batch = True
        return self.theme.batch or usual

    def attributes(self, *names: str) -> dict[str, Any]:
        """Draws these attributes, or all. Each is a `Literal`, or a float or flag by default."""
        operator, drawn = newest_operator(self.op_type), {}
        for name in names or [name for name in operator.keywords if name != "outputs"]:
            default = operator.defaults[name]
            if allowed := operator.keywords[name]:
                others = [value for value in allowed if value != default]
            elif isinstance(default, float):
                others = [factor * (default or 1.0) for factor in (0.3, 1.7)]
            else:
                others = [1 - default]
            drawn[name] = self.choice(default, *others)
        return drawn

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.integer(0, 2**32 - 1))

    def length(self, usual: int = _LONGEST_ROW, slow: bool = False) -> int:
        """The extent that the operator sums or loops along: up to `usual`, or the theme's.

        If each step along it is `slow` in the reference, the plan has fewer long cases.
        """
        self.has_length, self.is_slow = True, slow
        if self.theme.length or self.theme.is_open:
            return self.theme.length or self.integer(1, usual)
        return self.integer(-(-min(usual, _LONGEST_ROW) // 2), min(usual, _LONGEST_ROW))

    def size(self, usual: int = 5) -> int:
        """Any other extent: up to `usual`, or the theme's."""
        self.sizes += 1
        if self.theme.size and 0 < self.sizes - self.theme.size[0] <= 1 + self.theme.square:
            return self.theme.size[1]
        return self._small_size(usual)

    def _small_size(self, usual: int) -> int:
        if self.theme.is_open:
            return self.integer(1, usual)
        return self.integer(min(usual, 2), min(usual, _THEMED_SIZE))

    @property
    def is_long(self) -> bool:
        """Whether the theme sets an extent, so that the others had better stay small."""
        return bool(self.theme.length or self.theme.size)

    def shape(self, min_rank: int = 0, max_rank: int = 4) -> Shape:
        """Sizes, and last a length."""
        theme = self.theme
        self.takes_any_shape = min_rank <= 1
        if theme.shape is not None and min_rank <= len(theme.shape) <= max_rank:
            return theme.shape
        if theme.kinds == ("every_value",):
            return (*[1] * (min_rank - 1), self.length())
        ranks = max(min_rank, 1), max_rank, _HIGHEST_RANK
        if min_rank < max_rank and (rank := self.form(*ranks)):
            min_rank = max_rank = rank
        elif not theme.is_open:
            longest = max(theme.length or 0, theme.size[1] if theme.size else 0)
            min_rank = min(max(min_rank, 2), max_rank)
            max_rank = min_rank if longest > _LONG else max_rank
        if not (rank := self.integer(min_rank, max_rank)):
            return ()
        outer = [self._small_size(5) if axis else self.size() for axis in range(rank - 1)]
        return (*outer, self.length())

    def broadcastable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        if self.choice(True, False):
            return shape
        return tuple(self.choice(n, n, 1) for n in shape[self.integer(0, len(shape)) :])

    def shapes(self, count: int) -> list[Shape]:
        """Shapes that broadcast together."""
        pairs: list[list[Shape]] = [
            pair for x in _BROADCASTS for pair in ([_IMAGE, x], [x, _IMAGE])
        ]
        pairs.append([(4, 1), (1, 19)])
        if count == 2 and (pair := self.form(*pairs)):
            return pair
        shape = self.shape()
        shapes = [self.broadcastable(shape) for _ in range(count)]
        if not self.theme.is_open:
            shapes[self.integer(0, count - 1)] = shape
        return shapes

    def axis(self, rank: int) -> int:
        default = newest_operator(self.op_type).defaults.get("axis")
        default = -1 if default is None else default
        drawn = self.integer(-rank, rank - 1)
        return self.choice(default if -rank <= default < rank else -1, drawn, drawn)

    def axes(self, rank: int, including: int | None = None) -> list[int]:
        order = self.rng().permutation(rank).tolist()
        if including is not None:
            order.sort(key=lambda axis: axis != including % rank)
        chosen = self.rng().permutation(order[: self.choice(1, self.integer(1, rank))]).tolist()
        return [axis - rank if self.flag() else axis for axis in chosen]

    def along(self, x: Array) -> tuple[Array, int]:
        """`x` with its last axis, the one that is long and cancels, moved to a drawn one."""
        axis = -1 if self.theme.shape else self.axis(x.ndim)
        return np.moveaxis(x, -1, axis).copy(), axis

    def floats(self, shape: Shape) -> Array:
        kind, format = self._kind(), self._format()
        x = sample(self.rng(), kind, shape, format)
        if kind == "landmarks" and len(self.tensors) < 2:  # The first two meet in every pair.
            values = landmarks(format)
            x = np.resize(values.repeat(len(values) ** len(self.tensors)), shape)
        if self.theme.scalar is not None and len(self.tensors) == 1:
            x = np.full(shape, self.theme.scalar, np.float32)
        self.tensors.append(x)
        return x

    def _kind(self) -> Kind:
        kinds, focus = self.theme.kinds, self.theme.focus
        is_focused = focus and focus[0] == len(self.tensors)
        return focus[1] if focus and is_focused else kinds[self.integer(0, len(kinds) - 1)]

    def _format(self) -> Format:
        formats = self.profile.storage, *self.profile.unit.inputs
        return self.theme.format or formats[self.integer(0, len(formats) - 1)]

    @property
    def cancels(self) -> bool:
        return self.theme.kinds == ("cancelling",)

    def operands(
        self, a_shape: Shape, b_shape: Shape, axes: tuple[int, int] = (-1, -2)
    ) -> tuple[Array, Array]:
        """The two sides of a product that sums over `axes`."""
        # Small integers sum exactly in any order, and even random values seldom show the order.
        if not self.cancels and not ("ties" in self.theme.kinds[1:] and not self.integer(0, 2)):
            return self.floats(a_shape), self.floats(b_shape)
        rng, unit = self.rng(), self.profile.unit
        exponents = _FACTOR_EXPONENTS if unit.output.max > FP16.max else _NARROW_FACTOR_EXPONENTS
        a, b = (
            spread(rng, shape, format, exponents)
            for shape, format in zip((a_shape, b_shape), unit.inputs, strict=True)
        )
        self.tensors += [a, b]
        return mirrored(rng, a, b, axes)

    def integers(self, shape: Shape, low: int, high: int, dtype: type = np.int64) -> Array:
        return np.asarray(self.rng().integers(low, high + 1, shape), dtype)

    def booleans(self, shape: Shape) -> Array:
        return self.integers(shape, 0, 1, bool)

    def numbers(self, *shapes: Shape) -> list[Array]:
        """One tensor per shape: usually all floats, sometimes all non-zero integers."""
        self.takes_integers = True
        if not self.theme.integers and not (self.theme.is_open and self.integer(0, 4) == 4):
            return [self.floats(shape) for shape in shapes]
        dtype, limit = self.choice(*_INTEGER_RANGES)
        drawn = (self.integers(shape, -limit, limit, dtype) for shape in shapes)
        return [np.asarray(x + (x == 0)) for x in drawn]

    def node(
        self,
        *inputs: Array | Sequence[int] | None,
        opset: int | None = None,
        outputs: int = 1,
        labels: Sequence[Sequence[str]] = (),
        may_feed: Collection[int] = (),
        **attributes: Any,
    ) -> Case:
        """Makes a case of one node. An input or attribute that is None is absent.

        Args:
            opset: By default 21, or the first that has the operator.
            labels: For the first inputs, a label per axis. Shrinking cuts equal labels together,
                and without any it tries axes of equal extent.
            may_feed: The positions of control inputs, such as indices, that need not be constants.
        """
        newest, opset = newest_operator(self.op_type), opset or opset_for(self.op_type, OPSET)
        operator = find_operator(newest.domain, newest.op_type, opset) or newest
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        tensors = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
        controls = {f"x{i}" for i in operator.control_inputs if i and i not in may_feed}
        constants = controls & tensors.keys() | self._constants(tensors.keys() - controls)
        data = {name: x for name, x in tensors.items() if name not in controls}
        axes = dict(zip(names, labels, strict=False)) or labels_by_extent(data)
        for name, default in operator.defaults.items():
            is_default = isinstance(default, int | float | str) and attributes.get(name) == default
            if is_default and not self.flag():
                del attributes[name]
        while names and not names[-1]:
            names.pop()
        results = [f"y{i}" for i in range(outputs)]
        node = helper.make_node(newest.op_type, names, results, domain=newest.domain, **attributes)
        return Case([node], tensors, results, opset, constants, axes)

    def _constants(self, candidates: Collection[str]) -> set[str]:
        """Chooses the inputs that become constants. At least one stays a feed."""
        first, *rest = sorted(candidates) or [""]
        match self.theme.constants:
            case "none":
                return set()
            case "first":
                return {first} if rest else set()
            case "rest":
                return set(rest)
        return {name for name in rest if self.integer(0, 1)}

    def node_with_list(
        self, x: Array, name: str, values: list[int] | None, input_since: int, **rest: Any
    ) -> Case:
        """Passes `values` as the second input, or as the attribute `name` of an older opset."""
        if self.flag():
            rest[name] = values
            return self.node(x, opset=input_since - 1, **rest)
        return self.node(x, values, **rest)


Recipe: TypeAlias = Callable[[CaseDrawer], Case]
RECIPES: dict[str, Recipe] = {}


def recipe(*op_types: str) -> Callable[[Recipe], Recipe]:
    """Registers the function that draws the cases of these operators."""

    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(op_types, function))
        return function

    return register
