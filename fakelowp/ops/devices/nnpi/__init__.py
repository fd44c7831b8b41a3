"""NNPI's own definitions of operators. Its clamp flag is the profile's `saturate`."""

from fakelowp.ops import standard  # noqa: F401
from fakelowp.ops.custom import operators  # noqa: F401
from fakelowp.ops.devices.nnpi import dense, int8, normalization

__all__ = ["dense", "int8", "normalization"]
