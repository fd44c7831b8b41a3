"""Fully connected layers, sums, activations and embedding bags."""

from decimal import Context
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from fakelowp.arithmetic.formats import FLOAT32, FP16, HALF
from fakelowp.arithmetic.nnpi_tables import TableFunction
from fakelowp.arithmetic.units import Chain
from fakelowp.kernels.protocol import Array, Packed, Pooling
from fakelowp.ops.embedding import Mode, pool
from fakelowp.ops.machine import Machine
from fakelowp.ops.registry import DOMAIN, variant
from fakelowp.ops.standard import activations, linalg
from fakelowp.ops.standard.checks import check_float

_BLOCK = 128


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) >= FP16.smallest_normal, x, np.float32(0))


def _sums_in_half(on: Machine) -> bool:
    return isinstance(on.profile.unit, Chain) and on.profile.unit.flush_sums


def _bias(on: Machine, c: Array) -> Array:
    beta = (on.read(c) + 0).values
    return _flushed(beta) if _sums_in_half(on) else beta


@variant("nnpi", "Gemm")
def gemm(
    on: Machine, a: Array, b: Array | Packed, c: Array | None = None, **attributes: Any
) -> Array:
    """The sum starts from the bias, and its result is not clamped."""
    if attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1 or a.dtype.kind in "iu":
        return linalg.gemm(on, a, b, c, **attributes)
    a, b = linalg.gemm_operands(a, b, c, attributes.get("transA", 0), attributes.get("transB", 0))
    return on.matmul(a, b, HALF, start=None if c is None else _bias(on, c))


def blocked_gemm(on: Machine, a: Array, b: Array, c: Array) -> Array:
    """The emulator's fully connected layers without NNPI in their names: k goes in blocks, and
    the bias comes last."""
    linalg.gemm_operands(a, b, c, 0, 0)
    in_half = _sums_in_half(on)
    unit = (
        Chain(FP16, product=FP16, accumulator=FP16, flush_products=True)
        if in_half
        else on.profile.unit
    )
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(0, len(b), _BLOCK):
        block = on.kernels.dot(
            a[:, k : k + _BLOCK], b[k : k + _BLOCK], None, unit, on.profile.to_operands, FLOAT32
        )
        total = on.kernels.binary(
            "add",
            _flushed(total) if in_half else total,
            block,
            FLOAT32,
            HALF if in_half else FLOAT32,
        )
    return on.kernels.binary("add", _flushed(total) if in_half else total, _bias(on, c), HALF, HALF)


@variant("nnpi", "Sum")
def add_all(on: Machine, *inputs: Array) -> Array:
    check_float(*inputs)
    return reduce(partial(on.binary, "add"), inputs, np.zeros((), np.float32))


def _from_table(function: TableFunction, on: Machine, x: Array) -> Array:
    check_float(x)
    return on.kernels.table_function(function, x)


variant("nnpi", "Sigmoid")(partial(_from_table, "sigmoid"))
variant("nnpi", "Tanh")(partial(_from_table, "tanh"))


@variant("nnpi", "Swish")
def swish(on: Machine, x: Array, *, alpha: float = 1.0) -> Array:
    return _from_table("swish", on, x) if alpha == 1 else activations.swish(on, x, alpha=alpha)


def _log(odds: float) -> float:
    """Without libm."""
    return float(Context(prec=30, traps=[]).create_decimal_from_float(odds).ln(Context(traps=[])))


@variant("nnpi", "Logit", DOMAIN)
def logit(on: Machine, x: Array, *, eps: float = 1e-6) -> Array:
    check_float(x)
    low, v = on.exact(eps), on.rounded(x)
    high = 1 - low
    low_half, high_half = low.rounded(HALF), high.rounded(HALF)
    u = np.select([v > high_half, v < low_half], [high_half, low_half], v)
    wide = np.float64(low.values)
    y = np.select(
        [~((u >= 0) & (u <= 1)), u < low.values, v >= high.values],
        [np.nan, _log(wide / (1 - wide)), _log((1 - wide) / wide)],
        (on.exact(u) / (1 - on.exact(u))).apply("log").values,
    )
    return on.exact(y).rounded(HALF)


@variant("nnpi", "EmbeddingBag", DOMAIN)
def embedding_bag(
    on: Machine,
    table: Array,
    indices: Array,
    lengths: Array,
    weights: Array | None = None,
    *,
    bits: Literal[0, 4, 8] = 0,
    mode: Mode = "sum",
) -> Array:
    pooling: Pooling = "nnpi" if bits == 4 or (bits and mode == "sum") else "fp16_sum"
    return pool(on, table, indices, lengths, weights, bits, mode, pooling)
