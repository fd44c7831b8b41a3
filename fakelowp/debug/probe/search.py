"""Works out the arithmetic of a black box by eliminating candidates, a few parameters at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.formats import Format, FormatLike, get_format
from fakelowp.arithmetic.profile_files import profile_to_toml
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import LONGEST_BLOCK, Unit
from fakelowp.debug.probe.candidates import (
    short_block_units,
    with_every_block,
    with_every_underflow,
)
from fakelowp.debug.probe.inputs import ProbeGenerator, Probes
from fakelowp.debug.probe.targets import BlackBox, black_box
from fakelowp.kernels import native
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.ops.api.arrays import to_floats
from fakelowp.testing.compare.comparison import bits_differ

_SIDE = 32  # Probes are the diagonal of products this large.
_SHORT, _LONG = 3, 2 * LONGEST_BLOCK + 5
_ROUNDS = 4
_WHOLE_PRODUCTS = (32, _LONG, 32), (24, 40, 56), (40, 600, 24)  # M, K, N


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
    generate = ProbeGenerator(np.random.default_rng(seed), input, output)
    tester = _CandidateTester(function, output, epilogue)

    units = short_block_units(input, output, epilogue)
    short = tester.matching(units, generate.mixed_magnitudes(1024, _SHORT))
    sized = tester.matching(with_every_block(short), generate.mixed_magnitudes(768, _LONG))
    candidates = list(with_every_underflow(sized[:12]))
    for attempt in range(_ROUNDS + 1):
        fresh = [
            generate.underflowing(1024, 2),
            generate.random(2048, _LONG),
            generate.mixed_magnitudes(2048, _LONG),
            generate.random(1024, _SHORT),
        ]
        remaining = reduce(tester.matching, fresh, candidates)
        # Inputs that helped to choose a candidate do not count as its check.
        if attempt and remaining and remaining[0] == candidates[0]:
            whole = [generate.matrices(*shape) for shape in _WHOLE_PRODUCTS]
            if all(tester.agrees(remaining[0], *matrices) for matrices in whole):
                checked = sum(x.c.size for x in (*fresh, *whole))
                return _identified(remaining[0], output, epilogue, checked)
            break
        candidates = remaining
    return Identification(None, None, 0, tester.counterexample)


def _identified(unit: Unit, output: Format, epilogue: bool, checked: int) -> Identification:
    evidence = (
        f"Probed: agreed on {checked} fresh dot products of finite values, up to"
        f" {_WHOLE_PRODUCTS[-1][1]} long. Covers the dot product only."
    )
    bias: Any = "epilogue" if epilogue else "accumulator"
    profile = Profile("probed", output, unit, evidence=evidence, bias=bias)
    return Identification(unit, profile, checked)


class _CandidateTester:
    """Compares candidates with the black box, and keeps a counterexample to the closest one."""

    def __init__(self, function: BlackBox, output: Format, epilogue: bool) -> None:
        self._function, self._output, self._epilogue = function, Conversion(output), epilogue
        self.counterexample: Counterexample | None = None

    def _call(self, a: Array, b: Array, c: Array) -> Array:
        d = to_floats(self._function(a.copy(), b.copy(), c.copy()), "the function's result")
        if d.shape != c.shape:
            raise ValueError(f"the function returned the shape {d.shape}, not {c.shape}")
        return d

    def _emulate(self, unit: Unit, a: Array, b: Array, c: Array) -> Array:
        read = Conversion(unit.input)
        d = native.dot(a, b, None if self._epilogue else c, unit, (read, read), TO_FP32)
        return native.round(d + c, self._output) if self._epilogue else d

    def _observe(self, probes: Probes) -> Array:
        parts = (probes.part(slice(i, i + _SIDE)) for i in range(0, len(probes.c), _SIDE))
        return np.concatenate([self._call(a, b.T, np.diag(c)).diagonal() for a, b, c in parts])

    def _predict(self, unit: Unit, probes: Probes) -> Array:
        a, b, c = probes
        return self._emulate(unit, a[:, None], b[..., None], c[:, None, None]).ravel()

    def agrees(self, unit: Unit, a: Array, b: Array, c: Array) -> bool:
        """Whether `unit` gives the black box's bits on every element of one whole product."""
        found, predicted = self._call(a, b, c), self._emulate(unit, a, b, c)
        wrong = np.argwhere(bits_differ(found, predicted))
        for i, j in wrong[:1]:
            operands = a[i], b[:, j], c[i, j].item()
            observed, expected = found[i, j].item(), predicted[i, j].item()
            self.counterexample = Counterexample(*operands, observed, unit, expected)
        return not wrong.size

    def matching(self, candidates: Iterable[Unit], probes: Probes) -> list[Unit]:
        """The candidates that give the black box's bits on every probe.

        A probe that refutes one candidate likely refutes the next, so it is tried first.
        """
        if not (candidates := list(candidates)):
            return []
        observed, found, fewest = self._observe(probes), [], len(probes.c) + 1
        refuting: list[int] = []

        def misses(unit: Unit, rows: Array) -> Array:
            predicted = self._predict(unit, probes.part(rows))
            return np.compress(bits_differ(predicted, observed[rows]), rows)

        for unit in candidates:
            if refuting and misses(unit, np.array(refuting[-24:])).size:
                continue
            if not (wrong := misses(unit, np.arange(len(observed)))).size:
                found.append(unit)
                continue
            refuting += wrong[:4].tolist()
            if wrong.size < fewest:
                fewest, i = wrong.size, wrong[np.count_nonzero(probes.a[wrong], axis=1).argmin()]
                predicted = self._predict(unit, probes.part(np.array([i]))).item()
                operands = probes.a[i], probes.b[i], probes.c[i].item()
                self.counterexample = Counterexample(*operands, observed[i].item(), unit, predicted)
        return found
