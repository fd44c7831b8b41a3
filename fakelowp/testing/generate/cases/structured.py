"""Cases for attention, sampling, sorting and scattering."""

import numpy as np

from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.dice import Dice, recipe


@recipe("Attention")
def attention(d: Dice) -> Case:
    batch, groups, queries, keys, size = (d.integer(1, n) for n in (2, 2, 5, 9, 20))
    q = d.floats((batch, groups * d.integer(1, 2), queries, size))
    k, v = (d.floats((batch, groups, keys, size)) for _ in range(2))
    visible = d.booleans((queries, keys)) | (np.arange(keys) == 0)
    mask = d.choice(None, visible, d.floats((queries, keys)))
    return d.node(
        q, k, v, mask, opset=23, is_causal=d.flag(), scale=d.maybe(0.3), softcap=d.maybe(2.0)
    )


@recipe("RotaryEmbedding")
def rotary_embedding(d: Dice) -> Case:
    batch, heads, length, half = (d.integer(1, n) for n in (2, 3, 4, 10))
    x = d.floats((batch, heads, length, 2 * half))
    cos = d.floats((5, half))
    sin = d.floats((5, half))
    return d.node(x, cos, sin, d.integers((batch, length), 0, 4), opset=23, interleaved=d.flag())


@recipe("Einsum")
def einsum(d: Dice) -> Case:
    equation = d.choice(
        "ij,jk", "bij,bkj->bki", "ij->j", "ii->i", "i,j", "ijk,kj->i", "ij,jk,kl->li", "ij,k->i"
    )
    extents = {label: d.integer(1, 7) for label in "bijkl"}
    terms = equation.partition("->")[0].split(",")
    return d.node(
        *(d.floats(tuple(map(extents.__getitem__, term))) for term in terms),
        labels=terms,
        equation=equation,
    )


@recipe("Range")
def count_up(d: Dice) -> Case:
    dtype, step = d.choice(np.float32, np.int64), d.choice(1.25, 3, -2)
    start = d.integer(-3000, 3000)
    return d.node(*(np.array(x, dtype) for x in (start, start + step * d.integer(1, 30), step)))


@recipe("TopK")
def top_k(d: Dice) -> Case:
    (x,) = d.numbers(d.shape(1))
    axis = d.axis(x.ndim)
    return d.node(x, [d.integer(1, x.shape[axis])], axis=axis, largest=d.flag(), outputs=2)


@recipe("CumSum")
def cumulative_sum(d: Dice) -> Case:
    (x,) = d.numbers(d.shape(1))
    return d.node(x, np.array(d.axis(x.ndim)), exclusive=d.flag(), reverse=d.flag())


@recipe("Dropout")
def dropout(d: Dice) -> Case:
    return d.node(d.floats(d.shape()), d.maybe(np.array(0.3, np.float32)))


@recipe("ScatterElements ScatterND")
def scatter(d: Dice) -> Case:
    rows = d.integer(1, 5)
    columns = d.integer(1, 20)
    reduction = d.choice("none", "add", "mul", "max", "min")
    # Without a reduction, ONNX leaves the result of a repeated index open.
    chosen = (
        d.rng().permutation(rows)
        if reduction == "none"
        else d.integers((d.integer(1, 9),), -rows, rows - 1)
    )
    indices = chosen[:, None].repeat(columns if d.op_type == "ScatterElements" else 1, 1)
    x, updates = d.numbers((rows, columns), (len(chosen), columns))
    return d.node(x, indices, updates, reduction=reduction)


@recipe("AntialiasedResize Resize")
def resize(d: Dice) -> Case:
    x = d.floats((1, 2, d.integer(2, 7), d.integer(2, 7)))
    sizes = [d.choice(5, 2, 9), d.choice(5, 2, 9)]
    if d.op_type == "AntialiasedResize":
        steps = [old / new for old, new in zip(x.shape[2:], sizes, strict=True)]
        return d.node(x, sizes=sizes, steps=steps, mode=d.choice("linear", "cubic"))
    if d.flag():
        return d.node(
            x,
            None,
            np.array([1, 1, d.choice(2, 0.5), 2], np.float32),
            nearest_mode=d.choice("floor", "round_prefer_ceil"),
        )
    transform = d.choice("half_pixel", "align_corners", "asymmetric")
    return d.node(
        x,
        None,
        None,
        [1, 2, *sizes],
        mode=d.choice("linear", "cubic"),
        coordinate_transformation_mode=transform,
    )


@recipe("AffineGrid")
def affine_grid(d: Dice) -> Case:
    rank = d.integer(2, 3)
    size = [2, 1, *(d.integer(2, 5) for _ in range(rank))]
    return d.node(d.floats((2, rank, rank + 1)), size, align_corners=d.flag())


@recipe("GridSample Resample")
def grid_sample(d: Dice) -> Case:
    x = d.floats((2, *(d.integer(2, 5) for _ in range(3))))
    grid = d.rng().uniform(-1.4, 1.4, (2, d.integer(1, 4), d.integer(1, 4), 2)).astype(np.float32)
    if d.op_type == "Resample":
        return d.node(x, 2 * grid + 2)
    mode = d.choice("linear", "nearest", "cubic")
    padding = d.choice("zeros", "border", "reflection")
    return d.node(x, grid, mode=mode, padding_mode=padding, align_corners=d.flag())
