"""What a model's inputs must look like."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fakelowp._messages import listing, unknown
from fakelowp._types import Array, ArrayLike
from fakelowp.errors import InputError, InputTypeError
from fakelowp.graph.nodes import name_of
from fakelowp.ops.api.arrays import to_numpy

# Before the name of a dynamic axis, a key of a graph's metadata: its size in the model's example.
EXAMPLE_SIZE = "fakelowp.example_size."


class Input(NamedTuple):
    """An extent is a number, or the name of a dynamic axis. None means undeclared."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str, ...] | None


def describe_input(value: ir.Value) -> Input:
    name = name_of(value)
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return Input(name, None, None)
    if value.shape is None:
        return Input(name, value.type.dtype.numpy(), None)
    shape = tuple(
        extent
        if isinstance(extent, int) and extent >= 0
        else getattr(extent, "value", None) or f"{name}[{axis}]"
        for axis, extent in enumerate(value.shape)
    )
    return Input(name, value.type.dtype.numpy(), shape)


def checked_feeds(inputs: Sequence[Input], feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
    names = {wanted.name: None for wanted in inputs}
    if not isinstance(feeds, Mapping):
        raise TypeError(
            f"feeds must map the input names ({listing(list(names))}) to arrays;"
            f" found a {type(feeds).__name__}"
        )
    for name in feeds:
        if name not in names:
            raise unknown("input", name, names)
    if missing := [name for name in names if name not in feeds]:
        raise InputError(f"no value for {listing(missing)}; the inputs are: {listing(list(names))}")
    return {wanted.name: _checked(wanted, feeds[wanted.name]) for wanted in inputs}


def _checked(wanted: Input, value: Any) -> Any:
    if wanted.dtype is None:
        return value
    x = to_numpy(value, f"input {wanted.name!r}")
    if x.dtype != wanted.dtype and not (wanted.dtype.kind == "O" and x.dtype.kind in "SU"):
        raise InputTypeError(
            f"input {wanted.name!r} has dtype {x.dtype}, but the model takes {wanted.dtype}"
        )
    if wanted.shape is not None and not _fits(x.shape, wanted.shape):
        raise InputError(
            f"input {wanted.name!r} has shape {x.shape}, but the model takes {wanted.shape}"
        )
    return x


def _fits(shape: Sequence[int], declared: Sequence[int | str]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(isinstance(d, str) or n == d for n, d in pairs)
