"""The Kernels protocol in plain NumPy: the definition of every result."""

from fakelowp.kernels.reference.embedding import pool_rows
from fakelowp.kernels.reference.formulas.elementwise import evaluate, reduce
from fakelowp.kernels.reference.products.dot import dot, integer_dot, pack
from fakelowp.kernels.reference.quantization import block_extrema, quantize
from fakelowp.kernels.reference.rounding import round

__all__ = [
    "block_extrema",
    "dot",
    "evaluate",
    "integer_dot",
    "pack",
    "pool_rows",
    "quantize",
    "reduce",
    "round",
]
