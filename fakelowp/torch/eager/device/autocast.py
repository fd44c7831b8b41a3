"""torch.autocast for the device. It casts what it does on the CPU, for the same bits."""

from functools import partial
from typing import Any

import torch

from fakelowp.torch._private import dispatch_keys, tree_leaves, tree_map
from fakelowp.torch.aten.calls.overloads import overload_named
from fakelowp.torch.aten.table import base_name
from fakelowp.torch.eager.device.memory import DEVICE, on_device

_KEY = "AutocastPrivateUse1"
# All the other operators that the CPU's autocast knows run in float32.
_NARROW = {
    "_addmm_activation", "_convolution", "_native_multi_head_attention", "addbmm", "addmm",
    "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "linalg_vecdot", "linear", "matmul",
    "mkldnn_rnn_layer", "mm", "prelu", "scaled_dot_product_attention",
}  # fmt: skip
_WIDEST = {"cat", "index_copy", "stack"}


def register_autocast(fallbacks: Any, kernels: Any) -> None:
    fallbacks.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in dispatch_keys.operator_names():
        if name.startswith("aten::") and dispatch_keys.has_kernel(name, "AutocastCPU"):
            op = overload_named(name)
            kernels.impl(op, partial(_run, op), _KEY)


def _is_eligible(x: Any) -> bool:
    return on_device(x) and x.is_floating_point() and x.dtype != torch.float64


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    dtype, name = torch.get_autocast_dtype(DEVICE), base_name(op)
    given = {x.dtype for x in tree_leaves((args, kwargs)) if _is_eligible(x)}
    if name not in _NARROW and not (name in _WIDEST and given <= {dtype}):
        dtype = torch.float32
    with dispatch_keys.excluding(_KEY):
        args, kwargs = tree_map(lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
        return op(*args, **kwargs)
