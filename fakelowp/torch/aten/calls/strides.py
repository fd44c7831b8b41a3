"""How an ATen operator was called, and how its tensors lie in memory, as node metadata.

PyTorch picks its kernels by strides, and its kernels add in different orders. An ONNX graph has
no strides, so the nodes carry them.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fakelowp.arithmetic.formats import DTYPE_FORMATS
from fakelowp.arithmetic.per_node.selectors import ALIGNMENT, layout_of
from fakelowp.graph.passes.selection import CALL, LAYOUT, STRIDES
from fakelowp.torch._private import OpOverload, schema, tree_leaves
from fakelowp.torch.aten.calls.overloads import moves_data
from fakelowp.torch.aten.expansion import is_value
from fakelowp.torch.aten.table import Number, base_name
from fakelowp.torch.tensors import Results

# The position of a product's left operand among its tensors. The right one follows it.
_LEFT_OPERAND = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm"], 0),
    **dict.fromkeys(["addmm", "addmv", "addbmm", "baddbmm"], 1),
}
# On a GPU, the order of their sums depends on the address of their input.
_SEE_ADDRESSES = {
    "_log_softmax", "_softmax", "linalg_vector_norm", "mean", "native_layer_norm", "rms_norm",
    "sum",
}  # fmt: skip


def sees_address(op: OpOverload) -> bool:
    return base_name(op) in _SEE_ADDRESSES


def call_as_metadata(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Results, first: Any = None
) -> dict[str, str]:
    """An `AtenCall`. `args` and `kwargs` hold a builder's values, and `first` is the first
    argument as PyTorch has it."""
    if not isinstance(target, OpOverload) or moves_data(target) or not any(results.specs):
        return {}
    named = (kwargs.get(argument.name) for argument in schema(target).arguments[len(args) :])
    call: dict[str, Any] = {"arguments": list(map(_described, (*args, *named)))}
    if result := DTYPE_FORMATS.get(results.first.dtype):
        call["result"] = result.name
    if sees_address(target) and (offset := int(first.storage_offset()) % ALIGNMENT):
        call["offset"] = offset
    return {CALL: json.dumps(call, separators=(",", ":"))}


def with_example_shape(metadata: Mapping[str, str], shape: Sequence[int]) -> dict[str, str]:
    """The metadata of a node that will see other sizes than those of its strides."""
    if CALL not in metadata or not shape:
        return dict(metadata)
    call = json.loads(metadata[CALL]) | {"shape": list(shape)}
    return {**metadata, CALL: json.dumps(call, separators=(",", ":"))}


def _described(argument: Any) -> Any:
    if isinstance(argument, Number):  # Its value changes from run to run.
        return "number"
    if is_value(argument):
        return argument.dtype.name
    return argument if type(argument) in (int, float) else None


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
        metadata[LAYOUT] = layout_of(*transposed)
    return metadata


def _is_transposed(x: Tensor) -> bool:
    """Whether its columns, and not its rows, are runs in memory."""
    (rows, columns), (down, along) = x.shape[-2:], x.stride()[-2:]
    by_rows = along == 1 and down >= columns
    return bool(not by_rows and down == 1 and along >= rows)
