"""Matrix products. The operands' layout picks the kernel, and so the order."""

from typing import Any

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.arithmetic.devices.torch_cpu import DOT, PRODUCTS, SMALLEST_GEMM
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.orders import SEQUENTIAL, Order
from fakelowp.kernels.protocol import Packed
from fakelowp.ops.core.checks import check_same_dtype
from fakelowp.ops.core.context import Context, matmul_shape
from fakelowp.ops.devices.torch_cpu.coverage import (
    THROUGH_MKL,
    aten_name,
    factor,
    kernel,
    not_described,
    result_format,
)
from fakelowp.ops.standard.products.matmul import gemm_operands

_BETA = 3  # Among the arguments of `baddbmm`.


def _is_small(a: Array, b: Array | Packed) -> bool:
    is_batched = b.ndim > 2 and a.ndim > 1
    return is_batched and a.shape[-2] * a.shape[-1] * b.shape[-1] < SMALLEST_GEMM


def _order(ctx: Context, a: Array, b: Array | Packed) -> Order | None:
    """The order of k that PyTorch takes; None where a rule has set one of its own."""
    if ctx.numerics.cuts_k:
        return None
    if _is_small(a, b) or result_format(ctx) == FP32:
        return SEQUENTIAL
    if b.ndim > 1:
        return PRODUCTS.get(ctx.node.layout, PRODUCTS["nn"])
    # A matrix that has to be copied comes out in rows, but a vector is read where it lies.
    vectors = [strides for strides in ctx.node.strides if len(strides) == 1]
    is_along_memory = not ctx.node.layout.startswith("t") and all(s == (1,) for s in vectors)
    return DOT if is_along_memory else SEQUENTIAL


@kernel("MatMul", "mm", "bmm", "mv", "dot", "baddbmm", takes_packed=True)
def matmul(ctx: Context, a: Array, b: Array | Packed) -> Any:
    check_same_dtype(a, b)
    matmul_shape(a.shape, b.shape)
    order, is_added_to = _order(ctx, a, b), aten_name(ctx) == "baddbmm"
    if result_format(ctx) != FP32:
        # The next nodes scale the sum and add to it, without fusing.
        is_fused = order == SEQUENTIAL or factor(ctx, _BETA) not in (0, 1)
        if is_added_to and is_fused and not _is_small(a, b):
            not_described(ctx, "with beta, or where only the left matrices are transposed")
    elif _is_small(a, b) and not isinstance(b, Packed):  # This kernel rounds each product.
        products = ctx.read(a[..., None, :]) * ctx.read(b.mT[..., None, :, :])
        return ctx.write(products.sum([-1], order))[..., 0]
    elif a.shape[-1] > 1 or is_added_to:
        not_described(ctx, THROUGH_MKL)
    return ctx.matmul(a, b, order=order)


@kernel("Gemm", "addmm", takes_packed=True)
def gemm(
    ctx: Context,
    a: Array,
    b: Array | Packed,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Array:
    a, b = gemm_operands(a, b, c, transA, transB)
    order, bias = _order(ctx, a, b), None if c is None or not beta else ctx.read(c)
    if result_format(ctx) == FP32:
        not_described(ctx, THROUGH_MKL)
    elif order == SEQUENTIAL:  # This kernel adds into the bias, and scales one operand by alpha.
        if alpha == 1:
            start = None if bias is None else ctx.starting(beta * bias)
            return ctx.matmul(a, b, start=start, order=order)
        not_described(ctx, "with alpha, where only the left matrix is transposed")
    total = ctx.float32(ctx.matmul(a, b, TO_FP32, order=order))
    total = total if alpha == 1 else alpha * total
    if bias is None:
        return ctx.write(total)
    return ctx.write(total + bias if beta == 1 else bias.fma(beta, total))
