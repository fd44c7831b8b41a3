"""The partitioner's core, for any front end's operators."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import TypeVar

_Place = TypeVar("_Place", bound=Hashable)


def waves(
    places: Sequence[_Place | None], needs: Sequence[Collection[int]]
) -> Iterator[tuple[_Place | None, list[int]]]:
    """Groups operators by place, in an order in which they can run. None is the host.

    Work goes in waves: all that the host can do, then all that one other place can. A wave needs
    only earlier ones, so there is no cycle, and it ends only where it has to wait for another.
    """
    readers: dict[int, list[int]] = defaultdict(list)
    ready: dict[_Place | None, list[int]] = defaultdict(list)
    waiting = [len(producers) for producers in needs]
    for index, producers in enumerate(needs):
        for producer in producers:
            readers[producer].append(index)
        if not producers:
            ready[places[index]].append(index)

    while candidates := [place for place, queue in ready.items() if queue]:
        place = min(candidates, key=lambda p: -1 if p is None else ready[p][0])
        wave = []
        while ready[place]:
            wave.append(heapq.heappop(ready[place]))
            for index in readers[wave[-1]]:
                waiting[index] -= 1
                if not waiting[index]:
                    heapq.heappush(ready[places[index]], index)
        yield place, wave
