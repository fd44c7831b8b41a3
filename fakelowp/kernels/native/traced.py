"""Arrays that have a shape and a place in memory, but no values yet.

Operators run on these as they do on NumPy's. What only makes a view is worked out at once, and what
computes or copies is recorded on a tape. Anything that needs values raises `NotTraceable`, and the
node then runs as Python on real arrays.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from fakelowp._types import Array, Shape
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.kernels.formulas import IDENTITY, Formula, Instruction
from fakelowp.kernels.protocol import contiguous_strides

if TYPE_CHECKING:
    from fakelowp.kernels.native.tape import Tape

_ANCHOR = np.zeros(1, np.uint8)
_ANCHOR_ADDRESS = _ANCHOR.__array_interface__["data"][0]
_VIEW_FUNCTIONS = {
    np.broadcast_to,
    np.expand_dims,
    np.flip,
    np.moveaxis,
    np.split,
    np.squeeze,
    np.swapaxes,
    np.transpose,
    sliding_window_view,
}
_SELECT = Formula(
    (*(Instruction("load", i) for i in range(3)), Instruction("select", None, (0, 1, 2))), (3,)
)


class NotTraceable(TypeError):
    pass


@dataclass(eq=False)
class Buffer:
    """Memory that a run is given, that is a `constant`, or that the tape's own steps fill."""

    dtype: np.dtype[Any]
    size: int
    is_given: bool = False
    constant: Array | None = None
    # A rounding that its values have been through, and that so leaves them as they are.
    rounded: Conversion | None = None


class Traced:
    """`offset` and `steps` count elements."""

    __slots__ = ("buffer", "offset", "shape", "steps", "tape")

    def __init__(
        self, tape: "Tape", buffer: Buffer, shape: Shape, steps: Shape, offset: int = 0
    ) -> None:
        self.tape, self.buffer, self.shape, self.steps, self.offset = (
            tape,
            buffer,
            shape,
            steps,
            offset,
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        expected = contiguous_strides(self.shape)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.steps, expected, strict=True)
        )

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.offset == 0 and self.size == self.buffer.size and self.is_contiguous

    @property
    def flags(self) -> Any:
        return SimpleNamespace(c_contiguous=self.is_contiguous)

    def __len__(self) -> int:
        return self.shape[0]

    def viewed(self, function: Callable[[Array], Any]) -> Any:
        """NumPy works the view out, on an array of bytes that nothing may read."""

        def traced(view: Array) -> Traced:
            offset = view.__array_interface__["data"][0] - _ANCHOR_ADDRESS if view.size else 0
            return Traced(self.tape, self.buffer, view.shape, view.strides, self.offset + offset)

        result = function(as_strided(_ANCHOR, self.shape, self.steps, writeable=False))
        return list(map(traced, result)) if isinstance(result, list) else traced(result)

    def reshaped_view(self, shape: Sequence[int]) -> "Traced | None":
        """A view in that shape; None if it would take a copy."""
        try:
            view: Traced = self.viewed(lambda x: x.reshape(shape, copy=False))
        except ValueError:
            return None
        return view

    def reshape(self, *shape: Any) -> "Traced":
        extents = shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape
        view = self.reshaped_view(extents)
        if view is None:
            view = self.copy().viewed(lambda x: x.reshape(extents, copy=False))
        return view

    def ravel(self) -> "Traced":
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> Any:
        return self.viewed(lambda x: x.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> Any:
        return self.viewed(lambda x: x.swapaxes(first, second))

    def squeeze(self, axis: Any = None) -> Any:
        return self.viewed(lambda x: x.squeeze(axis))

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        for position, part in enumerate(parts):
            if isinstance(part, np.ndarray) and part.shape == () and part.dtype.kind in "iu":
                parts[position] = int(part)
            elif not (part is None or part is ... or type(part) in (int, slice)):
                raise NotTraceable("indexing by arrays")
        # With an ellipsis NumPy gives a view even of one element, and does not read it.
        return self.viewed(lambda x: x[tuple(parts) if ... in parts else (*parts, ...)])

    def copy(self) -> "Traced":
        result = self.tape.new(self.shape, self.dtype)
        self.tape.copy(self, result)
        return result

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        if dtype == self.dtype:
            return self
        if dtype == np.bool:
            raise NotTraceable("a conversion to booleans")
        return self.tape.evaluate(IDENTITY, [self], [np.dtype(dtype)])[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _VIEW_FUNCTIONS and args[0] is self:
            return self.viewed(lambda x: function(x, *args[1:], **kwargs))
        if function in _RECORDED:
            return _RECORDED[function](self.tape, *args, **kwargs)
        raise NotTraceable(function.__name__)

    def _needs_values(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotTraceable("its values are not known yet")

    __array__ = __array_ufunc__ = __bool__ = __iter__ = __index__ = _needs_values
    __eq__ = __ne__ = _needs_values

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotTraceable(name)


def _concatenate(tape: "Tape", parts: Sequence[Any], axis: int = 0) -> Traced:
    first = parts[0]
    axis = normalize_axis_index(axis, first.ndim)
    if any(part.dtype != first.dtype or part.ndim != first.ndim for part in parts):
        raise NotTraceable("joining different dtypes")
    length = sum(part.shape[axis] for part in parts)
    result, start = (
        tape.new((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype),
        0,
    )
    for part in parts:
        end = start + part.shape[axis]
        tape.copy(part, result[(*[slice(None)] * axis, slice(start, end))])
        start = end
    return result


def _pad(
    tape: "Tape", x: Traced, widths: Any, mode: str = "constant", constant_values: Any = 0
) -> Traced:
    if mode != "constant":
        raise NotTraceable("padding by the array's own values")
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    if not np.any(pairs):
        return x
    result = tape.new(tuple(n + sum(pair) for n, pair in zip(x.shape, pairs, strict=True)), x.dtype)
    fill = np.asarray(constant_values, x.dtype)
    inside = [slice(before, before + n) for n, (before, _) in zip(x.shape, pairs, strict=True)]
    for axis, kept in enumerate(inside):
        for border in slice(kept.start), slice(kept.stop, None):
            tape.copy(fill, result[(*inside[:axis], border)])
    tape.copy(x, result[tuple(inside)])
    return result


def _where(tape: "Tape", condition: Any, a: Any, b: Any) -> Traced:
    if not isinstance(a, Traced | np.ndarray) or a.dtype != getattr(b, "dtype", None):
        raise NotTraceable("choosing between different dtypes")
    return tape.evaluate(_SELECT, [condition, a, b], [a.dtype])[0]


_RECORDED: dict[Any, Callable[..., Traced]] = {
    np.concatenate: _concatenate,
    np.pad: _pad,
    np.where: _where,
}
