"""The suites, and the Markdown table that each prints."""

from collections.abc import Iterable

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

import fakelowp as fl
from benchmarks import (
    arithmetic,
    c_library,
    eager,
    functions,
    matrix_units,
    models,
    modules,
    nnpi,
    nodes,
    orders,
    overhead,
    quantization,
    scans,
    torch_cuda,
    tuning,
)
from benchmarks.harness import Race, measure
from fakelowp import _native

SUITES = {
    "matmul": arithmetic.matmul,
    "decoding": arithmetic.decoding,
    "overhead": overhead.races,
    "round": arithmetic.rounding,
    "threads": arithmetic.threads,
    "nnpi": nnpi.races,
    "units": matrix_units.races,
    "quantize": quantization.races,
    "orders": orders.races,
    "nodes": nodes.races,
    "scans": scans.races,
    "functions": functions.races,
    "models": models.races,
    "eager": eager.races,
    "torch-cuda": torch_cuda.races,
    "modules": modules.races,
    "tune": tuning.races,
    "c": c_library.races,
}


def figure(x: float) -> str:
    return f"{x:.0f}" if x >= 100 else f"{x:.3g}"


def row(race: Race) -> str:
    ours, peer = measure(race)
    cells = race.name, figure(ours), race.peer_name, figure(peer), f"{ours / peer:.3g}"
    return f"| {' | '.join(cells)} |"


def print_tables(names: Iterable[str], only: str, instruction_set: str | None) -> None:
    _native.set_instruction_set(instruction_set or _native.instruction_set())
    fl.set_num_threads(1)
    threadpool_limits(1)
    blas = next(pool for pool in threadpool_info() if pool["user_api"] == "blas")
    print(
        f"fakelowp {fl.__version__} ({_native.instruction_set()}); NumPy {np.__version__} with"
        f" {blas['internal_api']} {blas['version']} ({blas.get('architecture')}); one thread"
    )
    for name in names:
        print(f"\n| {name} | ms | Peer | ms | Ratio |\n|---|--:|---|--:|--:|")
        for race in SUITES[name]():
            if only in race.name:
                print(row(race), flush=True)
