"""How many multiply-adds an operator does. Element-wise arithmetic does not count."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from fakelowp.torch._private import OpOverload, tree_leaves
from fakelowp.torch.aten.table import base_name

# From an operator's tensors, in the order of its arguments.
_Count: TypeAlias = Callable[[Sequence[Tensor]], int]


def _product(left: int) -> _Count:
    def count(tensors: Sequence[Tensor]) -> int:
        a, b = tensors[left : left + 2]
        return a.numel() * (b.shape[-1] if b.ndim > 1 else 1)

    return count


def _packed_weights(tensors: Sequence[Tensor]) -> int:
    """The weights have a row for each output, however its values are packed."""
    return tensors[0].numel() * tensors[1].shape[0]


def _attention(first: int, products: int) -> _Count:
    def count(tensors: Sequence[Tensor]) -> int:
        q, k = tensors[first : first + 2]
        return products * q.numel() * k.shape[-2]

    return count


def _layers(tensors: Sequence[Tensor]) -> int:
    """Each row of the input meets each matrix of weights once."""
    rows = tensors[0].numel() // max(tensors[0].size(-1), 1)
    return rows * sum(x.numel() for x in tensors[1:] if x.ndim == 2)


def _factorization(tensors: Sequence[Tensor]) -> int:
    """The order of magnitude, for any dense solver."""
    return tensors[0].numel() * min(tensors[0].shape[-2:], default=1)


def _fourier(tensors: Sequence[Tensor]) -> int:
    return tensors[0].numel() * max(tensors[0].shape[-1] if tensors[0].ndim else 1, 1).bit_length()


def _distances(tensors: Sequence[Tensor]) -> int:
    return tensors[0].numel() * tensors[1].shape[-2]


_COUNTS: dict[str, _Count] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm"], _product(0)),
    **dict.fromkeys(["_scaled_mm", "_scaled_mm_v2"], _product(0)),
    **dict.fromkeys(["_weight_int4pack_mm_for_cpu", "_weight_int8pack_mm"], _packed_weights),
    **dict.fromkeys(["addmm", "addmv", "addbmm", "baddbmm", "_addmm_activation"], _product(1)),
    **dict.fromkeys(["_cdist_forward", "_euclidean_dist"], _distances),
    **dict.fromkeys(["_fft_r2c", "_fft_c2r", "_fft_c2c"], _fourier),
    "scaled_dot_product_attention": _attention(0, products=2),
    "scaled_dot_product_attention_backward": _attention(1, products=5),
    "_scaled_dot_product_flash_attention_for_cpu": _attention(0, products=2),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention(1, products=5),
    "_trilinear": lambda tensors: tensors[0].shape[0] * tensors[1].numel(),
    **dict.fromkeys(
        [
            "_native_multi_head_attention",
            "_transformer_encoder_layer_fwd",
            "mkldnn_rnn_layer",
            "mkldnn_rnn_layer_backward",
        ],
        _layers,
    ),
    **dict.fromkeys(
        [
            "_linalg_det",
            "_linalg_eigh",
            "_linalg_solve_ex",
            "_linalg_svd",
            "linalg_cholesky_ex",
            "linalg_eig",
            "linalg_inv_ex",
            "linalg_lstsq",
            "linalg_lu_factor_ex",
            "linalg_matrix_exp",
            "linalg_qr",
            "linalg_solve_triangular",
        ],
        _factorization,
    ),
}
_CONVOLUTIONS = "convolution", "_convolution", "convolution_backward"


def is_product(op: Any) -> bool:
    return isinstance(op, OpOverload) and (
        base_name(op) in _COUNTS or base_name(op) in _CONVOLUTIONS
    )


def multiply_adds(op: OpOverload, args: Sequence[Any], returned: Any) -> int:
    name = base_name(op)
    if name in _COUNTS:
        return _COUNTS[name]([x for x in tree_leaves(args) if isinstance(x, Tensor)])
    if name not in _CONVOLUTIONS:
        return 0
    if name == "convolution_backward":
        y, x, weights, _, _, _, _, transposed, *_, wanted = args
        times = sum(wanted[:2])  # Once for the input's gradient, and once for the weights'.
    else:
        x, weights, _, _, _, _, transposed, *_ = args
        y, times = returned, 1
    return int(times * (x if transposed else y).numel() * math.prod(weights.shape[1:]))
