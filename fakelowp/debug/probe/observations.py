"""Asks the black box, and holds candidates to its answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.formats import Format
from fakelowp.debug.probe.candidates import Candidate, Shape
from fakelowp.debug.probe.inputs import Probes
from fakelowp.debug.probe.targets import BlackBox
from fakelowp.ops.api.arrays import to_floats
from fakelowp.testing.compare.comparison import bits_differ

_TELLING_OUTPUTS = 8

# What must be equal, from the most to the least: all bits; all but the signs of zeros; nor the
# results that overflow; nor those that are subnormal.
Strictness = Literal["bits", "values", "in_range", "ordinary"]


def differences(found: Array, predicted: Array, format: Format, strictness: Strictness) -> Array:
    wrong = bits_differ(found, predicted)
    if strictness == "bits" or not wrong.any():
        return wrong
    wrong &= found != predicted
    sizes = np.abs(found), np.abs(predicted)
    if strictness != "values":
        wrong &= (sizes[0] < format.max) | (sizes[1] < format.max)
    if strictness == "ordinary":
        wrong &= ~(np.maximum(*sizes) < format.smallest_normal)
    return wrong


@dataclass(frozen=True, eq=False)
class Observation:
    """`found` is what the black box gave for `a @ b + c`, within products of `shape`.

    The arrays have a batch axis: it holds one whole product, or many single dot products. Those may
    be shorter than the shape says, where only zeros followed.
    """

    shape: Shape
    a: Floats
    b: Floats
    c: Floats
    found: Array
    strictness: Strictness

    def misses(self, candidate: Candidate) -> Array:
        predicted = candidate.predict(self.a, self.b, self.c, self.shape)
        return differences(self.found, predicted, candidate.store.format, self.strictness)

    def held_to(self, strictness: Strictness) -> "Observation":
        return replace(self, strictness=strictness)

    def only(self, outputs: Array) -> "Observation":
        """Each row of `outputs` is an index into `found`."""
        item, i, j = outputs.T
        a, b = self.a[item, i][:, None], self.b[item, :, j][..., None]
        c, found = (x[item, i, j][:, None, None] for x in (self.c, self.found))
        return Observation(self.shape, a, b, c, found, self.strictness)

    def position(self, output: Array) -> tuple[int, int]:
        """Where that output stood in the black box's result."""
        item, i, j = output.tolist()
        on_diagonal = item % min(self.shape.rows, self.shape.columns)
        return i + on_diagonal, j + on_diagonal


class Observer(NamedTuple):
    """Calls the black box, by default with so many rows and columns."""

    function: BlackBox
    takes_c: bool
    rows: int
    columns: int

    def shape(self, length: int) -> Shape:
        return Shape(self.rows, length, self.columns)

    def call(self, a: Array, b: Array, c: Array) -> Array:
        with np.errstate(all="ignore"):  # The probes overflow on purpose.
            result = self.function(a.copy(), b.copy(), c.copy())
        d = to_floats(result, "the function's result")
        if d.shape != c.shape:
            raise ValueError(f"the function returned the shape {d.shape}, not {c.shape}")
        return d.copy()  # The function may use its buffer again.

    def product(self, operands: Probes, strictness: Strictness = "ordinary") -> Observation:
        a, b, c = operands if self.takes_c else operands.without_c()
        found = self.call(a, b, c)
        return Observation(
            Shape(len(a), len(b), b.shape[1]), a[None], b[None], c[None], found[None], strictness
        )

    def dots(
        self, probes: Probes, strictness: Strictness = "ordinary", length: int = 0
    ) -> Observation:
        """Observes each probe's dot product. With a `length`, zeros follow each up to that."""
        a, b, c = probes = probes if self.takes_c else probes.without_c()
        length = length or a.shape[1]
        found = self._diagonals(probes, np.arange(a.shape[1]), length)
        batch = a[:, None], b[..., None], c[:, None, None], found[:, None, None]
        return Observation(self.shape(length), *batch, strictness)

    def sums(self, length: int, places: Array, terms: Array) -> Array:
        """What a `TreeReader` asks for. Each term is split evenly between its two operands."""
        b = np.ldexp(np.float32(1), (np.frexp(terms)[1] - 1) // 2)
        return self._diagonals(Probes(terms / b, b, np.zeros(len(b), np.float32)), places, length)

    def _diagonals(self, probes: Probes, places: Array, length: int) -> Array:
        """Each probe has a row of a and a column of b to itself."""
        side, found = min(self.rows, self.columns), []
        for first in range(0, len(probes.c), side):
            part = probes.part(slice(first, first + side))
            used = np.arange(len(part.c))
            shapes = (self.rows, length), (length, self.columns), (self.rows, self.columns)
            a, b, c = (np.zeros(shape, np.float32) for shape in shapes)
            a[: len(used), places], b[places, : len(used)], c[used, used] = part.a, part.b.T, part.c
            found.append(self.call(a, b, c)[used, used])
        return np.concatenate(found)


class Refutation(NamedTuple):
    candidate: Candidate
    observation: Observation
    passed: int  # Observations, before that one.


class Eliminator:
    """Holds candidates to observations.

    Outputs that refute one candidate likely refute the next, so it tries those first.
    """

    def __init__(self) -> None:
        self.refutations: list[Refutation] = []
        self._telling: dict[Observation, Observation] = {}

    def survivors(
        self, candidates: Iterable[Candidate], observations: Sequence[Observation]
    ) -> Iterator[Candidate]:
        """Lazily, so the caller may add to `observations` on the way."""
        return (x for x in candidates if self.refuter(x, observations) is None)

    def refuter(
        self, candidate: Candidate, observations: Sequence[Observation]
    ) -> Observation | None:
        for whole in reversed(self._telling):
            if whole in observations and self._telling[whole].misses(candidate).any():
                self._telling[whole] = self._telling.pop(whole)
                return whole
        return self.examine(candidate, observations)

    def examine(
        self, candidate: Candidate, observations: Sequence[Observation]
    ) -> Observation | None:
        """Unlike `refuter`, it takes no short cut, and so notes how far the candidate came."""
        for passed, observation in enumerate(observations):
            if (wrong := observation.misses(candidate)).any():
                self._remember(observation, np.argwhere(wrong))
                self.refutations.append(Refutation(candidate, observation, passed))
                return observation
        return None

    def _remember(self, observation: Observation, outputs: Array) -> None:
        new = observation.only(outputs[:: len(outputs) // (_TELLING_OUTPUTS // 2) + 1])
        if old := self._telling.pop(observation, None):
            pairs = zip(
                (new.a, new.b, new.c, new.found), (old.a, old.b, old.c, old.found), strict=True
            )
            a, b, c, found = (np.concatenate(pair)[: 3 * _TELLING_OUTPUTS] for pair in pairs)
            new = Observation(new.shape, a, b, c, found, new.strictness)
        self._telling[observation] = new
