"""Inputs on which two ways to compute an operator give different bits."""

import numpy as np
import torch
from torch import Tensor

from fakelowp._types import Array

_SPECIAL = [0, np.inf, np.nan, 1, 2.0**-149, 2.0**-127, 2.0**-126, 87.4, 88.8, 104, 3.4e38]
# Both fit fp16. Beside the large, float32 keeps only a few bits of the small.
_LARGE, _SMALL = 2.0**10, 2.0**-9


class Operands:
    """Random tensors of one dtype, which are the same each time."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._random = dtype, np.random.default_rng(0)

    def _tensor(self, x: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(x)).to(self.dtype)

    def normal(self, *shape: int, mean: float = 0, deviation: float = 1) -> Tensor:
        return self._tensor(self._random.normal(mean, deviation, shape))

    def all_kinds(self) -> Tensor:
        """Every value of a 16-bit dtype. Of float32: ordinary, special and arbitrary ones."""
        if self.dtype.itemsize == 2:
            return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(self.dtype)
        ordinary = self._random.normal(size=6000) * 2.0 ** self._random.integers(-6, 7, 6000)
        arbitrary = self._random.integers(0x7F800000, size=2000, dtype=np.uint32).view(np.float32)
        signed = arbitrary * self._random.choice([-1, 1], len(arbitrary))
        return self._tensor(np.concatenate([_SPECIAL, np.negative(_SPECIAL), signed, ordinary]))

    def scores(self, rows: int, length: int) -> Tensor:
        """Scores for a softmax. The first row is half masked; the second has one far ahead."""
        x = self.normal(rows, length, deviation=3)
        x[0, length // 2 :], x[1, -1] = -torch.inf, 95
        return x

    def _pairs(self, length: int) -> Array:
        """Two rows of distinct positions, which together are half of all."""
        count = max(length // 4, 1)
        return self._random.permutation(length)[: 2 * count].reshape(2, count)

    def cancelling(self, rows: int, length: int) -> Tensor:
        """Each row has large terms that cancel, so its sum shows where small ones were lost."""
        x = self._random.normal(0, _SMALL, (rows, length))
        for row in x:
            plus, minus = self._pairs(length)
            row[plus] = self._random.normal(0, _LARGE, len(plus))
            row[minus] = -row[plus]
        return self._tensor(x)

    def factors(self, *batch: int, m: int, k: int, n: int) -> tuple[Tensor, Tensor]:
        """Matrices whose large products cancel in every sum."""
        a = self._random.normal(size=(*batch, m, k))
        b = self._random.normal(0, _SMALL, (*batch, k, n))
        plus, minus = self._pairs(k)
        b[..., plus, :] *= _LARGE / _SMALL
        a[..., minus], b[..., minus, :] = a[..., plus], -b[..., plus, :]
        return self._tensor(a), self._tensor(b)
