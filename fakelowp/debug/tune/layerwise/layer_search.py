"""Chooses a precision for each layer, as low as the goal allows.

The search walks down the ladder of precisions. At each rung it asks which layers need that rung if
all the others get the next one down, and settles those. So it begins with a choice that meets the
goal, and each success is a cheaper one.

Layers that play the same role, such as every block's last projection, are tried together as a
family. That takes few runs, and gives an answer that is short and that holds for other inputs. The
families that remain are then narrowed down to single layers, where that is worth a longer answer.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from fakelowp.debug.tune.layerwise.layers import EVERYTHING, FLOAT32, NOTHING, Choice, Layers
from fakelowp.debug.tune.minimization import Names, pruned
from fakelowp.debug.tune.trials import Clock

# The excess with these layers on the present rung.
_Excess: TypeAlias = Callable[[Collection[str]], float]

_HEADROOM = 4  # A layer this near to overflow would be likely to overflow on another input.
_CHEAP_SHARE = (
    0.25  # Of the multiply-adds. A float32 family below it is not worth several patterns.
)
_MOST_SINGLED_OUT = 8


def search(layers: Layers, excess: Callable[[Choice], float], clock: Clock, limit: float) -> Choice:
    """`limit` is the largest magnitude that the model's 16-bit format holds."""
    clock.expected = len(layers.families(layers.candidates))
    if excess(NOTHING) <= 1:
        return NOTHING
    settled = NOTHING
    for rung in reversed(range(len(layers.ladder))):
        is_float32 = layers.ladder[rung] == FLOAT32
        taken = {layer for layer, _ in settled}
        rest = [layer for layer in layers.quantized if layer not in taken]

        def with_these(
            chosen: Collection[str], rung: int = rung, settled: Choice = settled, rest: Any = rest
        ) -> float:
            lower = {(layer, rung - 1) for layer in rest if rung and layer not in chosen}
            return excess(settled | lower | {(layer, rung) for layer in chosen})

        step = _Rung(layers, with_these, clock, limit if is_float32 else None)
        needed = step.needed(layers.candidates if is_float32 else rest)
        if needed is None:
            return EVERYTHING
        settled |= {(layer, rung) for layer in needed}
    return settled


class _Rung:
    """`limit` is None on the rungs of recipes, where nothing overflows."""

    def __init__(self, layers: Layers, excess: _Excess, clock: Clock, limit: float | None) -> None:
        self._layers, self._excess, self._clock, self._limit = layers, excess, clock, limit

    def needed(self, candidates: Sequence[str]) -> set[str] | None:
        """The candidates that the goal needs; None if all of them are not enough."""
        if self._excess(()) <= 1:
            return set()
        members = {family[0]: family for family in self._layers.families(candidates)}

        def of_families(names: Collection[str]) -> float:
            return self._excess({layer for name in names for layer in members[name]})

        order = sorted(members, key=lambda name: self._layers.share(members[name]))
        suspects = [name for name in order if self._beyond(members[name], 1)]
        if suspects and of_families(suspects) <= 1:
            order = suspects
        elif of_families(order) > 1:
            return None
        elif self._limit is None:
            self._clock.expected = 2 * len(order)
            harm = {name: of_families(Names(order) - {name}) for name in order}
            order.sort(key=lambda name: -harm[name] / self._layers.share(members[name]))
        else:
            order.sort(key=lambda name: name not in suspects)
        self._clock.expected = 2 * len(order)
        names = pruned([[name] for name in order], of_families)

        kept = {layer for name in names for layer in members[name]}
        costliest_first = [members[name] for name in reversed(order) if name in names]
        for done, family in enumerate(costliest_first):
            self._clock.expected = sum(len(f).bit_length() for f in costliest_first[done:])
            kept = self._narrowed(kept, family)
        return kept

    def _beyond(self, family: Sequence[str], headroom: float) -> list[str]:
        """Those that overflow, or come within this factor of it."""
        limit = self._limit or math.inf
        return [layer for layer in family if self._layers.largest[layer] * headroom > limit]

    def _narrowed(self, kept: set[str], family: Sequence[str]) -> set[str]:
        """`kept` without the family's members that can go, unless too many must then be named."""
        is_cheap = self._limit is not None and self._layers.share(family) < _CHEAP_SHARE
        most = 1 if is_cheap else _MOST_SINGLED_OUT
        needed, left = self._beyond(family, _HEADROOM), kept
        others = sorted(set(family) - set(needed), key=lambda x: (self._layers.largest[x], x))
        # Each part in `holding` has a member that must stay, so their number bounds the answer's.
        holding: deque[list[str]] = deque()
        untried = [others] if others else []
        while len(needed) + len(holding) <= most:
            if untried:
                part = untried.pop()
                if self._excess(left.difference(part)) <= 1:
                    left = left.difference(part)
                elif len(part) == 1:
                    needed += part
                else:
                    holding.append(part)
            elif holding:
                whole = holding.popleft()
                untried = [whole[len(whole) // 2 :], whole[: len(whole) // 2]]
            else:
                return left
        return kept
