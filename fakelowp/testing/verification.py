"""Checks a backend against the reference, on a model or on every operator."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from fakelowp._messages import counted, listing, printable
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, PROFILES, ProfileLike, get_profile
from fakelowp.arithmetic.fields import whole_number
from fakelowp.arithmetic.profiles import Profile
from fakelowp.graph.backends import Backend, BackendLike, get_backend
from fakelowp.graph.feeds import checked_feeds
from fakelowp.graph.loading import ModelLike
from fakelowp.ops.arrays import ArrayLike
from fakelowp.testing.cases import cases_of, operator_names
from fakelowp.testing.cases.case import Case, describe_tensors
from fakelowp.testing.generated_feeds import generate_feeds
from fakelowp.testing.samples import KINDS, Kind
from fakelowp.testing.search import search
from fakelowp.testing.shrinking import Tensors, shrink
from fakelowp.testing.trials import FLOAT32_TOLERANCE, Outcome, Status, Trial, ignores_profile

Progress: TypeAlias = Callable[[str, int, int], None]

_OPERATOR_EXAMPLES, _MODEL_EXAMPLES = 12, 3
_MATMUL_WEIGHT = 5
_SHRINK_SECONDS = 10
_MODEL_KINDS: list[tuple[Kind, ...]] = [("normal",), ("subnormals", "uniform"), ("mixed", "ties")]


class Row(NamedTuple):
    """The result for one operator, or for one example of a model."""

    name: str
    status: Status
    examples: int
    compared: int


@dataclass(frozen=True)
class Verification:
    """`ok` means that nothing failed, and that something other than NaN was compared."""

    title: str
    rows: Sequence[Row]
    notes: Sequence[str] = ()

    @property
    def status(self) -> Status:
        statuses = {row.status for row in self.rows}
        return (
            "failed"
            if "failed" in statuses
            else "passed"
            if "passed" in statuses
            else "inconclusive"
        )

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        examples, compared = sum(r.examples for r in self.rows), sum(r.compared for r in self.rows)
        lines = [
            f"{self.status}: {self.title};"
            f" {counted(examples, 'example')}, {counted(compared, 'value')} agreed"
        ]
        for status in "failed", "inconclusive", "unsupported":
            if names := [row.name for row in self.rows if row.status == status]:
                lines.append(f"{status}: {listing(names)}")
        return printable("\n".join([*lines, *self.notes]))


def verify(
    model: ModelLike | None = None,
    feeds: Mapping[str, ArrayLike] | None = None,
    *,
    profile: ProfileLike | None = None,
    backend: BackendLike = "native",
    examples: int | None = None,
    operators: Iterable[str] = (),
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Verification:
    """Runs offloaded nets on `backend` and on the reference, and compares their bits.

    Without a model, hypothesis draws `examples` cases (12; five times as many for MatMul) for each
    of `operators` (all). A model runs on `feeds`, or on `examples` (3) generated inputs whose
    dynamic axes have the given `sizes`. `profile` defaults to the one that an offloaded model
    stores, else to fp16-acc32. `progress(name, done, total)` is called before each part.
    """
    chosen, backend = None if profile is None else get_profile(profile), get_backend(backend)
    seed = whole_number("seed", seed, 0, 2**64 - 1)
    if examples is not None:
        examples = whole_number("examples", examples, 1, 10**9)
    progress = progress or (lambda name, done, total: None)
    names = [operators] if isinstance(operators, str) else list(operators)
    if model is None:
        if feeds is not None or sizes:
            raise ValueError("inputs and sizes need a model; without one, verify draws its own")
        chosen = chosen or get_profile(DEFAULT_PROFILE)
        return _sweep(
            names or operator_names(),
            chosen,
            backend,
            examples or _OPERATOR_EXAMPLES,
            seed,
            progress,
        )
    if names:
        raise ValueError("operators narrow the sweep; they cannot be combined with a model")
    if feeds is not None and sizes:
        raise ValueError("sizes are for generated inputs; give either inputs or sizes")

    trial = Trial(model, chosen, backend)
    chosen = chosen or (trial.targets[0].profile if trial.targets else get_profile(DEFAULT_PROFILE))

    def example(index: int) -> Tensors:
        if feeds is not None:
            return checked_feeds(trial.inputs, feeds)
        kinds = _MODEL_KINDS[0 if trial.approximate else index % len(_MODEL_KINDS)]
        rng = np.random.default_rng([seed, index])
        return generate_feeds(trial.model.graph, sizes or {}, rng, kinds, chosen.storage)

    count = 1 if feeds is not None else examples or _MODEL_EXAMPLES
    rows, notes = _check_model(trial, example, count, progress)
    if rows[-1].status == "failed":
        given = (
            ["--inputs", "INPUTS"] if feeds is not None else ["--seed", seed, "--examples", count]
        )
        dims = [
            word for name, size in (sizes or {}).items() for word in ("--dim", f"{name}={size}")
        ]
        path = "MODEL" if hasattr(model, "graph") else model
        notes.append(_replay(chosen, backend, path, *given, *dims))
    return Verification(_title(chosen, backend), rows, notes)


def _check_model(
    trial: Trial, example: Callable[[int], Tensors], count: int, progress: Progress
) -> tuple[list[Row], list[str]]:
    rows = []
    notes = (
        [f"on the host: {listing(list(map(str, nodes)))}"]
        if (nodes := trial.placement.host_nodes)
        else []
    )
    for index in range(count):
        progress(name := f"example {index + 1}", index, count)
        outcome = trial.run(feeds := example(index))
        rows.append(Row(name, outcome.status, 1, outcome.compared))
        if outcome.status == "failed":
            axes = {wanted.name: wanted.shape or () for wanted in trial.inputs}
            feeds = shrink(feeds, axes, _fails(trial.run), _SHRINK_SECONDS)
            return rows, [*notes, _failure(describe_tensors(feeds), trial.run(feeds), outcome)]
        if outcome.explanation and outcome.explanation not in notes:
            notes.append(outcome.explanation)
    return rows, notes


def _sweep(
    names: list[str],
    profile: Profile,
    backend: Backend,
    examples: int,
    seed: int,
    progress: Progress,
) -> Verification:
    kinds = ("integers", "normal") if ignores_profile(backend) else KINDS
    strategies = {name: cases_of(name, profile, kinds) for name in names}

    def run(case: Case) -> Outcome:
        trial = Trial(case.model, profile, backend)
        on_host = case.nodes[-1].op_type in (node.op_type for node in trial.placement.host_nodes)
        return Outcome("unsupported") if on_host else trial.run(case.feeds)

    rows: list[Row] = []
    notes: list[str] = []
    for name, strategy in strategies.items():
        progress(name, len(rows), len(strategies))
        count = examples * (_MATMUL_WEIGHT if name == "MatMul" else 1)
        # One explained failure is enough to act on, and shrinking costs far more than finding.
        outcomes, case = search(strategy, run, count, seed, shrinks=not notes)
        ran = [outcome for outcome in outcomes if outcome.status != "unsupported"]
        compared = sum(outcome.compared for outcome in ran)
        status: Status = (
            "failed" if case else "passed" if compared else "inconclusive" if ran else "unsupported"
        )
        rows.append(Row(name, status, len(ran), compared))
        if case and not notes:
            case = _shrunk(case, run)
            notes.append(_failure(repr(case), run(case), outcomes[-1]))
            notes.append(
                _replay(profile, backend, "--op", name, "--seed", seed, "--examples", examples)
            )
    return Verification(_title(profile, backend), rows, notes)


def _shrunk(case: Case, run: Callable[[Case], Outcome]) -> Case:
    fails = _fails(lambda tensors: run(replace(case, tensors=tensors)))
    return replace(case, tensors=shrink(case.tensors, case.axes, fails, _SHRINK_SECONDS))


def _fails(run: Callable[[Tensors], Outcome]) -> Callable[[Tensors], bool]:
    def fails(tensors: Tensors) -> bool:
        try:
            return run(tensors).status == "failed"
        except ValueError:  # A cut has made the case invalid.
            return False

    return fails


def _failure(case: str, rerun: Outcome, original: Outcome) -> str:
    if rerun.status != "failed":
        return f"\nnot deterministic: a case failed once and then passed\n{original.explanation}"
    indented = case.replace("\n", "\n  ")
    return f"\nshrunk case:\n  {indented}\n{rerun.explanation}"


def _replay(profile: Profile, backend: Backend, *arguments: object) -> str:
    name = profile.name if PROFILES.get(profile.name) == profile else "PROFILE.toml"
    words = ["fakelowp", "verify", *arguments, "--profile", name, "--backend", backend.name]
    return f"replay: {shlex.join(map(str, words))}"


def _title(profile: Profile, backend: Backend) -> str:
    if ignores_profile(backend):
        return f"{backend.name} against the reference under fp32, within {FLOAT32_TOLERANCE:g}"
    return f"{backend.name} against the reference under {profile.name}, bit for bit"
