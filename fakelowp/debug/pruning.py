"""Shrinks a set of nodes that meets a tolerance until no single one can go."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

Names: TypeAlias = frozenset[str]
# The error with these nodes kept, as a multiple of the tolerance. Asking again must be free.
Excess: TypeAlias = Callable[[Names], float]


def pruned(groups: Sequence[Names], excess: Excess) -> Names:
    """A group's nodes tend to be needed all or none. The least suspected groups come last."""
    kept, last_seen = _without_idle_groups(groups, excess)
    group_of = {name: group for group in groups for name in group}
    # Each drop voids all earlier trials, so the nodes likeliest to go are tried first.
    while True:
        for name in sorted(kept, key=lambda name: (last_seen[name], name)):
            last_seen[name] = excess(kept - {name})
            if last_seen[name] <= 1:
                kept -= group_of[name] if excess(kept - group_of[name]) <= 1 else {name}
                break
        else:
            return kept


def _without_idle_groups(groups: Sequence[Names], excess: Excess) -> tuple[Names, dict[str, float]]:
    """One pass from the end, in strides that grow while drops succeed.

    Also returns, by node, the excess that dropping its group gave.
    """
    kept = Names().union(*groups)
    seen = dict.fromkeys(kept, math.inf)
    end, stride = len(groups), 1
    while end:
        first = max(end - stride, 0)
        dropped = Names().union(*groups[first:end])
        found = excess(kept - dropped)
        if found <= 1:
            kept, end, stride = kept - dropped, first, stride * 2
        elif end - first > 1:
            stride = max((end - first) // 4, 1)
        else:
            seen |= dict.fromkeys(dropped, found)
            end = first
    return kept, seen
