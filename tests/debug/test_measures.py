import numpy as np
import pytest

from fakelowp.debug.analysis.measures import distance

from support.models import normal

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("dtype", [np.float32, np.float64])  # In C++, and in NumPy.
@pytest.mark.parametrize("position", [0, 17, 300_002])
@pytest.mark.parametrize(
    ("found", "wanted", "expected"),
    [
        (-7, -9, (2, 9)),
        (NAN, NAN, (0, 1)),
        (-INF, -INF, (0, 1)),
        (NAN, 3, (INF, 3)),
        (3, NAN, (INF, 1)),
        (INF, -INF, (INF, 1)),
        (3, INF, (INF, 1)),
    ],
)
@np.errstate(invalid="ignore")
def test_one_element_decides_the_distance(found, wanted, expected, position, dtype, isa):
    x, y = np.tile(np.sign(normal(300_003)).astype(dtype), (2, 1))
    x[position], y[position] = found, wanted
    assert distance(x, y) == expected
