"""How an ATen operator's tensors lie in memory, as node metadata.

PyTorch picks its kernels by strides, and its kernels add in different orders. An ONNX graph has
no strides, so the nodes carry them.
"""

import json
from typing import Any

import torch
from torch import Tensor

from fakelowp.graph.passes.selection import LAYOUT, STRIDES
from fakelowp.torch._private import OpOverload, tree_leaves
from fakelowp.torch.aten.overloads import moves_data
from fakelowp.torch.aten.table import base_name

# The position of a product's left operand among its tensors. The right one follows it.
_LEFT_OPERAND = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm"], 0),
    **dict.fromkeys(["addmm", "addmv", "addbmm", "baddbmm"], 1),
}


def strides_as_metadata(target: Any, arguments: Any) -> dict[str, str]:
    """The strides of the tensors among `arguments`, in their order, and a product's layout."""
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    computes = isinstance(target, OpOverload) and not moves_data(target)
    if not computes or not tensors or any(x.layout is not torch.strided for x in tensors):
        return {}
    strides = [list(map(int, x.stride())) for x in tensors]
    metadata = {STRIDES: json.dumps(strides, separators=(",", ":"))}
    if (left := _LEFT_OPERAND.get(base_name(target))) is not None:
        a, b = tensors[left : left + 2]
        # A vector lies along k, as the rows of `a` do and the columns of a transposed `b`.
        transposed = a.ndim > 1 and _is_transposed(a), b.ndim == 1 or _is_transposed(b)
        metadata[LAYOUT] = "".join("t" if is_so else "n" for is_so in transposed)
    return metadata


def _is_transposed(x: Tensor) -> bool:
    """Whether its columns, and not its rows, are runs in memory."""
    (rows, columns), (down, along) = x.shape[-2:], x.stride()[-2:]
    by_rows = along == 1 and down >= columns
    return bool(not by_rows and down == 1 and along >= rows)
