"""Tools for testing numerics: comparisons, generated cases and backend verification."""

from fakelowp.testing.assertions import assert_close, assert_same_bits

__all__ = ["assert_close", "assert_same_bits"]
