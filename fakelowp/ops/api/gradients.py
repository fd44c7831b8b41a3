"""Keeps autograd through the array functions, with each rounding taken as the identity.

As in `arrays`, torch is used only if the caller has handed over a tensor, and is never imported.
"""

import sys
import warnings
from functools import cache
from typing import Any

from fakelowp._types import Array, ArrayLike
from fakelowp.ops.api.arrays import is_tensor, like


def tracks_gradient(*operands: ArrayLike) -> bool:
    tracked = any(is_tensor(x) and x.requires_grad for x in operands)
    return tracked and sys.modules["torch"].is_grad_enabled()


@cache
def _straight_through() -> Any:
    torch = sys.modules["torch"]

    class StraightThrough(torch.autograd.Function):  # type: ignore[misc, name-defined]
        @staticmethod
        def forward(ctx: Any, source: Any, values: Array) -> Any:
            return torch.from_numpy(values)

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
            return gradient, None

    return StraightThrough


def straight_through(result: Array, source: ArrayLike) -> ArrayLike:
    """`result`, as a tensor if `source` is one. Its gradient goes to `source` unchanged."""
    if tracks_gradient(source):
        return _straight_through().apply(source, result)
    return like(result, source)


def as_product(result: Array, a: ArrayLike, b: ArrayLike) -> ArrayLike:
    """`result`, with the gradients of `a @ b`. Each is a float32 array or tensor."""
    torch = sys.modules["torch"]
    with torch.autocast("cpu", enabled=False):
        return straight_through(result, torch.as_tensor(a) @ torch.as_tensor(b))


def note_written(out: ArrayLike, source: ArrayLike) -> None:
    """Tells autograd that `out` has changed, so that a backward pass that saved it fails."""
    if is_tensor(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
    if tracks_gradient(source):
        message = "x requires grad, but no gradient flows through out=; leave it out, or detach x"
        warnings.warn(message, stacklevel=5)
