"""Finding operators. Importing this module registers every family."""

from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.ops import standard  # noqa: F401
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import DOMAIN, REGISTERED, Operator
from fakelowp.ops.custom import operators  # noqa: F401
from fakelowp.ops.devices import nnpi  # noqa: F401

OPERATORS = REGISTERED


def find_operator(domain: str, name: str, opset: int | None = None) -> Operator | None:
    """The newest definition that `opset` has."""
    versions = OPERATORS.get((domain, name), [])
    usable = [entry for entry in versions if opset is None or entry.since <= opset]
    return max(usable, key=lambda entry: entry.since, default=None)


def domain_of(name: str) -> str:
    """No name occurs in both domains."""
    return DOMAIN if (DOMAIN, name) in OPERATORS else ""


def call(ctx: Context, name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[Array]:
    """Runs the newest definition of an operator, outside any graph."""
    operator = max(OPERATORS[domain_of(name), name], key=lambda entry: entry.since)
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    given = {key: value for key, value in attributes.items() if value is not None}
    return operator.bind(ctx, given, outputs)(*arrays)
