"""Cases for pooling, resizing and sampling."""

from typing import Any

import numpy as np

from fakelowp.testing.generate.cases.products import window
from fakelowp.testing.generate.drawing.case import Case
from fakelowp.testing.generate.drawing.drawer import CaseDrawer, recipe

_TRANSFORMS = "half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"


@recipe("AveragePool", "LpPool", "MaxPool")
def pooling(draw: CaseDrawer) -> Case:
    extents, kernel, attributes = window(draw, pooling=True)
    length = draw.length(slow=True)
    if draw.theme.length:  # One window takes the whole row.
        extents, kernel, attributes = (length,), (length,), {}
    if draw.op_type == "AveragePool":
        attributes |= draw.attributes("count_include_pad")
    elif draw.op_type == "LpPool":
        attributes["p"] = draw.choice(2, 1, 3)
    elif draw.flag():
        attributes |= {"outputs": 2, **draw.attributes("storage_order")}
    x = draw.floats((draw.batch(draw.integer(1, 2)), draw.size(3), *extents))
    return draw.node(x, kernel_shape=kernel, **attributes)


@recipe("GlobalAveragePool", "GlobalMaxPool")
def global_pooling(draw: CaseDrawer) -> Case:
    return draw.node(draw.floats(draw.shape(3)))


@recipe("AntialiasedResize")
def antialiased_resize(draw: CaseDrawer) -> Case:
    x = draw.floats((1, draw.size(2), draw.integer(2, 7), draw.length(7) + 1))
    sizes = [draw.choice(5, 2, 9), draw.choice(5, 2, 9) + x.shape[-1] // 3]
    steps = [old / new for old, new in zip(x.shape[2:], sizes, strict=True)]
    return draw.node(x, sizes=sizes, steps=steps, **draw.attributes("mode"))


@recipe("Resize")
def resize(draw: CaseDrawer) -> Case:
    x = draw.floats((draw.batch(1), draw.size(2), draw.integer(2, 7), draw.length(7) + 1))
    options: dict[str, Any] = draw.attributes("mode")
    axes, region = draw.maybe([2, 3]), None
    whole = 2 if axes else 0  # The first axis that the inputs speak of.
    scales = np.array([1, 1, draw.choice(2, 0.5), 2], np.float32)[whole:]
    sizes = [*x.shape[:2], draw.choice(5, 2, 9), draw.choice(5, 2, 9)][whole:]
    transform = draw.choice(*_TRANSFORMS, "half_pixel_symmetric")
    if options["mode"] == "nearest":
        options |= draw.attributes("nearest_mode")
    elif draw.rare():
        options["antialias"] = 1
    if options["mode"] == "cubic":
        options |= {"cubic_coeff_a": draw.choice(-0.75, -0.5), **draw.attributes("exclude_outside")}
    if draw.rare():
        region = np.array([[0, 0, 0.2, -0.3], [1, 1, 1.4, 0.8]], np.float32)[:, whole:].ravel()
        transform, options["extrapolation_value"] = "tf_crop_and_resize", draw.choice(1.7, 0.0)
    options |= {"axes": axes, "coordinate_transformation_mode": transform}
    # Elsewhere, which pixel is the nearest can depend on how a coordinate was rounded.
    if region is None and (options["mode"] == "nearest" or not draw.flag()):
        return draw.node(x, None, scales, **options)
    if axes and not draw.is_long and not draw.theme.portable:
        options |= draw.attributes("keep_aspect_ratio_policy")
    return draw.node(x, region, None, sizes, **options)


@recipe("AffineGrid")
def affine_grid(draw: CaseDrawer) -> Case:
    batch, rank = draw.size(3), draw.integer(2, 3)
    size = [batch, 1, *(draw.integer(2, 5) for _ in range(rank - 1)), draw.length(4) + 1]
    return draw.node(draw.floats((batch, rank, rank + 1)), size, **draw.attributes())


@recipe("GridSample", "Resample")
def grid_sample(draw: CaseDrawer) -> Case:
    x = draw.floats((2, draw.size(), draw.integer(2, 5), draw.integer(2, 5)))
    shape = 2, draw.integer(1, 4), draw.length(4), 2
    grid = draw.rng().uniform(-1.4, 1.4, shape).astype(np.float32)
    if draw.op_type == "Resample":
        return draw.node(x, 2 * grid + 2, may_feed=[1])
    options = draw.attributes("padding_mode", "align_corners")
    mode = draw.choice("linear", "nearest", "cubic")
    return draw.node(x, grid, may_feed=[1], mode=mode, **options)
