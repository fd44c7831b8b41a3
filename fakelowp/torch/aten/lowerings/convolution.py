"""Convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.graph.builders import Value
from fakelowp.torch.aten.table import Call, ints, lowering

_Ints = Sequence[int]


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


@lowering("convolution", "_convolution")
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
    """`x` with a batch axis, and the number of spatial axes, which ends the operator's name."""
    rank = next(n for n in (1, 2, 3) if f"{n}d" in c.target.__name__)
    return c.reshape(x, (1, *x.shape)[-rank - 2 :]), rank


@lowering("max_pool2d_with_indices", "max_pool3d_with_indices")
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


@lowering("avg_pool2d", "avg_pool3d")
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
        raise Unsupported("divisor_override is not covered")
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


@lowering("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(c: Call, x: Value, size: _Ints) -> Value:
    kernel, rest = np.divmod(x.shape[-len(size) :], size)
    if rest.any():
        raise Unsupported("only sizes that divide the input's are covered")
    return average_pool(c, x, kernel.tolist())
