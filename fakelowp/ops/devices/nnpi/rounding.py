"""NNPI's multiply-add, which docs/nnpi.md calls `mac`."""

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP16, Format
from fakelowp.ops.core.formulas import Operand, Term

# fp16's precision and subnormals, with room for any product of two fp16 values.
_WITHOUT_OVERFLOW = Conversion(Format(7, FP16.mantissa_bits, bias=FP16.bias))

# float32's last place in a value this much smaller is float64's in the value itself.
_FLOAT64_PLACES = 2.0**-29
# Below this factor, no product with an fp16 value hides the smallest fp16 addend in float64.
_SMALLEST_HIDING_FACTOR = 2.0**13


def multiply_add(a: Term, b: Operand, c: Operand, via_float64: bool = False) -> Term:
    """a * b + c in fp16's precision. It never overflows, and never gives -0.

    The emulator rounds to float64 on the way, so an addend that is lost there breaks no tie. That
    shows only in results of 2^29 and more. `via_float64` is for fp16 operands whose result may be
    so large, and is not about to be clamped.
    """
    if via_float64:
        scaled = a * b * _FLOAT64_PLACES
        c = a.ctx.float32(0).where((scaled + c).equals(scaled), c)
    return a.fma(b, c, to=_WITHOUT_OVERFLOW) + 0


def may_lose_addend(factor: Array) -> bool:
    """Whether a product with it needs `via_float64`. The values of a traced array are unknown."""
    return not isinstance(factor, np.ndarray) or bool(
        (abs(factor) >= _SMALLEST_HIDING_FACTOR).any()
    )
