"""Works out the table of NVIDIA's special-function unit from the unit's outputs.

An output is a row's integer sum, truncated to 24 bits, so it confines that sum to an interval. The
sum is linear in the row's three coefficients. Least squares through the middles of a few thousand
intervals gives c1 and c2 to a fraction of a unit. Of the integers around those, the right ones
leave room for a c0 that puts every sum inside its interval.

The fit sees a sample of each row. The finished table must then give the unit's bits at every
position of every row, 67 million in all, so a unit that works otherwise gets no table.
"""

import itertools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.devices.mufu.table import QUADRATICS, MufuOp, MufuTable
from fakelowp.errors import MufuTableError
from fakelowp.kernels import get_kernels
from fakelowp.kernels.formulas import Formula, Instruction
from fakelowp.kernels.reference.formulas.mufu import factors

# PTX's `<op>.approx.ftz.f32`, whose sine takes radians.
PtxUnit: TypeAlias = Callable[[MufuOp, Floats], Floats]

_SAMPLES_PER_ROW = 4096
_CHECKED_AT_ONCE = 1 << 20
_NEIGHBOURS = sorted(itertools.product(range(-1, 2), range(-2, 3)), key=lambda d: np.hypot(*d))
_NARROWEST_INTERVAL = 4  # The logarithm drops two bits of its sum, however small that is.
_BITS_OF_ONE = 0x3F800000
_TURNS_PER_RADIAN = float(np.uint32(0x3E22F983).view(np.float32))


def fit_table(unit: PtxUnit) -> MufuTable:
    """Raises `MufuTableError` if no table gives the unit's outputs."""
    rows = {op: _fit_rows(unit, op) for op in QUADRATICS}
    try:
        table = MufuTable(rows)
    except ValueError as error:
        raise MufuTableError(f"the table that fits the unit is not usable: {error}") from None
    for op in QUADRATICS:
        _check_every_position(unit, table, op)
    return table


def _operands(op: MufuOp, positions: Array) -> Floats:
    """What the bare instruction reduces to these positions, each a row and an offset into it."""
    if op == "ex2":
        return positions.astype(np.float32) * np.float32(2**-23)
    if op == "sin":
        # Midway between two positions, so that the way through radians ends in the same one.
        return (positions.astype(np.float32) + np.float32(0.5)) * np.float32(2**-25)
    return (positions + _BITS_OF_ONE).astype(np.uint32, copy=False).view(np.float32)


def _measure(unit: PtxUnit, op: MufuOp, x: Floats) -> Floats:
    if op == "sin":
        x = (x.astype(np.float64) / _TURNS_PER_RADIAN).astype(np.float32)
    return unit(op, x)


def _fit_rows(unit: PtxUnit, op: MufuOp) -> list[list[int]]:
    count, offset_bits, _, bias, fraction_bits = QUADRATICS[op]
    # Not the offset 0, where two functions bypass the table to be exact at 1.
    offsets = np.random.default_rng(0).integers(1, 1 << offset_bits, _SAMPLES_PER_ROW)
    positions = (np.arange(count)[:, None] << offset_bits) + offsets
    y = _measure(unit, op, _operands(op, positions.ravel())).reshape(positions.shape)
    if not (np.abs(y) <= 2).all():
        raise MufuTableError(f"the unit's {op} gives values far from the function's")

    # Each sum, less its bias, is at least `low` and less than `high`. Doubles hold them exactly.
    low = y.astype(np.float64) * 2.0**fraction_bits - bias
    high = low + np.maximum(np.spacing(y) * 2.0**fraction_bits, _NARROWEST_INTERVAL)
    f0, f1, f2 = factors(op, offsets)
    design = np.column_stack([np.full(len(offsets), f0), f1, f2]).astype(np.float64)
    estimates = np.linalg.lstsq(design, ((low + high) / 2).T)[0].T

    def exact_row(number: int) -> list[int]:
        for step in _NEIGHBOURS:
            c1, c2 = np.rint(estimates[number, 1:]) + step
            rest = c1 * f1 + c2 * f2
            c0 = np.ceil((low[number] - rest).max() / f0)
            if c0 * f0 < (high[number] - rest).min():
                return [int(c0), int(c1), int(c2)]
        raise MufuTableError(f"no three integers give the unit's outputs in row {number} of {op}")

    return [exact_row(number) for number in range(count)]


def _check_every_position(unit: PtxUnit, table: MufuTable, op: MufuOp) -> None:
    formula = Formula((Instruction("load", 0), Instruction("mufu", table.function(op), (0,))), (1,))
    quadratic = QUADRATICS[op]
    for first in range(0, quadratic.rows << quadratic.offset_bits, _CHECKED_AT_ONCE):
        x = _operands(op, np.arange(first, first + _CHECKED_AT_ONCE, dtype=np.uint32))
        (modelled,) = get_kernels("native").evaluate(formula, [x])
        measured = _measure(unit, op, x)
        for i in np.flatnonzero(modelled.view(np.uint32) != measured.view(np.uint32))[:1]:
            raise MufuTableError(
                f"in row {(first + i) >> quadratic.offset_bits} of {op} the unit gives"
                f" {float(measured[i]).hex()} where the table gives {float(modelled[i]).hex()}"
            )
