"""Cascaded sums along another axis than the last."""

import numpy as np

from fakelowp._types import Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.kernels.protocol import Kernels


def sum_in_blocks(kernels: Kernels, lines: Floats, read: Conversion, block: int) -> Floats:
    """Sums along the middle axis of [outer, length, inner]. A `block` of 0 is one chain."""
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
