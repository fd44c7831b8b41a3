"""The Kernels protocol on the C++ extension."""

import os
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion, Rounding
from fakelowp.arithmetic.devices.nnpi_tables import TableFunction, coefficients
from fakelowp.arithmetic.fields import whole_number
from fakelowp.arithmetic.formats import FP16, FP32
from fakelowp.arithmetic.units import (
    FAMILY_NAMES,
    SCALE_MIN_EXPONENTS,
    AlignedSum,
    Chain,
    PairwiseSum,
    Unit,
    WidenedSum,
)
from fakelowp.kernels.buffers import empty
from fakelowp.kernels.protocol import Bags, Binary, Packed, Pooling, Reduction, Unary, product_shape

try:
    import fakelowp._native as _native
except ImportError as error:
    raise ImportError(
        f"fakelowp's C++ extension cannot be loaded ({error}); reinstall fakelowp, run Python"
        " outside its source folder, or pass backend='reference'"
    ) from error

MAX_THREADS = 1024
_WORTH_A_TABLE = 1 << 17
_COSTLY: set[Unary] = {"erf", "log", "log1p", "softplus", "sin", "cos", "tanh", "sigmoid"}
_EXACT_DEPTH = 256  # So many products of 8-bit integers add up to less than 2^24.

num_threads = _native.num_threads


def set_num_threads(n: int) -> None:
    _native.set_num_threads(whole_number("the number of threads", n, 1, MAX_THREADS))


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


set_num_threads(min(_usable_cpus(), MAX_THREADS))


@cache
def _conversion(to: Conversion) -> _native.Narrowing:
    format = to.format
    signed_zero = format.specials != "fnuz"
    return _native.Narrowing(
        format.mantissa_bits, format.min_exponent, format.max, to.overflow, signed_zero
    )


@cache
def _unit(unit: Unit) -> _native.Chain | _native.MatrixUnit:
    if isinstance(unit, Chain):
        return _native.Chain(
            fused=unit.product is None,
            product=_conversion(Conversion(unit.product or FP32)),
            accumulator=_conversion(Conversion(unit.accumulator)),
            flush_products=unit.flush_products,
            flush_sums=unit.flush_sums,
            smallest_normal_operand=unit.input.smallest_normal,
        )
    step = unit.step if isinstance(unit, WidenedSum) else unit
    lowest = step.inputs[0].min_exponent, step.inputs[1].min_exponent
    flushes = unit.flush_operands or isinstance(unit, PairwiseSum)
    flush_a, flush_b = (format.smallest_normal * flushes for format in unit.inputs)
    common = _native.Family[FAMILY_NAMES[type(unit)]], unit.block, *lowest, flush_a, flush_b
    if not isinstance(step, AlignedSum):
        return _native.MatrixUnit(*common, _conversion(TO_FP32), lanes=getattr(unit, "lanes", 1))
    return _native.MatrixUnit(
        *common,
        _conversion(Conversion(step.result)),
        toward_zero=step.rounding == "toward_zero",
        alignment_bits=step.alignment_bits,
        exponent_floor=step.exponent_floor,
        group=step.group,
        scale_block=step.scale_block,
        min_exponent_scale=SCALE_MIN_EXPONENTS[step.scale or "ue8m0"],
    )


def round(
    x: Array,
    to: Conversion,
    rounding: Rounding = "nearest_even",
    seed: int = 0,
    out: Floats | None = None,
) -> Floats:
    out = empty(x.shape) if out is None else out
    kernel = _native.round_doubles if x.itemsize == 8 else _native.round
    kernel(np.ascontiguousarray(x), out, _conversion(to), _native.Rounding[rounding], seed)
    return out


def pack(b: Floats, read: Conversion) -> Packed:
    try:
        return Packed(b.shape, _native.pack(b, _conversion(read)))
    except MemoryError:
        raise MemoryError(f"there is no memory for packing weights of shape {b.shape}") from None


def dot(
    a: Floats,
    b: Floats | Packed,
    c: Floats | None,
    unit: Unit,
    read: tuple[Conversion, Conversion],
    write: Conversion,
    scales: tuple[Floats, Floats] | None = None,
) -> Floats:
    out = empty(product_shape(a.shape, b.shape))
    if c is not None:
        out[...] = c
    how = c is not None, _unit(unit), _conversion(read[0]), _conversion(read[1]), _conversion(write)
    right, packed = (a, b.contents) if isinstance(b, Packed) else (b, None)
    scale_a, scale_b = map(np.ascontiguousarray, scales) if scales else (None, None)
    _native.dot(a, right, packed, out, *how, scale_a, scale_b)
    return out


@lru_cache(maxsize=32)
def _at_every_half(op: Unary, read: Conversion, write: Conversion) -> Floats:
    return unary(op, np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype("f4"), read, write)


def unary(op: Unary, x: Floats, read: Conversion, write: Conversion) -> Floats:
    out = empty(x.shape)
    if x.size >= _WORTH_A_TABLE and op in _COSTLY and read.format == FP16:
        _native.look_up(_at_every_half(op, read, write), np.ascontiguousarray(x), out)
        return out
    _native.unary(_native.Unary[op], x, out, _conversion(read), _conversion(write))
    return out


def binary(op: Binary, a: Floats, b: Floats, read: Conversion, write: Conversion) -> Floats:
    out = empty(a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape))
    _native.binary(_native.Binary[op], a, b, out, _conversion(read), _conversion(write))
    return out


def reduce(op: Reduction, x: Floats, read: Conversion, write: Conversion) -> Floats:
    out = empty((x.shape[0], x.shape[2]))
    x = np.ascontiguousarray(x)
    _native.reduce(_native.Reduction[op], x, out, _conversion(read), _conversion(write))
    return out


def softmax(x: Floats, read: Conversion, write: Conversion) -> Floats:
    out = empty(x.shape)
    _native.softmax(np.ascontiguousarray(x), out, _conversion(read), _conversion(write))
    return out


def integer_dot(a: Array, b: Array) -> NDArray[np.int64]:
    total = np.zeros(product_shape(a.shape, b.shape), np.int64)
    for k in range(0, a.shape[-1], _EXACT_DEPTH):
        left, right = a[..., k : k + _EXACT_DEPTH], b[..., k : k + _EXACT_DEPTH, :]
        operands = left.astype(np.float32), right.astype(np.float32)
        total += dot(*operands, None, Chain(FP32), (TO_FP32, TO_FP32), TO_FP32).astype(np.int64)
    return total


def mac(a: Floats, b: Floats, c: Floats, read: Conversion, write: Conversion) -> Floats:
    out = empty(a.shape)
    _native.multiply_add(np.ascontiguousarray(a), b, c, out, _conversion(read), _conversion(write))
    return out


@cache
def _table(function: TableFunction, instruction_set: str) -> Floats:
    table = empty((1 << 16,))
    _native.tabulate(_native.TableFunction[function], coefficients(function), table)
    return table


def table_function(function: TableFunction, x: Floats) -> Floats:
    out = empty(x.shape)
    _native.look_up(_table(function, _native.instruction_set()), np.ascontiguousarray(x), out)
    return out


def nnpi_layer_norm(
    x: Floats, affine: tuple[Floats, Floats] | None, epsilon: float, half: Conversion
) -> tuple[Floats, Floats, Floats]:
    gamma, beta = (round(part, half) for part in affine) if affine else (None, None)
    results = empty(x.shape), empty(x.shape[:1]), empty(x.shape[:1])
    _native.nnpi_layer_norm(np.ascontiguousarray(x), gamma, beta, *results, epsilon, half.overflow)
    return results


def pool_rows(bags: Bags, pooling: Pooling, read: Conversion, flush_subnormals: bool) -> Floats:
    out = empty((len(bags.offsets) - 1, bags.columns))
    _native.pool_rows(
        np.ascontiguousarray(bags.table).view(np.uint8),
        bags.bits,
        np.ascontiguousarray(bags.indices),
        bags.offsets,
        None if bags.weights is None else np.ascontiguousarray(bags.weights),
        out,
        _native.Pooling[pooling],
        _conversion(read),
        flush_subnormals,
    )
    return out


def distance(found: Floats, wanted: Floats) -> tuple[float, float]:
    """The largest difference, and the largest finite magnitude wanted. NaN equals NaN."""
    return _native.distance(np.ascontiguousarray(found), np.ascontiguousarray(wanted))
