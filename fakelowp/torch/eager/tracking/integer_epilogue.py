"""The cast and the scales after an integer product, one eager operator at a time.

It matters only under a profile that rounds float32 tensors.
See `graph.passes.marks.integer_epilogue`.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from fakelowp.graph.passes.marks.integer_epilogue import has_shape_of_scale
from fakelowp.torch.aten.calls.work import is_product
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.eager.tracking.shadows import Shadows

_SCALINGS = torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor
_KEEPS_THE_SUM = "_to_copy", "clone", "add", "sub"


class IntegerEpilogues:
    def __init__(self) -> None:
        self._sums: WeakSet[UntypedStorage] = WeakSet()  # As integers, or just cast.
        self._scaled = Shadows()

    def follow(self, op: Any, args: Sequence[Any], result: Any) -> None:
        """Takes note of an operator that has run without rounding."""
        if not isinstance(result, Tensor) or result.layout != torch.strided:
            return
        begins = is_product(op) and not result.is_floating_point()
        if begins or (self._sums and base_name(op) in _KEEPS_THE_SUM and self._is_sum(args[0])):
            self._sums.add(result.untyped_storage())

    def forget(self, x: Tensor) -> None:
        if x.layout == torch.strided and x.is_floating_point():
            self._sums.discard(x.untyped_storage())
            self._scaled.refresh(x)

    def _is_sum(self, x: Any) -> bool:
        return (
            isinstance(x, Tensor)
            and x.layout == torch.strided
            and x.untyped_storage() in self._sums
        )

    def scale(
        self, op: Any, args: Sequence[Any], store: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        """The result of `op`, if it is a step of an epilogue. One float32 product or quotient is
        the same on every device, so PyTorch computes it."""
        if op not in _SCALINGS or not (self._sums or self._scaled):
            return None
        pairs = [args[:2], args[1::-1]] if op is torch.ops.aten.mul.Tensor else [args[:2]]
        if not any(self._is_sum(data) or self._scales_again(data, by) for data, by in pairs):
            return None
        exact = op(*(self._scaled.widest(x) if isinstance(x, Tensor) else x for x in args))
        if exact.dtype != torch.float32:
            return None
        result = store(exact)
        self._scaled.set(result, exact)
        return result

    def _scales_again(self, data: Any, factor: Any) -> bool:
        if not isinstance(data, Tensor) or self._scaled.get(data) is None:
            return False
        return not isinstance(factor, Tensor) or has_shape_of_scale(factor.shape, data.shape)
