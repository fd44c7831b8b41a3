"""A product under a recipe. The weight is the right operand here."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fakelowp._types import Array, Floats
from fakelowp.arithmetic.conversions import TO_FP32, Conversion
from fakelowp.arithmetic.orders import Order
from fakelowp.arithmetic.quantization.methods import Method
from fakelowp.arithmetic.units import Unit
from fakelowp.kernels.protocol import Gathered, Packed, product_shape
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.quantization.delays import in_this_step
from fakelowp.ops.core.quantization.operands import Quantized, fake_quantize, quantize
from fakelowp.ops.core.quantization.watching import show

if TYPE_CHECKING:
    from fakelowp.ops.core.context import Context


class _Weights(NamedTuple):
    """`pieces` has a matrix for each stretch of k that the unit takes at once. `scales` is
    [..., k blocks, N], and None if the pieces have been dequantised."""

    pieces: list[Any]
    scales: Floats | None = None
    tensor_scale: Floats | None = None


def _ordinary(ctx: "Context") -> "Context":
    return ctx._replace(numerics=ctx.numerics._replace(quantized=None))


def _stretches(method: Method, depth: int) -> list[slice]:
    recipe, size = method.recipe, depth
    if method.applied == "promotion" and recipe.activations:
        size = recipe.activations.along_k or recipe.weights.along_k
    return [slice(first, first + size) for first in range(0, depth, size)]


def _weights(ctx: "Context", method: Method, b: Array) -> _Weights:
    scaling = in_this_step(ctx, b, method.recipe.weights, "weights")
    arguments = ctx, b.mT, scaling, ctx.numerics.load
    show("weights", *arguments[1:])
    if method.applied == "dequantize":
        return _Weights([fake_quantize(*arguments).mT])
    elements, scales, _, tensor_scale = quantize(*arguments)
    pieces = [elements.mT[..., ks, :] for ks in _stretches(method, b.shape[-2])]
    return _Weights(pieces, scales.mT, tensor_scale)


def packed_weights(ctx: "Context", method: Method, b: Array) -> Packed:
    """Quantised once, and fit only for `quantized_product`."""
    if not b.size:
        return Packed(b.shape, b)
    weights = _weights(ctx, method, b)
    read = Conversion(method.unit.inputs[1]) if method.unit else ctx.numerics.operands[1]
    pieces = [ctx.kernels.pack(piece, read) for piece in weights.pieces]
    scales = None if weights.scales is None else np.ascontiguousarray(weights.scales)
    return Packed(b.shape, weights._replace(pieces=pieces, scales=scales))


def quantized_product(
    ctx: "Context",
    method: Method,
    a: Array,
    b: Array | Packed | Gathered,
    start: Floats | None,
    write: Conversion,
) -> Floats:
    """`start` is added after the scales, since it has none of them."""
    b = b.unfolded() if isinstance(b, Gathered) else b
    if 0 in (*a.shape, *b.shape):
        return _ordinary(ctx).matmul(a, np.zeros(b.shape, np.float32), write, start)
    if ctx.node.weight == 0 and not isinstance(b, Packed):
        total = ctx.float32(_total(ctx, method, b.mT, _weights(ctx, method, a.mT)).values.mT)
    else:
        weights = b.contents if isinstance(b, Packed) else _weights(ctx, method, b)
        total = _total(ctx, method, a, weights)
    return (total if start is None else total + ctx.float32(start)).convert(write)


def _total(ctx: "Context", method: Method, a: Array, weights: _Weights) -> Term:
    scaling, read = method.recipe.activations, ctx.numerics.load
    scaling = scaling and in_this_step(ctx, a, scaling, "activations")
    if scaling:
        show("activations", a, scaling, read)
    if method.unit is None or scaling is None or weights.scales is None:
        a = a if scaling is None else fake_quantize(ctx, a, scaling, read)
        return ctx.float32(_ordinary(ctx).matmul(a, weights.pieces[0], TO_FP32))

    left = quantize(ctx, a, scaling, read)
    unit, (*batch, rows, depth) = method.unit, a.shape
    columns = weights.pieces[0].shape[-1]
    own_order = ctx.numerics.for_sum(depth, rows, columns).products
    if own_order and method.applied != "epilogue":
        raise ValueError(
            f"products and split_k cannot reorder {method.recipe}, whose scales change along k;"
            " give them by a rule to the other products alone"
        )
    if method.applied == "unit":
        batch = list(product_shape(a.shape, weights.pieces[0].shape)[:-2])
        blocks = -(-depth // scaling.along_k)
        scales = (
            np.broadcast_to(left.scales, (*batch, rows, blocks)),
            np.broadcast_to(weights.scales, (*batch, blocks, columns)),
        )
        total = _sums(ctx, unit, left.elements, weights.pieces[0], None, scales)
    elif method.applied == "promotion":
        total = _promoted(ctx, method, unit, left, weights.pieces, weights.scales, method.order)
    else:
        sums = _sums(ctx, unit, left.elements, weights.pieces[0], own_order or method.order)
        of_rows, of_columns = ctx.float32(left.scales), ctx.float32(weights.scales)
        # cuBLAS multiplies two scalars first. PyTorch's row-wise kernel takes the rows' first.
        are_scalars = scaling.block == method.recipe.weights.block == "tensor"
        total = sums * (of_rows * of_columns) if are_scalars else sums * of_rows * of_columns

    of_tensors = [
        ctx.float32(x) for x in (left.tensor_scale, weights.tensor_scale) if x is not None
    ]
    if of_tensors:
        total = total * (of_tensors[0] * of_tensors[1] if of_tensors[1:] else of_tensors[0])
    return total


def _sums(
    ctx: "Context",
    unit: Unit,
    a: Array,
    b: Array | Packed,
    order: Order | None,
    scales: tuple[Floats, Floats] | None = None,
) -> Term:
    read = Conversion(unit.inputs[0]), Conversion(unit.inputs[1])
    return ctx.float32(ctx.kernels.dot(a, b, None, unit, read, TO_FP32, scales, order))


def _promoted(
    ctx: "Context",
    method: Method,
    unit: Unit,
    left: Quantized,
    pieces: list[Any],
    scales: Floats,
    order: Order | None,
) -> Term:
    """As in DeepSeek-V3: total += (sum * the activations' scale) * the weight's."""
    total = ctx.float32(0)
    for number, ks in enumerate(_stretches(method, left.elements.shape[-1])):
        # A scaling that has one block along k has one scale for all the stretches.
        i, j = min(number, left.scales.shape[-1] - 1), min(number, scales.shape[-2] - 1)
        sums = _sums(ctx, unit, left.elements[..., ks], pieces[number], order)
        scaled = sums * ctx.float32(left.scales[..., i : i + 1])
        total = ctx.float32((total + scaled * ctx.float32(scales[..., j : j + 1, :])).values)
    return total
