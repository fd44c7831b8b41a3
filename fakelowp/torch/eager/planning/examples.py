"""What PyTorch would return: the dtypes, shapes and strides, if not the values.

It is asked once per signature. For most operators, the CPU's kernel is the quickest way to know.
But the CPU takes far longer for a 16-bit product than the emulation does, so those are not run.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fakelowp.torch._private import OpOverload, tree_map_only
from fakelowp.torch._private.fx import only_fake_tensors
from fakelowp.torch.aten.whole.attention import ATTENTION, ATTENTION_BACKWARD

aten = torch.ops.aten

_MATRIX_PRODUCTS = aten.mm.default, aten.bmm.default, aten.addmm.default
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default


def example_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Raises what PyTorch does for bad arguments."""
    if op in _MATRIX_PRODUCTS and (shape := _product_shape(op, args)):
        return args[-1].new_empty(shape)
    if op in _CONVOLUTIONS and (example := _convolution(op, args)) is not None:
        return example
    if op is ATTENTION and _is_plain_attention(*args[:5]):
        return torch.empty_like(args[0])
    if op in (ATTENTION, ATTENTION_BACKWARD):
        return op(*tree_map_only(Tensor, lambda x: x.detach().to("meta"), args), **kwargs)
    if "batch_norm" in op.__name__:  # It updates its statistics, although its schema is silent.
        args = tree_map_only(Tensor, torch.clone, args)
    return op(*args, **kwargs)


def _is_plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: Any) -> bool:
    """Whether the shapes plainly fit, as in `generate`, where every token is a new signature."""
    if dropout is not None or not q.ndim == k.ndim == 4 or k.shape != v.shape:
        return False
    scores = *q.shape[:3], k.shape[2]
    pairs = zip(mask.shape[::-1] if mask is not None else (), scores[::-1], strict=False)
    mask_fits = mask is None or (mask.ndim <= 4 and all(m in (1, n) for m, n in pairs))
    return mask_fits and q.shape[::3] == k.shape[::3] and not q.shape[1] % k.shape[1]


def _convolution(op: OpOverload, args: Sequence[Any]) -> Any:
    """An example result; None unless the operands are plainly of a kind that the CPU takes."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if any(x.dtype != tensors[0].dtype or x.itemsize != 2 or not x.numel() for x in tensors):
        return None

    def blank(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")

    with only_fake_tensors(), suppress(RuntimeError):
        return op(*tree_map_only(Tensor, blank, args))
    return None


def _product_shape(op: OpOverload, args: Sequence[Tensor]) -> tuple[int, ...] | None:
    """The result's shape; None unless the operands plainly fit."""
    *bias, a, b = args
    rank = 3 if op is aten.bmm.default else 2
    if not a.is_floating_point() or any(x.dtype != a.dtype for x in args):
        return None
    if (a.ndim, b.ndim) != (rank, rank) or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
        return None
    shape = *a.shape[:-1], b.shape[-1]
    return shape if all(c.shape in (shape, shape[-1:]) for c in bias) else None
