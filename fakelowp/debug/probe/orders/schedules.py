"""Learns which order a sum takes at each length.

A schedule is proposed, and the caller tests it on real numbers at many lengths. At a length where
it fails, the tree is read and joins the evidence, and the next schedule is fitted to all of that.
One order is kept for as many lengths as it can serve. Where two meet, the boundary is guessed at
the roundest number that the evidence allows, and the lengths beside it are tested next; so the
guesses bisect.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.orders import SEQUENTIAL, Blocks, Grouped, Lanes, Order, Parts
from fakelowp.debug.probe.orders.fitting import Fitter, roundness
from fakelowp.debug.probe.orders.trees import Sample, TreeReader, drawn, follows, leaves

LONGEST_SUM = 8192

# One short of a round number, so that every tail is as long as it can be.
_FIRST_READ = 15, 127, 1023, LONGEST_SUM - 1
_LENGTHS_PER_OCTAVE = 3
_QUICK_TO_READ = 600
_MOST_ROUNDS = 40
_MOST_PIECES = 5
_FEWEST_TERMS_DRAWN, _MOST_TERMS_DRAWN = 8, 40


class Piece(NamedTuple):
    """The order of sums from `shortest` terms on, until the next piece."""

    shortest: int
    order: Order


Schedule: TypeAlias = tuple[Piece, ...]
ONE_CHAIN: Schedule = (Piece(0, SEQUENTIAL),)


class NoOrderError(Exception):
    """No schedule fits; the message says where the search ended."""


def order_at(schedule: Schedule, length: int) -> Order:
    return next(piece.order for piece in reversed(schedule) if piece.shortest <= length)


def usual_lengths(rng: np.random.Generator, per_octave: int = _LENGTHS_PER_OCTAVE) -> list[int]:
    """Each power of two up to the longest sum, and lengths drawn from between them."""
    octaves = LONGEST_SUM.bit_length() - 1
    steps = np.arange(octaves * per_octave)
    between = np.ceil(np.exp2((steps + rng.random(len(steps))) / per_octave)).astype(int)
    return sorted({*between.tolist(), *(1 << n for n in range(octaves + 1))})


def boundary_lengths(schedule: Schedule) -> list[int]:
    near = (piece.shortest + step for piece in schedule[1:] for step in (-1, 0, -2, 1))
    return [length for length in near if 0 < length <= LONGEST_SUM]


class ScheduleLearner:
    """Learns an order for each length. It keeps the trees that it has read, for other units."""

    def __init__(self, reader: TreeReader, also_tested: Sequence[int] = ()) -> None:
        """`also_tested` are lengths that the caller tests of its own accord."""
        self._first_read = *_FIRST_READ, *also_tested
        self._reader, self._fitter = reader, Fitter(reader.stride)
        self._lengths, self._schedule = usual_lengths(reader.rng), ONE_CHAIN
        self._evidence: dict[int, list[Sample]] = {}

    def learn(self, refuted_at: Callable[[Schedule, Sequence[int]], int | None]) -> None:
        """Proposes schedules until `refuted_at` accepts one. That gets a schedule and some lengths,
        and returns the first of them at which the schedule cannot be right, or None."""
        evidence = self._evidence
        for _ in range(_MOST_ROUNDS):
            lengths = [*sorted(evidence), *boundary_lengths(self._schedule), *self._lengths]
            if (wrong := refuted_at(self._schedule, list(dict.fromkeys(lengths)))) is None:
                return
            is_known = wrong in evidence
            if self._read([wrong, *([] if evidence else self._first_read)]) or not is_known:
                continue
            # Two orders can share a tree at this length and still round differently.
            unread = [x for x in self._lengths if x not in evidence and x < _QUICK_TO_READ]
            if not self._read(unread[::2]):
                raise NoOrderError(f"the tree of {wrong} terms is known, but not its roundings")
        raise NoOrderError("the order changes with the length too often")

    def _read(self, lengths: Sequence[int]) -> bool:
        """Whether the trees at these lengths change the schedule."""
        for length in sorted(set(lengths)):
            if not (samples := self._reader.samples(length)):
                raise NoOrderError(f"sums of {length} terms fit no tree of additions")
            self._evidence.setdefault(length, []).extend(samples)
            # A small tree is quick to fit, and if that fails the large ones need not be read.
            is_small = _FEWEST_TERMS_DRAWN <= len(leaves(samples[0].tree)) <= _MOST_TERMS_DRAWN
            if is_small and not self._fitter.fit(samples):
                raise NoOrderError(_beyond_the_grammar(samples[0]))
        before, self._schedule = self._schedule, _fitted(self._evidence, self._fitter)
        return self._schedule != before


def _fitted(evidence: Mapping[int, list[Sample]], fitter: Fitter) -> Schedule:
    """Fits orders from the longest sums down, as short ones fit almost any."""
    pieces: list[Piece] = []
    served: list[Sample] = []
    order: Order = SEQUENTIAL
    for length in sorted(evidence, reverse=True):
        samples = evidence[length]
        if not (served and _all_follow(samples, order)):
            earlier = (piece.order for piece in pieces if _all_follow(samples, piece.order))
            known = next(earlier, None)
            if known is None and (for_all := fitter.fit([*served, *samples])):
                order = for_all
            elif own := known or fitter.fit(samples):
                pieces.append(Piece(_boundary(length, served[-1].length), order))
                order, served = own, []
            else:
                raise NoOrderError(_beyond_the_grammar(samples[0]))
        served += samples
    if len(pieces) >= _MOST_PIECES:
        raise NoOrderError("the order changes with the length too often")
    return Piece(0, order), *reversed(pieces)


def _all_follow(samples: Sequence[Sample], order: Order) -> bool:
    return all(follows(sample, order) for sample in samples)


def _boundary(below: int, above: int) -> int:
    """A library switches at a round length, or just after one."""
    roundest = max(range(below, above + 1), key=roundness)
    return roundest + (roundest == below)


def _beyond_the_grammar(sample: Sample) -> str:
    length, tree = sample
    picture = f": {drawn(tree)}" if len(leaves(tree)) <= _MOST_TERMS_DRAWN else ""
    return f"no order of fl.orders gives the tree of a sum of {length} terms{picture}"


# What a tree does not show: the formats of the sums, and where a starting value joins.


def variants(
    schedule: Schedule, formats: Sequence[Format], *, of_product: bool
) -> Iterator[Schedule]:
    """Schedules with the same trees, which may round to these formats; the plainest first."""
    for begun in _with_every_beginning(schedule):
        for rounded in _in_every_precision(begun, formats, chains_too=not of_product):
            yield from with_every_tail(rounded) if of_product else [rounded]


def _in_every_precision(
    schedule: Schedule, formats: Sequence[Format], *, chains_too: bool
) -> Iterator[Schedule]:
    """In a product it is the unit that rounds a chain of terms, so
    chains get an accumulator only with `chains_too`."""

    def changed(order: Order, outer: dict[str, Any], each: dict[str, Any]) -> Order:
        if each and isinstance(order, Grouped):
            order = replace(order, each=changed(order.each, each, {}))
        if isinstance(order, Grouped):
            return replace(order, **outer)
        takes_one = "accumulator" in outer and (chains_too or order != SEQUENTIAL)
        return replace(order, accumulator=outer["accumulator"]) if takes_one else order

    changes: list[tuple[dict[str, Any], dict[str, Any]]] = [({}, {})]
    for format in formats:
        narrow, stored, wide = {"accumulator": format}, {"partial": format}, {"accumulator": FP32}
        for outer in narrow, stored, narrow | stored:
            changes += [(outer, {}), (outer, wide)]
        changes += [({}, narrow), ({}, stored)]
    variants = (_mapped(schedule, partial(changed, outer=x, each=y)) for x, y in changes)
    return iter(dict.fromkeys(variants))


def with_every_start(schedule: Schedule) -> list[Schedule]:
    """A starting value goes into the first group for so many levels, and there starts `combine`."""

    def entering(order: Order, levels: int) -> Order:
        if not isinstance(order, Grouped) or (isinstance(order, Lanes) and order.tail == "before"):
            return order
        is_level = not (isinstance(order, Lanes) and order.count == 1)
        if is_level and not levels:
            return order
        return replace(order, start_joins="first", each=entering(order.each, levels - is_level))

    return list(dict.fromkeys(_mapped(schedule, partial(entering, levels=n)) for n in (3, 0, 1)))


def _with_every_beginning(schedule: Schedule) -> list[Schedule]:
    """A sum that is too short to be cut has the tree of a chain. It may be one, or be one group."""
    (_, order), *later = schedule
    uncut = (
        order.size if isinstance(order, Blocks) else order.tile if isinstance(order, Parts) else 0
    )
    if not uncut or (later and later[0].shortest <= uncut + 1):
        return [schedule]
    return [schedule, (*ONE_CHAIN, Piece(uncut + 1, order), *later)]


def with_every_tail(schedule: Schedule) -> list[Schedule]:
    """A compiler may fuse the multiply-adds of a loop, and not those of its remainder."""

    def unfused(order: Order) -> Order:
        if not isinstance(order, Lanes) or order.tail == "dealt":
            return order
        return replace(order, rest=Blocks(1) if order.rest == SEQUENTIAL else unfused(order.rest))

    return list(dict.fromkeys([schedule, _mapped(schedule, unfused)]))


def _mapped(schedule: Schedule, change: Callable[[Order], Order]) -> Schedule:
    return tuple(Piece(shortest, change(order)) for shortest, order in schedule)
