"""Products, convolutions, pools, normalisations, attention and sampling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fakelowp.graph.builders import Value
from fakelowp.torch.aten.table import Call, ints, lowering

_Ints = Sequence[int]


@lowering("mm.default bmm.default mv dot")
def matmul(c: Call, a: Value, b: Value) -> Value:
    return c.op("MatMul", a, b)


@lowering("addmm.default")
def addmm(c: Call, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return c.op("Gemm", a, b, bias, alpha=float(alpha), beta=float(beta))


def _each(values: int | _Ints, rank: int) -> list[int]:
    return [int(n) for n in np.broadcast_to(values, rank)]


def _window(
    rank: int, stride: _Ints, padding: int | _Ints, dilation: int | _Ints = 1
) -> dict[str, list[int]]:
    return {
        "strides": _each(stride, rank),
        "pads": _each(padding, rank) * 2,
        "dilations": _each(dilation, rank),
    }


@lowering("convolution _convolution")
def convolution(
    c: Call,
    x: Value,
    w: Value,
    bias: Value,
    stride: _Ints,
    padding: _Ints,
    dilation: _Ints,
    transposed: bool,
    output_padding: _Ints,
    groups: int,
    *for_cudnn: bool,
) -> Value:
    window = _window(x.ndim - 2, stride, padding, dilation)
    if transposed:
        return c.op(
            "ConvTranspose",
            x,
            w,
            bias,
            group=groups,
            output_padding=_each(output_padding, x.ndim - 2),
            **window,
        )
    return c.op("Conv", x, w, bias, group=groups, **window)


@lowering("convolution_backward")
def convolution_backward(
    c: Call,
    grad: Value,
    x: Value,
    w: Value,
    bias_sizes: Any,
    stride: _Ints,
    padding: _Ints,
    dilation: _Ints,
    transposed: bool,
    output_padding: _Ints,
    groups: int,
    wanted: Sequence[bool],
) -> Value:
    rank = x.ndim - 2
    window, spatial = _window(rank, stride, padding, dilation), range(2, x.ndim)
    strides, pads, dilations = window.values()
    wide, narrow = (grad, x) if transposed else (x, grad)
    results: list[Value] = [None] * 3
    if wanted[0] and transposed:
        results[0] = _cropped(c, c.op("Conv", grad, w, group=groups, **window), x.shape)
    elif wanted[0]:
        reached = [
            (grad.shape[2 + i] - 1) * strides[i] + (w.shape[2 + i] - 1) * dilations[i] + 1
            for i in range(rank)
        ]
        rest = [x.shape[2 + i] + 2 * pads[i] - reached[i] for i in range(rank)]
        results[0] = c.op("ConvTranspose", grad, w, group=groups, output_padding=rest, **window)
    if wanted[1]:  # A convolution in which the batch and the channels have changed places.
        batch, per_group, extents = wide.shape[0], w.shape[1], wide.shape[2:]
        images = c.permute(
            c.reshape(wide, [batch, groups, per_group, *extents]), [2, 1, 0, *range(3, x.ndim + 1)]
        )
        images = c.reshape(images, [per_group, groups * batch, *extents])
        filters = c.permute(narrow, [1, 0, *spatial])
        sums = c.op(
            "Conv", images, filters, group=groups, strides=dilations, dilations=strides, pads=pads
        )
        results[1] = _cropped(c, c.permute(sums, [1, 0, *spatial]), w.shape)
    if wanted[2]:
        results[2] = c.op("ReduceSum", grad, ints([0, *spatial]), keepdims=0)
    return results


def _cropped(c: Call, x: Value, shape: _Ints) -> Value:
    return x if x.shape == tuple(shape) else c.op("Slice", x, ints([0] * x.ndim), ints(shape))


def _batched(c: Call, x: Value) -> tuple[Value, int]:
    """With a batch axis, and the number of spatial axes, which ends the operator's name."""
    rank = next(n for n in (1, 2, 3) if f"{n}d" in c.target.__name__)
    return c.reshape(x, (1, *x.shape)[-rank - 2 :]), rank


@lowering("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(
    c: Call,
    x: Value,
    kernel: _Ints,
    stride: _Ints = (),
    padding: int | _Ints = 0,
    dilation: int | _Ints = 1,
    ceil_mode: bool = False,
) -> Value:
    x, rank = _batched(c, x)
    attributes: dict[str, Any] = {
        "kernel_shape": _each(kernel, rank),
        "ceil_mode": int(ceil_mode),
        **_window(rank, stride or kernel, padding, dilation),
    }
    if c.results[1] is None:
        return c.reshape(c.op("MaxPool", x, **attributes)), None
    y, where = c.op("MaxPool", x, outputs=2, **attributes)
    return c.reshape(y), c.reshape(c.op("Mod", where, ints(math.prod(x.shape[2:]))))


@lowering("avg_pool2d avg_pool3d")
def average_pool(
    c: Call,
    x: Value,
    kernel: _Ints,
    stride: _Ints = (),
    padding: int | _Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override is not None:
        raise NotImplementedError("divisor_override is not covered")
    x, rank = _batched(c, x)
    window = _window(rank, stride or kernel, padding)
    return c.reshape(
        c.op(
            "AveragePool",
            x,
            kernel_shape=_each(kernel, rank),
            ceil_mode=int(ceil_mode),
            count_include_pad=int(count_include_pad),
            **window,
        )
    )


@lowering("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(c: Call, x: Value, size: _Ints) -> Value:
    kernel, rest = np.divmod(x.shape[-len(size) :], size)
    if rest.any():
        raise NotImplementedError("only sizes that divide the input's are covered")
    return average_pool(c, x, kernel.tolist())


@lowering("native_layer_norm")
def layer_norm(c: Call, x: Value, shape: _Ints, weight: Value, bias: Value, eps: float) -> Value:
    scale = np.ones(shape, x.dtype) if weight is None else c.cast(weight, x.dtype)
    results = c.op(
        "LayerNormalization",
        x,
        scale,
        c.cast(bias, x.dtype),
        axis=-len(shape),
        epsilon=float(eps),
        outputs=3,
    )
    return [spec and c.cast(y, spec.dtype) for y, spec in zip(results, c.results, strict=True)]


def _affine(c: Call, x: Value, weight: Value, bias: Value) -> list[Value]:
    return [
        np.full(x.shape[1], default, x.dtype) if p is None else c.cast(p, x.dtype)
        for p, default in ((weight, 1), (bias, 0))
    ]


@lowering("_native_batch_norm_legit_no_training")
def batch_norm(
    c: Call,
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Value:
    y = c.op(
        "BatchNormalization", x, *_affine(c, x, weight, bias), mean, variance, epsilon=float(eps)
    )
    return y, *(spec and np.zeros(0, spec.dtype) for spec in c.results[1:])


@lowering("native_group_norm")
def group_norm(
    c: Call,
    x: Value,
    weight: Value,
    bias: Value,
    batch: int,
    channels: int,
    size: int,
    groups: int,
    eps: float,
) -> Value:
    y = c.op(
        "GroupNormalization",
        x,
        *_affine(c, x, weight, bias),
        num_groups=groups,
        epsilon=float(eps),
        specs=[(x.dtype, x.shape)],
    )
    if not any(c.results[1:]):
        return y, None, None
    rows = c.reshape(x, [batch, groups, channels // groups * size])
    _, *statistics = c.op(
        "LayerNormalization", rows, np.ones(1, x.dtype), epsilon=float(eps), outputs=3
    )
    return y, *(
        spec and c.reshape(c.cast(s, spec.dtype), spec.shape)
        for s, spec in zip(statistics, c.results[1:], strict=True)
    )


@lowering("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    c: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value = None,
    scale: float | None = None,
) -> Value:
    """The second result only spares PyTorch's backward some work, which ours does again."""
    if dropout_p:
        raise NotImplementedError("dropout is not covered")
    if attn_mask is not None:  # ONNX pads a short last axis, where PyTorch stretches it.
        attn_mask = c.expand(attn_mask, [*attn_mask.shape[:-1], k.shape[2]])
    y = c.op(
        "Attention",
        q,
        k,
        v,
        attn_mask,
        is_causal=int(is_causal),
        scale=scale,
        specs=[(q.dtype, (*q.shape[:3], v.shape[3]))],
    )
    spec = c.results[1]
    return y, spec and c.expand(np.zeros((), spec.dtype), spec.shape)


@lowering("affine_grid_generator")
def affine_grid(c: Call, theta: Value, size: _Ints, align_corners: bool) -> Value:
    return c.op("AffineGrid", theta, ints(size), align_corners=int(align_corners), specs=[c.result])


@lowering("grid_sampler_2d grid_sampler_3d")
def grid_sample(
    c: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    mode_name = ("linear", "nearest", "cubic")[mode]
    padding_name = ("zeros", "border", "reflection")[padding]
    return c.op(
        "GridSample",
        x,
        grid,
        mode=mode_name,
        padding_mode=padding_name,
        align_corners=int(align_corners),
    )


@lowering("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default")
def antialiased_resize(
    c: Call,
    x: Value,
    size: _Ints,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Value:
    steps = [
        (old - 1) / (new - 1)
        if align_corners and new > 1
        else 0.0
        if align_corners
        else 1 / factor
        if factor
        else old / new
        for old, new, factor in zip(x.shape[2:], size, (scales_h, scales_w), strict=True)
    ]
    mode = "cubic" if "cubic" in c.target.__name__ else "linear"
    return c.op("AntialiasedResize", x, sizes=list(size), steps=steps, mode=mode, specs=[c.result])
