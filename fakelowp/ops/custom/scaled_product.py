"""The product of two fp8 matrices with their scales in its epilogue: `torch._scaled_mm` on a GPU.

The steps for one scale per tensor are cuBLAS's, as Xun Ding's mmaemu project found them on an H100.
Those for a scale per row are interpreted from PyTorch's CUTLASS kernel.
"""

from dataclasses import replace
from typing import Literal

from fakelowp._types import Array
from fakelowp.arithmetic.conversions import TO_FP32
from fakelowp.arithmetic.formats import FP32
from fakelowp.arithmetic.orders import SEQUENTIAL, Blocks, Order, Parts
from fakelowp.arithmetic.per_node.numerics import Numerics
from fakelowp.arithmetic.units import AlignedSum
from fakelowp.kernels.protocol import Packed
from fakelowp.ops.core.checks import check_float, dtype_of
from fakelowp.ops.core.context import Context, matmul_shape
from fakelowp.ops.core.registry import DOMAIN, operator
from fakelowp.ops.standard.casts import convert

PROMOTION_INTERVAL = 128

# Of TensorProto.DataType: float32, the two 16-bit floats and the four of 8 bits.
_FloatType = Literal[1, 10, 16, 17, 18, 19, 20]


def promoting(numerics: Numerics) -> Order | None:
    """The order of k in which a unit that keeps a narrow sum hands it on to a float32 one.

    A profile's own order stays, except that the parts of a plain split are promoted too.
    """
    unit, order = numerics.unit, numerics.products
    if not isinstance(unit, AlignedSum) or unit.result_bits >= FP32.mantissa_bits:
        return order
    promoted = Blocks(-(-PROMOTION_INTERVAL // unit.block) * unit.block, start_joins="first")
    if isinstance(order, Parts) and order.each == SEQUENTIAL:
        return replace(order, each=promoted)
    return order or promoted


def _scale(name: str, scale: Array, per_line: tuple[int, int]) -> Array:
    if scale.size != 1 and scale.shape != per_line:
        raise ValueError(
            f"{name} must be one value or have the shape {per_line}, not {scale.shape}"
        )
    return scale.reshape(()) if scale.size == 1 else scale


@operator(
    "ScaledMatMul",
    domain=DOMAIN,
    control_inputs=[2, 3, 4, 5],
    operands=[0, 1],
    as_matrix=lambda b, attributes: b,
    types_outputs=True,
    order="other",
)
def scaled_matmul(
    ctx: Context,
    a: Array,
    b: Array | Packed,
    a_scale: Array,
    b_scale: Array,
    bias: Array | None = None,
    y_scale: Array | None = None,
    *,
    output_dtype: _FloatType = 1,
    fast_accumulation: int = 0,
) -> Array:
    """Only an 8-bit result is multiplied by `y_scale`, and it saturates."""
    check_float(a, a_scale, b_scale, bias, y_scale)
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("A and B must be matrices")
    rows, columns = matmul_shape(a.shape, b.shape)
    if bias is not None and bias.size != columns:
        raise ValueError(f"the bias must have {columns} values, one per column")
    left = ctx.float32(_scale("the scale of A", a_scale, (rows, 1)))
    right = ctx.float32(_scale("the scale of B", b_scale, (1, columns)))

    numerics = ctx.numerics.for_sum(a.shape[1], rows, columns)
    order = None if fast_accumulation else promoting(numerics)
    sums = ctx.float32(ctx.matmul(a, b, TO_FP32, order=order))
    by_rows = a_scale.shape == (rows, 1) and b_scale.shape == (1, columns)
    y = sums * left * right if by_rows and rows * columns > 1 else sums * (left * right)
    y = y + (0 if bias is None else ctx.float32(bias.reshape(columns)))
    dtype = dtype_of(output_dtype)
    if y_scale is not None and dtype.itemsize == 1:
        y = y * ctx.float32(_scale("the scale of the result", y_scale, (1, 1)))
    return convert(ctx, y.values, dtype)
