"""Settles the fields of a profile that have a few values each, by trying those values."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar, get_args

from fakelowp._types import Array
from fakelowp.arithmetic import attention
from fakelowp.arithmetic.conversions import Flush, Mode
from fakelowp.arithmetic.formats import FP32, Format
from fakelowp.arithmetic.functions import ACCURATE
from fakelowp.arithmetic.orders import SEQUENTIAL
from fakelowp.arithmetic.per_node.numerics import Divide, Variance
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile, Tf32Rounding
from fakelowp.debug.probe.observations import Strictness, differences
from fakelowp.graph.session import Session
from fakelowp.testing.generate.drawing.case import Case

# Fields that are varied together, with the values of each.
Choices: TypeAlias = Mapping[str, Sequence[Any]]
_Record = TypeVar("_Record")

DIVIDE: Choices = {"divide": get_args(Divide)}
VARIANCE: Choices = {"variance": get_args(Variance)}
TF32_ROUNDING: Choices = {"tf32_rounding": get_args(Tf32Rounding)}


def conversion_choices(storage: Format) -> list[Choices]:
    modes: list[Choices] = [{f"{side}_rounding": get_args(Mode)} for side in ("store", "load")]
    flushes = {"load_flush": get_args(Flush), "store_flush": get_args(Flush)}
    limits: list[Choices] = [{"saturate": [False, True]}, {"saturate_constants": [True, False]}]
    # float32 is never rounded, and no float32 constant is beyond its range.
    return [flushes, limits[0]] if storage == FP32 else [*modes, flushes, *limits]


def attention_choices(storage: Format) -> list[Choices]:
    return [
        {"scores": [None, storage], "scale": get_args(attention.ScaledPart)},
        {
            "key_tile": [0, 16, 32, 64, 128, 256, 512],
            "direction": get_args(attention.Direction),
            "normalize": get_args(attention.Normalize),
        },
        {"probabilities": [None, storage], "summed": get_args(attention.Summed)},
        {"base": get_args(attention.Base), "scale": get_args(attention.ScaledPart)},
        {"carry": get_args(attention.Carry)},
    ]


class Answer(NamedTuple):
    """What the device gave for a case."""

    case: Case
    result: Array

    def emulated(self, profile: Profile) -> Array:
        return Session(self.case.model, profile=profile).run(None, self.case.feeds)[0]


def misses(profile: Profile, answers: Iterable[Answer], strictness: Strictness = "bits") -> int:
    wrong = (
        differences(x.result, x.emulated(profile), profile.storage, strictness) for x in answers
    )
    return sum(int(x.sum()) for x in wrong)


def improved(
    start: _Record, groups: Sequence[Choices], score: Callable[[_Record], int]
) -> tuple[_Record, int]:
    """Takes the best values for each group in turn, until the score is 0 or stops falling."""
    scores = {start: score(start)}
    best, before = start, None
    while scores[best] and best != before:
        before = best
        for group in groups:
            for other in _variants(best, group):
                if scores[best] and other not in scores:
                    scores[other] = score(other)
                    best = other if scores[other] < scores[best] else best
    return best, scores[best]


def _variants(record: Any, group: Choices) -> list[Any]:
    found = []
    for values in itertools.product(*group.values()):
        with suppress(ValueError):  # Not every combination is valid.
            found.append(replace(record, **dict(zip(group, values, strict=True))))
    return found


def undecided(profile: Profile, groups: Sequence[Choices], answers: Sequence[Answer]) -> list[str]:
    """The fields of which another value would fit as well."""

    def fits(other: Profile) -> bool:
        return other != profile and not any(misses(other, [answer]) for answer in answers)

    choices = {name: values for group in groups for name, values in group.items()}
    return [x for x in choices if any(map(fits, _variants(profile, {x: choices[x]})))]


def exception(profile: Profile, op_type: str, answers: Sequence[Answer]) -> Rule | None:
    """A rule for this operator with which the profile explains every answer, if there is one."""
    groups = [x for x in conversion_choices(profile.storage) if "saturate_constants" not in x]
    groups += [DIVIDE, VARIANCE, {"sums": [SEQUENTIAL]}]
    groups += [{"functions": [dict.fromkeys(dict(profile.functions), ACCURATE)]}]
    # A rule has to change something, so the search starts from one that repeats the profile.
    start = Rule(Select(op=op_type), bias=profile.bias)
    best, wrong = improved(start, groups, lambda rule: misses(profile.with_rules(rule), answers))
    return None if wrong else replace(best, bias=None)
