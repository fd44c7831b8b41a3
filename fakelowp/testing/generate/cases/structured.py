"""Cases for attention, sampling, sorting and scattering."""

import numpy as np

from fakelowp.testing.generate.cases.case import Case
from fakelowp.testing.generate.cases.drawer import CaseDrawer, recipe


@recipe("Attention")
def attention(draw: CaseDrawer) -> Case:
    batch, groups, queries, keys, size = (draw.integer(1, n) for n in (2, 2, 5, 9, 20))
    q = draw.floats((batch, groups * draw.integer(1, 2), queries, size))
    k, v = (draw.floats((batch, groups, keys, size)) for _ in range(2))
    visible = draw.booleans((queries, keys)) | (np.arange(keys) == 0)
    mask = draw.choice(None, visible, draw.floats((queries, keys)))
    is_causal, scale, softcap = draw.flag(), draw.maybe(0.3), draw.maybe(2.0)
    return draw.node(q, k, v, mask, opset=23, is_causal=is_causal, scale=scale, softcap=softcap)


@recipe("RotaryEmbedding")
def rotary_embedding(draw: CaseDrawer) -> Case:
    batch, heads, length, half = (draw.integer(1, n) for n in (2, 3, 4, 10))
    x = draw.floats((batch, heads, length, 2 * half))
    cos = draw.floats((5, half))
    sin = draw.floats((5, half))
    positions = draw.integers((batch, length), 0, 4)
    return draw.node(x, cos, sin, positions, opset=23, interleaved=draw.flag())


@recipe("Einsum")
def einsum(draw: CaseDrawer) -> Case:
    equation = draw.choice(
        "ij,jk", "bij,bkj->bki", "ij->j", "ii->i", "i,j", "ijk,kj->i", "ij,jk,kl->li", "ij,k->i"
    )
    extents = {label: draw.integer(1, 7) for label in "bijkl"}
    terms = equation.partition("->")[0].split(",")
    operands = [draw.floats(tuple(extents[label] for label in term)) for term in terms]
    return draw.node(*operands, labels=terms, equation=equation)


@recipe("Range")
def number_range(draw: CaseDrawer) -> Case:
    dtype, step = draw.choice(np.float32, np.int64), draw.choice(1.25, 3, -2)
    start = draw.integer(-3000, 3000)
    limit = start + step * draw.integer(1, 30)
    return draw.node(*(np.array(x, dtype) for x in (start, limit, step)))


@recipe("TopK")
def top_k(draw: CaseDrawer) -> Case:
    (x,) = draw.numbers(draw.shape(1))
    axis = draw.axis(x.ndim)
    k = draw.integer(1, x.shape[axis])
    return draw.node(x, [k], axis=axis, largest=draw.flag(), outputs=2)


@recipe("CumSum")
def cumulative_sum(draw: CaseDrawer) -> Case:
    (x,) = draw.numbers(draw.shape(1))
    return draw.node(x, np.array(draw.axis(x.ndim)), exclusive=draw.flag(), reverse=draw.flag())


@recipe("Dropout")
def dropout(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape()), draw.maybe(np.array(0.3, np.float32)))


@recipe("ScatterElements", "ScatterND")
def scatter(draw: CaseDrawer) -> Case:
    rows = draw.integer(1, 5)
    columns = draw.integer(1, 20)
    reduction = draw.choice("none", "add", "mul", "max", "min")
    # Without a reduction, ONNX leaves the result of a repeated index open.
    if reduction == "none":
        chosen = draw.rng().permutation(rows)
    else:
        chosen = draw.integers((draw.integer(1, 9),), -rows, rows - 1)
    indices = chosen[:, None].repeat(columns if draw.op_type == "ScatterElements" else 1, 1)
    x, updates = draw.numbers((rows, columns), (len(chosen), columns))
    return draw.node(x, indices, updates, reduction=reduction)


@recipe("AntialiasedResize", "Resize")
def resize(draw: CaseDrawer) -> Case:
    x = draw.floats((1, 2, draw.integer(2, 7), draw.integer(2, 7)))
    sizes = [draw.choice(5, 2, 9), draw.choice(5, 2, 9)]
    if draw.op_type == "AntialiasedResize":
        steps = [old / new for old, new in zip(x.shape[2:], sizes, strict=True)]
        return draw.node(x, sizes=sizes, steps=steps, mode=draw.choice("linear", "cubic"))
    if draw.flag():
        scales = np.array([1, 1, draw.choice(2, 0.5), 2], np.float32)
        return draw.node(x, None, scales, nearest_mode=draw.choice("floor", "round_prefer_ceil"))
    transform = draw.choice("half_pixel", "align_corners", "asymmetric")
    mode = draw.choice("linear", "cubic")
    inputs = x, None, None, [1, 2, *sizes]
    return draw.node(*inputs, mode=mode, coordinate_transformation_mode=transform)


@recipe("AffineGrid")
def affine_grid(draw: CaseDrawer) -> Case:
    rank = draw.integer(2, 3)
    size = [2, 1, *(draw.integer(2, 5) for _ in range(rank))]
    return draw.node(draw.floats((2, rank, rank + 1)), size, align_corners=draw.flag())


@recipe("GridSample", "Resample")
def grid_sample(draw: CaseDrawer) -> Case:
    x = draw.floats((2, *(draw.integer(2, 5) for _ in range(3))))
    rng, height, width = draw.rng(), draw.integer(1, 4), draw.integer(1, 4)
    grid = rng.uniform(-1.4, 1.4, (2, height, width, 2)).astype(np.float32)
    if draw.op_type == "Resample":
        return draw.node(x, 2 * grid + 2)
    mode = draw.choice("linear", "nearest", "cubic")
    padding = draw.choice("zeros", "border", "reflection")
    return draw.node(x, grid, mode=mode, padding_mode=padding, align_corners=draw.flag())
