"""Matrix products, which PyTorch leaves to cuBLAS.

cuBLAS is closed. Its kernels on tensor cores are taken to walk k once and to add the bias in
float32, which is the general rule. Where it is known to run other kernels, a node says so, unless
the profile has been given an order of k for it.
"""

import math
from typing import Any

from fakelowp.arithmetic.units import Chain
from fakelowp.ops.core.context import Context
from fakelowp.ops.devices.torch_cuda.coverage import cuda_kernel


def _check_kernel(ctx: Context, rows: int, depth: int, columns: int, has_bias: bool) -> None:
    if not rows * depth * columns or ctx.numerics.for_sum(depth, rows, columns).products:
        return
    is_float32 = ctx.numerics.operands[0].format.bits > 16
    # One product has no order. In float32, a bias may be fused with it or not.
    if depth == 1 and not (has_bias and is_float32):
        return
    if is_float32 and isinstance(ctx.numerics.unit, Chain):
        ctx.undescribed("float32 products run in cuBLAS, in an order that is not published")
    elif 1 in (rows, columns):
        ctx.undescribed(
            "a product with one row or one column may run in cuBLAS's matrix-vector kernels,"
            " which are closed"
        )


@cuda_kernel("MatMul", takes_packed=True)
def matmul(ctx: Context, a: Any, b: Any) -> Any:
    if a.ndim and b.ndim:
        # The rows of a batch that shares one matrix are the rows of one product.
        rows = math.prod(a.shape[:-1] if b.ndim <= 2 else a.shape[-2:-1])
        _check_kernel(ctx, rows, a.shape[-1], b.shape[-1] if b.ndim > 1 else 1, has_bias=False)
    return NotImplemented


@cuda_kernel("Gemm", takes_packed=True)
def gemm(ctx: Context, a: Any, b: Any, c: Any = None, **attributes: Any) -> Any:
    if not a.ndim or b.ndim != 2:
        return NotImplemented
    has_bias = c is not None and attributes["beta"] != 0
    depth = a.shape[-2 if attributes["transA"] and a.ndim > 1 else -1]
    rows, columns = (math.prod(x.shape) // max(depth, 1) for x in (a, b))
    _check_kernel(ctx, rows, depth, columns, has_bias)
    if has_bias and not all(map(_scales_exactly, (attributes["alpha"], attributes["beta"]))):
        ctx.undescribed("cuBLAS may fuse the multiplication by alpha or beta with the addition")
    return NotImplemented


def _scales_exactly(factor: float) -> bool:
    return abs(math.frexp(factor)[0]) in (0, 0.5)
