"""Which kernel PyTorch takes for an Attention node."""

from functools import partial

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.devices.torch_cuda import TORCH_GPUS, Gpu
from fakelowp.arithmetic.formats import BF16, FP16
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.implementations.operators import implementation
from fakelowp.ops.devices.torch_cuda.attention import efficient, flash
from fakelowp.ops.standard.products.attention import as_described
from fakelowp.ops.standard.products.attention_inputs import Heads, attend

_PREFER_CUDNN = {"h100"}


def _attention(gpu: Gpu, ctx: Context, heads: Heads) -> Array:
    if not heads.q.size or not heads.v_rows.size:
        return as_described(ctx, heads)
    if heads.last is not None and heads.last.min() >= heads.keys - 1:
        heads = heads._replace(last=None)
    if what := _beyond_both_kernels(ctx, heads):
        ctx.undescribed(f"attention {what} takes a kernel that is not described")
        return as_described(ctx, heads)
    if _suits_flash(heads):
        return flash.attention(ctx, heads, gpu)
    if gpu.name in _PREFER_CUDNN:
        ctx.undescribed(
            "attention that FlashAttention cannot take, as with a mask, goes to cuDNN on an H100;"
            " it is computed as it is with that turned off"
        )
    return efficient.attention(ctx, heads, is_causal=_is_causal(heads, 0))


def _beyond_both_kernels(ctx: Context, heads: Heads) -> str | None:
    format = ctx.numerics.operands[0].format
    sizes = heads.q.shape[-1], heads.v_rows.shape[-1]
    if format not in (BF16, FP16):
        return f"in {format}"
    if heads.softcap:
        return "with a soft cap"
    if sizes[0] > 1 and any(strides[-1] != 1 for strides in ctx.node.strides[:3]):
        return "whose heads are not contiguous"
    if _suits_flash(heads):
        # It hides keys before it scales their scores.
        return None if np.float32(heads.scale) > 0 else "with a scale that is not positive"
    if any(size % efficient.ALIGNMENT for size in sizes):
        return (
            f"outside FlashAttention, with a head size that {efficient.ALIGNMENT} does not divide,"
        )
    return None


def _suits_flash(heads: Heads) -> bool:
    """Whether FlashAttention applies. Its causal form lets the last query see the last key."""
    queries, size = heads.q.shape[-2:]
    if heads.mask is not None or heads.first is not None:
        return False
    if size != heads.v_rows.shape[-1] or size > flash.LARGEST_HEAD:
        return False
    return heads.last is None or (heads.keys >= queries and _is_causal(heads, heads.keys - queries))


def _is_causal(heads: Heads, offset: int) -> bool:
    """Whether all that is hidden from query i is the keys after i + `offset`."""
    if heads.mask is not None or heads.first is not None or heads.last is None:
        return False
    return bool(np.all(heads.last == np.arange(heads.q.shape[-2])[:, None] + offset))


for _name, _gpu in TORCH_GPUS.items():
    implementation(_name, "Attention")(partial(attend, partial(_attention, _gpu)))
