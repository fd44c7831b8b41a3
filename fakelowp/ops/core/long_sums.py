"""Sums that are cut into pieces, which are then added in float32."""

from functools import reduce

import numpy as np

from fakelowp._types import Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.numerics import Numerics
from fakelowp.kernels.formulas import Formula, Instruction
from fakelowp.kernels.protocol import Gathered, Kernels

_SUM = Formula(
    (Instruction("load", 0), Instruction("load", 1), Instruction("binary", "add", (0, 1))), (2,)
)


def sum_in_blocks(kernels: Kernels, lines: Floats, read: Conversion, block: int) -> Floats:
    """Along the middle axis of [outer, length, inner]. A `block` of 0 is one chain."""
    outer, length, inner = lines.shape
    if not 0 < block < length:
        return kernels.reduce("sum", lines, read, TO_FP32)
    count = length // block
    blocks = lines[:, : count * block].reshape(outer * count, block, inner)
    sums = kernels.reduce("sum", blocks, read, TO_FP32).reshape(outer, count, inner)
    if length % block:
        rest = kernels.reduce("sum", lines[:, count * block :], read, TO_FP32)
        sums = np.concatenate([sums, rest[:, None]], axis=1)
    return sum_in_blocks(kernels, sums, TO_FP32, block)


def product_in_parts(
    kernels: Kernels, numerics: Numerics, a: Floats, b: Floats | Gathered, start: Floats | None
) -> Floats:
    """With k split and promoted as a library does around the instruction."""
    depth, tile = a.shape[-1], numerics.split_k_tile or numerics.unit.block
    part_length = -(-depth // (tile * numerics.split_k)) * tile

    def add(x: Floats, y: Floats) -> Floats:
        return kernels.evaluate(_SUM, [x, y])[0]

    def chain(first: int, end: int) -> Floats:
        rows = (
            b._replace(rows=b.rows[first:end]) if isinstance(b, Gathered) else b[..., first:end, :]
        )
        operands = a[..., first:end], rows, None if first else start
        return kernels.dot(*operands, numerics.unit, numerics.operands, TO_FP32)

    def part(first: int) -> Floats:
        end, step = min(first + part_length, depth), numerics.promotion_interval or part_length
        return reduce(add, (chain(k, min(k + step, end)) for k in range(first, end, step)))

    return reduce(add, map(part, range(0, depth, part_length)))
