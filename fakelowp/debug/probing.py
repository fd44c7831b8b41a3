"""Works out the arithmetic of a black box by eliminating candidates, a few parameters at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fakelowp.arithmetic.formats import (
    BF16,
    FLOAT32,
    FP16,
    FP32,
    Format,
    FormatLike,
    Narrowing,
    get_format,
)
from fakelowp.arithmetic.profile_files import profile_to_toml
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import (
    LONGEST_BLOCK,
    AlignedSum,
    Chain,
    ExactSum,
    LaneSum,
    PairwiseSum,
    Unit,
    WidenedSum,
)
from fakelowp.debug.black_boxes import BlackBox, black_box
from fakelowp.debug.probes import Crafter, Probes
from fakelowp.kernels import native
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.kernels.protocol import Array
from fakelowp.ops.arrays import to_floats

_FINAL_ROUNDINGS: tuple[Any, ...] = ("toward_zero", "nearest_even")
_SIDE = 32  # Probes are the diagonal of products this large.
_SHORT, _LONG = 3, 2 * LONGEST_BLOCK + 5
_ROUNDS = 4


@dataclass(frozen=True)
class Counterexample:
    """A dot product, what the function gave, and what the closest candidate gives."""

    a: Array
    b: Array
    c: float
    found: float
    closest: Unit
    predicted: float


@dataclass(frozen=True)
class Identification:
    """Either a `unit` and `profile` that agreed on `checked` fresh dot products, or None for both
    and a `counterexample`."""

    unit: Unit | None
    profile: Profile | None
    checked: int
    counterexample: Counterexample | None = None

    @property
    def toml(self) -> str | None:
        return profile_to_toml(self.profile, explained=True) if self.profile else None

    def __str__(self) -> str:
        if (x := self.counterexample) is None:
            return self.toml or ""
        used = x.a != 0
        return (
            f"no candidate matches. The closest is\n  {x.closest}\nbut at k ="
            f" {np.flatnonzero(used).tolist()} of {x.a.size}, with\n"
            f"  a = {x.a[used].tolist()}\n  b = {x.b[used].tolist()}\n  c = {x.c!r}\nit gives"
            f" {x.predicted!r}, and the function {x.found!r}"
        )


@ieee_defaults
def probe(
    function: Any,
    input: FormatLike,
    output: FormatLike = "fp32",
    *,
    epilogue: bool = False,
    seed: int = 0,
) -> Identification:
    """Identifies `function(a, b, c) = a @ b + c`, which gets float32 [M, K], [K, N] and [M, N].

    `function` may be a backend or a torch device instead. With `epilogue`, which those two imply,
    the sum starts from +0, c is added to it in float32, and the result is rounded to `output`.
    """
    input, output = get_format(input), get_format(output)
    if isinstance(function, str) or not callable(function):
        function, epilogue = black_box(function, input, output), True
    craft = Crafter(np.random.default_rng(seed), input, output)
    lab = _Lab(function, output, epilogue)

    seeds = lab.survivors(_seeds(input, output, epilogue), craft.graded(1024, _SHORT))
    sized = lab.survivors(_each(_with_every_block, seeds), craft.graded(768, _LONG))
    candidates: Iterable[Unit] = _each(_with_every_floor, sized[:12])
    for attempt in range(_ROUNDS + 1):
        fresh = [
            craft.faint(1024, 2),
            craft.random(2048, _LONG),
            craft.graded(2048, _LONG),
            craft.random(1024, _SHORT),
        ]
        remaining = list(candidates)
        for probes in fresh:
            remaining = lab.survivors(remaining, probes)
        # Inputs that helped to choose a candidate do not count as its check.
        if attempt and remaining and remaining[0] == next(iter(candidates)):
            checked = sum(len(probes.c) for probes in fresh)
            evidence = (
                f"Probed: agreed on {checked} fresh dot products of finite values. "
                "Covers the dot product only."
            )
            profile = Profile(
                "probed",
                output,
                remaining[0],
                evidence=evidence,
                bias="epilogue" if epilogue else "accumulator",
            )
            return Identification(remaining[0], profile, checked)
        candidates = remaining
    return Identification(None, None, 0, lab.counterexample)


class _Lab:
    def __init__(self, function: BlackBox, output: Format, epilogue: bool) -> None:
        self._function, self._output, self._epilogue = function, Narrowing(output), epilogue
        self.counterexample: Counterexample | None = None

    def _observe(self, probes: Probes) -> Array:
        results = []
        for first in range(0, len(probes.c), _SIDE):
            a, b, c = probes.part(slice(first, first + _SIDE))
            d = to_floats(self._function(a.copy(), b.T.copy(), np.diag(c)), "the function's result")
            if d.shape != (len(c), len(c)):
                raise ValueError(
                    f"the function returned the shape {d.shape}, not {(len(c), len(c))}"
                )
            results.append(d.diagonal())
        return np.concatenate(results)

    def _predict(self, unit: Unit, probes: Probes) -> Array:
        start = None if self._epilogue else probes.c[:, None, None]
        d = native.dot(
            probes.a[:, None],
            probes.b[..., None],
            start,
            unit,
            (Narrowing(unit.input),) * 2,
            FLOAT32,
        ).ravel()
        return native.round(d + probes.c, self._output) if self._epilogue else d

    def survivors(self, candidates: Iterable[Unit], probes: Probes) -> list[Unit]:
        """A probe that refutes one candidate likely refutes the next, so it is tried first."""
        if not (candidates := list(candidates)):
            return []
        observed, found, fewest = self._observe(probes), [], len(probes.c) + 1
        telling: list[int] = []

        def misses(unit: Unit, rows: Array) -> Array:
            predicted, wanted = self._predict(unit, probes.part(rows)), observed[rows]
            same = (predicted == wanted) & (np.signbit(predicted) == np.signbit(wanted))
            return np.compress(~same & ~(np.isnan(predicted) & np.isnan(wanted)), rows)

        for unit in candidates:
            if telling and misses(unit, np.array(telling[-24:])).size:
                continue
            if not (wrong := misses(unit, np.arange(len(observed)))).size:
                found.append(unit)
                continue
            telling += wrong[:4].tolist()
            if wrong.size < fewest:
                fewest, i = wrong.size, wrong[np.count_nonzero(probes.a[wrong], axis=1).argmin()]
                predicted = self._predict(unit, probes.part(np.array([i]))).item()
                self.counterexample = Counterexample(
                    probes.a[i],
                    probes.b[i],
                    probes.c[i].item(),
                    observed[i].item(),
                    unit,
                    predicted,
                )
        return found


def _valid(makers: Iterable[Callable[[], Unit]]) -> Iterator[Unit]:
    for make in makers:
        with suppress(ValueError):
            yield make()


def _each(expand: Callable[[Unit], Iterable[Unit]], units: Iterable[Unit]) -> list[Unit]:
    return list({variant: None for unit in units for variant in expand(unit)})


def _seeds(input: Format, output: Format, epilogue: bool) -> Iterator[Unit]:
    """Three products cannot tell a block of 4 from a longer one. The plainest come first."""
    for result in dict.fromkeys([FP32, output] if epilogue else [output]):
        sums = [Format(result.exponent_bits, bits) for bits in range(result.mantissa_bits, 0, -1)]
        sums = list(dict.fromkeys([*sums[:1], *[FP16] * (result == FP32), *sums]))
        for accumulator, product, flush_products, flush_sums in itertools.product(
            sums, dict.fromkeys([None, FP32, input, FP16, BF16]), *[(False, True)] * 2
        ):
            yield from _valid(
                [
                    partial(
                        Chain,
                        input,
                        product=product,
                        accumulator=accumulator,
                        flush_products=flush_products,
                        flush_sums=flush_sums,
                    )
                ]
            )
        for block in 4, 3, 2, 1:
            sized: dict[str, Any] = {"block": block, "output": result}
            yield from _valid(
                partial(family, input, **sized)
                for family in (ExactSum, PairwiseSum, LaneSum, partial(LaneSum, lanes=2))
            )
            for bits in range(36, 7, -1):
                yield from _valid([partial(WidenedSum, input, alignment_bits=bits, **sized)])
                for kept, rounding in itertools.product(
                    range(result.mantissa_bits, 6, -1), _FINAL_ROUNDINGS
                ):
                    yield from _valid(
                        [
                            partial(
                                AlignedSum,
                                input,
                                alignment_bits=bits,
                                result_bits=kept,
                                rounding=rounding,
                                **sized,
                            )
                        ]
                    )


def _with_every_block(unit: Unit) -> Iterable[Unit]:
    if isinstance(unit, Chain) or unit.block < 4:
        return [unit]
    return _valid(partial(replace, unit, block=block) for block in range(4, LONGEST_BLOCK + 1))


def _with_every_floor(unit: Unit) -> Iterable[Unit]:
    if not isinstance(unit, AlignedSum | WidenedSum):
        return [unit]
    lowest = unit.output.min_exponent
    return (
        replace(unit, exponent_floor=floor) for floor in (-300, *range(lowest - 30, lowest + 8))
    )
