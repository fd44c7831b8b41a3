"""Works out the arithmetic of a black box by eliminating candidates, a few parameters at a time.

1. The store's rounding, from sums that any wider accumulator holds exactly.
2. The unit's alignment and precision, from three products; then its block, from more. Those stand
   at the start of a long sum if need be, where no order of k cuts them apart.
3. The order of k, from the trees of the sums (`orders`), with its roundings and the place of c.
4. What happens near zero and near overflow, to which the steps so far were blind.
5. Other numbers of rows and columns, for which a library may have other kernels.

The first candidate to survive is then checked on inputs that had no part in choosing it. If it
fails there, they join the evidence and the search goes on.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, get_args

from fakelowp.arithmetic.conversions import Conversion, Flush, Mode
from fakelowp.arithmetic.formats import BF16, FP16, FP32
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import LONGEST_BLOCK, Chain
from fakelowp.debug.probe import shapes
from fakelowp.debug.probe.candidates import Candidate, Joining, Shape
from fakelowp.debug.probe.counterexamples import closest
from fakelowp.debug.probe.inputs import ProbeGenerator
from fakelowp.debug.probe.observations import (
    Eliminator,
    Observation,
    Observer,
    Refutation,
    Strictness,
)
from fakelowp.debug.probe.orders import schedules
from fakelowp.debug.probe.orders.schedules import NoOrderError, Schedule, ScheduleLearner
from fakelowp.debug.probe.orders.trees import TreeReader, contrasts
from fakelowp.debug.probe.units import short_block_units, with_every_block, with_every_underflow

_SHORT, _LONG = 3, 2 * LONGEST_BLOCK + 5
_WINDOWS, _BEYOND_WINDOW = (64, 32, 16, 8), 1024  # So many products, then zeros up to that length.
_MOST_UNITS = 12  # Of those that short sums cannot tell apart, the plainest go on.
_MOST_BLOCKS = 3
_MOST_FRESH_CHECKS = 5
_ZERO_LENGTHS = 1, 2, 4, 8, 16, 32, 64, 192
_UNIT, _ORDER, _EXTREMES, _CHECK, _SHAPES = range(5)  # How far a search has come.


class Match(NamedTuple):
    """`checks` are the fresh observations that it agreed with. It differs at `exceptions`, and in
    some bits of `caveat` that the checks' strictness overlooks."""

    candidate: Candidate
    checks: list[Observation]
    exceptions: list[Shape]
    caveat: Observation | None


class Leniency(NamedTuple):
    """Failing a candidate that has every bit right, one that `is_excused` need only meet one of
    these `levels`. If it cuts k, it need only fit the observer's shape."""

    is_excused: Callable[[Candidate], bool]
    levels: Sequence[Strictness]


class Search:
    """If `run` finds nothing, `reason` says how far it came."""

    def __init__(
        self,
        observer: Observer,
        generate: ProbeGenerator,
        *,
        epilogue: bool,
        any_shape: bool,
        leniency: Leniency,
        expected: Profile | None = None,
    ) -> None:
        """The loads and stores of `expected` are tried first."""
        expected = expected or Profile("plain", generate.output, Chain(generate.input))
        self._expected_store, self._expected_flush = expected.to_storage, expected.load_flush
        self.observer, self.generate, self._any_shape = observer, generate, any_shape
        self._input, self._output = generate.input, generate.output
        self._eliminator, self._leniency = Eliminator(), leniency
        self._learners: dict[tuple[int, Observer], ScheduleLearner] = {}
        self._products: dict[Shape, Observation] = {}
        self._progress, self.reason = _UNIT, "no unit gives its sums of three products"

        joinings: list[Joining] = ["accumulator", "epilogue"]
        joinings = joinings[::-1] if epilogue else joinings
        joinings += ["stored", "stored_float32"] if self._output != FP32 else []
        self._joinings: list[Joining] = joinings if observer.takes_c else ["absent"]
        self._results = dict.fromkeys([FP32, self._output] if epilogue else [self._output, FP32])
        self._short = observer.dots(generate.mixed_magnitudes(1024, _SHORT))
        self._long = observer.dots(generate.mixed_magnitudes(768, _LONG))

    def run(self) -> Match | None:
        for candidates in self._units():
            try:
                ordered = self._ordered(candidates, self.observer, [self._short, self._long])
                if match := self._checked(ordered):
                    return match
            except NoOrderError as error:
                self._reached(_ORDER, str(error))
                self._eliminator.examine(candidates[0], [self._short, self._long])
        return None

    def closest(self) -> Refutation:
        benchmark = [self._short, self._long, *self._extremes()]
        benchmark += [self._product(self.observer.shape(k)) for k in shapes.SURVEY_LENGTHS]
        return closest(self._eliminator.refutations, benchmark)

    def _reached(self, progress: int, reason: str) -> None:
        if progress > self._progress:
            self._progress, self.reason = progress, reason

    def _product(self, shape: Shape) -> Observation:
        if shape not in self._products:
            self._products[shape] = self.observer.product(self.generate.matrices(*shape))
        return self._products[shape]

    # Steps 1 and 2

    def _stores(self) -> list[Conversion]:
        seen = self.observer.dots(self.generate.between_steps(64))
        stores = [Conversion(self._output, rounding=mode) for mode in get_args(Mode)]
        exact = (Candidate(Chain(self._input), store, "absent") for store in stores)
        fitting = [x.store for x in exact if not seen.misses(x).any()]
        # Where the unit's own rounding is what shows, the store has nothing left to do.
        usual = Conversion(self._output, rounding=self._expected_store.rounding)
        return list(dict.fromkeys([usual, *fitting[:1]]))

    def _units(self) -> Iterator[list[Candidate]]:
        """Lists of candidates that have the same block, the likeliest first."""
        observer, generate, survivors = self.observer, self.generate, self._eliminator.survivors
        stores = self._stores()
        every = [
            Candidate(unit, store, "absent")
            for store in stores
            for result in self._results
            for unit in short_block_units(self._input, result)
        ]
        without_c = observer.dots(generate.mixed_magnitudes(512, _SHORT).without_c())
        ties = observer.dots(generate.near_ties(256).without_c())
        short = list(survivors(every, [without_c, ties]))
        # Narrow operands reach the low bits of a sum only beside c.
        joined = (x._replace(joining=joining) for joining in self._joinings for x in short)
        short = list(survivors(joined, [self._short])) or short
        sized = [x._replace(unit=unit) for x in short for unit in with_every_block(x.unit)]
        yield from _by_block(survivors(sized, [self._long]))

        # A chain shows in one product, which no order can move.
        lone = observer.dots(generate.mixed_magnitudes(256, 1).without_c())
        chains = survivors((x for x in every if isinstance(x.unit, Chain)), [lone])
        plain = [Candidate(Chain(self._input), store, "absent") for store in stores]
        yield list(dict.fromkeys([*chains, *plain]))

        sized = [x for x in sized if x.unit.block > 1]
        for window in _WINDOWS if sized else ():
            probes = generate.mixed_magnitudes(512, window)
            probes = probes.without_c() if sized[0].joining == "absent" else probes
            seen = observer.dots(probes, length=_BEYOND_WINDOW)
            if groups := _by_block(survivors(sized, [seen])):
                yield from groups
                return

    # Step 3

    def _ordered(
        self, units: Sequence[Candidate], observer: Observer, others: Sequence[Observation]
    ) -> Iterator[Candidate]:
        """These units in the order that the black box has for the observer's rows and columns."""
        found: Iterator[Candidate] = iter(())

        def refuted_at(schedule: Schedule, lengths: Sequence[int]) -> int | None:
            nonlocal found
            seen = list(others)
            remaining = self._eliminator.survivors(self._variants(units, schedule), seen)
            if (best := next(remaining, None)) is None:
                return _LONG
            for length in lengths:
                seen.append(self._product(observer.shape(length)))
                if (
                    self._eliminator.refuter(best, seen[-1:])
                    and (best := next(remaining, None)) is None
                ):
                    return length
            found = itertools.chain([best], remaining)
            return None

        stride = units[0].unit.block
        if (stride, observer) not in self._learners:
            exponents = 2 * self._input.min_exponent, 2 * self._input.max_exponent
            scales = contrasts(*exponents, self._output)
            reader = TreeReader(observer.sums, scales, stride, self.generate.rng)
            self._learners[stride, observer] = ScheduleLearner(reader, [_SHORT, _LONG])
        self._learners[stride, observer].learn(refuted_at)
        return found

    def _variants(self, units: Sequence[Candidate], schedule: Schedule) -> Iterator[Candidate]:
        units = list(dict.fromkeys(x._replace(joining="absent") for x in units))
        narrow = dict.fromkeys([self._output, BF16, FP16, *(x.unit.output for x in units)])
        formats = [x for x in narrow if x != FP32]
        for variant in schedules.variants(schedule, formats, of_product=True):
            for joining in self._joinings:
                starts = joining == "accumulator"
                for final in schedules.with_every_start(variant) if starts else [variant]:
                    yield from (x._replace(joining=joining, schedule=final) for x in units)

    # Step 4, and the check

    def _extremes(self) -> list[Observation]:
        generate = self.generate
        probes = [
            generate.underflowing(1024, 2),
            generate.near_ties(256),
            generate.random(1024, _SHORT),
            *(generate.tiny(192, length) for length in _ZERO_LENGTHS),
            generate.random(2048, _LONG),
            generate.mixed_magnitudes(2048, _LONG),
        ]
        return [self.observer.dots(x, "bits") for x in probes]

    def _at_extremes(self, candidate: Candidate) -> Iterator[Candidate]:
        """What the unit can do by itself comes first, and then other loads and stores."""
        units, store = list(with_every_underflow(candidate.unit)), self._expected_store
        others = itertools.product([False, True], get_args(Flush), get_args(Flush))
        choices = dict.fromkeys([(store.saturate, self._expected_flush, store.flush), *others])
        for saturate, load_flush, flush in choices:
            store = candidate.store._replace(saturate=saturate, flush=flush)
            for schedule in schedules.with_every_tail(candidate.schedule):
                changed = candidate._replace(store=store, load_flush=load_flush, schedule=schedule)
                yield from (changed._replace(unit=unit) for unit in units)

    def _checked(self, ordered: Iterable[Candidate]) -> Match | None:
        seen = self._extremes()
        plainest, again = itertools.tee(itertools.islice(ordered, _MOST_UNITS))
        if match := self._first_to_pass((y for x in plainest for y in self._at_extremes(x)), seen):
            return match
        self._reached(_EXTREMES, "ordinary sums fit, but not those near zero or overflow")

        for strictness, ordinary in itertools.product(self._leniency.levels, again):
            loose = [observation.held_to(strictness) for observation in seen]
            excused = filter(self._leniency.is_excused, self._at_extremes(ordinary))
            if some := list(
                itertools.islice(self._eliminator.survivors(excused, loose), _MOST_UNITS)
            ):
                some.sort(key=lambda x: sum(y.misses(x).sum() for y in seen))
                return self._first_to_pass(some, loose)
        return None

    def _first_to_pass(
        self, candidates: Iterable[Candidate], seen: list[Observation]
    ) -> Match | None:
        """A fresh observation that refutes one candidate joins `seen`, for the next."""
        remaining = self._eliminator.survivors(candidates, seen)
        for candidate in itertools.islice(remaining, _MOST_FRESH_CHECKS):
            products = map(self.observer.shape, self._fresh_lengths(candidate))
            checks = self._extremes() + self._fresh_products(products)
            caveat = next((x for x in checks if x.misses(candidate).any()), None)
            checks = [observation.held_to(seen[0].strictness) for observation in checks]
            if caveat and (refuter := self._eliminator.refuter(candidate, [*seen, *checks])):
                self._reached(_CHECK, f"what fitted so far failed a fresh check at {refuter.shape}")
                seen.append(refuter)
                continue
            match = Match(candidate, checks, [], caveat)
            return self._in_other_shapes(match) if self._any_shape else match
        return None

    def _fresh_lengths(self, candidate: Candidate) -> list[int]:
        lengths = schedules.usual_lengths(self.generate.rng, 1)
        return sorted({*lengths, *schedules.boundary_lengths(candidate.schedule)})

    def _fresh_products(self, sizes: Iterable[Shape]) -> list[Observation]:
        return [self.observer.product(self.generate.matrices(*x), "bits") for x in sizes]

    # Step 5

    def _in_other_shapes(self, match: Match) -> Match:
        survey = shapes.ShapeSurvey(self.observer, self._product, self._schedule_for)
        candidate, strictness = match.candidate, match.checks[0].strictness
        fresh: list[Observation] = []
        try:
            candidate = survey.with_regions(candidate)
            fresh = self._fresh_products(shapes.drawn_shapes(self.generate.rng))
            fresh = [x.held_to(strictness) for x in fresh]
            if wrong := next((x for x in fresh if x.misses(candidate).any()), None):
                raise NoOrderError(f"what was found for other shapes fails at {wrong.shape}")
        except NoOrderError as error:
            if self._leniency.is_excused(candidate) and candidate.schedule != schedules.ONE_CHAIN:
                sizes = shapes.NARROW_SIZES + shapes.USUAL_SIZES
                return match._replace(exceptions=survey.wrong_at(match.candidate, sizes))
            self._eliminator.examine(candidate, [*match.checks, *self._products.values(), *fresh])
            usual = f"{self.observer.rows} rows and {self.observer.columns} columns"
            self._reached(_SHAPES, f"a profile fits {usual}, which shape can ask for; but {error}")
            raise
        exceptions = survey.wrong_at(candidate, shapes.NARROW_SIZES)
        return Match(candidate, match.checks + fresh, exceptions, match.caveat)

    def _schedule_for(self, candidate: Candidate, observer: Observer) -> Schedule:
        ordered = self._ordered([candidate._replace(regions=())], observer, [])
        alike = (x for x in ordered if x.joining == candidate.joining)
        seen = [self._product(observer.shape(length)) for length in shapes.SURVEY_LENGTHS]
        if (found := next(self._eliminator.survivors(alike, seen), None)) is None:
            raise NoOrderError("c joins the sum in another way")
        return found.schedule


def _by_block(candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    groups: dict[int, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(candidate.unit.block, []).append(candidate)
    return [group[:_MOST_UNITS] for group in list(groups.values())[:_MOST_BLOCKS]]
