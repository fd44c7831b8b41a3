"""Finding operators. Importing this module registers every family."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.per_node.selectors import (
    MATRIX_PRODUCTS,
    WEIGHT_SIDES,
    NodeLabels,
    layout_of,
)
from fakelowp.arithmetic.profiles import Profile
from fakelowp.kernels.protocol import Kernels, Packed
from fakelowp.ops import contrib, standard  # noqa: F401
from fakelowp.ops.core.binding import ROUNDS_EVERYWHERE, Binding, Unrounded
from fakelowp.ops.core.implementations.checks import check_names
from fakelowp.ops.core.registry import REGISTERED, Attributes, Operator, definitions_of
from fakelowp.ops.custom import low_bit_weights, operators, scaled_product  # noqa: F401

OPERATORS = REGISTERED


def find_operator(domain: str, name: str, opset: int | None = None) -> Operator | None:
    """The newest definition that `opset` has."""
    versions = OPERATORS.get((domain, name), [])
    usable = [entry for entry in versions if opset is None or entry.since <= opset]
    return max(usable, key=lambda entry: entry.since, default=None)


def domain_of(name: str) -> str:
    return next((entry.domain for entry in definitions_of(name)), "")


def newest_operator(name: str) -> Operator:
    return max(definitions_of(name), key=lambda entry: entry.since)


def call(
    kernels: Kernels,
    profile: Profile,
    labels: NodeLabels,
    inputs: Sequence[Any],
    attributes: Attributes,
    outputs: int = 1,
    unrounded: Unrounded = ROUNDS_EVERYWHERE,
) -> list[Array]:
    """Runs the newest definition of the operator `labels.op_type`, outside any graph."""
    operator = newest_operator(labels.op_type)
    arrays = [x if x is None or isinstance(x, Packed) else np.asarray(x) for x in inputs]
    dtypes = [None if x is None else x.dtype for x in arrays]
    given = {key: value for key, value in attributes.items() if value is not None}
    if operator.name in MATRIX_PRODUCTS and not labels.layout:
        labels = labels._replace(layout=layout_of(given.get("transA"), given.get("transB")))
    labels = labels._replace(weight=WEIGHT_SIDES.get(operator.name))
    check_names(profile)
    own = profile.for_node(labels)
    return Binding(operator, given, outputs, kernels, own, dtypes, unrounded, labels)(*arrays)
