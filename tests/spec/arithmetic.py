"""The rules of a profile, from docs/arithmetic.md, and the profiles that the oracles run under."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import fakelowp as fl
from spec.scalars import ZERO, each, f32, fma, round_to_odd

WIDEST_SATURATING_OPERAND_BITS = 8


class Constant(np.ndarray):
    """An input that the graph holds as an initializer."""


def cast(x, dtype):
    """The nearest values of `dtype`, ties to even, as float32."""
    return np.asarray(x, np.float32).astype(dtype).astype(np.float32)


def saturate(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(np.asarray(x, np.float32), -largest, largest)


def is_float(x):
    return x.dtype.kind not in "biu"


@dataclass(frozen=True)
class Arithmetic:
    """A profile, and what it promises, stated again without asking fakelowp."""

    profile: str | fl.Profile
    storage: type
    operands: type
    # The dtype in which the graph declares its data.
    declared: type = np.float32

    def __str__(self):
        return f"{self.profile}-{np.dtype(self.declared)}"

    def read(self, x):
        """An input, as an operator that computes sees it. An absent one stays None."""
        if x is None or not is_float(x):
            return x
        return cast(_saturate_if_constant(x, self.storage), self.storage)

    def move(self, x):
        """An input, as an operator that only moves data sees it."""
        if not is_float(x):
            return x
        return np.asarray(_saturate_if_constant(x, self.storage), x.dtype)

    def operand(self, x):
        """An input of the dot-product unit, which does not pass through storage."""
        if ml_dtypes.finfo(self.operands).bits <= WIDEST_SATURATING_OPERAND_BITS:
            x = saturate(x, self.operands)
        return cast(_saturate_if_constant(x, self.operands), self.operands)

    def dot(self, left, right):
        """The unit, on two sequences of operands."""
        total = ZERO
        for a, b in zip(left, right, strict=True):
            total = fma(a, b, total)
        return total

    def write(self, y, dtype=None):
        """An output, as the graph holds it. `dtype` is for one that is not typed like the data."""
        if not is_float(y := np.asarray(y)):
            return y
        assert y.dtype == np.float32, "the oracle left float32 by accident"
        return cast(y, self.storage).astype(dtype or self.declared)

    def write_float64(self, y):
        """Rounds once, which ml_dtypes' casts from float64 do not promise."""
        if self.storage == np.float32:
            return self.write(y.astype(np.float32))
        return self.write(each(lambda y: round_to_odd(f32(y), y - float(f32(y))), y))


def _saturate_if_constant(x, dtype):
    return np.where(np.isfinite(x), saturate(x, dtype), x) if isinstance(x, Constant) else x


ARITHMETICS = [
    # Without a narrow store to hide them, faults of order and of formula show.
    Arithmetic("fp32", storage=np.float32, operands=np.float32),
    Arithmetic("fp16-acc32", storage=np.float16, operands=np.float16),
    Arithmetic("bf16-acc32", storage=bfloat16, operands=bfloat16),
    Arithmetic(
        fl.Profile("e4m3", "e4m3", fl.Chain("e4m3")),
        storage=float8_e4m3fn,
        operands=float8_e4m3fn,
    ),
    # Only here can a rounding to storage be told from one to the unit's input format.
    Arithmetic(
        fl.Profile("e4m3-into-bf16", "bf16", fl.Chain("e4m3")),
        storage=bfloat16,
        operands=float8_e4m3fn,
    ),
]
