"""NNPI's own definitions of operators. Its clamp flag is the profile's `saturate`."""

from fakelowp.ops import extensions, standard  # noqa: F401  (the operators that these vary)
from fakelowp.ops.nnpi import dense, int8, normalization

__all__ = ["dense", "int8", "normalization"]
