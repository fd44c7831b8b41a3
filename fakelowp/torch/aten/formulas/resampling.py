"""Linear resizing, and the gradients of all resizing, of padding and of `grid_sample`.

A gradient adds the incoming one, times a weight, to the places that the forward pass has read.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fakelowp.torch._private import mode_stack
from fakelowp.torch.aten.calls.overloads import overload_named
from fakelowp.torch.aten.formulas.table import along, formula, gradients_of, pytorch_formula
from fakelowp.torch.aten.whole.definition import wide

_Ints = Sequence[int]
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_A = -0.75


def _added_back(grad: Tensor, axis: int, extent: int, sources: Tensor) -> Tensor:
    shape = list(grad.shape)
    shape[axis] = extent
    return grad.new_zeros(shape).index_add(axis, sources, grad)


def _nearest_sources(exact: bool, old: int, new: int, factor: float | None) -> Tensor:
    """The input position of each output, as the CPU's kernel finds it in float32."""
    with mode_stack.no_modes():
        op = overload_named("_upsample_nearest_exact1d" if exact else "upsample_nearest1d")
        sources = op(torch.arange(old, dtype=torch.float32)[None, None], [new], factor)
        array = sources.flatten().long().numpy()
    return torch.tensor(array)


def _nearest_backward(exact: bool, grad: Tensor, size: _Ints, shape: _Ints, *factors: Any) -> Any:
    for axis, factor in zip(range(2, grad.ndim), (*factors, None, None, None), strict=False):
        sources = _nearest_sources(exact, shape[axis], grad.shape[axis], factor)
        grad = _added_back(grad, axis, shape[axis], sources)
    return grad


def _linear(name: str, x: Tensor, size: _Ints, align_corners: bool, *factors: Any) -> Any:
    """Two weighted pixels, the last axis first. PyTorch's decomposition subtracts them instead, so
    that an infinity becomes NaN."""
    if not x.is_floating_point():
        return pytorch_formula(name)(x, size, align_corners, *factors)
    real = np.float64 if x.dtype == torch.float64 else np.float32
    axes = zip(range(2, x.ndim), x.shape[2:], size, (*factors, None, None, None), strict=False)
    for axis, old, new, factor in reversed(list(axes)):
        if align_corners:
            position = real(old - 1) / real(max(new - 1, 1)) * np.arange(new, dtype=real)
        else:
            step = real(1 / factor) if factor and old != new else real(old) / real(new)
            position = np.maximum(step * (np.arange(new, dtype=real) + 0.5) - 0.5, 0)
        first = np.minimum(position.astype(np.int64), old - 1)
        share = np.minimum(position - first.astype(real), 1)
        second = np.minimum(first + (old != new), old - 1)
        near, far = (
            x.index_select(axis, torch.tensor(pixels)) * along(torch.tensor(weights), axis, x.ndim)
            for pixels, weights in ((first, 1 - share), (second, share))
        )
        x = near + far
    return x


def _interpolation_backward(name: str, grad: Tensor, size: _Ints, shape: _Ints, *rest: Any) -> Any:
    resize = partial(_linear, name) if "linear" in name else pytorch_formula(name)
    blank = wide(grad).new_zeros(shape)
    return gradients_of(lambda x: resize(x, size, *rest), [blank], wide(grad))[0]


def _antialiased_backward(
    name: str, grad: Tensor, size: _Ints, shape: _Ints, align_corners: bool, *factors: Any
) -> Tensor:
    """PyTorch shows an axis's weights by resizing the rows of an identity matrix."""
    for axis, factor in zip((2, 3), (*factors, None, None), strict=False):
        old, new = shape[axis], grad.shape[axis]
        with mode_stack.no_modes():
            identity = torch.eye(old, dtype=torch.float32)[None, None]
            resized = overload_named(name)(identity, [old, new], align_corners, None, factor)
            matrix = resized[0, 0].numpy()
        sources, targets = matrix.nonzero()
        weights = along(torch.tensor(matrix[sources, targets]), axis, grad.ndim)
        terms = grad.index_select(axis, torch.tensor(targets)) * weights
        grad = _added_back(terms, axis, old, torch.tensor(sources))
    return grad


def _replication_backward(grad: Tensor, x: Tensor, widths: _Ints) -> Tensor:
    for back, before in enumerate(widths[::2], 1):
        sources = (torch.arange(grad.shape[-back]) - before).clamp(0, x.shape[-back] - 1)
        grad = _added_back(grad, -back, x.shape[-back], sources)
    return grad


for _rank in 1, 2, 3:
    formula(f"replication_pad{_rank}d_backward")(_replication_backward)
    formula(f"upsample_nearest{_rank}d_backward")(partial(_nearest_backward, False))
    formula(f"_upsample_nearest_exact{_rank}d_backward")(partial(_nearest_backward, True))
for _name in "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d":
    formula(_name)(partial(_linear, _name))
for _kind in "linear1d", "bilinear2d", "bicubic2d", "trilinear3d":
    formula(f"upsample_{_kind}_backward")(partial(_interpolation_backward, f"upsample_{_kind}"))
for _name in "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa":
    formula(f"{_name}_backward")(partial(_antialiased_backward, _name))


def _padded(position: Tensor, extent: int, padding: int, aligned: bool) -> Tensor:
    """Where a position outside the image reads. At and beyond the border it has no gradient."""
    if padding == _ZEROS:
        return position
    low, span = (0.0, extent - 1) if aligned else (-0.5, extent)
    if padding == _REFLECTION and span:
        distance = (position - low).abs()
        rest, is_odd = distance.fmod(span), (distance / span).floor().fmod(2) == 1
        position = torch.where(is_odd, span - rest, rest) + low
    position = position.masked_fill(~(position > 0), 0)
    return position.masked_fill(position >= extent - 1, extent - 1)


def _cubic(distance: Tensor, is_near: bool) -> Tensor:
    a, d = _CUBIC_A, distance
    if is_near:
        return ((a + 2) * d - (a + 3)) * d * d + 1
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a


def _taps(g: Tensor, extent: int, mode: int, padding: int, aligned: bool) -> list[list[Tensor]]:
    """The pixels that a coordinate reads along one axis, each with its weight."""
    position = (g + 1) * ((extent - 1) / 2) if aligned else (g + 1) * (extent / 2) - 0.5
    if mode != _CUBIC:
        position = _padded(position, extent, padding, aligned)
    if mode == _NEAREST:
        return [[position.detach().round(), torch.ones_like(g)]]
    first = position.detach().floor()
    t = position - first
    if mode == _LINEAR:
        return [[first, 1 - t], [first + 1, t]]
    weights = _cubic(t + 1, False), _cubic(t, True), _cubic(1 - t, True), _cubic(2 - t, False)
    return [[_padded(first + i, extent, padding, aligned), w] for i, w in enumerate(weights, -1)]


def _sampled(x: Tensor, grid: Tensor, *how: Any) -> Tensor:
    extents, points = x.shape[2:], grid.flatten(1, -2)[:, None]
    # The grid's coordinates are in the opposite order to the axes.
    axes = [_taps(points[..., -1 - i], extent, *how) for i, extent in enumerate(extents)]
    terms = []
    for taps in itertools.product(*axes):
        place, is_inside = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
        for (pixel, _), extent in zip(taps, extents, strict=True):
            is_inside = is_inside & (pixel >= 0) & (pixel < extent)
            place = place * extent + pixel.where(is_inside, 0).long()
        values = x.flatten(2).gather(2, place.expand(-1, x.shape[1], -1)).where(is_inside, 0)
        first, *others = (weight.where(is_inside, 0) for _, weight in taps)
        terms.append(values * math.prod(others, start=first))
    return sum(terms[1:], start=terms[0]).view(*x.shape[:2], *grid.shape[1:-1])


@formula("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    """The options are the mode, the padding, whether corners are aligned, and what is wanted."""
    inputs = [wide(x), wide(grid)]
    return tuple(gradients_of(lambda x, grid: _sampled(x, grid, *options[:3]), inputs, wide(grad)))
