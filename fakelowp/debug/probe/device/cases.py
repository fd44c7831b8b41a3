"""The one-node models that a device is asked about."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import Conversion
from fakelowp.arithmetic.formats import FP16, FP32, Format
from fakelowp.arithmetic.formula_text import FunctionName
from fakelowp.debug.probe.inputs import ProbeGenerator
from fakelowp.kernels import native
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.samples import KINDS, sample

_OPSET = 21
_LATER_OPSETS = {"Attention": 23, "RMSNormalization": 23, "Swish": 24}
_VALUES_OF_A_KIND = 256
_SUM_BINADES = 22  # Terms this far apart lose bits in a float32 sum, however narrow they are.


def one_node(
    op_type: str, *inputs: Array, constants: Sequence[int] = (), **attributes: Any
) -> Case:
    """`constants` are the positions of the inputs that are initializers."""
    tensors = {f"x{i}": x for i, x in enumerate(inputs)}
    node = helper.make_node(op_type, list(tensors), ["y"], **attributes)
    opset = _LATER_OPSETS.get(op_type, _OPSET)
    return Case([node], tensors, ["y"], opset, constants=[f"x{i}" for i in constants])


def _inverse_root(x: Array) -> Case:
    return one_node("Pow", x, np.array(-0.5, np.float32), constants=[1])


# A function that others are made of comes before them.
FUNCTIONS: dict[FunctionName, Callable[[Array], Case]] = {
    "exp": partial(one_node, "Exp"),
    "expm1": partial(one_node, "Elu"),
    "log": partial(one_node, "Log"),
    "tanh": partial(one_node, "Tanh"),
    "sigmoid": partial(one_node, "Sigmoid"),
    "softplus": partial(one_node, "Softplus"),
    "erf": partial(one_node, "Erf"),
    "sin": partial(one_node, "Sin"),
    "cos": partial(one_node, "Cos"),
    "sqrt": partial(one_node, "Sqrt"),
    "reciprocal": partial(one_node, "Reciprocal"),
    "rsqrt": _inverse_root,
    "silu": partial(one_node, "Swish"),
    "gelu": partial(one_node, "Gelu"),
    "gelu_tanh": partial(one_node, "Gelu", approximate="tanh"),
}


def _pointwise_convolution(a: Array, b: Array, constants: Sequence[int] = ()) -> Case:
    return one_node("Conv", b[None, :, :, None], a[..., None, None], constants=constants)


# Each gives a @ b, but for axes of size 1.
PRODUCTS: dict[str, Callable[..., Case]] = {
    "Gemm": partial(one_node, "Gemm"),
    "MatMul": partial(one_node, "MatMul"),
    "Conv": _pointwise_convolution,
}


def _reduction(op_type: str, x: Array) -> Case:
    return one_node(op_type, x, np.array([-1]), constants=[1])


# Each sums the rows of a matrix. All but the first then divide.
SUMS: dict[str, Callable[[Array], Case]] = {
    "ReduceSum": partial(_reduction, "ReduceSum"),
    "ReduceMean": partial(_reduction, "ReduceMean"),
    "GlobalAveragePool": lambda x: one_node("GlobalAveragePool", x[None, :, :, None]),
}
NORMS = "LayerNormalization", "InstanceNormalization"


class ProbeDrawer(NamedTuple):
    rng: np.random.Generator
    storage: Format

    def stored(self, x: Array) -> Floats:
        return native.round(x, Conversion(self.storage, saturate=True))

    def normal(self, *shape: int) -> Floats:
        return self.stored(self.rng.standard_normal(shape))

    def of_every_kind(self) -> Floats:
        """Ties, subnormals, the edges of the range, infinities and so on, in no order. Half are
        values of the format, which a load leaves alone."""
        shape = (_VALUES_OF_A_KIND,)
        x = np.concatenate([sample(self.rng, kind, shape, self.storage) for kind in KINDS])
        special = np.repeat(np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1], np.float32), 16)
        return self.rng.permutation(np.concatenate([x, self.stored(x), special]))

    def cancelling(self, rows: int, length: int) -> Floats:
        """In three rows of four, each term has its opposite; so the sum is its rounding errors."""
        rng, shape = self.rng, (rows, length)
        high = min(self.storage.max_exponent, 15) - length.bit_length() // 2
        exponents = rng.integers(
            max(high - _SUM_BINADES, self.storage.min_exponent), max(high, 1), shape
        )
        x = self.stored(np.ldexp(rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape), exponents))
        first, second = rng.permutation(length)[: length // 2 * 2].reshape(2, -1)
        x[:, second] = np.where(np.arange(rows)[:, None] % 4 != 3, -x[:, first], x[:, second])
        return x

    def arithmetic(self, op_type: str) -> list[Case]:
        a, b = self.of_every_kind(), self.of_every_kind()
        return [one_node(op_type, a, b), one_node(op_type, b, a, constants=[1])]

    def quotients(self) -> list[Case]:
        """Every pair of significands, up to fp16's number. Few of them show a reciprocal."""
        count = 1 << min(self.storage.mantissa_bits, FP16.mantissa_bits)
        x = self.stored(
            1 + (np.arange(count) + (self.storage == FP32) * self.rng.random(count)) / count
        )
        return [one_node("Div", *(np.ascontiguousarray(y) for y in np.meshgrid(x, x)))]

    def single_products(self, op_type: str) -> list[Case]:
        """Products with K = 1, which show conversions and little else."""
        column, row = self.of_every_kind()[:, None], self.normal(1, 16)
        column, row[0, 0] = np.where(np.isfinite(column), column, 0), 1
        weights = (row.T, column.T) if op_type != "Conv" else (column, row)
        return [PRODUCTS[op_type](column, row), PRODUCTS[op_type](*weights, constants=[1])]

    def pairs(self, op_type: str) -> list[Case]:
        return [SUMS[op_type](np.stack([self.of_every_kind(), self.of_every_kind()], axis=1))]

    def products(self, op_type: str, constants: Sequence[int]) -> list[Case]:
        generate = ProbeGenerator(self.rng, self.storage, self.storage)
        operands = [generate.matrices(*shape) for shape in [(24, 77, 40), (40, 1500, 72)]]
        given = 3 if op_type == "Gemm" else 2
        return [PRODUCTS[op_type](*x[:given], constants=constants) for x in operands]

    def sums(self, op_type: str) -> list[Case]:
        cases = [SUMS[op_type](self.cancelling(96, length)) for length in (7, 100, 1111, 5000)]
        if op_type.startswith("Reduce"):
            columns = np.ascontiguousarray(self.cancelling(96, 333).T)
            cases.append(one_node(op_type, columns, np.array([0]), constants=[1]))
        return cases

    def rows(self, op_type: str, count: int = 48) -> list[Case]:
        """Softmaxes and norms. A mean far from zero is what tells the ways to a variance apart."""
        cases = []
        for length in 37, 600:
            centres = self.rng.choice([0, 3, 20], (count, 1))
            x = self.stored(centres + 2 * self.rng.standard_normal((count, length)))
            inputs = {
                "LayerNormalization": (x, self.normal(length), self.normal(length)),
                "RMSNormalization": (x, self.normal(length)),
                "InstanceNormalization": (x[None], self.normal(count), self.normal(count)),
            }
            cases.append(one_node(op_type, *inputs.get(op_type, [x])))
        return cases

    def attention(self) -> list[Case]:
        """In the second head all scores are large, which magnifies their rounding errors."""
        q, k, v = (self.normal(1, 2, length, 24) for length in (96, 600, 600))
        q[:, 1], k[:, 1] = self.stored(q[:, 1] + 4), self.stored(k[:, 1] / 4 + 16)
        return [one_node("Attention", q, k, v)]

    def checks(self) -> dict[str, list[Case]]:
        """Fresh cases for each operator that a profile is checked on."""
        cases = {name: self.arithmetic(name) for name in ("Add", "Sub", "Mul", "Div")}
        for name in PRODUCTS:
            cases[name] = [
                *self.single_products(name),
                *self.products(name, ()),
                *self.products(name, [1]),
            ]
        cases |= {name: self.sums(name) for name in SUMS}
        for name in "Softmax", "LogSoftmax", "RMSNormalization", *NORMS:
            cases[name] = self.rows(name)
        for make in FUNCTIONS.values():
            case = make(self.of_every_kind()[1:])  # An odd number, for a vector kernel's tail.
            cases.setdefault(case.nodes[0].op_type, []).append(case)
        return cases | {"Attention": self.attention()}
