"""Operators that PyTorch lacks."""

from fakelowp._types import ArrayLike
from fakelowp.arithmetic.catalog import DEFAULT_PROFILE, ProfileLike
from fakelowp.ops.api.arrays import like
from fakelowp.ops.api.layers import as_operands, run_operator


def resample(
    data: ArrayLike,
    warp: ArrayLike,
    *,
    profile: ProfileLike = DEFAULT_PROFILE,
    backend: str = "native",
) -> ArrayLike:
    """Samples `data` [N, H, W, C] bilinearly at the pixel coordinates (x, y) in `warp` [N, ..., 2].

    Outside the image lie zeros. The coordinates are not rounded, and there is no gradient.
    """
    operands = as_operands(profile, data=data, warp=warp)
    return like(run_operator("Resample", profile, backend, *operands), data, warp)
