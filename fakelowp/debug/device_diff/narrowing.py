"""Narrows a set of nodes that differs down to a few that still do.

Each trial compiles and runs nodes on the device, so trials have to be few and small. The search
finds the shortest start of the list that differs, and keeps its last node. It then goes through the
nodes before that one, nearest first, in the same way, until those that it has kept differ by
themselves. Lengths double before they are bisected, so a fused pair early in a large region never
costs a run of all of it.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

_Node = TypeVar("_Node")


def smallest_group(nodes: Sequence[_Node], differs: Callable[[list[_Node]], bool]) -> list[_Node]:
    """`nodes` differ together. So does the result, and no longer if any one node is left out."""
    kept: list[_Node] = []
    candidates = list(nodes)
    while candidates and not (kept and differs(kept)):
        length = _shortest_start(candidates, kept, differs)
        kept.append(candidates[length - 1])
        candidates = candidates[: length - 1][:: -1 if len(kept) == 1 else 1]
    # More nodes can also hide a difference, so the search may have kept one in vain.
    for node in list(kept) if len(kept) > 2 else ():
        rest = [other for other in kept if other is not node]
        kept = rest if differs(rest) else kept
    return kept


def _shortest_start(
    candidates: list[_Node], kept: list[_Node], differs: Callable[[list[_Node]], bool]
) -> int:
    too_short, enough = 0, 1
    while enough < len(candidates) and not differs([*kept, *candidates[:enough]]):
        too_short, enough = enough, min(2 * enough, len(candidates))
    while enough - too_short > 1:
        middle = (too_short + enough) // 2
        if differs([*kept, *candidates[:middle]]):
            enough = middle
        else:
            too_short = middle
    return enough
