"""Formulas as data: what `Kernels.evaluate` runs.

A formula is a list of instructions, each of which is one float32 operation on earlier ones. Its
inputs broadcast to one shape, and its reductions run along the last axis of that.
"""

import struct
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fakelowp._types import Shape
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import Format
from fakelowp.arithmetic.orders import SEQUENTIAL, Order

Unary = Literal[
    "identity", "abs", "neg", "relu", "floor", "ceil", "rint", "round_away", "sign", "sqrt",
    "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf", "sin", "cos", "exponent",
    "glibc_exp", "mkl_sin", "mkl_cos",
    "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
]  # fmt: skip
Binary = Literal["add", "sub", "mul", "div", "max", "min", "pow", "copysign", "scale"]
Comparison = Literal["equal", "less", "less_equal"]
Reduction = Literal["sum", "prod", "max", "min"]
Opcode = Literal[
    "load", "constant", "unary", "binary", "fma", "compare", "select", "convert", "reduce",
    "look_up", "mufu",
]  # fmt: skip


class Fold(NamedTuple):
    """A reduction, and the order of a sum.

    "dot" sums the fused products of two operands. The running ones are Welford's mean and his sum
    of squared distances from it.
    """

    op: Reduction | Literal["dot", "running_mean", "running_squares"]
    order: Order = SEQUENTIAL


class LookUp(NamedTuple):
    """The bytes of float32 values. With a `key`, fp16 or bf16, the operand's code in that format
    picks one. Otherwise the operand is the index, truncated and clamped; NaN gives NaN."""

    values: bytes
    key: Format | None = None

    @property
    def array(self) -> Any:
        return np.frombuffer(self.values, np.float32)


class Instruction(NamedTuple):
    """`operands` number earlier instructions. What `detail` is depends on the opcode:

    | Opcode | Detail | Value |
    |---|---|---|
    | load | an input's number | that input, exactly; a boolean is 1 or 0 |
    | constant | float32's bits | that number |
    | unary, binary | the function | |
    | fma | a Conversion | a * b + c, converted from the exact value |
    | compare | a Comparison | 1 or 0 |
    | select | None | b where a is not 0, else c |
    | convert | a Conversion | the operand, converted |
    | reduce | a Fold | one value for each row |
    | mufu | a MufuFunction | that instruction of NVIDIA's special-function unit |
    | look_up | a LookUp | one of its values |
    """

    opcode: Opcode
    detail: Any = None
    operands: tuple[int, ...] = ()


class Formula(NamedTuple):
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @property
    def reduces(self) -> bool:
        return any(instruction.opcode == "reduce" for instruction in self.instructions)

    def output_shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        """Each is the inputs' common shape, with 1 for its last extent if a row has one value."""
        shape = np.broadcast_shapes(*inputs)
        varies: list[bool] = []
        for opcode, detail, operands in self.instructions:
            if opcode == "load":
                varies.append(inputs[detail][-1:] not in ((), (1,)))
            else:
                varies.append(opcode != "reduce" and any(varies[i] for i in operands))
        return [shape if varies[i] or not shape else (*shape[:-1], 1) for i in self.outputs]


def constant_bits(number: float) -> int:
    """The float32's bits. As such, -0 is not equal to +0, and NaN is equal to itself."""
    bits: int = struct.unpack("I", np.float32(number).tobytes())[0]
    return bits


class FormulaBuilder:
    """An instruction that is asked for twice is there once."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._numbers: dict[Instruction, int] = {}

    def add(self, opcode: Opcode, detail: Any = None, *operands: int) -> int:
        instruction = Instruction(opcode, detail, operands)
        number = self._numbers.setdefault(instruction, len(self.instructions))
        if number == len(self.instructions):
            self.instructions.append(instruction)
        return number

    def include(self, formula: Formula, inputs: Sequence[int]) -> list[int]:
        """Adds a formula whose inputs are these values, and returns its outputs."""
        values: list[int] = []
        for opcode, detail, operands in formula.instructions:
            if opcode == "load":
                values.append(inputs[detail])
            else:
                values.append(self.add(opcode, detail, *(values[i] for i in operands)))
        return [values[output] for output in formula.outputs]

    def finish(self, outputs: Sequence[int]) -> Formula:
        return Formula(tuple(self.instructions), tuple(outputs))


def converting(*conversions: Conversion) -> Formula:
    """The formula that takes one input through these in turn."""
    steps = (Instruction("convert", to, (number,)) for number, to in enumerate(conversions))
    return Formula((Instruction("load", 0), *steps), (len(conversions),))


IDENTITY = converting()
