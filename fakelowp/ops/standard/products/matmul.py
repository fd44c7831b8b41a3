"""Matrix products, through the profile's dot-product unit."""

import numpy as np

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.kernels.protocol import Packed
from fakelowp.ops.core.checks import check_same_dtype
from fakelowp.ops.core.context import Context, matmul_shape
from fakelowp.ops.core.registry import Attributes, operator


@operator("MatMul", operands=[0, 1], as_matrix=lambda b, attributes: b, order="monotonic")
def matmul(ctx: Context, a: Array, b: Array | Packed) -> Array:
    check_same_dtype(a, b)
    if isinstance(b, Packed) or is_float(a.dtype):
        return ctx.matmul(a, b)
    matmul_shape(a.shape, b.shape)
    return np.asarray(a @ b)


def gemm_weights(b: Array, attributes: Attributes) -> Array:
    return b.T if attributes.get("transB") else b


def gemm_operands(
    a: Array, b: Array | Packed, c: Array | None, trans_a: int, trans_b: int
) -> tuple[Array, Array | Packed]:
    if b.ndim != 2:
        raise ValueError("B must be a matrix; MatMul takes other ranks")
    check_same_dtype(a, b, a if c is None else c)
    a = a.mT if trans_a and a.ndim > 1 else a
    b = b.T if trans_b and not isinstance(b, Packed) else b
    shape = matmul_shape(a.shape, b.shape)
    if c is not None and np.broadcast_shapes(c.shape, shape) != shape:
        raise ValueError(f"C must broadcast to the product's shape, {shape}")
    return a, b


@operator("Gemm", operands=[0, 1], as_matrix=gemm_weights, order="monotonic")
def gemm(
    ctx: Context,
    a: Array,
    b: Array | Packed,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    a, b = gemm_operands(a, b, c, transA, transB)
    if not is_float(a.dtype):
        total = matmul(ctx, a, b) * (1 if alpha == 1 else alpha)
        return (total if c is None else total + c * (1 if beta == 1 else beta)).astype(a.dtype)
    # As in BLAS, beta = 0 ignores C even where it is not finite.
    return ctx.affine(a, b, None if c is None or beta == 0 else beta * ctx.read(c), alpha)
