"""What a table of MUFU's coefficients is.

The unit cuts a function's domain into 64 or 128 segments, and has a row of three integers for
each. At the offset k into a segment it adds up a quadratic in integers, which `Quadratic`
describes. `kernels/reference/formulas/mufu.py` has the rest of its arithmetic.
"""

import hashlib
import reprlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fakelowp._types import Array

MufuOp = Literal["ex2", "rcp", "rsq", "sqrt", "lg2", "sin", "cos"]

COEFFICIENT_BITS = (27, 17, 11)
_STORED = np.dtype("<i4")


class Quadratic(NamedTuple):
    """S = weights · (c0, c1·k, c2·sq(k)) + bias, which stands for S / 2**fraction_bits.

    k has `offset_bits` bits, and sq(k) is about k² / 2**19 once k is widened to 17 bits.
    """

    rows: int
    offset_bits: int
    weights: tuple[int, int, int]
    bias: int
    fraction_bits: int


# The cosine uses the sine's rows.
QUADRATICS: Mapping[MufuOp, Quadratic] = {
    "ex2": Quadratic(64, 17, (1 << 13, 1, 1), 0x37E2, 38),
    "rcp": Quadratic(128, 16, (1 << 13, -1, 1), 0x67E7, 39),
    "rsq": Quadratic(128, 17, (1 << 14, -1, 4), 0xFFFF, 40),
    "sqrt": Quadratic(128, 17, (1 << 15, 1, -2), 0xFFFF, 40),
    "lg2": Quadratic(64, 17, (1 << 12, 1, -2), 0x4345, 38),
    "sin": Quadratic(64, 17, (1 << 12, 1, -1), 0, 37),
}


class MufuFunction(NamedTuple):
    """One instruction of the unit. Its rows are bytes, whose hash Python computes only once."""

    op: MufuOp
    packed_rows: bytes

    @property
    def rows(self) -> NDArray[np.int64]:
        return np.frombuffer(self.packed_rows, _STORED).reshape(-1, 3).astype(np.int64)


class MufuTable:
    """The rows of every function, from a mapping of its name to a list of [c0, c1, c2]."""

    def __init__(self, rows: object) -> None:
        names = ", ".join(QUADRATICS)
        if not isinstance(rows, Mapping):
            raise ValueError(f"it must have a list of rows for each of {names}")
        if missing := [op for op in QUADRATICS if op not in rows]:
            raise ValueError(f"it has no rows for {', '.join(missing)}")
        self._packed = {op: _checked(op, rows[op]).astype(_STORED).tobytes() for op in QUADRATICS}
        self.digest = hashlib.sha256(b"".join(self._packed.values())).hexdigest()

    def function(self, op: MufuOp) -> MufuFunction:
        return MufuFunction(op, self._packed["sin" if op == "cos" else op])

    def as_lists(self) -> dict[str, list[list[int]]]:
        return {op: self.function(op).rows.tolist() for op in QUADRATICS}


def true_values(op: MufuOp, position: Array) -> Array:
    """What the rows approximate. The whole part of `position` is a row's number."""
    t = position / QUADRATICS[op].rows
    significand = np.where(t < 0.5, 1 + 2 * t, 4 * t)  # A root's rows span two binades.
    values: dict[MufuOp, Array] = {
        "ex2": np.exp2(t),
        "rcp": 1 / (1 + t),
        "rsq": 1 / np.sqrt(significand),
        "sqrt": np.sqrt(significand),
        "lg2": np.log2(1 + t),
        "sin": np.sin(np.pi / 2 * t),
    }
    return values[op]


# The real unit is within 2**-21 of each function. A row that is not within this is damaged.
_LARGEST_ERROR = 2.0**-19


def _checked(op: MufuOp, rows: object) -> Array:
    quadratic = QUADRATICS[op]
    if not isinstance(rows, list) or len(rows) != quadratic.rows:
        found = f", not {len(rows)}" if isinstance(rows, list) else ""
        raise ValueError(f"{op} must have a list of {quadratic.rows} rows{found}")
    for number, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != 3 or any(type(c) is not int for c in row):
            raise ValueError(f"row {number} of {op} is not three integers: {reprlib.repr(row)}")
        for name, c, bits in zip(("c0", "c1", "c2"), row, COEFFICIENT_BITS, strict=True):
            if not 0 <= c < 1 << bits:
                raise ValueError(f"{name} in row {number} of {op} is not from 0 to 2**{bits} - 1")

    coefficients, along = np.array(rows), np.array([0, 0.5, 1])
    powers = np.array([np.ones(3), along * 2**quadratic.offset_bits, along**2 * 2**15])
    found_values = (coefficients * quadratic.weights) @ powers + quadratic.bias
    wanted = true_values(op, np.arange(quadratic.rows)[:, None] + along)
    errors = np.abs(found_values / 2**quadratic.fraction_bits - wanted).max(axis=1)
    if errors.max() > _LARGEST_ERROR:
        worst = errors.argmax()
        raise ValueError(f"row {worst} of {op} is off the function by {errors[worst]:.1e}")
    return coefficients
