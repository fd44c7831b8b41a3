"""Finds the order of a device's reductions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import BF16, FP16, FP32, Format
from fakelowp.arithmetic.per_node.rules import Rule
from fakelowp.arithmetic.per_node.selectors import Select
from fakelowp.arithmetic.profiles import Profile
from fakelowp.debug.probe.device.cases import ProbeDrawer
from fakelowp.debug.probe.orders.schedules import (
    LONGEST_SUM,
    Schedule,
    ScheduleLearner,
    order_at,
    variants,
)
from fakelowp.debug.probe.orders.trees import TreeReader, contrasts
from fakelowp.kernels import get_kernels
from fakelowp.ops.core.context import Context

_ROWS = 64
_ACCUMULATORS = BF16, FP16, *(Format(8, bits) for bits in range(8, FP32.mantissa_bits))


def with_sums(
    profile: Profile, reduce: Callable[[Array], Array], is_mean: bool, draw: ProbeDrawer
) -> Profile:
    """`reduce` gives the device's sum, or mean, of each row. Raises NoOrderError."""
    numerics, storage = profile.resolve(), profile.storage
    answers: dict[int, tuple[Array, Array]] = {}
    found: list[Schedule] = []

    def fits(schedule: Schedule, length: int) -> bool:
        if length not in answers:
            x = draw.cancelling(_ROWS, length)
            answers[length] = x, reduce(x)
        x, result = answers[length]
        ctx = Context(get_kernels("native"), numerics._replace(sums=order_at(schedule, length)))
        total = ctx.read(x).mean([-1]) if is_mean else ctx.read(x).sum([-1])
        return np.array_equal(ctx.write(total).ravel(), result, equal_nan=True)

    def refuted_at(schedule: Schedule, lengths: Sequence[int]) -> int | None:
        formats = [x for x in dict.fromkeys([storage, *_ACCUMULATORS]) if x != FP32]
        furthest = 0
        for variant in variants(schedule, formats, of_product=False):
            if fits(variant, lengths[furthest]):
                wrong = next((i for i, n in enumerate(lengths) if not fits(variant, n)), None)
                if wrong is None:
                    found.append(variant)
                    return None
                furthest = max(furthest, wrong)
        return lengths[furthest]

    def sums(length: int, places: Array, terms: Array) -> Array:
        totals = []
        for first in range(0, len(terms), _ROWS):
            part, x = terms[first : first + _ROWS], np.zeros((_ROWS, length), np.float32)
            x[: len(part), places] = part
            totals.append(reduce(x)[: len(part)])
        return np.asarray(np.concatenate(totals) * (length if is_mean else 1))

    # The mean of a few tiny terms must not underflow, and is rounded: so it counts fewer of them.
    lowest = storage.min_exponent + (LONGEST_SUM.bit_length() if is_mean else 0)
    scales = contrasts(lowest, storage.max_exponent, storage)
    if is_mean:
        most = 1 << max(storage.mantissa_bits - 2, 0)
        scales = [x._replace(witnesses=min(x.witnesses, most)) for x in scales]
    ScheduleLearner(TreeReader(sums, scales, 1, draw.rng)).learn(refuted_at)
    (_, order), *later = found[0]
    rules = (Rule(Select(length=f"{shortest}.."), sums=x) for shortest, x in later)
    return replace(profile, sums=order).with_rules(*rules)
