"""Cases for the kernels that a device keeps for some calls only.

The main plan varies one thing at a time. A special kernel is chosen by several at once, such as a
single row with a long sum, or a constant that is also a scalar. These themes cross them.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from fakelowp.arithmetic.formats import is_float
from fakelowp.arithmetic.profiles import Profile
from fakelowp.errors import FakelowpError
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.theme import Theme
from fakelowp.testing.generate.graphs import Evaluate
from fakelowp.testing.generate.plan import Traits, in_turns, traits_of
from fakelowp.testing.generate.samples import Kind

_BATCHES = 17, 65
_TILE, _DEEP = 32, 128
_BEYOND_16_BITS = 33001  # Two rows of this many have more elements than 16 bits can count.
_LONG_SUMS = 300, 1500
# What a compiler simplifies an operator for.
_SCALARS = 0.0, 1.0, 2.0, 0.5, -1.0, 3.0
_BY_A_SCALAR = 0  # Of the forms of two tensors that broadcast.
_ODD_RANK = 5


def path_themes_of(op_type: str, profile: Profile) -> list[Theme]:
    return in_turns((_forms, _extents, _scalars, _reruns), traits_of(op_type, profile))


def _forms(traits: Traits) -> Iterator[Theme]:
    """Each special form, on the values that show its order, its roundings and its special cases."""
    kinds: list[Kind] = ["special"] if traits.tensors else []
    if traits.sums:
        kinds = ["cancelling", "cancelling", "normal", "special"]
        kinds += [] if traits.operator.operands else ["offset"]
    elif traits.operator.keywords:
        kinds += ["normal"]
    for form in range(traits.forms):
        for kind in kinds:
            yield Theme((kind,), form=form)
        if traits.operator.keywords and (traits.sums or traits.operator.selects):
            yield Theme(("normal",), focus=(0, "nans"), form=form)
        if traits.operator.operands:
            yield Theme(("cancelling",), form=form, length=_LONG_SUMS[0], plain=True)
        elif traits.tensors > 1 and not traits.sums:
            yield Theme(("normal",), form=form, constants="first" if form % 2 else "rest")
    if traits.sums:  # An exponential underflows unless the row's own maximum is taken off.
        yield Theme(("far_below_zero",), plain=True)
    # Attributes in other combinations.
    yield from [Theme(("normal",)), Theme(("special",))] * len(traits.operator.keywords)


def _extents(traits: Traits) -> Iterator[Theme]:
    for batch in _BATCHES if traits.has_batch else ():
        yield Theme(("normal",), batch=batch, plain=batch != _BATCHES[0])
    if traits.takes_any_shape and not traits.sums:
        yield Theme(("normal",), length=_BEYOND_16_BITS, plain=True)
    if traits.sums and traits.has_length and not traits.is_slow:
        for position, length in product(range(traits.sizes), _LONG_SUMS):
            yield from [Theme(("cancelling",), length=length, size=(position, 1), plain=True)] * 2
    if traits.operator.operands and traits.sizes > 1:
        tiles = Theme(("cancelling",), size=(traits.sizes - 2, _TILE), square=True, plain=True)
        yield from (replace(tiles, length=length) for length in (_DEEP, _DEEP + 1))


def _scalars(traits: Traits) -> Iterator[Theme]:
    """x + 0 is not x if that is -0, and x to the power of 0.5 is not the root if that is -inf."""
    if traits.tensors == 2 and traits.takes_any_shape and not traits.sums:
        for scalar in *_SCALARS, traits.formats[0].smallest_subnormal, traits.formats[0].max:
            yield Theme(
                ("landmarks",), scalar=scalar, form=_BY_A_SCALAR, constants="rest", plain=True
            )


def _reruns(traits: Traits) -> Iterator[Theme]:
    """An optional input may be kept from an earlier run or an earlier model, too."""
    if traits.tensors > 2:
        for constants in "none", "rest":
            yield replace(with_last_input(traits), reruns=True, constants=constants)


def with_last_input(traits: Traits) -> Theme:
    focus = max(traits.tensors - 1, 0)
    return Theme(("normal",), focus=(focus, "normal"), plain=True, constants="none")


def emptied(case: Case, evaluate: Evaluate) -> Iterator[Case]:
    """The case with each axis in turn cut to nothing, if it is still valid and gives no NaN."""
    for label in dict.fromkeys(case.axes.get("x0", ())):
        tensors = dict(case.tensors)
        for name in tensors.keys() & case.axes.keys():
            cuts = (slice(0 if x == label else None) for x in case.axes[name])
            tensors[name] = np.asarray(tensors[name][tuple(cuts)])
        empty = replace(case, tensors=tensors)
        try:
            outputs = evaluate(empty).values()
        except FakelowpError:
            continue
        if not any(is_float(y.dtype) and np.isnan(y).any() for y in outputs):
            yield empty


def has_odd_shape(case: Case) -> bool:
    """Whether it has what many devices cannot take."""
    is_product = case.nodes[-1].op_type == "MatMul"
    return any(
        not x.size or x.ndim >= _ODD_RANK or (is_product and x.ndim == 1)
        for x in case.tensors.values()
    )
