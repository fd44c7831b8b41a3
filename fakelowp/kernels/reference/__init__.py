"""The Kernels protocol in plain NumPy: the definition of every result."""

from fakelowp.kernels.reference.dot import dot, pack
from fakelowp.kernels.reference.elementwise import binary, reduce, softmax, unary
from fakelowp.kernels.reference.rounding import round

__all__ = ["binary", "dot", "pack", "reduce", "round", "softmax", "unary"]
