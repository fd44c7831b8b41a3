"""What onnxruntime's dynamic and 4-bit quantisers write. Scales are never rounded."""

from typing import Literal

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp._types import Array
from fakelowp.arithmetic.formats import is_float
from fakelowp.ops.contrib.attention import check_projection, self_attention
from fakelowp.ops.contrib.masks import DEFAULT_FILTER
from fakelowp.ops.contrib.normalization import FUSED_EPSILON, embedding_rows, mask_lengths
from fakelowp.ops.contrib.steps import check_vector, run_step
from fakelowp.ops.core.checks import check_float
from fakelowp.ops.core.context import Context
from fakelowp.ops.core.formulas import Term
from fakelowp.ops.core.registry import MICROSOFT, operator
from fakelowp.ops.standard.movement.indexing import gather
from fakelowp.ops.standard.quantization import less_zero_point

_BYTE = 8
_FOUR_BIT_INTEGERS = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)


@operator(
    "MatMulIntegerToFloat",
    domain=MICROSOFT,
    control_inputs=[2, 3, 4, 5],
    result_types=[2],
    steps=["MatMulInteger"],
)
def matmul_integer_to_float(
    ctx: Context,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """The scales broadcast to the result, as in the Mul that was fused."""
    check_float(a_scale, b_scale, bias)
    if a_zero is not None and a_zero.size != 1:
        raise ValueError("A must have one zero point")
    (sums,) = run_step(ctx, "MatMulInteger", a, b, a_zero, b_zero)
    check_vector("the bias", bias, b.shape[-1] if b.ndim > 1 else 1)
    scales = [x.reshape(()) if x.size == 1 else x for x in (a_scale, b_scale)]
    if np.broadcast_shapes(sums.shape, *(x.shape for x in scales)) != sums.shape:
        raise ValueError(f"the scales must broadcast to the product's shape, {sums.shape}")
    y = ctx.float32(sums) * (ctx.float32(scales[0]) * ctx.float32(scales[1]))
    return ctx.write(y if bias is None else y + ctx.read(bias))


@operator(
    "DynamicQuantizeMatMul",
    domain=MICROSOFT,
    control_inputs=[2, 3],
    result_types=[0],
    steps=["MatMulInteger", "DynamicQuantizeLinear"],
)
def dynamic_quantize_matmul(
    ctx: Context,
    a: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    codes, a_scale, a_zero = run_step(ctx, "DynamicQuantizeLinear", a)
    return matmul_integer_to_float(ctx, codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator(
    "QAttention",
    domain=MICROSOFT,
    control_inputs=[3, 4, 5, 6, 7],
    order="other",
    result_types=[2, 2],
    steps=["MatMulInteger", "Attention"],
)
def quantized_attention(
    ctx: Context,
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    past: Array | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = DEFAULT_FILTER,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int = 1,
) -> tuple[Array, ...]:
    """Only the projections are of integers."""
    check_projection(x, weights, bias)
    return self_attention(
        ctx,
        matmul_integer_to_float(ctx, x, weights, x_scale, w_scale, x_zero, w_zero, bias),
        mask,
        None if past is None else ctx.load(past),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        outputs=outputs,
    )


def _dequantized(ctx: Context, codes: Array, scale: Array | None, zero: Array | None) -> Term:
    if scale is None or zero is None or scale.size != 1 or zero.size != 1:
        raise ValueError("each embedding, gamma and beta must have one scale and one zero point")
    return less_zero_point(ctx, codes, zero.reshape(())) * ctx.float32(scale.reshape(()))


@operator(
    "QEmbedLayerNormalization",
    domain=MICROSOFT,
    control_inputs=[0, 1, *range(7, 18)],
    order="other",
    result_types=[8, np.int32],
    steps=["LayerNormalization"],
)
def quantized_embed_layer_normalization(
    ctx: Context,
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    *scales_then_zeros: Array | None,
    epsilon: float = FUSED_EPSILON,
) -> tuple[Array, ...]:
    """The five quantised inputs' scales come in their order, and then their zero points."""
    if len(scales_then_zeros) != 2 * 5:
        raise ValueError("five scales and five zero points must follow the mask")
    *of_tables, of_gamma, of_beta = zip(scales_then_zeros[:5], scales_then_zeros[5:], strict=True)
    rows = embedding_rows(ids, segment_ids, None, words, positions, segments)
    check_vector("gamma", gamma, words.shape[1])
    check_vector("beta", beta, words.shape[1])
    first, *others = (_dequantized(ctx, x, *its) for x, its in zip(rows, of_tables, strict=False))
    terms = (
        sum(others, first),
        _dequantized(ctx, gamma, *of_gamma),
        _dequantized(ctx, beta, *of_beta),
    )
    y = run_step(ctx, "LayerNormalization", *map(ctx.write, terms), epsilon=epsilon)[0]
    return y, mask_lengths(mask, ids)


def _unpacked(packed: Array, bits: int) -> Array:
    """The codes packed along the last axis, of which the first is in the low bits."""
    fields = packed[..., None] >> np.arange(0, _BYTE, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(fields.reshape(*packed.shape[:-1], packed.shape[-1] * _BYTE // bits))


@operator(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    control_inputs=[0, 1, 2, 3],
    types_outputs=True,
    result_types=[2],
)
def gather_block_quantized(
    ctx: Context,
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only what is gathered is dequantised. An index beyond the table gives zeros."""
    check_float(scales)
    gathered, blocked = (normalize_axis_index(a, data.ndim) for a in (gather_axis, quantize_axis))
    is_packed, shape = data.dtype == np.uint8, list(data.shape)
    if is_packed:
        if gathered or blocked != data.ndim - 1 or data.ndim < 2:
            raise ValueError("uint8 data is gathered on its first axis, and has blocks on its last")
        shape[-1] *= _BYTE // bits
        if zero_points is not None:
            zero_points = _unpacked(zero_points, bits)[..., : scales.shape[-1]]
    elif data.dtype not in _FOUR_BIT_INTEGERS and not (is_float(data.dtype) and data.itemsize == 1):
        raise TypeError(f"the data must be uint8, int4, uint4, fp8 or fp4, not {data.dtype}")
    block_size = block_size or max(shape[blocked], 1)
    blocks = (*shape[:blocked], -(-shape[blocked] // block_size), *shape[blocked + 1 :])
    if block_size < 0 or scales.ndim != data.ndim or scales.shape[blocked] != blocks[blocked]:
        raise ValueError(f"in blocks of {block_size}, the scales must have the shape {blocks}")
    if zero_points is None:
        zero_points = np.array(1 << bits - 1 if is_packed else 0)

    rows, flat = shape[gathered], indices.ravel()
    is_inside = (-rows <= flat) & (flat < rows)
    chosen = np.where(is_inside, flat % rows, 0)

    def of_each_code(parameter: Array) -> Array:
        parameter = np.broadcast_to(parameter, blocks)
        if gathered == blocked:
            return gather(ctx, parameter, chosen // block_size, axis=gathered)
        of_rows = gather(ctx, parameter, chosen, axis=gathered)
        return of_rows.take(np.arange(shape[blocked]) // block_size, blocked)

    codes = gather(ctx, data, chosen, axis=gathered)
    steps = less_zero_point(
        ctx, _unpacked(codes, bits) if is_packed else codes, of_each_code(zero_points)
    )
    inside = ctx.float32(is_inside.reshape(-1, *[1] * (data.ndim - 1 - gathered)))
    y = ctx.write((steps * ctx.float32(of_each_code(scales))).where(inside, 0))
    y = ctx.as_result(y, scales.dtype)
    return y.reshape((*shape[:gathered], *indices.shape, *shape[gathered + 1 :]))
