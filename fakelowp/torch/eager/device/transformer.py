"""The fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer, on the device.

`emulate` turns that path off. Its switch is for the whole process, so the device leaves it alone,
and gives the path's operators the steps that the modules take without it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

_KEY_PADDING = 1  # A `mask_type`. The other masks are for each query and key.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The path is only for self-attention, with the batch first."""
    x = query.transpose(0, 1)
    padding, mask = (mask, None) if mask_type == _KEY_PADDING else (None, mask)
    y, weights = F.multi_head_attention_forward(
        *(x, x, x, width, heads, in_weight, in_bias),
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=out_weight,
        out_proj_bias=out_bias,
        training=False,
        key_padding_mask=padding,
        need_weights=need_weights,
        attn_mask=mask.flatten(0, 1) if mask is not None and mask.ndim == 4 else mask,
        average_attn_weights=average_attn_weights,
    )
    return y.transpose(0, 1), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    first_norm, second_norm, up, down = (arguments[i : i + 2] for i in (7, 9, 11, 13))
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        options: dict[str, Any] = {"mask": mask, "mask_type": mask_type, "need_weights": False}
        return _attention(x, x, x, width, heads, *projections, **options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), *down)

    for block, (weight, bias) in (attend, first_norm), (feed_forward, second_norm):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


FAST_PATH: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    # This answer keeps nn.TransformerEncoder from making a nested tensor.
    aten._nested_tensor_from_mask_left_aligned.default: lambda x, mask: False,
}
