"""Cases for quantised operators and embedding bags."""

import numpy as np

from fakelowp._types import Array
from fakelowp.ops import quantize_rowwise
from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.dice import Dice, recipe
from fakelowp.testing.generate.samples import Shape


def _scale(d: Dice, shape: Shape = ()) -> Array:
    return np.asarray(d.rng().uniform(0.01, 0.5, shape), np.float32)


def _codes(d: Dice, shape: Shape, dtype: type = np.uint8) -> Array:
    return d.integers(shape, 0, 255).astype(dtype)


@recipe("DequantizeLinear QuantizeLinear")
def linear_quantization(d: Dice) -> Case:
    shape, dtype = d.shape(1), d.choice(np.uint8, np.int8)
    axis = d.axis(len(shape))
    layout = d.choice((), (shape[axis],))
    x = d.floats(shape) if d.op_type == "QuantizeLinear" else _codes(d, shape, dtype)
    return d.node(x, _scale(d, layout), d.maybe(_codes(d, layout, dtype)), axis=axis)


@recipe("DynamicQuantizeLinear")
def dynamic_quantization(d: Dice) -> Case:
    return d.node(d.floats(d.shape(1)), outputs=3)


@recipe("Int8Quantize")
def int8_quantize(d: Dice) -> Case:
    return d.node(d.floats(d.shape()), _scale(d), d.integers((), -128, 255, np.int32))


@recipe("Int8Gemm MatMulInteger")
def integer_product(d: Dice) -> Case:
    m, k, n = d.integer(1, 9), d.integer(1, 300), d.integer(1, 20)
    a, a_zero = _codes(d, (m, k)), _codes(d, ())
    if d.op_type == "MatMulInteger":
        return d.node(
            a, _codes(d, (k, n)), d.maybe(a_zero), d.maybe(_codes(d, ())), labels=["MK", "KN"]
        )
    w = _codes(d, (n, k), np.int8), _scale(d), _codes(d, (), np.int8)
    return d.node(a, _scale(d), a_zero, *w, d.floats((n,)), 1000 * _scale(d), _codes(d, ()))


@recipe("EmbeddingBag")
def embedding_bag(d: Dice) -> Case:
    rows, columns, bits = d.integer(1, 9), d.integer(1, 50), d.choice(0, 8, 4)
    if bits:
        values = d.rng().standard_normal((rows, columns * 8 // bits), np.float32)
        table = quantize_rowwise(values, 4 if bits == 4 else 8, backend="reference")
    else:
        table = d.floats((rows, columns))
    lengths = d.integers((d.integer(1, 4),), 0, 20, np.int32)
    indices = d.integers((lengths.sum(),), 0, rows - 1)
    return d.node(
        table,
        indices,
        lengths,
        d.maybe(d.floats(indices.shape)),
        bits=bits,
        mode=d.choice("sum", "mean"),
    )
