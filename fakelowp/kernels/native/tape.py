"""The kernel calls that operators make on traced arrays, in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fakelowp._types import Array, Shape
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.orders import Order
from fakelowp.arithmetic.units import Unit
from fakelowp.kernels.formulas import Formula, Instruction, Reduction, constant_bits
from fakelowp.kernels.native.records import ELEMENTS
from fakelowp.kernels.native.traced import Buffer, NotTraceable, Traced
from fakelowp.kernels.protocol import (
    Extreme,
    Gathered,
    Packed,
    Quantizer,
    check_size,
    contiguous_strides,
    product_shape,
)

FLOAT32 = np.dtype(np.float32)
# Up to this many rows, the product has a quicker kernel, which takes only float32.
THIN_ROWS = 4
_COPIED_SIZES = 1, 2, 4, 8
_EMPTY_FOLDS = {"prod": 1, "max": -math.inf, "min": math.inf}  # Any sum is 0.


@dataclass(eq=False)
class Evaluate:
    formula: Formula
    inputs: list[Traced]
    outputs: list[Traced]

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(x.shape for x in (*self.inputs, *self.outputs)))


@dataclass(eq=False)
class Dot:
    """An `epilogue` has `out` for its first input, and nothing else reads that."""

    a: Traced
    b: Traced | Packed
    offsets: tuple[Array, Array] | None
    out: Traced
    accumulate: bool
    unit: Unit
    read: tuple[Conversion, Conversion]
    write: Conversion
    order: Order | None
    scales: tuple[Traced, ...] = ()
    epilogue: Evaluate | None = None

    @property
    def inputs(self) -> list[Traced]:
        operands = [self.a] if isinstance(self.b, Packed) else [self.a, self.b]
        start = [self.out] if self.accumulate else []
        later = self.epilogue.inputs[1:] if self.epilogue else []
        return [*operands, *self.scales, *start, *later]

    @property
    def outputs(self) -> list[Traced]:
        return [self.out, *(self.epilogue.outputs if self.epilogue else ())]


@dataclass(eq=False)
class Copy:
    inputs: list[Traced]
    outputs: list[Traced]


@dataclass(eq=False)
class Reduce:
    op: Reduction
    inputs: list[Traced]
    outputs: list[Traced]
    read: Conversion
    write: Conversion


@dataclass(eq=False)
class BlockExtrema:
    inputs: list[Traced]
    outputs: list[Traced]
    read: Conversion
    wanted: Sequence[Extreme]


@dataclass(eq=False)
class Quantize:
    x: Traced
    read: Conversion
    how: Quantizer
    factor: Traced
    zero: Traced | None
    scale: Traced | None
    outputs: list[Traced]

    @property
    def inputs(self) -> list[Traced]:
        return [x for x in (self.x, self.factor, self.zero, self.scale) if x is not None]


Call: TypeAlias = Evaluate | Dot | Copy | Reduce | BlockExtrema | Quantize


def batched_scales(scales: Sequence[Any], batch: Shape) -> tuple[Any, Any]:
    """The scales with all the batch axes; but the right one with none, if all items share it."""
    left, right = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in scales)
    steps = right.steps if isinstance(right, Traced) else right.strides
    is_shared = all(n == 1 or (n and not step) for n, step in zip(batch, steps, strict=False))
    return left, (right[(0,) * len(batch)] if batch and is_shared else right)


def _per_block(shape: Shape) -> Shape:
    return *shape[:-3], 1, shape[-2], 1


class Tape:
    """Records kernel calls. Its methods are the kernels' own, and take real arrays as constants."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._constants: dict[int, Traced] = {}

    def clear(self) -> None:
        """Traced arrays refer to their tape, so else only a garbage collection frees constants."""
        self.calls, self._constants = [], {}

    def new(self, shape: Shape, dtype: np.dtype[Any]) -> Traced:
        check_size(shape)
        return Traced(self, Buffer(dtype, math.prod(shape)), shape, contiguous_strides(shape))

    def given(self, x: Array) -> Traced:
        """Stands for whichever array a run is given with this dtype, shape and strides."""
        return self._like(x, Buffer(x.dtype, x.size, is_given=True))

    def traced(self, x: Traced | Array) -> Traced:
        if isinstance(x, Traced):
            return x
        if id(x) not in self._constants:  # The buffer keeps the array, and so its id.
            self._constants[id(x)] = self._like(x, Buffer(x.dtype, x.size, constant=x))
        return self._constants[id(x)]

    def _like(self, x: Array, buffer: Buffer) -> Traced:
        if x.itemsize not in _COPIED_SIZES or x.dtype.hasobject or not x.flags.aligned:
            raise NotTraceable(f"an array of {x.dtype}")
        return Traced(self, buffer, x.shape, tuple(n // x.itemsize for n in x.strides))

    def evaluate(
        self, formula: Formula, inputs: Sequence[Any], dtypes: Sequence[np.dtype[Any]] = ()
    ) -> list[Traced]:
        dtypes = dtypes or [FLOAT32] * len(formula.outputs)
        if any(dtype not in ELEMENTS for dtype in (*dtypes, *(x.dtype for x in inputs))):
            raise NotTraceable("a formula takes float32, 16-bit floats and booleans")
        shapes = formula.output_shapes([x.shape for x in inputs])
        outputs = list(map(self.new, shapes, dtypes))
        call = Evaluate(formula, list(map(self.traced, inputs)), outputs)
        self.calls.append(self._per_row_part(call) if call.shape[-1:] == (0,) else call)
        return outputs

    def _per_row_part(self, call: Evaluate) -> Evaluate:
        """The extension does nothing for empty rows, but they have their one value each too."""
        instructions = tuple(
            Instruction("constant", constant_bits(_EMPTY_FOLDS.get(x.detail.op, 0)))
            if x.opcode == "reduce"
            else x
            for x in call.formula.instructions
        )
        wanted = [i for i, y in enumerate(call.outputs) if y.size]
        return Evaluate(
            Formula(instructions, tuple(call.formula.outputs[i] for i in wanted)),
            [x if x.size else self.traced(np.zeros((), FLOAT32)) for x in call.inputs],
            [call.outputs[i] for i in wanted],
        )

    def copy(self, source: Traced | Array, target: Traced) -> None:
        self.calls.append(Copy([self.traced(source)], [target]))

    def contiguous(self, x: Any) -> Traced:
        traced = self.traced(x)
        return traced if traced.is_contiguous else traced.copy()

    def dot(
        self,
        a: Any,
        b: Any,
        c: Any,
        unit: Unit,
        read: tuple[Conversion, Conversion],
        write: Conversion,
        order: Order | None,
        scales: Sequence[Any] | None = None,
    ) -> Traced:
        out = self.new(product_shape(a.shape, b.shape), FLOAT32)
        if c is not None:
            self.copy(c, out)
        is_thin = a.shape[-2] <= THIN_ROWS and not isinstance(b, Gathered)
        left = self.traced(a).astype(FLOAT32) if is_thin else self.traced(a)
        right: Traced | Packed
        offsets = None
        if isinstance(b, Gathered):
            right, offsets = self.contiguous(b.data), (b.rows, b.columns)
        else:
            right = b if isinstance(b, Packed) else self.traced(b)
        batched = batched_scales(scales, out.shape[:-2]) if scales else ()
        how = unit, read, write, order, tuple(map(self._dense_floats, batched))
        self.calls.append(Dot(left, right, offsets, out, c is not None, *how))
        return out

    def _dense_floats(self, x: Traced | Array) -> Traced:
        """A constant is laid out now, and not in every run."""
        if isinstance(x, Traced):
            return self.contiguous(x.astype(FLOAT32))
        dense = self.traced(np.ascontiguousarray(x, FLOAT32))
        # NumPy gives an empty array strides of 0.
        return Traced(self, dense.buffer, dense.shape, contiguous_strides(dense.shape))

    def block_extrema(self, x: Any, read: Conversion, wanted: Sequence[Extreme]) -> list[Traced]:
        blocks = self._blocks(x)
        outputs = [self.new(blocks.shape[::2], FLOAT32) for _ in wanted]
        self.calls.append(BlockExtrema([blocks], outputs, read, wanted))
        return [y.reshape(_per_block(x.shape)) for y in outputs]

    def quantize(
        self,
        x: Any,
        read: Conversion,
        how: Quantizer,
        factor: Any,
        zero: Any = None,
        scale: Any = None,
    ) -> Traced:
        blocks = self._blocks(x)

        def of_blocks(y: Any) -> Any:
            if y is None:
                return None
            stretched = np.broadcast_to(y, _per_block(x.shape))
            return self._dense_floats(stretched).reshape(blocks.shape[::2])

        out = self.new(blocks.shape, FLOAT32)
        factor, zero, scale = map(of_blocks, (factor, zero, scale))
        self.calls.append(Quantize(blocks, read, how, factor, zero, scale, [out]))
        return out.reshape(x.shape)

    def _blocks(self, x: Any) -> Traced:
        if x.dtype not in ELEMENTS:
            raise NotTraceable(f"blocks of {x.dtype}")
        return self.contiguous(x).reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    def reduce(self, op: Reduction, x: Any, read: Conversion, write: Conversion) -> Traced:
        out = self.new((x.shape[0], x.shape[2]), FLOAT32)
        self.calls.append(Reduce(op, [self.contiguous(x)], [out], read, write))
        return out
