"""Operators: the functions on plain arrays, and the registry that graphs run on."""

from fakelowp.ops.functions import matmul, round

__all__ = ["matmul", "round"]
