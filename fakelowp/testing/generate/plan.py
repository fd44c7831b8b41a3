"""The sweep's plan: which themes each operator's recipe is drawn with.

Random cases miss most faults of arithmetic, because one rounding to 16 bits hides nearly all that
happened in float32 before it. So each theme is aimed at a kind of fault, and only what it leaves
open is drawn. A few trial draws tell what a recipe has, such as how many float tensors, and it gets
the themes that apply to it.

The groups of themes take turns, so the first few cases already have some of each. Nothing here
depends on anything but the seed, the operator, the profile and NumPy's generator.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, product, zip_longest
from typing import NamedTuple

import numpy as np

from fakelowp.arithmetic.formats import Format
from fakelowp.arithmetic.profiles import Profile
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.core.catalog import newest_operator
from fakelowp.ops.core.registry import Operator
from fakelowp.testing.generate.cases import recipe_of
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.samples import EVERY_VALUE, Kind, landmarks

BOUNDARIES = 16, 64, 128, 1024, 4096
# A sum that restarts at a boundary differs only once it has gone well beyond.
_BEYOND_BOUNDARIES = 48, 200, 400, 800, 1500, 3000, 5000, 9000
_LONG = 500
_FEW_LONG = {1025, 1500, 4097, 5000}
_SIZES = 1, 17, 64, 129, 1025, 4097
# What a backend that ignores the profile can be held to, with a tolerance.
_MILD_KINDS: tuple[Kind, ...] = "integers", "normal", "outlier_last"

_IN_ANY_FORM: tuple[Kind, ...] = "subnormals", "zeros", "negative", "negative", "masked", "special"
_SQUARE = 260
_AWKWARD_COUNT = 41  # The first number that float32's reciprocal does not undo.
_MANY = 300  # Enough values for some quotients to be exact ties.
_LARGEST_DECK = 12
_TRIAL_DRAWS = 6
_ORDINARY = Theme(("normal",))


class CaseSource:
    """Draws an operator's cases from a seed.

    A choice among few options is dealt from a shuffled deck, so each has its turn.
    """

    def __init__(self, profile: Profile, seed: int, *names: str) -> None:
        """`names` tell one stream from another of the same seed."""
        self._profile = profile
        self._rng = np.random.default_rng([seed, *(zlib.crc32(name.encode()) for name in names)])
        self._decks: dict[tuple[object, ...], list[int]] = {}

    def draw(self, op_type: str, theme: Theme) -> Case:
        for _ in range(_TRIAL_DRAWS):  # Not every case has the tensor that is in focus.
            case, drawer = self._drawn(op_type, theme)
            if not theme.focus or theme.focus[0] < len(drawer.tensors):
                break
            theme = replace(theme, plain=False)
        return case

    def drawer_after(self, op_type: str, theme: Theme) -> CaseDrawer:
        """The drawer as the recipe leaves it."""
        return self._drawn(op_type, theme)[1]

    @ieee_defaults
    def _drawn(self, op_type: str, theme: Theme) -> tuple[Case, CaseDrawer]:
        drawer = CaseDrawer(self._dealer(theme), op_type, self._profile, theme)
        return recipe_of(op_type)(drawer), drawer

    def _dealer(self, theme: Theme) -> Callable[[int, int], int]:
        dealt: Counter[tuple[int, int]] = Counter()

        def integer(low: int, high: int) -> int:
            if high - low >= _LARGEST_DECK:
                return int(self._rng.integers(low, high + 1))
            dealt[low, high] += 1  # The nth such draw of each case is mostly the same choice.
            deck = self._decks.setdefault(
                (theme.kinds, theme.focus, low, high, dealt[low, high]), []
            )
            if not deck:
                deck += self._rng.permutation(range(low, high + 1)).tolist()
            return deck.pop()

        return integer


class Traits(NamedTuple):
    operator: Operator
    formats: tuple[Format, ...]
    tensors: int
    sizes: int
    forms: int
    has_batch: bool
    has_length: bool
    is_slow: bool
    takes_any_shape: bool
    takes_integers: bool

    @property
    def sums(self) -> bool:
        return self.operator.order != "none" or "reduction" in self.operator.keywords


@lru_cache(maxsize=4)  # Each part of an operator's plan asks.
def traits_of(op_type: str, profile: Profile) -> Traits:
    source = CaseSource(profile, 0, op_type)
    drawers = [source.drawer_after(op_type, _ORDINARY) for _ in range(_TRIAL_DRAWS)]
    operator = newest_operator(op_type)
    formats = *(profile.unit.inputs if operator.operands else ()), profile.storage
    return Traits(
        operator,
        tuple(dict.fromkeys(formats)),
        max(len(drawer.tensors) for drawer in drawers),
        max(drawer.sizes for drawer in drawers),
        max(drawer.forms for drawer in drawers),
        any(drawer.has_batch for drawer in drawers),
        any(drawer.has_length for drawer in drawers),
        any(drawer.is_slow for drawer in drawers),
        any(drawer.takes_any_shape for drawer in drawers),
        any(drawer.takes_integers for drawer in drawers),
    )


def themes_of(op_type: str, profile: Profile, mild: bool = False) -> list[Theme]:
    """With `mild`, only ordinary values and common features, for a comparison with a tolerance."""
    groups = _reruns, _orders, _open, _special_values, _attributes, _lengths, _sizes, _in_bulk
    return in_turns(groups, traits_of(op_type, profile), mild)


def in_turns(
    groups: Iterable[Callable[[Traits], Iterator[Theme]]], traits: Traits, mild: bool = False
) -> list[Theme]:
    turns = chain.from_iterable(zip_longest(*(group(traits) for group in groups)))
    themes = [
        theme if theme.is_open or theme.format else replace(theme, format=traits.formats[0])
        for theme in turns
        if theme
    ]
    if traits.is_slow:
        first_of_length = {theme.length: theme for theme in reversed(themes)}
        long = [theme for length, theme in first_of_length.items() if length in _FEW_LONG]
        themes = [theme for theme in themes if (theme.length or 0) < _LONG or theme in long]
    if mild:
        themes = [replace(x, kinds=_MILD_KINDS) if x.is_open else x for x in themes]
        ordinary = (x for x in themes if set(x.kinds) <= set(_MILD_KINDS) and not x.focus)
        return [replace(theme, portable=True) for theme in ordinary]
    return themes


def first_contact(op_type: str, plain: bool) -> Iterator[Theme]:
    """Small cases, of which a backend that has the operator in any form is likely to take one."""
    yield replace(_ORDINARY, plain=True, constants="rest")
    if plain:
        return
    yield replace(_ORDINARY, plain=True, constants="none", length=BOUNDARIES[1], size=(0, 1))
    yield replace(_ORDINARY, integers=True)
    yield from [_ORDINARY, Theme()] * (1 + 3 * len(newest_operator(op_type).keywords))


def _reruns(traits: Traits) -> Iterator[Theme]:
    """Stale feeds and weights, and state that one run leaves to the next."""
    yield replace(_ORDINARY, reruns=True, constants="none", plain=True)
    yield replace(_ORDINARY, reruns=True, constants="rest")
    yield replace(_ORDINARY, reruns=True, constants="none", length=_MANY)


def _open(traits: Traits) -> Iterator[Theme]:
    """What nobody aimed at, and the smallest shapes."""
    yield from [Theme()] * 8


def _attributes(traits: Traits) -> Iterator[Theme]:
    """An epsilon shows only on small values, and a rule for ties only on equal ones."""
    count = len(traits.operator.keywords)
    kinds: tuple[Kind, ...] = "normal", "integers", "small", "normal", "uniform"
    for kind in kinds[: len(kinds) if count else 1]:
        yield from [Theme((kind,))] * (1 + count)
        yield Theme((kind,), plain=True)
    if traits.takes_integers:
        yield from [replace(_ORDINARY, integers=True)] * 6


def _lengths(traits: Traits) -> Iterator[Theme]:
    """The tails of vector loops and tiles, and another kernel from some length on."""
    if traits.has_length:
        for boundary, step in product(BOUNDARIES, (1, 0, -1) if traits.sums else (1, 0)):
            length, cancels = boundary + step, traits.sums and step >= 0
            if cancels:
                yield Theme(("cancelling",), length=length)
            if not (cancels and traits.operator.operands):  # In a product, each term shows already.
                yield Theme(("outlier_last",), length=length, plain=step == 0 or traits.sums)


def _sizes(traits: Traits) -> Iterator[Theme]:
    """The same along the other axes. A single row or column often has a kernel of its own."""
    for size, position in product(_SIZES, range(traits.sizes)):
        yield Theme(("cancelling" if traits.sums else "normal",), size=(position, size))
    if traits.operator.operands and traits.sizes > 1:  # Whole tiles and tails in both directions.
        yield Theme(("cancelling",), size=(traits.sizes - 2, _SQUARE), square=True, plain=True)


def _orders(traits: Traits) -> Iterator[Theme]:
    """Another order of summation, another accumulator, or a sum that restarts."""
    if not traits.tensors:
        return
    cancelling = Theme(("cancelling",))
    yield from [cancelling, Theme(("spikes",))] * (6 if traits.sums else 1)
    if not traits.sums:
        return
    # A variance from the mean square loses its digits on these, and some means are exact ties.
    yield Theme(("offset",))
    yield Theme(("offset",), length=_AWKWARD_COUNT, size=(0, _MANY), plain=True)
    for length in _BEYOND_BOUNDARIES if traits.has_length else ():
        # An attribute or a mask can hide the far end of a sum.
        yield replace(cancelling, length=length, plain=True)
        if length < BOUNDARIES[-1]:
            yield replace(cancelling, length=length)
        # Squares and exponentials cannot cancel.
        if not traits.operator.operands and length != _BEYOND_BOUNDARIES[-1]:
            yield Theme(("normal",), focus=(0, "absorbed"), length=length, plain=True)
            yield replace(_ORDINARY, length=length)
    # Each form of the operator may have a kernel, and so an order, of its own.
    yield from [cancelling] * 3 * len(traits.operator.keywords)


def _special_values(traits: Traits) -> Iterator[Theme]:
    """Flushed subnormals, a lost -0, NaN or infinity, ties, and what must or must not saturate."""
    everywhere: tuple[Kind, ...] = "ties", "subnormals", "whole", "zeros", "negative_zeros"
    everywhere += "negative", "masked", "large", "edges", "wide"
    for format in traits.formats if traits.tensors else ():
        yield Theme(("landmarks",), format=format, length=len(landmarks(format)) ** 2, plain=True)
        for kind in everywhere:
            yield Theme((kind,), format=format, plain=True)
        # Each form of the operator may have a kernel of its own.
        for kind in _IN_ANY_FORM if traits.operator.keywords or traits.tensors > 1 else ():
            yield Theme((kind,), format=format)
        for position in range(traits.tensors):
            for theme in _in_one_tensor(position, traits.tensors):
                yield replace(theme, format=format, plain=True)
        # Whether the last input is read when its factor is zero.
        if traits.tensors > 1 and float in map(type, traits.operator.defaults.values()):
            yield from [Theme(("normal",), focus=(traits.tensors - 1, "nans"), format=format)] * 5


def _in_one_tensor(position: int, tensors: int) -> Iterator[Theme]:
    """Each special value among the kind of others that lets it reach the result."""
    yield Theme(("normal",), focus=(position, "nans"))
    yield Theme(("integers",), focus=(position, "infinities"))
    yield Theme(("small",), focus=(position, "beyond"), constants="none")
    if tensors == 1:
        return
    as_constant = Theme(("small",), constants="rest" if position else "first")
    yield replace(as_constant, focus=(position, "beyond"))
    yield replace(as_constant, focus=(position, "beyond"), kinds=("large",))
    yield replace(as_constant, focus=(position, "infinities"))
    yield replace(as_constant, focus=(position, "ties"), kinds=("integers",))
    yield replace(as_constant, focus=(position, "subnormals"), kinds=("whole",), length=_MANY)
    yield Theme(("large",), focus=(position, "subnormals"), constants="none")
    yield Theme(("zeros",), focus=(position, "subnormals"))
    if position < 2:  # So short a sum of products stays subnormal.
        yield Theme(("normal",), focus=(position, "subnormals"), length=2)
    yield Theme(("zeros",), focus=(position, "infinities"))  # A product must not skip its zeros.
    yield Theme(("positive",), focus=(position, "negative_zeros"))
    yield Theme(("normal",), focus=(position, "masked"))


def _in_bulk(traits: Traits) -> Iterator[Theme]:
    """A function that is wrong for a few values only."""
    if traits.tensors and traits.takes_any_shape and not (traits.sums or traits.operator.moves):
        every_value = Theme(("every_value",), length=EVERY_VALUE)
        yield replace(every_value, plain=True)
        yield from [every_value] * (3 if traits.operator.keywords else 0)
