"""The Kernels protocol on the C++ extension."""

try:
    import fakelowp._native as _native  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"fakelowp's C++ extension cannot be loaded ({error}); reinstall fakelowp, run Python"
        " outside its source folder, or pass backend='reference'"
    ) from error

from fakelowp.kernels.native.kernels import (
    block_extrema,
    distance,
    dot,
    evaluate,
    instruction_set,
    integer_dot,
    num_threads,
    pack,
    pool_rows,
    quantize,
    reduce,
    round,
    set_num_threads,
)

__all__ = [
    "block_extrema",
    "distance",
    "dot",
    "evaluate",
    "instruction_set",
    "integer_dot",
    "num_threads",
    "pack",
    "pool_rows",
    "quantize",
    "reduce",
    "round",
    "set_num_threads",
]
