"""NNPI's own definitions of operators. Its clamp flag is the profile's `saturate`."""

from fakelowp.ops.core.implementations.operators import require_storage
from fakelowp.ops.devices.nnpi import dense, int8, normalization, tables

__all__ = ["dense", "int8", "normalization", "tables"]

require_storage("nnpi", "fp16")
