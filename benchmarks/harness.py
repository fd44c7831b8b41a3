"""Times work beside its peer."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SECONDS_PER_ROW = 0.5


class Race(NamedTuple):
    name: str
    ours: Callable[[], object]
    peer_name: str
    peer: Callable[[], object]
    timed: bool = True  # Otherwise each side returns its own figure.
    rounds: int = 5  # At least.


def measure(race: Race) -> tuple[float, float]:
    """Median milliseconds of each. They take turns, so that both meet the same machine."""
    figures = race.ours(), race.peer()
    if not race.timed:
        return figures
    del figures
    race.ours(), race.peer()  # A session makes its plan in the second run.
    rounds: list[tuple[float, float]] = []
    deadline = time.perf_counter() + SECONDS_PER_ROW
    while len(rounds) < race.rounds or time.perf_counter() < deadline:
        rounds.append((_seconds(race.ours), _seconds(race.peer)))
    ours, peer = zip(*rounds, strict=True)
    return 1e3 * statistics.median(ours), 1e3 * statistics.median(peer)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
