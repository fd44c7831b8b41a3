"""A product of two dequantised tensors, as runtimes compute it: on the codes, and then scaled."""

from typing import NamedTuple

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import Attributes
from fakelowp.ops.custom.scaled_product import promoting
from fakelowp.ops.standard.products.convolution import conv
from fakelowp.ops.standard.products.integer import convolved_codes, per_filter
from fakelowp.ops.standard.quantization import matmul_integer


class Codes(NamedTuple):
    """The inputs of a DequantizeLinear."""

    values: Array
    scale: Array
    zero_point: Array | None


def dequantized_product(
    ctx: Context, attributes: Attributes, x: Codes, w: Codes, bias: Array | None
) -> Term:
    """The MatMul, Gemm or Conv that `ctx.node` names. `x` has one scale, and `w` may have one for
    each output channel. Floating-point codes have no zero point."""
    a, b, are_floats = x.values, w.values, is_float(x.values.dtype)
    numerics = ctx.numerics.in_float32()
    ctx = ctx._replace(numerics=numerics._replace(products=promoting(numerics)))
    if ctx.node.op_type == "Conv":
        if are_floats:
            sums = conv(ctx, a, b, **attributes)
        else:
            sums = convolved_codes(
                ctx, a, b, x.zero_point, w.zero_point, channels_last=True, **attributes
            )
        w_scale = per_filter("the scale of W", w.scale, b)
        bias = None if bias is None else per_filter("the bias", bias, b)
    else:
        if ctx.node.op_type == "Gemm":
            a, b = (
                (a.T if attributes.get("transA") else a),
                (b.T if attributes.get("transB") else b),
            )
        sums = (
            ctx.matmul(a, b)
            if are_floats
            else matmul_integer(ctx, a, b, x.zero_point, w.zero_point)
        )
        w_scale = w.scale.reshape(()) if w.scale.size == 1 else w.scale

    y = ctx.float32(sums) * (ctx.float32(x.scale.reshape(())) * ctx.float32(w_scale))
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    y = y if alpha == 1 else alpha * y
    return y if bias is None or beta == 0 else y + beta * ctx.float32(bias)
