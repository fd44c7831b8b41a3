"""`probe`, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from fakelowp._messages import ShownAsText
from fakelowp.arithmetic.fields import whole_number
from fakelowp.arithmetic.formats import Format, FormatLike, get_format
from fakelowp.arithmetic.orders import SEQUENTIAL
from fakelowp.arithmetic.profile_files import profile_to_toml
from fakelowp.arithmetic.profiles import Profile
from fakelowp.arithmetic.units import Chain, Unit
from fakelowp.debug.probe.candidates import Candidate
from fakelowp.debug.probe.counterexamples import Counterexample, shrunk
from fakelowp.debug.probe.inputs import ProbeGenerator, Probes
from fakelowp.debug.probe.observations import Observer
from fakelowp.debug.probe.orders.schedules import ONE_CHAIN
from fakelowp.debug.probe.search import Leniency, Match, Search
from fakelowp.debug.probe.targets import black_box
from fakelowp.kernels.float_state import ieee_defaults
from fakelowp.testing.compare.comparison import bits_differ

USUAL_SIDE = 32
_LARGEST_SIDE = 4096
_DIAGNOSIS_LENGTH = 300

_CAVEATS = {
    "values": "Some results that are zero have the other sign.",
    "in_range": "Some results that overflow or are zero have other bits.",
}
_ADDED_AFTERWARDS = {
    "stored": "c is added to the stored product, as by a MatMul and an Add, not by a Gemm.",
    "stored_float32": "c is added in float32 to the stored product, which is what this describes.",
}


@dataclass(frozen=True)
class Identification(ShownAsText):
    """What `probe` found: a match, or else None for `unit` and `profile`, and a counterexample.

    Attributes:
        unit: The dot-product unit. It is the whole answer only if `profile` adds nothing to it.
        profile: The unit with its order of k, its place for c, and its loads and stores.
        checked: The number of fresh dot products on which the profile gave the function's bits.
        counterexample: Where the closest candidate is wrong, if there is no match.
        shapes: M, K and N of the products of that check.
        exceptions: Other shapes, at which the profile was seen to be wrong.
        caveat: A dot product that a match gets wrong, if there is one: in the sign of a zero, or
            for `probe_device` also beyond the format's range.
        reason: Why there is no match.

    Example: `fl.matmul(a, b, profile=fl.probe(my_matmul, "fp16").profile)`.
    """

    unit: Unit | None
    profile: Profile | None
    checked: int
    counterexample: Counterexample | None = None
    shapes: tuple[tuple[int, int, int], ...] = ()
    exceptions: tuple[tuple[int, int, int], ...] = ()
    caveat: Counterexample | None = None
    reason: str = ""

    @property
    def toml(self) -> str | None:
        """The profile, as the text of a file."""
        return profile_to_toml(self.profile, explained=True) if self.profile else None

    def __str__(self) -> str:
        if (x := self.counterexample) is None:
            return self.toml or ""
        lines = [
            f"no candidate matches: {self.reason}.",
            f"The closest is\n  {as_python(x.closest)}",
        ]
        if x.profile and x.shape:
            numerics = x.profile.resolve().for_sum(x.shape[1], x.shape[0], x.shape[2])
            if numerics.products not in (None, SEQUENTIAL):
                lines.append(f"  in the order {as_python(numerics.products)}")
        return "\n".join([*lines, f"but {x}"])


def as_python(record: Any) -> str:
    """The record as it is written in Python, without the arguments that have their defaults."""
    if isinstance(record, Format) or not is_dataclass(record):
        return str(record) if isinstance(record, Format) else repr(record)
    given = (f for f in fields(record) if getattr(record, f.name) != f.default)
    arguments = [
        (f"{f.name}=" if f.kw_only else "") + as_python(getattr(record, f.name))
        for f in sorted(given, key=lambda f: bool(f.kw_only))
    ]
    return f"{type(record).__name__}({', '.join(arguments)})"


@ieee_defaults
def probe(
    function: Any,
    input: FormatLike,
    output: FormatLike = "fp32",
    *,
    epilogue: bool = False,
    seed: int = 0,
    shape: tuple[int, int] | None = None,
) -> Identification:
    """Identifies the arithmetic of a matrix product from its results.

    Args:
        function: `function(a, b, c)` gets float32 [M, K], [K, N] and [M, N], and returns
            `a @ b + c`. It may be a backend or a torch device instead.
        input: The format of a and b.
        output: The format of c and of the result.
        epilogue: Tries first that c is added after the sum, and not that it starts the sum.
        seed: Decides the inputs.
        shape: M and N, if the answer is wanted for those alone. By default it is sought for 16
            to 264 rows and columns.

    Returns:
        An `Identification`: a profile that gave the function's bits on fresh finite inputs with K
        up to 8,192, or a short counterexample to the closest candidate.

    Example: `fl.probe(lambda a, b, c: my_gemm(a, b, c), "bf16", "bf16").profile`.
    """
    input, output = get_format(input), get_format(output)
    rng = np.random.default_rng(whole_number("seed", seed, 0, 2**64 - 1))
    sides = (USUAL_SIDE, USUAL_SIDE) if shape is None else _sides(shape)
    if isinstance(function, str) or not callable(function):
        function, epilogue = black_box(function, input, output), True
    generate = ProbeGenerator(rng, input, output)
    observer = Observer(function, True, *sides)
    leniency = Leniency(_is_library_sum, ["values"])
    return identify(
        Search(observer, generate, epilogue=epilogue, any_shape=shape is None, leniency=leniency)
    )


def _sides(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise ValueError(f"shape must be the result's rows and columns, (M, N), not {shape!r}")
    rows, columns = (whole_number("each of shape", x, 1, _LARGEST_SIDE) for x in shape)
    return rows, columns


def _is_library_sum(candidate: Candidate) -> bool:
    """A CPU library starts a sum from +0 in one kernel and from the first product in the next, and
    its threads cut the output where they like. No profile follows that, so it is only reported.
    A bare unit, and whatever flushes, has no such excuse."""
    unit = candidate.unit
    if not isinstance(unit, Chain) or unit.flush_products or unit.flush_sums:
        return False
    is_bare = candidate.joining == "accumulator" and candidate.schedule == ONE_CHAIN
    return not is_bare and candidate.load_flush == candidate.store.flush == "none"


def identify(search: Search) -> Identification:
    observer = search.observer
    if match := search.run():
        return _identified(match, observer)
    candidate, observation, _ = search.closest()
    example = shrunk(observer, candidate, observation)
    reason = _irregularity(observer, search.generate) or search.reason
    if example.found == example.predicted:
        reason += "; here only the sign of a zero differs"
    return Identification(None, None, 0, example, reason=reason)


def _identified(match: Match, observer: Observer) -> Identification:
    candidate, checked = match.candidate, sum(x.found.size for x in match.checks)
    shapes = sorted({observation.shape for observation in match.checks})
    rows, lengths, columns = (
        " to ".join(map(str, sorted({min(sizes), max(sizes)})))
        for sizes in zip(*shapes, strict=True)
    )
    evidence = [
        f"Probed: agreed on {checked} fresh dot products of finite values, in {len(shapes)} shapes"
        f" with M = {rows}, K = {lengths} and N = {columns}.",
        *([_CAVEATS[match.checks[0].strictness]] if match.caveat else []),
        *([f"It is wrong for {sizes_of(match.exceptions)}."] if match.exceptions else []),
        *([_ADDED_AFTERWARDS[candidate.joining]] if candidate.joining in _ADDED_AFTERWARDS else []),
        "Covers the dot product only.",
    ]
    profile = candidate.profile(" ".join(evidence))
    caveat = shrunk(observer, candidate, match.caveat) if match.caveat else None
    return Identification(
        candidate.unit, profile, checked, None, tuple(shapes), tuple(match.exceptions), caveat
    )


def sizes_of(shapes: Sequence[tuple[int, int, int]]) -> str:
    """Names the exceptions, each of which has the usual size along one of its axes."""
    rows = sorted({m for m, _, n in shapes if m != USUAL_SIDE})
    columns = sorted({n for m, _, n in shapes if n != USUAL_SIDE})
    parts = [(name, sizes) for name, sizes in (("M", rows), ("N", columns)) if sizes]
    return " and for ".join(f"{name} = {', '.join(map(str, sizes))}" for name, sizes in parts)


def _irregularity(observer: Observer, generate: ProbeGenerator) -> str | None:
    """What no profile could describe, whatever its unit and order."""
    m, k, n = observer.shape(_DIAGNOSIS_LENGTH)
    operands = generate.matrices(m, k, n)
    first, again = (observer.product(operands, "bits").found for _ in range(2))
    if bits_differ(first, again).any():
        return "the same inputs give different results from one call to the next"
    a, b, c = operands
    for j in range(min(n, 4)):
        alike = Probes(np.tile(a[:1], (m, 1)), np.tile(b[:, j, None], n), np.full_like(c, c[0, j]))
        found = observer.product(alike, "bits").found
        if bits_differ(found, found[:, :1, :1]).any():
            return "the same dot product gives different results at different places of the output"
    return None
