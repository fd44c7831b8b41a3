"""What operators may ask of an implementation of the arithmetic."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion, Mode, Rounding
from fakelowp.arithmetic.formats import Format
from fakelowp.arithmetic.orders import Order
from fakelowp.arithmetic.units import IntegerUnit, Unit
from fakelowp.kernels.formulas import Formula, Reduction

_ADDRESSABLE = 1 << 58

# The arithmetic of an embedding sum; docs/nnpi.md has the formulas.
Pooling = Literal[
    "float32", "table_only", "fp32_sum", "fp16_sum", "fp16_sum_inverse_scale", "fused"
]

# Of a block: its largest magnitude, its lowest value and its highest.
Extreme = Literal["amax", "low", "high"]


class Quantizer(NamedTuple):
    """A value is divided by its block's factor, or else multiplied, and rounded by `scaled`.

    For a float `element` the zero point is then added, and the sum rounded. For a range of
    integers the value is rounded, and the zero point added. Integers always saturate.
    """

    divides: bool
    scaled: Conversion
    element: Format | range
    rounding: Mode
    saturate: bool = True


class Bags(NamedTuple):
    """Bag m sums the rows `indices[offsets[m]:offsets[m + 1]]` of a matrix.

    With `bits` of 8 or 4, the matrix is uint8, and its rows end with a scale and a bias.
    """

    table: Array
    bits: int
    indices: NDArray[np.int64]
    offsets: NDArray[np.int64]
    weights: Floats | None

    @property
    def columns(self) -> int:
        width: int = self.table.shape[1]
        return width * 8 // self.bits - 8 if self.bits <= 8 else width


class Packed:
    """A constant matrix, rounded and laid out once by `Kernels.pack`, for those kernels alone."""

    __slots__ = ("contents", "shape")
    ndim = 2
    dtype = np.dtype(np.float32)

    def __init__(self, shape: tuple[int, ...], contents: Any) -> None:
        self.shape = shape
        self.contents = contents


class Gathered(NamedTuple):
    """The matrices `data[..., rows[k] + columns[n]]`: a convolution's windows, not yet unfolded."""

    data: Floats
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], len(self.rows), len(self.columns)

    @property
    def ndim(self) -> int:
        return self.data.ndim + 1

    def unfolded(self) -> Floats:
        return self.data[..., self.rows[:, None] + self.columns]


class Kernels(Protocol):
    """Operands are aligned float32 arrays with any strides, and are never changed. They are rounded
    by `read`, and results, which are new contiguous arrays, by `write`. Callers check shapes."""

    def round(
        self,
        x: Array,
        to: Conversion,
        rounding: Rounding | None = None,
        seed: int = 0,
        out: Floats | None = None,
    ) -> Floats:
        """Takes float64 too. `rounding` overrides the mode of `to`.
        `out` is contiguous, and either is `x` or does not overlap it."""

    def pack(self, b: Floats, read: Conversion) -> Packed: ...

    def dot(
        self,
        a: Floats,
        b: Floats | Packed | Gathered,
        c: Floats | None,
        unit: Unit,
        read: tuple[Conversion, Conversion],
        write: Conversion,
        scales: tuple[Floats, Floats] | None = None,
        order: Order | None = None,
    ) -> Floats:
        """[..., M, K] by [..., K, N]. The sums start from `c`, or from +0. The two
        matrices may be 16-bit floats too.

        `scales` are for a scaled unit, which takes no `order`. They are [..., M, runs] and
        [..., runs, N], and their batch axes broadcast to the result's.

        With an `order`, the unit adds each chain's terms, and begins a new block wherever k jumps.
        """

    def evaluate(
        self, formula: Formula, inputs: Sequence[Array], dtypes: Sequence[np.dtype[Any]] = ()
    ) -> list[Array]:
        """Inputs and outputs may be 16-bit floats or booleans too. Outputs are float32 unless
        `dtypes` says otherwise, and are then rounded to nearest-even."""

    def reduce(self, op: Reduction, x: Floats, read: Conversion, write: Conversion) -> Floats:
        """Folds the middle axis of [outer, length, inner] in float32, in ascending order."""

    def block_extrema(self, x: Array, read: Conversion, wanted: Sequence[Extreme]) -> list[Floats]:
        """`x` is [..., rows of a block, blocks, k of a block], and may be 16-bit floats. Results
        have 1 for the first and the last of those. Each includes +0, and is NaN if any value is."""

    def quantize(
        self,
        x: Array,
        read: Conversion,
        how: Quantizer,
        factor: Floats,
        zero: Floats | None = None,
        scale: Floats | None = None,
    ) -> Floats:
        """The elements of blocks as in `block_extrema`, to whose results the other arrays
        broadcast. With a `scale`, what the elements stand for: (element - zero) * scale."""

    def integer_dot(self, a: Array, b: Array, unit: IntegerUnit = "exact") -> NDArray[np.int64]:
        """[..., M, K] by [..., K, N] of 8-bit integers."""

    def pool_rows(
        self, bags: Bags, pooling: Pooling, read: Conversion, flush_subnormals: bool
    ) -> Floats:
        """`read` must be to fp16, unless the pooling is "float32"."""


def product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    batch = a[:-2] if len(b) == 2 or a[:-2] == b[:-2] else _broadcast(a[:-2], b[:-2])
    shape = (*batch, a[-2], b[-1])
    check_size(shape)
    return shape


def check_size(shape: Sequence[int]) -> None:
    """NumPy's own error for a size that overflows is a ValueError, like that for a bad shape."""
    if math.prod(shape) > _ADDRESSABLE:
        raise MemoryError(f"a tensor of shape {tuple(shape)} is larger than any memory")


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """NumPy's has one error for shapes that do not fit and for a result that is too large."""
    pairs = list(zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(f"the shapes {a} and {b} do not broadcast")
    return tuple(y if x == 1 else x for x, y in pairs)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a row-major array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
