"""Reads the tree of a sum's additions from its results.

Put +big at one place, -big at another, and equal tiny terms elsewhere. A tiny term is lost if it
meets either big one before the two cancel. So the result counts the terms outside the smallest
subtree that holds both places. Asking this of one place and each of the others sorts them into the
subtrees that hang off its path to the root, and each of those is then read in the same way. This is
the method of FPRev.

Zeros change no sum, so a long sum is read at a sample of its places, with zeros between them. That
gives the tree restricted to those places, for a cost that does not grow with the square of the
length.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeAlias

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import FP16, FP32, Format
from fakelowp.arithmetic.orders import Halves, Neighbours, Order
from fakelowp.kernels.reference.orders import Summation

# A term's place, or the set of the two trees that are added.
Tree: TypeAlias = "int | frozenset[Tree]"
START = -1  # The place of the value that a sum starts from.

_HEAD, _TAIL, _SPREAD = 68, 66, 96  # The places sampled at either end of a long sum, and between.
_ROUNDS_FROM_THE_FIRST = 6
_BIGGEST_EXPONENT = 30
_MOST_WITNESSES = 256


class Sample(NamedTuple):
    """The tree that some of a sum's `length` terms form."""

    length: int
    tree: Tree


class Contrast(NamedTuple):
    """Terms such that `witnesses` tiny ones can be counted, but vanish beside a big one."""

    big: float
    tiny: float
    witnesses: int


def contrasts(lowest: int, highest: int, result: Format) -> list[Contrast]:
    """The contrasts for terms with exponents in this range. The last also suits sums in fp16."""
    low = max(lowest, result.min_exponent, FP16.min_exponent)
    found = []
    for high in dict.fromkeys(min(highest, x) for x in (_BIGGEST_EXPONENT, FP16.max_exponent)):
        unnoticed = (1 << max(high - low - FP32.mantissa_bits - 1, 0)) - 1
        witnesses = min(unnoticed, 2 << result.mantissa_bits, _MOST_WITNESSES)
        # Unlike a power of two, 1.5 has equal steps on both sides.
        found += [Contrast(1.5 * 2.0**high, 2.0**low, witnesses)] if witnesses else []
    return found


def leaves(tree: Tree) -> list[int]:
    """The tree's terms, in an order in which those of each subtree are consecutive."""
    found, waiting = [], [tree]
    while waiting:
        if isinstance(node := waiting.pop(), int):
            found.append(node)
        else:
            waiting += node
    return found


def drawn(tree: Tree) -> str:
    """The tree as text, such as `((0 + 2) + 1)`."""
    if isinstance(tree, int):
        return str(tree)
    return f"({' + '.join(map(drawn, sorted(tree, key=lambda node: min(leaves(node)))))})"


def follows(sample: Sample, order: Order) -> bool:
    """Whether `order` adds the sampled terms in this tree."""
    places = set(leaves(sample.tree))
    if isinstance(order, Halves | Neighbours):  # Spares a walk through all the terms left out.
        terms = sorted(places - {START})
        tree = _balanced(terms, order) if terms else START
        return sample.tree == (frozenset([START, tree]) if terms and START in places else tree)

    def add(a: "Tree | None", b: "Tree | None", accumulator: Format) -> "Tree | None":
        return a if b is None else b if a is None else frozenset([a, b])

    # A summation tells terms from partial sums by their type, so a partial sum is a 1-tuple.
    def extend(
        total: tuple["Tree | None"], terms: Sequence[int], _: Format
    ) -> tuple["Tree | None"]:
        for term in filter(places.__contains__, terms):
            total = (add(total[0], term, FP32),)
        return total

    symbolic: Summation[tuple[Tree | None]] = Summation(
        (None,), extend, lambda a, b, to: (add(a[0], b[0], to),), lambda total, to: total
    )
    start = (START,) if START in places else None
    return symbolic.in_order(order, sample.length, start)[0] == sample.tree


def _balanced(places: list[int], order: Halves | Neighbours) -> Tree:
    """Neighbours meet last across the highest bit in which places differ, halves the lowest."""
    if len(places) == 1:
        return places[0]
    differing = reduce(or_, (place ^ places[0] for place in places))
    bit = differing & -differing if isinstance(order, Halves) else 1 << differing.bit_length() - 1
    return frozenset(_balanced([x for x in places if x & bit == side], order) for side in (0, bit))


class TreeReader(NamedTuple):
    """`sums(length, places, terms)` adds each row of `terms`, which stand at these places among
    zeros. Only every `stride`-th place is used, so that no two share a matrix unit's block."""

    sums: Callable[[int, Array, Array], Array]
    contrasts: Sequence[Contrast]
    stride: int
    rng: np.random.Generator

    def samples(self, length: int) -> list[Sample]:
        """Empty if the results fit no tree of two-operand additions."""
        every = np.arange(0, length, self.stride)
        places = every
        if len(every) > _HEAD + _SPREAD + _TAIL:
            edges = np.linspace(_HEAD, len(every) - _TAIL, _SPREAD + 1).astype(int)
            spread = every[self.rng.integers(edges[:-1], edges[1:])]
            places = np.concatenate([every[:_HEAD], spread, every[-_TAIL:]])
        for contrast in self.contrasts:
            if (tree := self._tree(length, places, contrast)) is None:
                continue
            closer = (self._tree(length, x, contrast) for x in self._around_cuts(tree, places))
            return [Sample(length, x) for x in (tree, *closer) if x is not None]
        return []

    def _around_cuts(self, tree: Tree, places: Array) -> Iterator[Array]:
        """A subtree of consecutive places begins somewhere in the gap before the first of them.
        These are all the places of the first such gap and of the last, with their neighbours."""
        rank = {place: i for i, place in enumerate(places.tolist())}
        firsts = set()

        def span(node: Tree) -> tuple[int, int, int]:
            if isinstance(node, int):
                return rank[node], rank[node], 1
            lows, highs, counts = zip(*map(span, node), strict=True)
            if max(highs) - min(lows) + 1 == sum(counts):
                firsts.add(min(lows))
            return min(lows), max(highs), sum(counts)

        span(tree)
        cuts = sorted(i for i in firsts if i and places[i] - places[i - 1] > self.stride)
        for i in dict.fromkeys(cuts[:1] + cuts[-1:]):
            gap = np.arange(places[i - 1], places[i], self.stride)
            yield np.union1d(gap, [0, *places[i - 2 : i + 3]])

    def _tree(self, length: int, places: Array, contrast: Contrast) -> "Tree | None":
        """Works on the indices of `places`, with the questions of one depth in one batch."""
        whole = tuple(range(len(places)))
        paths: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        groups, depth = [whole], 0
        while groups := [group for group in groups if len(group) > 2]:
            # The first term is usually the deepest, which settles a chain at once.
            is_early = depth < _ROUNDS_FROM_THE_FIRST
            pivots = [g[0 if is_early else self.rng.integers(len(g))] for g in groups]
            sizes = self._subtree_sizes(length, places, groups, pivots, contrast)
            for group, pivot, size_with in zip(groups, pivots, sizes, strict=True):
                others, paths[group] = np.setdiff1d(group, pivot), [(pivot,)]
                if not np.isfinite(size_with).all():
                    return None
                for size in np.unique(size_with):
                    paths[group].append(tuple(others[size_with == size].tolist()))
                    if size != 1 + np.count_nonzero(size_with <= size):
                        return None
            groups, depth = [part for group in groups for part in paths[group]], depth + 1

        def built(group: tuple[int, ...]) -> Tree:
            if len(group) == 1:
                return int(places[group[0]])
            tree, *siblings = map(built, paths.get(group) or [group[:1], group[1:]])
            for sibling in siblings:
                tree = frozenset([tree, sibling])
            return tree

        return built(whole)

    def _subtree_sizes(
        self,
        length: int,
        places: Array,
        groups: Sequence[tuple[int, ...]],
        pivots: Sequence[int],
        contrast: Contrast,
    ) -> list[Array]:
        """For each group, the size of the subtree that joins its pivot and each other member."""
        questions = []
        for group, pivot in zip(groups, pivots, strict=True):
            members, others = np.array(group), np.setdiff1d(group, pivot)
            turns = np.arange(len(group)) // contrast.witnesses
            terms = np.zeros((len(others), turns[-1] + 1, len(places)), np.float32)
            terms[:, turns, members] = contrast.tiny
            terms[..., pivot] = contrast.big
            terms[np.arange(len(others)), :, others] = -contrast.big
            questions.append(terms.reshape(-1, len(places)))
        counts = np.rint(self.sums(length, places, np.concatenate(questions)) / contrast.tiny)
        answers = np.split(counts, np.cumsum([len(x) for x in questions[:-1]]))
        return [
            len(group) - survivors.reshape(len(group) - 1, -1).sum(1)
            for group, survivors in zip(groups, answers, strict=True)
        ]
