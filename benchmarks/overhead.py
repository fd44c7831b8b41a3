"""What does not depend on the size of the work."""

import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import fakelowp as fl
from benchmarks.harness import Race, normal

START_UP = """
import atexit, time
start = time.perf_counter()
import numpy, ml_dtypes
middle = time.perf_counter()
atexit.register(lambda: print(middle - start, time.perf_counter() - middle))
"""
STATEMENTS = {
    "import fakelowp": "import fakelowp",
    "fakelowp --help": "import fakelowp.cli; fakelowp.cli.main(['--help'])",
}


def microseconds(function: Callable[..., object]) -> float:
    call = partial(function, normal(8, 8), normal(8, 8))
    return 1e3 * statistics.median(timeit.repeat(call, number=1000, repeat=21))


def start_up(statement: str, part: int) -> float:
    """Milliseconds in a fresh process: for NumPy and ml_dtypes (-2), or after them (-1)."""
    command = [sys.executable, "-P", "-c", START_UP + statement]
    # An installed package has its bytecode, so the first run may write that of a checkout.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    runs = (subprocess.check_output(command, env=environment).split()[part] for _ in range(5))
    return 1e3 * statistics.median(map(float, runs))


def races() -> Iterator[Race]:
    ours, peer = partial(microseconds, fl.matmul), partial(microseconds, np.matmul)
    yield Race("8x8 fl.matmul, in µs", ours, "NumPy float32", peer, timed=False)
    for name, statement in STATEMENTS.items():
        ours, peer = partial(start_up, statement, -1), partial(start_up, statement, -2)
        yield Race(name, ours, "importing NumPy, ml_dtypes", peer, timed=False)
