"""Einsum, as matrix products from left to right."""

import math
import string

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.arithmetic.formats import is_float
from fakelowp.ops.core.checks import check_same_dtype
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.registry import operator

_MOST_OPERANDS = 32


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of the inputs and the output, with the ellipsis spelled out."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ValueError(f"the equation {equation!r} is for {len(terms)} inputs")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [
        rank - len(term) + 3 if "..." in term else 0
        for term, rank in zip(terms, ranks, strict=True)
    ]
    batch = spare[: max(hidden)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    spelled = [
        term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, hidden, strict=True)
    ]
    return spelled, output.replace("...", batch)


def _arranged(x: Array, labels: str, wanted: str) -> Array:
    """A view with the axes `wanted`: repeated labels give the diagonal, and new ones extent 1."""
    present = "".join(label for label in wanted if label in labels)
    view = np.einsum(f"{labels}->{present}", x)
    return np.expand_dims(view, [i for i, label in enumerate(wanted) if label not in labels])


def _contract(
    ctx: Context, a: Array, left: str, b: Array, right: str, needed: str, last: bool
) -> tuple[Array, str]:
    """k runs over the summed labels in the order in which they first appear."""
    labels = dict.fromkeys(left + right)
    summed = "".join(label for label in labels if label not in needed)
    batch, rows, columns = (
        "".join(c for c in labels if c in needed and (c in left, c in right) == sides)
        for sides in ((True, True), (True, False), (False, True))
    )
    a, b = _arranged(a, left, batch + rows + summed), _arranged(b, right, batch + summed + columns)
    first, end = len(batch), len(batch) + len(summed)
    m, n = a.shape[first : first + len(rows)], b.shape[end:]
    k = np.broadcast_shapes(a.shape[first + len(rows) :], b.shape[first:end])
    a = np.broadcast_to(a, (*a.shape[:first], *m, *k)).reshape(
        *a.shape[:first], math.prod(m), math.prod(k)
    )
    b = np.broadcast_to(b, (*b.shape[:first], *k, *n)).reshape(
        *b.shape[:first], math.prod(k), math.prod(n)
    )
    y = ctx.matmul(a, b, None if last else TO_FP32)
    return y.reshape((*y.shape[:first], *m, *n)), batch + rows + columns


@operator("Einsum", operands=range(_MOST_OPERANDS), order="other")
def einsum(ctx: Context, *inputs: Array, equation: str) -> Array:
    check_same_dtype(*inputs)
    terms, output = _labels(equation, [x.ndim for x in inputs])
    if not is_float(inputs[0].dtype):
        return np.asarray(np.einsum(f"{','.join(terms)}->{output}", *inputs))
    y, labels = inputs[0], terms[0]
    for i in range(1, len(inputs)):
        y, labels = _contract(
            ctx,
            y,
            labels,
            inputs[i],
            terms[i],
            output + "".join(terms[i + 1 :]),
            i == len(inputs) - 1,
        )
    summed = "".join(dict.fromkeys(label for label in labels if label not in output))
    y = _arranged(y, labels, output + summed)
    if not summed:
        return y
    axes = range(len(output), y.ndim)
    return ctx.write(ctx.read(ctx.widen(y)).reduce("sum", axes)).squeeze(tuple(axes))
