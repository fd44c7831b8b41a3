"""Cases for onnxruntime's fused activations, norms and products, and its quantised operators."""

from dataclasses import replace
from typing import Any, get_args

import ml_dtypes
import numpy as np

from fakelowp._types import Array, Shape
from fakelowp.ops.contrib.products import CONV_PARAMETERS, ConvActivation, GemmActivation
from fakelowp.ops.core.catalog import newest_operator
from fakelowp.ops.standard.images.window_geometry import lay_out
from fakelowp.testing.generate.cases.products import channels, window
from fakelowp.testing.generate.cases.quantized import draw_codes, draw_scale
from fakelowp.testing.generate.cases.reductions import epsilon
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe


@recipe("com.microsoft.Gelu", "QuickGelu")
def gelu(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape()), **draw.attributes())


@recipe("BiasGelu", "FastGelu")
def biased_gelu(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(1))
    bias = draw.floats(x.shape[-1:])
    return draw.node(x, bias if draw.op_type == "BiasGelu" else draw.maybe(bias))


@recipe("SimplifiedLayerNormalization")
def simplified_layer_normalization(draw: CaseDrawer) -> Case:
    x = draw.floats(draw.shape(2))
    axis = -1 if draw.theme.size else draw.axis(x.ndim)
    scale = draw.floats(x.shape[axis:])
    return draw.node(x, scale, axis=axis, epsilon=epsilon(draw), outputs=draw.choice(1, 2))


def _fused_epsilon(draw: CaseDrawer) -> float:
    return draw.choice(1e-12, 1e-5, 0.3)


@recipe("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_normalization(draw: CaseDrawer) -> Case:
    shape = draw.shape(3, 3)
    x, skip = draw.floats(shape), draw.floats(draw.choice(shape, shape, (1, *shape[1:]), shape[1:]))
    gamma, optional = draw.floats(shape[2:]), 1 if "Simplified" in draw.op_type else 2
    others = [draw.maybe(draw.floats(shape[2:])) for _ in range(optional)]
    return draw.node(
        x, skip, gamma, *others, epsilon=_fused_epsilon(draw), outputs=draw.choice(1, 4)
    )


@recipe("EmbedLayerNormalization", "QEmbedLayerNormalization")
def embed_layer_normalization(draw: CaseDrawer) -> Case:
    batch, length, width = draw.integer(1, 2), draw.size(), draw.length()
    is_quantized, has_segments = draw.op_type.startswith("Q"), draw.choice(True, False)
    shapes = (3, width), (length, width), (2, width), (width,), (width,)
    values: list[Any] = [draw_codes(draw, s) if is_quantized else draw.floats(s) for s in shapes]
    ids, segment_ids, position_ids = (
        draw.integers((batch, length), 0, rows - 1, np.int32) for rows in (3, 2, length)
    )
    ends = draw.integers((batch, 1), 1, length)
    mask = draw.choice((np.arange(length) < ends).astype(np.int32), None)
    options: dict[str, Any] = {"epsilon": _fused_epsilon(draw), "outputs": 2}
    more: list[Any] = [draw.maybe(position_ids)]
    if is_quantized:
        more = [*(draw_scale(draw) for _ in shapes), *(draw_codes(draw, ()) for _ in shapes)]
    else:
        options |= {"outputs": draw.choice(2, 3), "mask_index_type": 0 if draw.rare() else 1}
    if not has_segments:
        values[2] = None
        more = [None if is_quantized and i % 5 == 2 else x for i, x in enumerate(more)]
    inputs = ids, segment_ids if has_segments else None, *values, mask, *more
    return draw.node(*inputs, may_feed=[1, 7], **options)


@recipe("FusedMatMul")
def fused_matmul(draw: CaseDrawer) -> Case:
    batch, m, k, n = draw.size(3), draw.size(20), draw.length(100), draw.size(20)
    options = draw.attributes()
    is_batched = options["transBatchA"] or options["transBatchB"] or draw.flag()
    operands = draw.operands((batch, m, k), (batch, k, n) if is_batched else (k, n))
    given = []
    for x, side in zip(operands, "AB", strict=True):
        x = x.mT if options[f"trans{side}"] else x
        given.append((x.swapaxes(0, 1) if options[f"transBatch{side}"] else x).copy())
    return draw.node(*given, **options)


@recipe("FusedGemm")
def fused_gemm(draw: CaseDrawer) -> Case:
    m, k, n = draw.size(20), draw.length(100), draw.size(20)
    a, b = draw.operands((m, k), (k, n))
    options = draw.attributes("alpha", "beta", "transA", "transB")
    a, b = a.T.copy() if options["transA"] else a, b.T.copy() if options["transB"] else b
    activation = draw.choice(
        "Relu", "Selu", "HardSigmoid", draw.choice(*get_args(GemmActivation)[1:])
    )
    if draw.rare():  # onnxruntime wants one.
        return draw.node(a, b, **options)
    for name in newest_operator(activation).keywords:
        options[f"activation_{name}"] = draw.choice(0.3, 1.7)
    return draw.node(a, b, draw.maybe(draw.floats((n,))), activation=activation, **options)


@recipe("FusedConv")
def fused_conv(draw: CaseDrawer) -> Case:
    extents, kernel, options = window(draw)
    group, inputs, outputs = channels(draw, kernel)
    x, w = draw.operands((1, group, inputs, *extents), (group, outputs, inputs, *kernel), (2, 2))
    x, w = x.reshape(1, -1, *extents), w.reshape(-1, inputs, *kernel)
    bias = draw.maybe(draw.floats((len(w),)))
    activation = draw.choice("Relu", "Clip", *get_args(ConvActivation))
    options["activation_params"] = [0.25, 0.75][: len(CONV_PARAMETERS.get(activation, []))] or None
    options |= {"activation": activation or None, "kernel_shape": draw.maybe(kernel)}
    strides, dilations, pads = (options.get(x) or () for x in ("strides", "dilations", "pads"))
    axes = lay_out(extents, kernel, strides, dilations, pads, options["auto_pad"])
    addend = draw.maybe(draw.floats((1, len(w), *(axis.windows for axis in axes))))
    return draw.node(x, w, bias, addend, group=group, **options)


def quantized_weights(draw: CaseDrawer, k: int, n: int) -> tuple[Array, Array, Array | None]:
    """Codes, and scales and zero points for all columns or for each."""
    dtype, layout = draw.choice(np.int8, np.uint8), draw.choice((), (n,))
    codes, scale = draw_codes(draw, (k, n), dtype), np.asarray(draw_scale(draw, layout) / 64)
    if draw.theme.portable and dtype == np.int8:  # With all 8 bits, onnxruntime saturates on AVX2.
        codes = codes >> 1
    return codes, scale, draw.maybe(draw_codes(draw, layout, dtype))


@recipe("MatMulIntegerToFloat", "DynamicQuantizeMatMul")
def dynamic_product(draw: CaseDrawer) -> Case:
    m, k, n = draw.size(), draw.length(100), draw.size(9)
    shape: Shape = draw.choice((m, k), (1, m, k))
    b, b_scale, b_zero = quantized_weights(draw, k, n)
    if draw.op_type == "DynamicQuantizeMatMul":
        return draw.node(draw.floats(shape), b, b_scale, b_zero, draw.maybe(draw.floats((n,))))
    a, a_scale, a_zero = draw_codes(draw, shape), draw_scale(draw), draw.maybe(draw_codes(draw, ()))
    bias = draw.maybe(draw.floats((n,)))
    return draw.node(a, b, a_scale, b_scale, a_zero, b_zero, bias, may_feed=[2, 4])


@recipe("GatherBlockQuantized")
def gather_block_quantized(draw: CaseDrawer) -> Case:
    rows, width, block_size = draw.size(), 4 * -(-draw.length() // 4), draw.choice(16, 32, 128)
    blocks, options = -(-width // block_size), draw.attributes("bits")
    indices, scales = (
        draw.integers((draw.integer(1, 3),), -rows, rows - 1),
        draw_scale(draw, (rows, blocks)),
    )
    if draw.choice(True, False):
        shapes = ((rows, -(-n * options["bits"] // 8)) for n in (width, blocks))
        data, zero_points = (draw_codes(draw, shape) for shape in shapes)
    else:
        dtype, low = draw.choice((ml_dtypes.uint4, 0), (ml_dtypes.int4, -8))
        data, zero_points = (
            draw.integers((rows, n), low, low + 15, dtype) for n in (width, blocks)
        )
        options = {"bits": 4}
        if draw.flag():
            data, scales, zero_points = (x.T.copy() for x in (data, scales, zero_points))
            options |= {"gather_axis": 1, "quantize_axis": 0}
    case = draw.node(
        data,
        indices,
        scales,
        draw.maybe(zero_points),
        may_feed=[1],
        block_size=block_size,
        **options,
    )
    return replace(case, constants={*case.constants, "x0"} - {"x1"})
