"""Orders of summation, whatever is summed."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.orders import (
    Blocks,
    Cascade,
    Grouped,
    Halves,
    Lanes,
    Neighbours,
    Order,
    Parts,
)
from fakelowp.kernels.reference.rounding import convert

Sum = TypeVar("Sum")


class Summation(NamedTuple, Generic[Sum]):
    """What a sum is, and how it grows.

    `extend(sum, terms, accumulator)` adds the terms of these numbers, one after another.
    """

    zero: Sum
    extend: Callable[[Sum, Sequence[int], Format], Sum]
    add: Callable[[Sum, Sum, Format], Sum]
    rounded: Callable[[Sum, Format], Sum]

    def in_order(self, order: Order, length: int, start: Sum | None = None) -> Sum:
        return self._sum(order, FP32, list(range(length)), start)

    def _sum(self, order: Order, inherited: Format, items: list[Any], start: Sum | None) -> Sum:
        """The items are either the numbers of terms, or partial sums."""
        accumulator = order.accumulator or inherited
        if not items:
            return self.zero if start is None else start
        match order:
            case Halves() | Neighbours():
                sums = [self._chain(accumulator, [item], None) for item in items]
                total = self._tree(order, accumulator, sums)
                return total if start is None else self.add(start, total, accumulator)
            case Lanes():
                return self._lanes(order, accumulator, items, start)
            case Blocks():
                return self._groups(order, accumulator, _cut(items, order.size), start)
            case Parts():
                tiles_each = -(-len(items) // (order.count * order.tile))
                return self._groups(order, accumulator, _cut(items, tiles_each * order.tile), start)
            case Cascade():
                level = 1
                while len(items) > order.size and level != order.levels:
                    items = [self._chain(accumulator, x, None) for x in _cut(items, order.size)]
                    level += 1
        return self._chain(accumulator, items, start)

    def _chain(self, accumulator: Format, items: list[Any], start: Sum | None) -> Sum:
        """Terms are added to +0, but partial sums to the first of them."""
        if isinstance(items[0], int):
            return self.extend(self.zero if start is None else start, items, accumulator)
        if start is None:
            start, items = self.rounded(items[0], accumulator), items[1:]
        for partial in items:
            start = self.add(start, partial, accumulator)
        return start

    def _tree(self, order: Order, accumulator: Format, sums: list[Sum]) -> Sum:
        while len(sums) > 1:
            if isinstance(order, Halves):
                half = 1 << (len(sums) - 1).bit_length() - 1
                left, right = sums[:half], sums[half:]
            else:
                left, right = sums[0::2], sums[1::2]
            added = [self.add(a, b, accumulator) for a, b in zip(left, right, strict=False)]
            sums = added + left[len(right) :]
        return sums[0]

    def _lanes(self, order: Lanes, accumulator: Format, items: list[Any], start: Sum | None) -> Sum:
        whole = order.multiple or order.count * order.run
        end = len(items) if order.tail == "dealt" else len(items) // whole * whole
        runs, tail = _cut(items[:end], order.run), items[end:]
        lanes = [[x for run in runs[i :: order.count] for x in run] for i in range(order.count)]

        if order.tail == "before" and tail:
            start = self._sum(order.rest, accumulator, tail, start)
        sums, start = self._sum_each(order, accumulator, lanes, start)
        if order.tail == "first_lane":
            sums[0] = self._sum(order.rest, accumulator, tail, sums[0])
        total = self._combine(order, accumulator, sums, start)
        return self._sum(order.rest, accumulator, tail, total) if order.tail == "after" else total

    def _groups(
        self, order: Grouped, accumulator: Format, groups: list[list[Any]], start: Sum | None
    ) -> Sum:
        return self._combine(order, accumulator, *self._sum_each(order, accumulator, groups, start))

    def _sum_each(
        self, order: Grouped, accumulator: Format, groups: list[list[Any]], start: Sum | None
    ) -> tuple[list[Sum], Sum | None]:
        """The groups' sums, and the starting value if they have not taken it."""
        first, left = (start, None) if order.start_joins == "first" else (None, start)
        sums = [
            self._sum(order.each, accumulator, group, None if number else first)
            for number, group in enumerate(groups)
        ]
        return sums, left

    def _combine(
        self, order: Grouped, accumulator: Format, sums: list[Sum], start: Sum | None
    ) -> Sum:
        rounded = [self.rounded(partial, order.partial or FP32) for partial in sums]
        return self._sum(order.combine, accumulator, rounded, start)


def _cut(items: list[Any], size: int) -> list[list[Any]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def rounded(x: Array, to: Format) -> Array:
    return convert(x, Conversion(to))


def of_arrays(
    shape: Sequence[int], extend: Callable[[Array, Sequence[int], Format], Array]
) -> Summation[Array]:
    """Partial sums are added in float32, and then rounded to the accumulator."""
    return Summation(
        np.zeros(shape, np.float32), extend, lambda a, b, to: rounded(a + b, to), rounded
    )
