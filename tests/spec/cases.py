"""Inputs, and the table of oracles with their cases.

A float64 input stands for data: the graph gets it in the dtype that the `Arithmetic` declares. Any
other input keeps its dtype. No data is rounded beforehand to a profile's formats.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

OPSET = 25
DOMAIN = "ai.fakelowp"


class Case:
    """One node. None is an absent input, and a Python number or list becomes an array."""

    def __init__(self, *inputs, outputs=1, opset=OPSET, **attributes):
        self.inputs = [None if x is None else np.asarray(x) for x in inputs]
        self.outputs, self.opset, self.attributes = outputs, opset, attributes


@dataclass(frozen=True)
class Oracle:
    operator: str
    domain: str
    function: Callable
    cases: tuple[Case, ...]


ORACLES: dict[str, list[Oracle]] = {}


def oracle(operator, *cases, domain=""):
    """Registers the decorated function as what `operator` must give for `cases`."""

    def register(function):
        ORACLES.setdefault(operator, []).append(Oracle(operator, domain, function, cases))
        return function

    return register


def _generator(shape, seed):
    # Each tensor has its own stream, so that a new case changes no other.
    return np.random.default_rng([seed, len(shape), *shape])


def normal(*shape, seed=0):
    return _generator(shape, seed).standard_normal(shape)


def uniform(low, high, *shape, seed=0):
    return _generator(shape, seed).uniform(low, high, shape)


def integers(low, high, *shape, dtype=np.int64, seed=0):
    """Both ends are included."""
    return _generator(shape, seed).integers(low, high, shape, endpoint=True).astype(dtype)


def booleans(*shape, seed=0):
    return integers(0, 1, *shape, dtype=bool, seed=seed)


def planted(x, *values):
    """`x` with some of its elements, spread evenly, replaced by `values`."""
    x = x.copy()
    x.flat[np.linspace(0, x.size - 1, len(values), dtype=int)] = values
    return x


# It rounds up to e4m3, but down if it passes through bf16 first.
ABOVE_A_TIE = 1 + 2**-4 + 2**-13

_TIES_OF_FORMATS = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-4, 1 + 3 * 2**-4]
_TIES_OF_INTEGERS = [0.5, 1.5, 2.5, 2.5001]
_NEAR_UNDERFLOW = [1e-40, 2e-8, 3e-6, 9e-4, 5e-3]
_NEAR_OVERFLOW = [460, 470, 65519, 65520, 3.4e38]
_MAGNITUDES = [0, 1, np.inf, *_TIES_OF_FORMATS, *_TIES_OF_INTEGERS, *_NEAR_UNDERFLOW]
EDGES = np.array(
    [np.nan, *(sign * x for x in _MAGNITUDES + _NEAR_OVERFLOW for sign in (1.0, -1.0))]
)
LINE = np.concatenate([EDGES, 2 * normal(200)])

# A column and a row, which broadcast to all pairs. 1.0001 equals 1 in every narrow format.
_FEW = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1.0001, -2.7, 3e-6, 300, 7e4, -3.4e38])
ALL_PAIRS = _FEW[:, None], _FEW
