"""Tools for testing numerics: assertions, error bounds, hypothesis strategies and golden files."""

from importlib import import_module
from typing import TYPE_CHECKING

from fakelowp.testing.compare.assertions import assert_close, assert_same_bits, assert_within
from fakelowp.testing.compare.bounds import Bound, matmul_bound, sum_bound

if TYPE_CHECKING:
    from fakelowp.testing.golden import Golden, GoldenFileError

__all__ = [
    "Bound",
    "Golden",
    "GoldenFileError",
    "assert_close",
    "assert_same_bits",
    "assert_within",
    "matmul_bound",
    "sum_bound",
]


def __getattr__(name: str) -> object:
    if name in ("Golden", "GoldenFileError"):  # They need onnx, which is slow to import.
        return getattr(import_module(f"{__name__}.golden"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
