"""Matrix products."""

import numpy as np

from spec.cases import ABOVE_A_TIE, Case, normal, oracle, planted
from spec.scalars import ONE, each, tabulate

A, B = normal(4, 19), normal(19, 5)
# The first three are beyond the range of e4m3, of fp16 and of bf16.
EXTREMES = 500, -7e4, 3.4e38, ABOVE_A_TIE, np.inf, 1e-7
EXTREME_PAIR = planted(normal(7, 3), *EXTREMES), planted(normal(3, 7) / 9, *EXTREMES)
TF32_TIES = planted(normal(4, 19), 1 + 2**-11, -1 - 2**-11, 1 + 3 * 2**-11)


def matrix_product(arithmetic, a, b):
    """The unit's float32 sums, for stacks of matrices of operands."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = np.broadcast_to(a, batch + a.shape[-2:]), np.broadcast_to(b, batch + b.shape[-2:])

    def element(*index):
        *stack, row, column = index
        return arithmetic.dot(a[*stack, row, :], b[*stack, :, column])

    return tabulate((*batch, a.shape[-2], b.shape[-1]), element)


@oracle(
    "MatMul",
    Case(A, B),
    Case(normal(2, 1, 3, 7), normal(3, 7, 2)),
    Case(normal(19), B),
    Case(A, normal(19)),
    Case(*EXTREME_PAIR),
    Case(TF32_TIES, TF32_TIES.T),
    Case([[-0.0, 0.0]], [[1.0], [-1.0]]),
)
def matmul(arithmetic, a, b):
    a, b = arithmetic.operand(a), arithmetic.operand(b)
    y = matrix_product(arithmetic, a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None])
    added_axes = tuple(axis for axis, x in [(-2, a), (-1, b)] if x.ndim == 1)
    return arithmetic.write(y.squeeze(added_axes))


@oracle(
    "Gemm",
    Case(A, B),
    Case(A, B, normal(5)),
    Case(A, B, alpha=0.37),
    Case(A, B, normal(4, 5), alpha=0.37, beta=-1.3),
    Case(A.T, B.T, normal(4, 1), transA=1, transB=1, beta=0.7),
    Case(A, B, planted(normal(5), np.nan, np.inf), beta=0.0),
    Case(*EXTREME_PAIR, planted(normal(7), -1e5), alpha=0.01),
)
def gemm(arithmetic, a, b, c=None, *, alpha=ONE, beta=ONE, transA=0, transB=0):
    a, b = arithmetic.operand(a), arithmetic.operand(b)
    sums = matrix_product(arithmetic, a.T if transA else a, b.T if transB else b)
    if c is None or beta == 0:
        return arithmetic.write(each(lambda total: alpha * total, sums))
    return arithmetic.write(
        each(lambda total, c: alpha * total + beta * c, sums, arithmetic.read(c))
    )


def contract(combine, terms, kept, sizes):
    """Gives `combine` one line of each (labels, tensor) term, running over the labels not kept."""
    summed = [label for label in dict.fromkeys("".join(t for t, _ in terms)) if label not in kept]

    def element(*index):
        points = [
            dict(zip([*kept, *summed], index + k, strict=True))
            for k in np.ndindex(*(sizes[label] for label in summed))
        ]
        return combine(*([x[*map(at.get, labels)] for at in points] for labels, x in terms))

    return tabulate([sizes[label] for label in kept], element)


@oracle(
    "Einsum",
    Case(A, B, equation="ik,kj->ij"),
    Case(*EXTREME_PAIR, equation="ik,kj->ji"),
    Case(normal(2, 3, 7), normal(2, 4, 7), equation="bqd,bkd->bqk"),
    Case(normal(3, 4, 5), normal(5, 2, 4), equation="iqp,pjq->ij"),
    Case(normal(5), normal(4), equation="i,j->ij"),
    Case(normal(3, 4, 5), normal(4, 2), equation="ikl,kj->ij"),
    Case(normal(3, 4), normal(4, 2, 5), equation="ik,kjl->ij"),
    # Enough intermediates for some to round differently to e4m3 by way of bf16.
    Case(normal(9, 4), normal(4, 16), normal(16, 2), equation="ij,jk,kl->il"),
    Case(normal(3, 4), normal(4), normal(4, 2), equation="ij,j,jk->ik"),
    Case(normal(3, 4, 5), equation="ijk->j"),
    Case(normal(5, 5), equation="ii->"),
    Case(normal(3, 4), equation="ij->ji"),
)
def einsum(arithmetic, *inputs, equation):
    left_side, output = equation.split("->")
    terms = list(zip(left_side.split(","), inputs, strict=True))
    sizes = {label: n for labels, x in terms for label, n in zip(labels, x.shape, strict=True)}
    (labels, y), *later = terms
    if not later and set(labels) == set(output):
        return contract(lambda line: line[0], [(labels, y)], output, sizes)
    if not later:
        sums = contract(arithmetic.add_up, [(labels, arithmetic.read(y))], output, sizes)
        return arithmetic.write(sums)
    while later:
        (next_labels, x), *later = later
        needed = output + "".join(labels for labels, _ in later)
        kept = "".join(dict.fromkeys(label for label in needed if label in labels + next_labels))
        pair = [(labels, arithmetic.operand(y)), (next_labels, arithmetic.operand(x))]
        labels, y = kept, contract(arithmetic.dot, pair, kept, sizes)
    return arithmetic.write(y)
