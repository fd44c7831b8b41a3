"""The table of a simulated special-function unit, worked out from its outputs."""

import numpy as np
import pytest

from fakelowp.arithmetic.devices.mufu.table import MufuTable
from fakelowp.errors import MufuTableError
from fakelowp.testing.capture.mufu_fit import fit_table

from support.mufu import floats, simulated_unit, synthetic_table


def test_it_finds_nvidias_table(real_mufu):
    """Equal rows are equivalent on all their inputs."""
    assert fit_table(simulated_unit(real_mufu)).as_lists() == real_mufu.as_lists()


def test_it_finds_rows_that_are_not_the_best_for_the_function(rng):
    rows = {
        op: np.abs(np.add(its, rng.integers(-1, 2, (len(its), 3)))).tolist()
        for op, its in synthetic_table().as_lists().items()
    }
    assert fit_table(simulated_unit(MufuTable(rows))).as_lists() == rows


def test_one_wrong_output_in_eight_million_is_noticed():
    unit = simulated_unit(synthetic_table())

    def flawed(op, x):
        return floats(unit(op, x).view(np.uint32) ^ ((x == 0.5) & (op == "ex2")))

    with pytest.raises(MufuTableError, match=r"in row 32 of ex2 the unit gives 0x1.6a09"):
        fit_table(flawed)


@pytest.mark.parametrize(
    ("unit", "message"),
    [
        (lambda op, x: np.exp2(x), "no three integers give the unit's outputs in row 0 of ex2"),
        (lambda op, x: x * np.nan, "ex2 gives values far from"),
    ],
)
def test_a_unit_of_another_design_gets_no_table(unit, message):
    with pytest.raises(MufuTableError, match=message):
        fit_table(unit)
