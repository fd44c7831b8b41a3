"""What PyTorch would return: the dtypes, shapes and strides, if not the values."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch._private import OpOverload, tree_map_only
from fakelowp.torch.aten.whole_kernels import ATTENTION, ATTENTION_BACKWARD

aten = torch.ops.aten

_MATRIX_PRODUCTS = aten.mm.default, aten.bmm.default, aten.addmm.default


def example_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Raises what PyTorch does for bad arguments."""
    if op in _MATRIX_PRODUCTS and (shape := _product_shape(op, args)):
        # The CPU takes far longer for a 16-bit product than the emulation does.
        return args[-1].new_empty(shape)
    if op in (ATTENTION, ATTENTION_BACKWARD):
        return op(*tree_map_only(Tensor, lambda x: x.detach().to("meta"), args), **kwargs)
    if "batch_norm" in op.__name__:  # It updates its statistics, although its schema is silent.
        args = tree_map_only(Tensor, torch.clone, args)
    return op(*args, **kwargs)


def _product_shape(op: OpOverload, args: Sequence[Tensor]) -> tuple[int, ...] | None:
    """None unless the operands plainly fit."""
    *bias, a, b = args
    rank = 3 if op is aten.bmm.default else 2
    if not a.is_floating_point() or any(x.dtype != a.dtype for x in args):
        return None
    if (a.ndim, b.ndim) != (rank, rank) or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
        return None
    shape = *a.shape[:-1], b.shape[-1]
    return shape if all(c.shape in (shape, shape[-1:]) for c in bias) else None
