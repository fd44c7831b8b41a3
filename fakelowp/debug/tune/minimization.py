"""Shrinks a set of nodes that meets a tolerance until no single one can go."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

Names: TypeAlias = frozenset[str]
# The error with these nodes kept, as a multiple of the tolerance. Asking again must be free.
Excess: TypeAlias = Callable[[Names], float]


def pruned(groups: Sequence[Sequence[str]], excess: Excess) -> Names:
    """A group's nodes tend to be needed all or none. The least suspected come last."""
    group_of = {name: group for group in groups for name in group}
    last_seen: dict[str, float] = {}

    def sweep(kept: Names, parts: Sequence[Sequence[str]]) -> Names:
        """Tries to drop each part, from the end, in strides that grow while that succeeds."""
        end, stride = len(parts), 1
        while end:
            first = max(end - stride, 0)
            dropped = Names().union(*parts[first:end])
            found = excess(kept - dropped)
            if found <= 1:
                kept, end, stride = kept - dropped, first, stride * 2
            elif end - first > 1:
                stride = max((end - first) // 4, 1)
            else:
                last_seen.update(dict.fromkeys(dropped, found))
                end = first
        return kept

    kept = sweep(Names(group_of), groups)
    # Each drop voids all earlier trials, so the nodes likeliest to go are tried first.
    while True:
        for name in sorted(
            filter(kept.__contains__, reversed(group_of)), key=last_seen.__getitem__
        ):
            last_seen[name] = excess(kept - {name})
            if last_seen[name] <= 1:
                kept -= {name}
                kept = sweep(kept, [[other] for other in group_of[name] if other in kept])
                break
        else:
            return kept
