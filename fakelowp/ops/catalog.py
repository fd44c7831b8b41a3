"""Finding operators. Importing this module registers every family."""

from typing import Any

import numpy as np

from fakelowp.kernels.protocol import Array
from fakelowp.ops import extensions, nnpi, standard  # noqa: F401
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import DOMAIN, REGISTERED, Operator

OPERATORS = REGISTERED


def find_operator(domain: str, name: str, opset: int | None = None) -> Operator | None:
    """The newest definition that `opset` has."""
    versions = OPERATORS.get((domain, name), [])
    usable = [entry for entry in versions if opset is None or entry.since <= opset]
    return max(usable, key=lambda entry: entry.since, default=None)


def domain_of(name: str) -> str:
    """No name occurs in both domains."""
    return DOMAIN if (DOMAIN, name) in OPERATORS else ""


def call(on: Machine, name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[Array]:
    """Runs the newest definition of an operator, outside any graph."""
    operator = max(OPERATORS[domain_of(name), name], key=lambda entry: entry.since)
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    given = {key: value for key, value in attributes.items() if value is not None}
    return operator.bind(on, given, outputs)(*arrays)
