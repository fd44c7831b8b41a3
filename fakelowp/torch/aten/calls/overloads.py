"""Questions about an ATen operator's overloads and arguments."""

from functools import cache

import torch

from fakelowp.torch._private import OpOverload, schema
from fakelowp.torch.aten.table import MOVES, base_name

# With those whose lowering says so, these make, move or select data. No device rounds in them.
_ALSO_MOVING = {
    "_chunk_cat", "_local_scalar_dense", "_to_dense", "_to_sparse", "_unsafe_masked_index",
    "alias_copy", "block_diag", "channel_shuffle", "diag_embed", "diagonal_backward",
    "diagonal_copy", "empty_like", "equal", "expand_copy", "im2col", "index_copy", "index_fill",
    "is_same_size", "is_set_to", "lift_fresh", "masked_fill", "masked_scatter", "masked_select",
    "is_coalesced", "masked_scatter_backward",
    "new_empty", "new_full", "new_ones", "new_zeros", "nonzero", "ones", "ones_like",
    "permute_copy", "pixel_shuffle", "pixel_unshuffle", "record_stream", "resize",
    "resize_as", "roll", "rot90", "select_backward", "set", "slice_backward", "slice_copy",
    "split_with_sizes_copy", "squeeze_copy", "stack", "t", "t_copy", "take", "transpose",
    "transpose_copy", "tril", "triu", "unfold_copy", "unsafe_split", "unsafe_split_with_sizes",
    "unsqueeze_copy", "view_copy", "zero", "zeros", "zeros_like",
}  # fmt: skip
_COMPARING = {
    "_unique", "_unique2", "bucketize", "cummax", "cummin", "isin", "kthvalue", "median", "mode",
    "nanmedian", "searchsorted", "sort", "unique_consecutive", "unique_dim",
}  # fmt: skip


@cache
def moves_data(op: OpOverload) -> bool:
    name = base_name(op)
    return op.namespace == "aten" and (name in MOVES or name in _ALSO_MOVING or op.is_view)


@cache
def only_compares(op: OpOverload) -> bool:
    """Whether it orders or searches values, and so is exact where they need no rounding first."""
    return op.namespace == "aten" and base_name(op) in _COMPARING


@cache
def only_draws(op: OpOverload) -> bool:
    """Whether all that it does is to draw random numbers, which are the CPU's on every route."""
    name = base_name(op)
    computes_too = any(word in name for word in ("attention", "dropout", "rrelu", "rnn", "lstm"))
    return torch.Tag.nondeterministic_seeded in op.tags and not computes_too


@cache
def written_arguments(op: OpOverload) -> list[int]:
    arguments = enumerate(schema(op).arguments)
    return [position for position, a in arguments if a.alias_info and a.alias_info.is_write]


@cache
def out_names(op: OpOverload) -> frozenset[str]:
    return frozenset(argument.name for argument in schema(op).arguments if argument.is_out)


def _signature(op: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema(op).arguments if not a.is_out]


@cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes into its arguments."""
    if not written_arguments(op):
        return op
    packet = getattr(getattr(torch.ops, op.namespace), base_name(op), None)
    candidates = (getattr(packet, name) for name in (packet.overloads() if packet else ()))
    return next(
        (c for c in candidates if not written_arguments(c) and _signature(c) == _signature(op)),
        None,
    )


def overload_named(name: str) -> OpOverload:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    found: OpOverload = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return found
