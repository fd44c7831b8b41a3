"""Follows a product to other numbers of rows and columns, where the kernels may differ."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

import numpy as np

from fakelowp.debug.probe.candidates import Axis, Candidate, Shape, SizeRange
from fakelowp.debug.probe.observations import Observation, Observer
from fakelowp.debug.probe.orders.schedules import NoOrderError, Schedule

USUAL_SIZES = 16, 24, 40, 56, 64, 128, 264
# Libraries have many kernels for these. A difference there is reported, and not learnt.
NARROW_SIZES = 1, 2, 3, 4, 8, 12, 15
SURVEY_LENGTHS = 45, 300, 1300

_MOST_REGIONS = 6
_SHAPES_DRAWN = 8
_OCTAVES_DRAWN = 6, 12


def drawn_shapes(rng: np.random.Generator) -> list[Shape]:
    """Random shapes that vary both axes at once, which the survey does not."""
    rows = np.geomspace(USUAL_SIZES[0], USUAL_SIZES[-1], _SHAPES_DRAWN).round().astype(int)
    lengths = np.exp2(rng.uniform(*_OCTAVES_DRAWN, _SHAPES_DRAWN)).astype(int)
    return list(map(Shape, rows.tolist(), lengths.tolist(), rng.permutation(rows).tolist()))


class ShapeSurvey(NamedTuple):
    """Varies one axis of the observer's shape at a time.

    `product(shape)` is an observation, and `learn(candidate, observer)` the candidate's schedule
    for another observer's shape.
    """

    observer: Observer
    product: Callable[[Shape], Observation]
    learn: Callable[[Candidate, Observer], Schedule]

    def wrong_at(self, candidate: Candidate, sizes: Sequence[int]) -> list[Shape]:
        lines = itertools.product(get_args(Axis), sizes)
        return [shape for line in lines for shape in self._misses(candidate, *line)]

    def with_regions(self, candidate: Candidate) -> Candidate:
        """Walks outward, and learns the order anew at the first size that differs."""
        for axis, or_more in itertools.product(get_args(Axis), (True, False)):
            same: int = getattr(self.observer, axis)
            sizes = [x for x in USUAL_SIZES if x != same and (x > same) == or_more]
            for size in sizes if or_more else reversed(sizes):
                while self._misses(candidate, axis, size):
                    same = self._first_to_differ(candidate, axis, same, size)
                    region = SizeRange(axis, same, or_more, self._schedule(candidate, axis, same))
                    candidate = candidate._replace(regions=(*candidate.regions, region))
                same = size
        return candidate

    def _resized(self, axis: Axis, size: int) -> Observer:
        observer = self.observer
        return observer._replace(rows=size) if axis == "rows" else observer._replace(columns=size)

    def _misses(self, candidate: Candidate, axis: Axis, size: int) -> list[Shape]:
        shapes = map(self._resized(axis, size).shape, SURVEY_LENGTHS)
        return [shape for shape in shapes if self.product(shape).misses(candidate).any()]

    def _first_to_differ(self, candidate: Candidate, axis: Axis, same: int, other: int) -> int:
        while abs(other - same) > 1:
            middle = (same + other) // 2
            same, other = (
                (same, middle) if self._misses(candidate, axis, middle) else (middle, other)
            )
        return other

    def _schedule(self, candidate: Candidate, axis: Axis, size: int) -> Schedule:
        if len(candidate.regions) == _MOST_REGIONS:
            raise NoOrderError("the order changes with the shape too often")
        try:
            return self.learn(candidate, self._resized(axis, size))
        except NoOrderError as error:
            raise NoOrderError(f"with {size} {axis}, {error}") from None
